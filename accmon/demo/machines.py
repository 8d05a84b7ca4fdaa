"""The simulated machines, and what runs on each."""

import math

from accmon.demo import simulation
from accmon.demo.simulation import (
    DECODING,
    IN_FP32,
    TINY,
    DemoJob,
    Family,
    Machine,
    Model,
    Utilization,
)
from accmon.model.snapshot import Backend, Job, Loader

HOUR = 3600

_NVIDIA, _AMD = Backend("nvidia", "ok", None, "570.133.20", "12.8"), Backend("amd", "ok")
_GPUS = Family("gpu", _NVIDIA, simulation.nvidia_readings, True)
_TPUS = Family("tpu", Backend("tpu", "ok"), simulation.tpu_readings, False)
_RADEONS = Family("gpu", _AMD, simulation.radeon_readings, True, "amd", no_share="rocm")
_INSTINCTS = _RADEONS._replace(add_readings=simulation.instinct_readings)
_APUS = _RADEONS._replace(add_readings=simulation.apu_readings)
_ARCS = Family("gpu", Backend("intel", "ok"), simulation.arc_readings, True, "intel")

A100 = Model(_GPUS, "NVIDIA A100-SXM4-40GB", 40, 58, 400, 1410, "8.0")
H100 = Model(_GPUS, "NVIDIA H100 80GB HBM3", 79.6, 72, 700, 1980, "9.0", has_gpm=True)
RTX_4090 = Model(_GPUS, "NVIDIA GeForce RTX 4090", 24, 21, 450, 2730, "8.9", has_fan=True)
RTX_3080 = Model(_GPUS, "NVIDIA GeForce RTX 3080 Ti", 12, 24, 350, 1905, "8.6", has_fan=True)
V6E = Model(_TPUS, "TPU v6e", 31.25)
MI300X = Model(_INSTINCTS, "AMD Instinct MI300X", 192, 135, 750, 2100, "gfx942")
RX_7900 = Model(_RADEONS, "AMD Radeon RX 7900 XTX", 24, 14, 339, 2526, "gfx1100", has_fan=True)
APU = Model(_APUS, "AMD Radeon 780M", 16.5, 9, 54, 2800, "gfx1103")
ARC = Model(_ARCS, "Intel Arc B580", 12, 16, 190, 2850, has_fan=True)


def _training(period: float, phase: float = 14) -> Utilization:
    """Flat out, but for a checkpoint now and then."""
    return lambda t, noise: 6 + 20 * noise if (t + phase) % period < 4 else 89 + 12 * noise


def _checkpoint_gib(t: float) -> float:
    """While `_training(41)` pauses."""
    return 1.2 if (t + 14) % 41 < 4 else 0


def _runaway_gib(t: float) -> float:
    """It fills a card of 80 GiB in its last 20 seconds."""
    return min(max(73.2 + 3.7 * (t + 39), 0), 73.2)


def _varying(t: float, noise: float) -> float:
    return 42 + 26 * math.sin(t / 7) + 10 * math.sin(t / 2.3) + 14 * noise


def _answering(t: float, noise: float) -> float:
    """A server that rests between bursts of requests."""
    return _varying(t, noise) if (t + 3) % 15 < 9 else 0


def _starved(t: float, noise: float) -> float:
    return 74 + 16 * noise if t % 9 < 3 else 2 * noise


def _steady(t: float, noise: float) -> float:
    return 99 + 4 * noise


def _hovering(t: float, noise: float) -> float:
    return 1 + 30 * noise


def _idle(t: float, noise: float) -> float:
    return 0


def _slurm(number: int, user: str, name: str | None = None) -> Job:
    return Job(f"slurm:{number}", "slurm", str(number), application=name, user=user)


def _tree(name: str, user: str) -> Job:
    return Job(f"process:{name}", "process", name, user=user)


def _task(name: str, project: str, application: str) -> Job:
    return Job(f"boinc:{name}", "boinc", name, project, application, "boinc")


_INFERENCE = Job("container:5eedc0ffee00", "container", "chat-api", user="svc", server="vllm")
_NOTEBOOK = _tree("ipykernel_launcher", "ml03")
_KERNEL = "python -m ipykernel_launcher -f kernel-7c1e.json"

