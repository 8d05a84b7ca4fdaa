"""Reads NVIDIA GPUs through NVML. Only the collector's process imports this."""
