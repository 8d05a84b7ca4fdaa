"""Reads the lines of a recording's tail that give a snapshot as its changes from the one before.

docs/recording-format.md describes them. The recorder itself writes whole snapshots.
"""

from accmon.model.wire import JsonObject


def applied(before: JsonObject, changes: JsonObject) -> JsonObject:
    after = dict(before)
    for key, value in changes.items():
        if key == "host":
            after[key] = before[key] | value
        elif isinstance(value, dict) and isinstance(before.get(key), list | tuple):
            after[key] = list(before[key])
            for position, inner in value.items():
                after[key][int(position)] = before[key][int(position)] | inner
        else:
            after[key] = value
    return after
