"""Stores a run of similar JSON values by column, where it compresses many times better.

A packed column is a list that starts with its form:

    ["=", value]                     the same in every row
    ["{", {key: column}]             objects with the same keys
    ["[", lengths, [column, ...]]    lists; column n has the nth item of each list that has one
    ["+", [first, step, ...]]        integers, as differences
    ["*", [value, ...], [count, ...]]   anything else, as runs
"""

from collections.abc import Sequence
from itertools import accumulate, chain, groupby, repeat
from operator import sub
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, astuple


def pack(values: Sequence[Any]) -> list[object]:
    """`values` may hold records, which count as objects."""
    first = values[0]
    if values.count(first) == len(values):
        return ["=", asdict(first) if isinstance(first, Struct) else first]
    if isinstance(first, Struct):
        fields = zip(first.__struct_fields__, zip(*map(astuple, values), strict=True), strict=True)
        return ["{", {key: pack(column) for key, column in fields}]
    kinds = set(map(type, values))
    if kinds == {int}:
        return ["+", [first, *map(sub, values[1:], values)]]
    if kinds == {dict} and len(set(map(tuple, values))) == 1:
        columns = zip(first, zip(*map(dict.values, values), strict=True), strict=True)
        return ["{", {key: pack(column) for key, column in columns}]
    if kinds <= {list, tuple}:
        lengths = list(map(len, values))
        items = [[each[n] for each in values if n < len(each)] for n in range(max(lengths))]
        return ["[", pack(lengths), list(map(pack, items))]
    runs = [(value, len(list(run))) for value, run in groupby(values)]
    return ["*", [value for value, _ in runs], [count for _, count in runs]]


def unpack(column: list[Any], count: int) -> list[Any]:
    """The `count` values of a packed column. Rows share the objects that never change."""
    form, content = column[:2]
    if form == "=":
        return [content] * count
    if form == "+":
        return list(accumulate(content))
    if form == "*":
        return list(chain.from_iterable(map(repeat, content, column[2])))
    if form == "{":
        # Most keys never change, so each row starts as a copy of those.
        varying = {key: unpack(each, count) for key, each in content.items() if each[0] != "="}
        template = {key: each[1] for key, each in content.items()}
        rows = [template.copy() for _ in range(count)]
        for key, values in varying.items():
            for row, value in zip(rows, values, strict=True):
                row[key] = value
        return rows
    lengths = unpack(content, count)
    lists: list[list[object]] = [[] for _ in lengths]
    for position, items in enumerate(column[2]):
        long_enough = [
            each for each, length in zip(lists, lengths, strict=True) if position < length
        ]
        for each, item in zip(long_enough, unpack(items, len(long_enough)), strict=True):
            each.append(item)
    return lists
