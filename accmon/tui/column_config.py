"""The columns that the config file chooses."""

from collections.abc import Sequence

from accmon.config import Config, suggestion
from accmon.output.columns import JOB_COLUMNS, process_columns
from accmon.output.table import Column, Row

# Only the live view has this column.
JOB_GRAPH_TITLE = "USE"


def key_of(title: str) -> str:
    """In lower case. A TPU's columns go by the same titles as a GPU's."""
    return " ".join(title.lower().split()).replace("tpu", "gpu").replace("dev", "gpu")


def chosen(columns: dict[str, Column[Row]], titles: Sequence[str]) -> dict[str, Column[Row]]:
    """Those with these titles, in that order, or all if there are none."""
    return {key: columns[key] for key in map(key_of, titles) if key in columns} or columns


def check_columns(config: Config) -> None:
    """Raises for a title that no column has, before the view takes the screen."""
    for setting, keys in (
        ("process_columns", list(process_columns({"gpu"}))),
        ("job_columns", list(map(key_of, [*JOB_COLUMNS, JOB_GRAPH_TITLE]))),
    ):
        for title in getattr(config.view, setting):
            if key_of(title) not in keys:
                raise config.refusal(
                    f"view.{setting}", f"no column {title!r}; {suggestion(title, keys)}"
                )
