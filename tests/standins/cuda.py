"""Builds the stand-ins for libcuda.so.1, against NVIDIA's own header."""

from functools import cache
from importlib.metadata import files

from tests.standins.nvml import compile_library


@cache
def cuda_header():
    return next(each for each in files("nvidia-cuda-runtime") if each.name == "cuda.h").locate()


def build_libcuda(*flags):
    """The folder of the one that only starts. cuda_start.c describes its keys and flags."""
    return compile_library("cuda_start.c", "libcuda.so.1", f"-I{cuda_header().parent}", *flags)
