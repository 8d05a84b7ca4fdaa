"""Checks that need only a snapshot, and so also work on another host or a recording.

A check returns None where it does not apply to the machine at all.
"""

from collections.abc import Callable

from msgspec.structs import replace

from accmon.formatting import units
from accmon.formatting.devices import named
from accmon.formatting.text import plural
from accmon.model.checks import Result, gravest
from accmon.model.metrics import explain
from accmon.model.snapshot import Backend, Device, Host, Snapshot
from accmon.vendors.nvidia import xids

_DOCKER_DEFAULT_SHM = 64 << 20
_NEARLY_FULL = 0.9
_UNDER_LOAD_PERCENT = 50
_NOTEWORTHY_UNOWNED_BYTES = 1 << 30
_DANGEROUS_SLOWDOWNS = {"thermal limit", "hardware thermal slowdown", "hardware slowdown"}


def backend(snapshot: Snapshot, name: str) -> Backend | None:
    everything = (*snapshot.backends, *snapshot.job_sources)
    return next((each for each in everything if each.name == name), None)


def _over_gpus(
    snapshot: Snapshot, key: str, what: str, judge: Callable[[Device], Result | None], fine: str
) -> Result | None:
    """Judges each GPU that reports `key`. "{}" in a summary stands for the GPUs concerned."""
    if not (all_gpus := snapshot.gpus):
        return None
    readable = [gpu for gpu in all_gpus if getattr(gpu, key) is not None]
    if not readable:
        return Result(
            "skip", f"{what} could not be checked: {explain(all_gpus[0].missing.get(key))}."
        )
    verdicts: dict[Result, list[Device]] = {}
    for gpu in readable:
        verdicts.setdefault(judge(gpu) or Result("pass", fine), []).append(gpu)
    return gravest(
        [replace(r, summary=r.summary.replace("{}", named(d))) for r, d in verdicts.items()]
    )


def _split(detail: str) -> tuple[str, str | None]:
    """A backend's detail gives the cause in its first sentence, and then the fix."""
    cause, _, fix = detail.partition(". ")
    return cause[:1].upper() + cause[1:].rstrip(".") + ".", fix or None


def _unread_host(host: Host) -> Result:
    if host.state == "starting":
        return Result(
            "skip",
            "The driver did not start in time, so no device was checked. It may be hung, or only "
            "slow: with several cards and no persistence mode, it can take 30 s.",
            "`accmon --once` waits long enough to tell. Persistence mode makes it start at once.",
        )
    if host.state == "unreachable":
        summary = f"The host cannot be reached, so its driver was not checked: {host.detail}"
        return Result("fail", summary, f"See whether `ssh {host.name} accmon --once` works.")
    fix = "If it recurs, read the kernel log, and install accmon afresh."
    return Result("fail", f"Nothing could be read. {host.detail}", fix)


def driver(snapshot: Snapshot) -> Result:
    if snapshot.host.state != "ok":
        return _unread_host(snapshot.host)
    for each in snapshot.backends:
        if each.state == "failed":
            cause, fix = _split(each.detail or f"The {each.name} backend failed")
            return Result("fail", f"{cause} No job can use its devices until that is mended.", fix)
    nvidia = backend(snapshot, "nvidia")
    if nvidia and nvidia.driver_version:
        cuda = nvidia.cuda_version or "of an unknown version"
        return Result("pass", f"NVIDIA driver {nvidia.driver_version} is loaded, with CUDA {cuda}.")
    if snapshot.gpus:
        return Result("skip", "The NVIDIA driver was not asked, because that would wake the GPU.")
    if snapshot.devices:
        return Result("pass", "TPUs need no driver check here, and there is no NVIDIA GPU.")
    cause, fix = _split((nvidia and nvidia.detail) or "no driver")
    return Result(
        "fail",
        f"No accelerator was found, so jobs will run on the CPU or fail. {cause} There is no TPU.",
        fix
        or "If this machine should have one, check that the card is seated or attached to the VM.",
    )


def devices(snapshot: Snapshot) -> Result | None:
    if not snapshot.devices:
        return None
    troubles: dict[tuple[str, str], list[Device]] = {}
    for each in snapshot.devices:
        if each.state != "ok" and each.kind == "gpu":
            troubles.setdefault((each.state, each.detail or ""), []).append(each)
    found = (snapshot.gpus, "found and answering"), (_tpus(snapshot), "found on the PCI bus")
    results = [Result("pass", f"{named(each)}: {words}.") for each, words in found if each]
    some_work = any(each.state == "ok" for each in snapshot.devices)
    for (state, detail), affected in troubles.items():
        cause, fix = _split(detail)
        if state == "asleep":
            results.append(Result("note", f"{named(affected)}: asleep, and so not checked."))
        elif state == "denied" and some_work and "Unknown Error" not in detail:
            results.append(Result("note", f"{named(affected)}: not open to this user.", fix))
        else:
            summary = f"{named(affected)}: {state}, so no job can start there. {cause}"
            results.append(Result("fail", summary, fix))
    return gravest(results)


