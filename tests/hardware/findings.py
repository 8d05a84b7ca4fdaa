"""What a check concludes."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "fail", "skip"]


class Skip(Exception):
    """The rest of a check cannot be judged on this machine. The message says why."""


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    text: str
    # If so, the finding becomes a skip where someone else turns out to have used the GPU.
    needs_gpu_alone: bool = False


def judged(name: str, is_right: bool, text: str, *, needs_gpu_alone: bool = False) -> Finding:
    return Finding(name, "pass" if is_right else "fail", text, needs_gpu_alone)


def skipped(name: str, reason: str) -> Finding:
    return Finding(name, "skip", reason)


def in_range(
    name: str, value: float | None, low: float, high: float, *, needs_gpu_alone: bool = True
) -> Finding:
    """Pass if accmon's figure is known and lies between the bounds."""
    shown = "unknown" if value is None else f"{value:.4g}"
    is_right = value is not None and low <= value <= high
    text = f"{shown}, expected {low:.4g} to {high:.4g}"
    return judged(name, is_right, text, needs_gpu_alone=needs_gpu_alone)
