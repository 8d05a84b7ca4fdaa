"""`accmon topo` against `nvidia-smi topo -m`."""

import re
from collections.abc import Iterator

from tests.hardware import accmon_cli
from tests.hardware.findings import Finding, Skip, judged, skipped
from tests.hardware.nvidia import smi
from tests.hardware.nvidia.rig import Rig

_AFFINITIES = {"cpu_affinity": "CPU Affinity", "numa_affinity": "NUMA Affinity"}


def parse(text: str) -> list[smi.Row]:
    """Each GPU's row, by column. Some cells end with two tabs."""
    lines = text.splitlines()
    header = next((line for line in lines if line.startswith("\tGPU")), "")
    names = [cell.strip() for cell in header.split("\t") if cell.strip()]
    rows = [line.split()[1:] for line in lines if re.match(r"GPU\d", line)]
    return [dict(zip(names, row, strict=False)) for row in rows if names]


def matrix(rig: Rig) -> Iterator[Finding]:
    reply = smi.ask("topo", "-m")
    # The header is underlined, even in a pipe.
    table = re.sub(r"\x1b\[\d*m", "", reply.output.partition("Legend")[0])
    rig.report.record("nvidia-smi topo -m", table)
    if not (rows := parse(table)):
        raise Skip(f"nvidia-smi gives no topology: {smi.complaint(reply)}")
    ours = accmon_cli.ask("topo")
    rig.report.record("accmon", ours["matrix"])
    theirs = [[cell for name, cell in row.items() if re.match(r"GPU\d", name)] for row in rows]
    if len(theirs) == len(ours["matrix"]) == 1:
        yield skipped("matrix", "there is one GPU")
    else:
        is_same = ours["matrix"] == theirs
        yield judged("matrix", is_same, f"{len(rows)} GPUs, {'the same' if is_same else 'differs'}")
    for key, name in _AFFINITIES.items():
        pairs = [
            (device[key], row[name])
            for device, row in zip(ours["devices"], rows, strict=False)
            if smi.is_answer(row.get(name, "N/A"))
        ]
        if pairs:
            shown = "; ".join(dict.fromkeys(f"accmon {a}, nvidia-smi {b}" for a, b in pairs))
            yield judged(key, all(a == b for a, b in pairs), shown)
        else:
            yield skipped(key, "nvidia-smi gives none")