def ecc(snapshot: Snapshot) -> Result | None:
    def judge(gpu: Device) -> Result | None:
        if not gpu.ecc_uncorrected_errors:
            return None
        return Result(
            "fail",
            f"{{}}: {plural(gpu.ecc_uncorrected_errors, 'uncorrected ECC error')} since the driver "
            "was loaded. Results from it may be wrong, and jobs may crash.",
            "End its jobs and reset the GPU, or reboot. If errors return, have it replaced.",
        )

    fine = "{}: no uncorrected ECC error."
    return _over_gpus(snapshot, "ecc_uncorrected_errors", "ECC errors", judge, fine)


def memory_repair(snapshot: Snapshot) -> Result | None:
    results = {
        "pending": Result(
            "warn",
            "{}: a remap of faulty memory is pending. Until then the fault can hit another job.",
            "End its jobs and reset the GPU, or reboot.",
        ),
        "failed": Result(
            "fail",
            "{}: a remap of faulty memory has failed, so the fault stays in use.",
            "Take the GPU out of service and ask its vendor to replace it.",
        ),
    }
    return _over_gpus(
        snapshot,
        "memory_repair",
        "Memory remapping",
        lambda gpu: results.get(gpu.memory_repair or ""),
        "{}: no remap of faulty memory is pending.",
    )


def recovery(snapshot: Snapshot) -> Result | None:
    needy = [gpu for gpu in snapshot.gpus if gpu.recovery_action not in (None, "none")]
    if not needy:
        return None
    summary = f"{named(needy)}: the driver itself says that it needs recovery, and jobs may fail."
    return Result("fail", summary, f"The driver's advice: {needy[0].recovery_action}.")


def slowdown(snapshot: Snapshot) -> Result | None:
    def judge(gpu: Device) -> Result | None:
        if "power brake" in gpu.slowdowns:
            return Result(
                "warn",
                "{}: the power brake is on, which cuts the clocks by half or more.",
                "Check the power supply and the GPU's cables, and the server's power policy.",
            )
        if _DANGEROUS_SLOWDOWNS & set(gpu.slowdowns):
            return Result(
                "warn",
                f"{{}}: slowed by its {' and '.join(gpu.slowdowns)} at "
                f"{units.celsius(gpu.temperature_celsius)}, so jobs run slower than they could.",
                "Check its fans, dust and airflow, and the room's temperature.",
            )
        return None

    fine = "{}: no thermal or power-brake slowdown."
    return _over_gpus(snapshot, "throttle_reasons", "Slowdowns", judge, fine)


def pcie(snapshot: Snapshot) -> Result | None:
    def judge(gpu: Device) -> Result | None:
        generation, best = gpu.pcie_generation or 0, gpu.pcie_generation_max or 0
        lanes, most = gpu.pcie_width or 0, gpu.pcie_width_max or 0
        link = f"PCIe gen {generation} x{lanes or '?'}, of gen {best or '?'} x{most or '?'}"
        if gpu.memory_shared:
            return Result("pass", "{}: built in, so its PCIe link does not matter.")
        if (gpu.utilization_percent or 0) < _UNDER_LOAD_PERCENT:
            # An idle link slows down to save power.
            return Result("skip", "{}: not under load, so the PCIe link's speed was not judged.")
        # Cloud hosts and many boards give a card half of its lanes by design.
        if 0 < generation < best or 0 < 2 * lanes < most:
            return Result(
                "warn",
                f"{{}}: under load at {link}. Copies to and from the host are slow.",
                "Reseat the card, avoid risers, and check the slot's lanes and BIOS setting.",
            )
        return Result("pass", f"{{}}: under load at {link}.")

    return _over_gpus(snapshot, "pcie_generation", "The PCIe link", judge, "")


def unowned_memory(snapshot: Snapshot) -> Result | None:
    def judge(gpu: Device) -> Result | None:
        if (gpu.memory_unaccounted_bytes or 0) < _NOTEWORTHY_UNOWNED_BYTES:
            return None
        return Result(
            "warn",
            f"{{}}: {units.size(gpu.memory_unaccounted_bytes)} of memory is held by no visible "
            "process, and a new job cannot have it.",
            "Its owner is in another container, or is a dead job's child. On the host, "
            "`sudo fuser -v /dev/nvidia*` names it.",
        )

    fine = "{}: visible processes account for the memory in use."
    return _over_gpus(snapshot, "memory_unaccounted_bytes", "Unowned memory", judge, fine)


