"""A limit, and the readings behind it, in plain words."""

from accmon.model.text import clean

# What a job does, as in "train.py: waiting for its data", and the same for a table's cell.
_WORDS = {
    "compute": ("keeping the arithmetic units busy", "compute"),
    "memory_bandwidth": ("keeping the device's memory busy", "memory bandwidth"),
    "precision": ("busy with FP32 arithmetic, while the tensor cores rest", "FP32"),
    "small_kernels": ("reading as busy, yet filling little of the chip", "small kernels"),
    "transfer": ("waiting for copies between host and device", "copies"),
    "input": ("waiting for its data", "its data"),
    "cpu": ("waiting for the CPU", "CPU"),
    "requests": ("waiting for requests", "few requests"),
    "waiting": ("waiting for another rank, a lock or a peer", "waiting"),
    "clocks": ("slowed by low clocks", "low clocks"),
    "idle": ("doing nothing", "idle"),
    "unknown": ("limited by something that the readings do not show", "cannot tell"),
}
# With these, nothing is wrong with the job.
HEALTHY_LIMITS = frozenset({"compute", "memory_bandwidth", "requests"})


def in_words(limit: str) -> str:
    return _WORDS[limit][0] if limit in _WORDS else in_brief(limit)


def in_brief(limit: str) -> str:
    """A newer accmon may send a kind that this one does not know."""
    return _WORDS[limit][1] if limit in _WORDS else clean(limit).replace("_", " ")