_SERVER = Machine(
    "node7",
    H100,
    8,
    512,
    (
        DemoJob(
            _slurm(4242, "ml01", "llm-13b"),
            "python train.py --config 13b.yaml",
            (0, 1),
            72.4,
            _training(41),
            3.2 * HOUR,
            extra_gib=_checkpoint_gib,
        ),
        DemoJob(
            _INFERENCE,
            "vllm serve /models/chat-8b --port 8000",
            (4,),
            71.1,
            _answering,
            52 * HOUR,
            kernels=DECODING,
        ),
        DemoJob(
            _slurm(4257, "ml02", "finetune"),
            "python finetune.py --workers 2",
            (5,),
            11.7,
            _starved,
            0.4 * HOUR,
            loader=Loader(2, 99, 0),
        ),
        DemoJob(_NOTEBOOK, _KERNEL, (6,), 12.9, _idle, 19 * HOUR),
        DemoJob(
            _slurm(4251, "ml02", "eval"),
            "python eval.py",
            (7,),
            6.2,
            _training(23),
            1000,
            ends=-38,
            extra_gib=_runaway_gib,
        ),
        DemoJob(
            _tree("rollout.py", "ml04"),
            "python rollout.py --envs 1",
            (2,),
            2.3,
            _steady,
            2.6 * HOUR,
            kernels=TINY,
        ),
        DemoJob(
            _slurm(4255, "ml03", "segment"),
            "python segment.py",
            (3,),
            41.8,
            _steady,
            1.1 * HOUR,
            kernels=IN_FP32,
            loader=Loader(8, 35, 0),
        ),
    ),
)
_WORKSTATION = Machine(
    "desk",
    RTX_4090,
    1,
    64,
    (
        DemoJob(
            _tree("train.py", "ml01"),
            "python train.py --epochs 90",
            (0,),
            15.5,
            _varying,
            1.4 * HOUR,
            leak_gib=1.5,
        ),
        DemoJob(
            _tree("Xorg", "root"), "/usr/lib/xorg/Xorg vt2", (0,), 0.4, _idle, 30 * HOUR, type="G"
        ),
    ),
)
_TPU = Machine(
    "tpu-vm-0",
    V6E,
    4,
    708,
    (
        DemoJob(
            _tree("pretrain.py", "ml01"),
            "python pretrain.py --steps 80000",
            (0, 1, 2, 3),
            26.8,
            _training(37),
            5.5 * HOUR,
        ),
    ),
)
_VOLUNTEER = Machine(
    "den",
    RTX_3080,
    2,
    32,
    (
        DemoJob(
            _task("e1a7-python-0-1", "GPUGRID", "Python apps"),
            "./gpugridpy/bin/python run.py",
            (0,),
            7.8,
            _hovering,
            2.1 * HOUR,
            type="C+G",
            length=9 * HOUR,
        ),
        DemoJob(
            _task("e1a9-python-0-1", "GPUGRID", "Python apps"),
            "",
            (),
            0,
            _idle,
            960,
            length=8 * HOUR,
            given=1,
        ),
        DemoJob(
            _task("e0c2-python-0-2", "GPUGRID", "Python apps"),
            "",
            (),
            0,
            _idle,
            1.5 * HOUR,
            ends=-100,
            length=1.5 * HOUR - 100,
            given=1,
        ),
        DemoJob(
            _task("h1_0412.80_O3", "Einstein@Home", "Gravitational waves"),
            "../../projects/einstein/search",
            (1,),
            1.9,
            _training(29),
            900,
            length=2400,
            given=1,
        ),
        DemoJob(
            _tree("Xorg", "root"), "/usr/lib/xorg/Xorg vt2", (0,), 0.3, _idle, 71 * HOUR, type="G"
        ),
    ),
)
_MIXED = Machine(
    "attic",
    RTX_3080,
    4,
    32,
    (
        DemoJob(_tree("train.py", "ml01"), "python train.py", (0,), 9.2, _training(31), 0.7 * HOUR),
        DemoJob(
            _task("h1_0533.20_O3", "Einstein@Home", "Gravitational waves"),
            "../../projects/einstein/search",
            (1,),
            4,
            _training(29),
            1100,
            length=2400,
            given=1,
        ),
        DemoJob(
            _task("genefer18_4127", "PrimeGrid", "Genefer 18"),
            "../../projects/primegrid/genefer",
            (2,),
            0.6,
            _varying,
            950,
            length=3000,
            given=2,
        ),
        DemoJob(_tree("sway", "ml01"), "sway", (3,), 0.9, _hovering, 9 * HOUR, type="G"),
    ),
    others=(RX_7900, ARC, APU),
)
_MI300 = Machine(
    "node12",
    MI300X,
    8,
    2048,
    (
        DemoJob(
            _slurm(4310, "ml01", "llm-70b"),
            "python train.py --config 70b.yaml",
            (0, 1, 2, 3),
            171.5,
            _training(47),
            6.3 * HOUR,
        ),
        DemoJob(
            _INFERENCE,
            "vllm serve /models/chat-70b",
            (4,),
            158,
            _steady,
            20 * HOUR,
            kernels=DECODING,
        ),
        DemoJob(_NOTEBOOK, _KERNEL, (5,), 31, _idle, 7 * HOUR),
    ),
    split=(7,),
)
_LAB = (
    _SERVER,
    Machine(
        "node8",
        A100,
        8,
        512,
        (
            DemoJob(
                _slurm(4260, "ml04", "sweep"),
                "python sweep.py",
                (0, 1),
                21.5,
                _varying,
                HOUR,
                unused=(1,),
            ),
        ),
    ),
    Machine(
        "node9",
        H100,
        8,
        2048,
        (
            DemoJob(
                _slurm(4233, "ml01", "llm-70b"),
                "python train.py --config 70b.yaml",
                tuple(range(8)),
                74.2,
                _training(53, 20),
                31 * HOUR,
            ),
        ),
    ),
    Machine("node10", A100, 4, 256, ()),
    _WORKSTATION,
    _TPU,
)

MACHINES = {
    "server": (_SERVER,),
    "workstation": (_WORKSTATION,),
    "tpu": (_TPU,),
    "volunteer": (_VOLUNTEER,),
    "mixed": (_MIXED,),
    "mi300": (_MI300,),
    "lab": _LAB,
}
