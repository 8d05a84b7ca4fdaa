"""A terminal monitor for NVIDIA GPUs and Google TPUs. No Python name in here is public."""

__version__ = "0.1.0"
