"""Chooses devices for `free`, `run --gpus` and the Python API, and waits for them."""
