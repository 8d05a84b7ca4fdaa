"""What the checks need on an NVIDIA GPU: a load, nvidia-smi, and NVML itself."""
