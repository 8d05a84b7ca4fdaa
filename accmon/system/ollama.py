"""The names of the model that an Ollama runner has loaded. Its command gives only a hash."""

import os
import re
from itertools import islice

from accmon import system
from accmon.system.files import read_text

_BLOB = r"(?P<store>.+)[/\\]blobs[/\\]sha256-(?P<hash>[0-9a-f]{64})"
_MOST_MANIFESTS = 2000
_DEFAULT_PREFIX = r"^registry\.ollama\.ai/(library/)?"


def hash_of(model: str) -> str | None:
    """None unless `model` is the path of a file in Ollama's store."""
    blob = re.fullmatch(_BLOB, model)
    return blob["hash"] if blob else None


def names_of(model: str, pid: int) -> list[str]:
    """As `ollama list` has them, the oldest first, since the rest were made from that one.

    Empty where this user may not read the store. It blocks while that file system does.
    """
    if not (blob := re.fullmatch(_BLOB, model)):
        return []
    # A container has files of its own, but the root of another user's process is closed to us.
    for root in dict.fromkeys((system.root_of(pid), "")):
        if names := _names_in(os.path.join(root + blob["store"], "manifests"), blob["hash"]):
            return names
    return []


def _names_in(manifests: str, hash: str) -> list[str]:
    from glob import iglob

    found = []
    for path in islice(iglob("*/*/*/*", root_dir=manifests), _MOST_MANIFESTS):
        file = os.path.join(manifests, path)
        if hash in (read_text(file) or ""):
            model, _, tag = path.replace(os.sep, "/").rpartition("/")
            found.append((os.path.getmtime(file), f"{re.sub(_DEFAULT_PREFIX, '', model)}:{tag}"))
    return [name for _, name in sorted(found)]
