/* Just enough of libcuda.so for the BOINC client to find two GPUs. CUDA's device 0 is the
 * stand-in NVML's device 1, as where the second card is the faster. */
#include <stddef.h>
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *out) { *out = 12040; return 0; }
int cuDeviceGetCount(int *out) { *out = 2; return 0; }
int cuDeviceGet(int *out, int ordinal) { *out = ordinal; return 0; }
int cuDeviceGetName(char *out, int size, int device) { strncpy(out, "Stand-in GPU", size); return 0; }
int cuDeviceTotalMem(size_t *out, int device) { *out = 4000UL << 20; return 0; }
int cuDeviceComputeCapability(int *major, int *minor, int device) { *major = 8; *minor = 0; return 0; }
int cuCtxCreate(void **out, unsigned flags, int device) { *out = out; return 0; }
int cuCtxDestroy(void *context) { return 0; }
int cuMemAlloc(void *out, size_t size) { return 0; }
int cuMemFree(size_t pointer) { return 0; }
int cuMemGetInfo(size_t *available, size_t *total) { *available = *total = 4000UL << 20; return 0; }

int cuDeviceGetAttribute(int *out, int attribute, int device) {
    enum { PCI_BUS = 33, PCI_DEVICE = 34, PCI_DOMAIN = 50 };
    *out = attribute == PCI_BUS ? 0x30 - device : attribute == PCI_DEVICE || attribute == PCI_DOMAIN ? 0 : 1024;
    return 0;
}
