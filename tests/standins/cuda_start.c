/* A stand-in libcuda.so.1 that can start and list devices, and can make no context.
 *
 * It has the GPUs of the stand-in NVML's script, $FAKE_NVML, and reads these keys too:
 *
 *   cuda.init 999 | hang | segv   what cuInit does, if CUDA_VISIBLE_DEVICES leaves it a device
 *   cuda.order 1 0                the GPUs that it offers, the fastest first
 *   cuda.makes PATH               cuInit creates this file, as the real one does device nodes
 *
 * -DSTUB is the toolkit's stub. -DCOMPAT is cuda-compat's library, which refuses a GeForce.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <ctype.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef _WIN32
#include "mingw.h"
#endif

#define MAX_GPUS 64
#define NEED(condition, error) if (!(condition)) return CUDA_ERROR_##error

static int initialised, count, visible[MAX_GPUS];

/* The value of a key such as "%d.uuid", or "". It lasts until the next call. */
static const char *get(const char *pattern, int gpu) {
    static char line[4096];
    char key[64];
    int length = snprintf(key, sizeof key, pattern, gpu), found = 0;
    FILE *script = fopen(getenv("FAKE_NVML"), "r");
    while (!found && fgets(line, sizeof line, script))
        found = !strncmp(line, key, length) && line[length] == ' ';
    fclose(script);
    line[strcspn(line, "\n")] = 0;
    return found ? line + length + 1 : "";
}

static int has_mig(int gpu) { return atoi(get("%d.mig", gpu)); }
static const char *uuid_of(int gpu) { return get(has_mig(gpu) ? "%d/0.uuid" : "%d.uuid", gpu); }

static int list_all(int *all) {
    int total = 0, used;
    for (const char *order = get("cuda.order", 0); sscanf(order, "%d%n", &all[total], &used) == 1; order += used)
        total++;
    if (total) return total;
    for (int gpu = 0; gpu < atoi(get("count", 0)); gpu++)
        if (*uuid_of(gpu)) all[total++] = gpu;
    return total;
}

static CUresult choose_devices(void) {
    int all[MAX_GPUS], total = list_all(all);
    char *rest = getenv("CUDA_VISIBLE_DEVICES"), *entry;
    if (!rest) memcpy(visible, all, sizeof all), count = total;
    for (rest = rest ? strdup(rest) : NULL; (entry = strsep(&rest, ",")) && *entry;) {
        int position = isdigit(*entry) ? atoi(entry) : 0;
        while (!isdigit(*entry) && position < total && strncmp(uuid_of(all[position]), entry, strlen(entry)))
            position++;
        if (position >= total) break;
        for (int each = 0; each < count; each++) NEED(visible[each] != all[position], INVALID_DEVICE);
        visible[count++] = all[position];
    }
    NEED(count, NO_DEVICE);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
#ifdef STUB
    return CUDA_ERROR_STUB_LIBRARY;
#endif
#ifdef COMPAT
    NEED(!strstr(get("%d.name", 0), "GeForce"), COMPAT_NOT_SUPPORTED_ON_DEVICE);
#endif
    NEED(!flags, INVALID_VALUE);
    if (*get("cuda.makes", 0)) close(creat(get("cuda.makes", 0), 0666));
    CUresult result = choose_devices();
    if (result) return result;
    const char *fault = get("cuda.init", 0);
    if (!strcmp(fault, "segv")) *(volatile int *)NULL = 0;
    while (!strcmp(fault, "hang")) pause();
    initialised = !atoi(fault);
    return atoi(fault);
}

CUresult cuGetErrorName(CUresult error, const char **out) {
#ifdef STUB
    return CUDA_ERROR_STUB_LIBRARY;
#endif
    *out = error == CUDA_ERROR_UNKNOWN ? "CUDA_ERROR_UNKNOWN" : "CUDA_ERROR_OF_THE_STAND_IN";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *out) {
    NEED(initialised, NOT_INITIALIZED);
    *out = count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *out, int ordinal) {
    NEED(initialised, NOT_INITIALIZED);
    NEED(0 <= ordinal && ordinal < count, INVALID_DEVICE);
    *out = ordinal;
    return CUDA_SUCCESS;
}

/* The header makes this cuDeviceGetUuid_v2. */
CUresult cuDeviceGetUuid(CUuuid *out, CUdevice device) {
    NEED(initialised, NOT_INITIALIZED);
    const char *text = uuid_of(visible[device]) + strlen("GPU-");
    for (int byte = 0; byte < 16; byte++, text += 2) {
        if (*text == '-') text++;
        NEED(sscanf(text, "%2hhx", &out->bytes[byte]) == 1, INVALID_VALUE);
    }
    return CUDA_SUCCESS;
}

/* CUDA's domain has four digits, and NVML's eight. */
CUresult cuDeviceGetPCIBusId(char *out, int size, CUdevice device) {
    NEED(initialised, NOT_INITIALIZED);
    snprintf(out, size, "%s", get("%d.bus", visible[device]) + 4);
    return CUDA_SUCCESS;
}
