"""The base of the snapshot's classes: frozen and typed, like dataclasses, to the type checker too.

Importing `dataclasses` and generating its methods would take a fifth of a one-shot run.
"""

from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True)
    class _LikeDataclass: ...
else:
    _LikeDataclass = object

REQUIRED: Any = object()


class Declaration:
    """Stands in place of a field's default, to say more about it. The default is then None."""


class Record(_LikeDataclass):
    """A record's __dict__ is its fields, in order, and so is its JSON object as it stands."""

    types: ClassVar[dict[str, Any]]
    defaults: ClassVar[dict[str, Any]]
    declarations: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        cls.types = cls.__annotations__
        given = {name: getattr(cls, name, REQUIRED) for name in cls.types}
        cls.declarations = {k: v for k, v in given.items() if isinstance(v, Declaration)}
        cls.defaults = given | dict.fromkeys(cls.declarations)

    def __init__(self, *leading: Any, **named: Any) -> None:
        values = self.defaults | dict(zip(self.types, leading, strict=False)) | named
        if len(values) > len(self.types) or REQUIRED in values.values():
            raise TypeError(f"wrong fields for a {type(self).__name__}")
        object.__setattr__(self, "__dict__", values)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and self.__dict__ == other.__dict__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__dict__})"


AnyRecord = TypeVar("AnyRecord", bound=Record)


def assemble(kind: type[AnyRecord], values: dict[str, Any]) -> AnyRecord:
    """`values` must be every field, in order. They are neither checked nor copied."""
    record = object.__new__(kind)
    object.__setattr__(record, "__dict__", values)
    return record


def amend(record: AnyRecord, more: dict[str, Any] | None = None, /, **changes: Any) -> AnyRecord:
    """A copy with other values in these fields."""
    values = record.__dict__ | changes
    if more:
        values.update(more)
    return assemble(type(record), values)
