"""nvidia-smi, the reference. Only its queries are used: nothing here changes a setting."""

import re
from collections.abc import Iterable

from tests.hardware.commands import CommandError, Reply, run

Row = dict[str, str]

_CSV = "--format=csv,noheader,nounits"
_NOT_SUPPORTED = ("N/A", "[N/A]", "[Not Supported]")


def ask(*arguments: str) -> Reply:
    return run("nvidia-smi", ["nvidia-smi", *arguments])


def number(text: str | None) -> float | None:
    """None for "-", "[N/A]" and the like."""
    return float(text) if text and re.fullmatch(r"-?\d+(\.\d+)?", text) else None


def is_not_supported(text: str) -> bool:
    return text in _NOT_SUPPORTED


def is_answer(text: str) -> bool:
    """False also for an error, such as "[Insufficient Permissions]"."""
    return not text.startswith(("[", "N/A", "ERR!"))


def gpus(fields: Iterable[str]) -> dict[str, Row]:
    """Each GPU's row, by UUID. A field that this driver does not know is left out."""
    wanted = list(dict.fromkeys(["uuid", *fields]))
    while True:
        reply = ask(f"--query-gpu={','.join(wanted)}", _CSV)
        invalid = re.search(r'Field "(.+?)" is not a valid field', reply.output + reply.errors)
        if not invalid or invalid[1] not in wanted[1:]:
            break
        wanted.remove(invalid[1])
    # With one GPU lost, it fails and still gives the rows of the others.
    rows = _csv(reply.output, wanted)
    found = {row["uuid"]: row for row in rows if row["uuid"].startswith("GPU-")}
    if not found:
        raise CommandError(f"nvidia-smi lists no GPU: {complaint(reply)}")
    return found


def compute_processes(gpu_uuid: str) -> dict[int, float | None]:
    """The MiB that each pid holds. Their names are not asked for."""
    fields = ["gpu_uuid", "pid", "used_gpu_memory"]
    reply = ask(f"--query-compute-apps={','.join(fields)}", _CSV)
    if reply.status != 0:
        raise CommandError(f"nvidia-smi lists no processes: {complaint(reply)}")
    return {
        int(row["pid"]): number(row["used_gpu_memory"])
        for row in _csv(reply.output, fields)
        if row["gpu_uuid"] == gpu_uuid and row["pid"].isdigit()
    }


def monitor(tool: str, gpu_uuid: str, count: int, *options: str) -> list[Row]:
    """The rows of `pmon` or `dmon`, one a second. There are none where it is not supported."""
    return parse_table(ask(tool, "-i", gpu_uuid, "-c", str(count), *options).output)


def parse_table(text: str) -> list[Row]:
    """Columns are found by name, as they differ between drivers. `command` is dropped."""
    names: list[str] = []
    rows = []
    for line in text.splitlines():
        cells = line.lstrip("# ").split()
        if line.startswith("#"):
            names = names or [name for name in cells if name != "command"]
        elif names and len(cells) >= len(names) and cells[0].isdigit():
            rows.append(dict(zip(names, cells, strict=False)))
    return rows


def column(rows: Iterable[Row], name: str) -> list[float]:
    """The numbers in a column, without its dashes."""
    return [value for row in rows if (value := number(row.get(name))) is not None]


def complaint(reply: Reply) -> str:
    # It prints its errors on stdout.
    first_line = (reply.output + reply.errors).strip().partition("\n")[0]
    return f"exit {reply.status}, {first_line[:200] or 'no output'}"


def _csv(text: str, fields: list[str]) -> list[Row]:
    rows = ([cell.strip() for cell in line.split(",")] for line in text.splitlines())
    return [dict(zip(fields, row, strict=True)) for row in rows if len(row) == len(fields)]
