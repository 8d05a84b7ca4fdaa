"""The rule's answer with its evidence, under the usual keys and in words."""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from accmon.accounts.findings.rule_input import CHIP_KEYS
from accmon.accounts.limit.host import Workers, workers_of
from accmon.accounts.limit.readings import Diagnosis, HostReadings, ServerReadings
from accmon.accounts.limit.rule import judge
from accmon.accounts.limit.server_line import server_line
from accmon.accounts.limit.use import JobUse, mean, names
from accmon.formatting import units
from accmon.formatting.words import plural
from accmon.model.snapshot import Snapshot
from accmon.model.text import clean

_NEIGHBOURS_NAMED = 3
# Smaller figures are not shown.
_NOTABLE_PERCENT = 10
_NOTABLE_BYTES_PER_SECOND = 256 << 20


def diagnose(
    use: JobUse, snapshot: Snapshot, host: HostReadings | None, server: ServerReadings | None
) -> Diagnosis:
    neighbours = _neighbours(use, snapshot)
    found = judge(replace(use, neighbours=neighbours or use.neighbours), host, server)
    host = host or HostReadings()
    workers = workers_of(use, host)
    evidence = _evidence(use, host, workers) | (asdict(server) if server else {})
    known = {key: round(value, 1) for key, value in evidence.items() if value is not None}
    shared = [each for each in use.devices if not each.place.alone]
    facts = (
        (clean(use.devices[0].place.device.kind.upper()), _device_text(use, known)),
        ("Shared", neighbours and f"{names(shared)} with {neighbours}"),
        ("CPU", _cpu_text(known, host, workers)),
        ("Server", server_line(server) if server else ""),
    )
    return replace(found, evidence=known, facts=tuple(each for each in facts if each[1]))


def _neighbours(use: JobUse, snapshot: Snapshot) -> str:
    """The other jobs on its devices, the busiest first. An idle desktop is left out."""
    ids = {each.place.device.id for each in use.devices if not each.place.alone}
    titles = {job.id: job.name for job in snapshot.jobs}
    rows = [
        row
        for row in snapshot.processes
        if row.device in ids
        and row.job != use.job.id
        and (row.type == "C" or (row.utilization_percent or 0) >= _NOTABLE_PERCENT)
    ]
    rows.sort(key=lambda row: -(row.utilization_percent or 0))
    found = list(
        dict.fromkeys(
            titles.get(row.job or "", f"pid {row.pid}") + (f" ({row.user})" if row.user else "")
            for row in rows
        )
    )
    more = len(found) - _NEIGHBOURS_NAMED
    return clean(", ".join(found[:_NEIGHBOURS_NAMED])) + (f" and {more} more" if more > 0 else "")


def _evidence(use: JobUse, host: HostReadings, workers: Workers | None) -> dict[str, float | None]:
    devices = [each.place.device for each in use.devices]
    clocked = [each.stats.megahertz for each in use.devices if each.stats.clock_samples]
    figures = {"utilization_percent": use.percent if use.is_measured else None}
    figures |= {key: use.reading(key) for key in CHIP_KEYS}
    return figures | {
        "power_limit_watts": _mean_known(each.power_limit_watts for each in devices),
        "sm_clock_hertz": min(clocked) * 1e6 if clocked else None,
        "sm_clock_max_hertz": _mean_known(each.sm_clock_max_hertz for each in devices),
        "cpu_percent": use.cpu_percent,
        "loader_workers": workers and workers.number,
        "loader_cpu_percent": workers and workers.cpu_percent,
        "loader_queue_percent": workers and workers.queue_percent,
        "cpu_throttled_percent": host.throttled_percent,
        "free_cores": host.free_cores,
        "read_bytes_per_second": host.read_bytes_per_second,
        "write_bytes_per_second": host.write_bytes_per_second,
    }


def _mean_known(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return mean(known) if known else None


def _device_text(use: JobUse, known: dict[str, float]) -> str:
    def told(words: str, key: str, least: float = 0) -> list[str]:
        value = known.get(key, -1)
        return [words.format(units.by_key(key)(value))] if value >= least else []

    parts = told("tensor cores {}", "tensor_activity_percent")
    parts += told("FP32 {}", "fp32_activity_percent", _NOTABLE_PERCENT)
    parts += told("FP64 {}", "fp64_activity_percent", _NOTABLE_PERCENT)
    parts += told("SMs {}", "sm_activity_percent")
    parts += told("memory bandwidth {}", "dram_activity_percent") or told(
        "memory traffic {}", "memory_bandwidth_percent"
    )
    if (power := use.power_percent) is not None and "sm_activity_percent" not in known:
        parts.append(f"{units.percent(power)} of its power limit")
    parts += told("PCIe in {}", "pcie_rx_bytes_per_second", _NOTABLE_BYTES_PER_SECOND)
    parts += told("PCIe out {}", "pcie_tx_bytes_per_second", _NOTABLE_BYTES_PER_SECOND)
    works = f"works {use.percent_in_words}" if use.is_measured else ""
    return "; ".join(filter(None, (works, ", ".join(parts))))


def _cpu_text(known: dict[str, float], host: HostReadings, workers: Workers | None) -> str:
    threads = host.main_threads
    if workers:
        counted = {1: "its loader worker is", 2: "both loader workers are"}
        who = counted.get(workers.number, f"{workers.number} loader workers are")
        cpu, queue, disk = workers[1:]
    elif threads:
        who = "its main thread is" if len(threads) == 1 else "its main threads are"
        cpu = mean(each.cpu_percent for each in threads)
        queue = mean(each.queue_percent or 0 for each in threads)
        disk = mean(each.disk_percent or 0 for each in threads)
    elif "cpu_percent" in known:
        who, cpu, queue, disk = "its busiest process is", known["cpu_percent"], 0, 0
    else:
        return ""
    parts = [f"{who} at {units.percent(cpu)} of a core"]
    for share, what in ((queue, "waiting for a core"), (disk, "waiting for storage")):
        if share >= _NOTABLE_PERCENT:
            parts.append(f"{what} {units.percent(share)} of the time")
    if (host.throttled_percent or 0) >= _NOTABLE_PERCENT:
        parts.append(
            f"and held by its CPU limit {units.percent(host.throttled_percent)} of the time"
        )
    elif host.free_cores is not None:
        free = int(host.free_cores + 0.1)
        verb = "are" if free > 1 else "is"
        parts.append(f"and {plural(free, 'core') if free else 'no core'} {verb} free")
    return ", ".join(parts)
