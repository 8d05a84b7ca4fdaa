"""The little of CUDA's driver API that a load needs. The driver compiles the kernel itself."""

import ctypes
import uuid
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

# Each thread multiplies until the GPU's timer has advanced by `nanoseconds`, and then writes the
# time that passed. The count of rounds is bounded too, so a stuck timer cannot hang the GPU.
# PTX 6.0 is CUDA 9's: every driver from 450 on compiles it, for any GPU that it supports.
PTX = b"""
.version 6.0
.target sm_30
.address_size 64

.visible .entry spin(.param .u64 result, .param .u64 nanoseconds)
{
    .reg .pred %more;
    .reg .f32 %value;
    .reg .u64 %address, %wanted, %start, %now, %passed, %rounds;

    ld.param.u64 %address, [result];
    cvta.to.global.u64 %address, %address;
    ld.param.u64 %wanted, [nanoseconds];
    shr.u64 %rounds, %wanted, 2;
    mov.u64 %start, %globaltimer;
    cvt.rn.f32.u64 %value, %start;
AGAIN:
    fma.rn.f32 %value, %value, 0f3F7FFF00, 0f3F800000;
    fma.rn.f32 %value, %value, 0f3F7FFF00, 0f3F800000;
    fma.rn.f32 %value, %value, 0f3F7FFF00, 0f3F800000;
    fma.rn.f32 %value, %value, 0f3F7FFF00, 0f3F800000;
    mov.u64 %now, %globaltimer;
    sub.u64 %passed, %now, %start;
    sub.u64 %rounds, %rounds, 1;
    setp.lt.u64 %more, %passed, %wanted;
    setp.gt.and.s64 %more, %rounds, 0, %more;
    @%more bra AGAIN;
    st.global.u64 [%address], %passed;
    st.global.f32 [%address+8], %value;
    ret;
}
"""

BUFFER_BYTES = 64 << 20
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_INTEGRATED = 18
_THREADS_PER_BLOCK = 128

# The exported names, which for some calls are not those that C source uses. CUdevice is an int,
# CUdeviceptr has 64 bits, and contexts, modules, functions and streams are pointers.
SIGNATURES: dict[str, list[type]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    # Not _v2: driver 450 lacks it, and under MIG it names the instance and not the GPU.
    "cuDeviceGetUuid": [c_void_p, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuDevicePrimaryCtxRelease_v2": [c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemAllocHost_v2": [POINTER(c_void_p), c_size_t],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
}


class CudaError(Exception):
    """A call failed. The message names the call and the error."""


class Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
            for name, argument_types in SIGNATURES.items():
                getattr(self._library, name).argtypes = argument_types
        except (OSError, AttributeError) as error:
            raise CudaError(str(error)) from error

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            error_name = c_char_p()
            self._library.cuGetErrorName(code, byref(error_name))
            raise CudaError(f"{name} returned {code} ({(error_name.value or b'?').decode()})")

    def devices(self) -> dict[str, int]:
        """The GPUs that this process may use, by UUID: CUDA's order need not be NVML's."""
        self.call("cuInit", 0)
        count = c_int()
        self.call("cuDeviceGetCount", byref(count))
        found = {}
        for ordinal in range(count.value):
            device, identity = c_int(), ctypes.create_string_buffer(16)
            self.call("cuDeviceGet", byref(device), ordinal)
            self.call("cuDeviceGetUuid", identity, device)
            found[f"GPU-{uuid.UUID(bytes=identity.raw)}"] = device.value
        return found


class Context:
    """An open GPU, with one buffer on it."""

    def __init__(self, cuda: Cuda, gpu_uuid: str) -> None:
        devices = cuda.devices()
        if gpu_uuid not in devices:
            raise CudaError(f"CUDA does not offer {gpu_uuid}; see CUDA_VISIBLE_DEVICES")
        self._call, self._device = cuda.call, devices[gpu_uuid]
        self._buffer, self._host_buffer, self._kernel = c_uint64(), c_void_p(), c_void_p()
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemAlloc_v2", byref(self._buffer), BUFFER_BYTES)

    def attribute(self, number: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), number, self._device)
        return value.value

    def prepare_kernel(self) -> None:
        module = c_void_p()
        self._call("cuModuleLoadData", byref(module), PTX)
        self._call("cuModuleGetFunction", byref(self._kernel), module, b"spin")

    def spin(self, seconds: float, blocks: int) -> None:
        """Run the kernel for so long, and wait for its end."""
        nanoseconds = c_uint64(round(seconds * 1e9))
        addresses = ctypes.addressof(self._buffer), ctypes.addressof(nanoseconds)
        grid, block = (blocks, 1, 1), (_THREADS_PER_BLOCK, 1, 1)
        parameters = (c_void_p * 2)(*addresses)
        self._call("cuLaunchKernel", self._kernel, *grid, *block, 0, None, parameters, None)
        self._call("cuCtxSynchronize")

    def last_kernel_seconds(self) -> float:
        """How long the last kernel ran, by the GPU's own timer."""
        nanoseconds = c_uint64()
        self._call("cuMemcpyDtoH_v2", byref(nanoseconds), self._buffer, ctypes.sizeof(nanoseconds))
        return nanoseconds.value / 1e9

    def prepare_copies(self) -> None:
        # From pinned memory a copy runs at the link's speed, and has ended when the call returns.
        self._call("cuMemAllocHost_v2", byref(self._host_buffer), BUFFER_BYTES)

    def copy_in(self) -> None:
        self._call("cuMemcpyHtoD_v2", self._buffer, self._host_buffer, BUFFER_BYTES)

    def copy_out(self) -> None:
        self._call("cuMemcpyDtoH_v2", self._host_buffer, self._buffer, BUFFER_BYTES)

    def close(self) -> None:
        self._call("cuDevicePrimaryCtxRelease_v2", self._device)