def judge_xids(codes: list[int], where: str) -> Result:
    codes = list(dict.fromkeys(codes))
    faults = [code for code in codes if xids.is_machine_fault(code)]
    listed = "; ".join(f"Xid {code} ({xids.meaning(code)})" for code in (faults or codes)[:8])
    why = (
        "The GPU or its driver has failed." if faults else "A program's own bug is the usual cause."
    )
    fix = " ".join(dict.fromkeys(map(xids.advice, faults or codes)))
    return Result("warn" if faults else "note", f"{where}: {listed}. {why}", fix)


def recent_xids(snapshot: Snapshot) -> Result | None:
    results = [judge_xids([x.code for x in g.xids], g.label) for g in snapshot.gpus if g.xids]
    return gravest(results) if results else None


def judge_shm(used: int | None, total: int | None, whose: str) -> Result:
    if used is None or total is None:
        return Result("skip", f"{whose} could not be read.")
    why = 'NCCL and data loaders share data there, and die with "Bus error" or "No space left on '
    why += 'device" when it fills, however much disk is free.'
    grow = (
        "Start the container with --shm-size=8g or --ipc=host. In Kubernetes, mount an emptyDir "
        "with medium Memory at /dev/shm."
    )
    # A size of 0 is a tmpfs without a limit.
    if 0 < total <= _DOCKER_DEFAULT_SHM:
        return Result("warn", f"{whose} is only {units.size(total)}, Docker's default. {why}", grow)
    if total and used >= _NEARLY_FULL * total:
        summary = f"{whose} is nearly full: {units.used_of(used, total)}. {why}"
        return Result("warn", summary, f"Delete what dead jobs left there. {grow}")
    return Result("pass", f"{whose} has room: {units.used_of(used, total or None)} in use.")


def shm(snapshot: Snapshot) -> Result:
    return judge_shm(snapshot.host.shm_used_bytes, snapshot.host.shm_total_bytes, "/dev/shm")


def _tpus(snapshot: Snapshot) -> list[Device]:
    return [device for device in snapshot.devices if device.kind == "tpu"]


def tpu_owners(snapshot: Snapshot) -> Result | None:
    if not (chips := _tpus(snapshot)):
        return None
    holders: dict[str, list[Device]] = {}
    for chip in chips:
        pids = [str(each.pid) for each in snapshot.processes if each.device == chip.id]
        if pids or chip.hidden_processes:
            owner = f"pid {', '.join(pids[:4])}" if pids else "no owner that this user can see"
            holders.setdefault(owner, []).append(chip)
    if not holders:
        return Result("pass", f"{named(chips)}: no process is seen to hold a chip.")
    held = "; ".join(f"{named(own)}: held by {owner}" for owner, own in holders.items())
    summary = f"{held}. A chip takes one process at a time, and a second finds it busy."
    return Result("note", summary, "To start another job, end that one first.")


def tpu_metrics(snapshot: Snapshot) -> Result | None:
    states: dict[tuple[str | None, str | None], list[Device]] = {}
    for chip in _tpus(snapshot):
        states.setdefault((chip.runtime_state, chip.detail), []).append(chip)
    results = []
    for (state, detail), chips in states.items():
        cause, fix = _split(detail or "")
        if state == "serving":
            results.append(Result("pass", f"{named(chips)}: metrics are served."))
        elif state == "not_answering":
            summary = f"{named(chips)}: {detail}"
            results.append(Result("warn", summary, "See whether the job still makes progress."))
        elif state in ("no_job", "pending"):
            results.append(Result("skip", f"{named(chips)}: no job, and so no metrics to check."))
        else:
            results.append(
                Result("note", f"{named(chips)}: load and memory are unknown. {cause}", fix)
            )
    return gravest(results) if results else None


def boinc(snapshot: Snapshot) -> Result | None:
    if (client := backend(snapshot, "boinc")) is None:
        return None
    if client.state == "absent":
        return Result("skip", "No BOINC client is running, or none listens on its port.")
    if client.state == "failed":
        return Result(
            "warn",
            f"{client.detail} Its tasks may be missing or out of date.",
            "Restart the client without --no_gui_rpc, or name its port in ACCMON_BOINC_PORT.",
        )
    if client.detail:
        fix = "Change that in BOINC's computing preferences or its Activity menu."
        return Result("note", f"{client.detail}, so its GPU tasks wait.", fix)
    tasks = sum(job.kind == "boinc" for job in snapshot.jobs)
    return Result("pass", f"The BOINC client answers, and has {plural(tasks, 'GPU task')}.")
