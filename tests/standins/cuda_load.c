/* A stand-in libcuda.so.1 for the hardware checks' load. It is compiled against NVIDIA's cuda.h,
 * so its exported names, its signatures and its constants are the real ones.
 *
 * A kernel or a copy only takes time. A process with a context keeps a locked file in the folder
 * $FAKE_CUDA that says what it has done, and gpu_machine.py makes the other stand-ins show that.
 * CUDA's device 0 is the stand-in NVML's device 1, so a load must choose by UUID.
 *
 *   FAKE_CUDA_FAULT="cuInit 803"   that call returns this code
 *   FAKE_CUDA_FAULT="skip kernels" a launch succeeds, and nothing runs
 *   FAKE_CUDA_VISIBLE=1            only CUDA's device 0 is offered
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MULTIPROCESSORS 108
#define BYTES_PER_NANOSECOND 24
#define SHORTEST_KERNEL_NS 2000000
#define CATCH_UP_NS 100000000
#define BUFFER_ADDRESS 0x7f0000000000ULL
#define HANDLE(type, number) ((type)(0x7e0000000000ULL + number))

/* gpu_machine.py writes the last two of these, and reads the others. */
static volatile struct { uint64_t gpu, bytes, busy_ns, busy_since, blocks, copied_in, copied_out, delay_ns, bytes_shown; } *state;
static int initialised, is_current, state_file;
static uint64_t kernel_ns, result, paced_until;

static int has_fault(const char *name) {
    const char *fault = getenv("FAKE_CUDA_FAULT");
    return fault && !strncmp(fault, name, strlen(name)) && fault[strlen(name)] == ' ';
}
#define ENTER() if (has_fault(__func__)) return atoi(strchr(getenv("FAKE_CUDA_FAULT"), ' '))
#define NEED(condition, error) if (!(condition)) return CUDA_ERROR_##error
#define ENTER_INITIALISED() ENTER(); NEED(initialised, NOT_INITIALIZED)
#define ENTER_CONTEXT() ENTER_INITIALISED(); NEED(is_current, INVALID_CONTEXT)

static uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec;
}

static void sleep_until(uint64_t end) {
    struct timespec until = {end / 1000000000, end % 1000000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL)) {}
}

static int device_count(void) { return getenv("FAKE_CUDA_VISIBLE") ? 1 : 2; }

CUresult cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    ENTER();
    NEED(!flags, INVALID_VALUE);
    NEED(!visible || (*visible && *visible != '-'), NO_DEVICE);
    NEED(!visible || strcmp(visible, "0,0"), INVALID_DEVICE);
    initialised = 1;
    return CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult error, const char **out) { *out = "CUDA_ERROR_OF_THE_STAND_IN"; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *out) { ENTER_INITIALISED(); *out = device_count(); return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *out, int ordinal) { ENTER_INITIALISED(); NEED(ordinal < device_count(), INVALID_DEVICE); *out = ordinal; return CUDA_SUCCESS; }

/* The header now maps this name to _v2. Drivers export the first version too. */
__typeof__(cuDeviceGetUuid) first_uuid __asm__("cuDeviceGetUuid");
CUresult first_uuid(CUuuid *out, CUdevice device) {
    ENTER_INITIALISED();
    *out = (CUuuid){{0x5e, 0xed, 0, 0, 0, 0, 0x40, 0, 0x80, 0, 0, 0, 0, 0, 0, 1 - device}};
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
    ENTER_INITIALISED();
    NEED(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT || attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED, INVALID_VALUE);
    *out = attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED ? 0 : MULTIPROCESSORS;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
    ENTER_INITIALISED();
    char path[4096];
    /* As the real library does. In a container, that is accmon's evidence that a pid is the job's. */
    snprintf(path, sizeof path, "%s/dev/nvidia0", getenv("ACCMON_TEST_ROOT"));
    NEED(open(path, O_RDONLY) >= 0, OPERATING_SYSTEM);
    snprintf(path, sizeof path, "%s/XXXXXX", getenv("FAKE_CUDA"));
    state_file = mkstemp(path);
    NEED(state_file >= 0 && !ftruncate(state_file, sizeof *state), OPERATING_SYSTEM);
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, state_file, 0);
    state->gpu = 1 - device;
    state->bytes = 400 << 20;
    /* The lock tells the reader our pid in its own namespace, and that we are alive. */
    NEED(!fcntl(state_file, F_SETLK, &(struct flock){.l_type = F_WRLCK}), OPERATING_SYSTEM);
    *out = HANDLE(CUcontext, 1);
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { ENTER_CONTEXT(); is_current = 0; close(state_file); return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { ENTER_INITIALISED(); NEED(context == HANDLE(CUcontext, 1), INVALID_CONTEXT); is_current = 1; return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr *out, size_t size) {
    ENTER_CONTEXT();
    state->bytes += size;
    /* A real driver lists the memory by the time the call returns. */
    for (int waits = 0; state->bytes_shown != state->bytes; waits++) {
        NEED(waits < 3000, TIMEOUT);
        usleep(10000);
    }
    *out = BUFFER_ADDRESS;
    return CUDA_SUCCESS;
}
CUresult cuMemAllocHost(void **out, size_t size) { ENTER_CONTEXT(); *out = malloc(size); return CUDA_SUCCESS; }

static CUresult copy(volatile uint64_t *counter, CUdeviceptr device, const void *host, size_t size) {
    NEED(device == BUFFER_ADDRESS && host, INVALID_VALUE);
    sleep_until(now_ns() + size / BYTES_PER_NANOSECOND);
    *counter += size;
    return CUDA_SUCCESS;
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { ENTER_CONTEXT(); return copy(&state->copied_in, to, from, size); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
    ENTER_CONTEXT();
    if (size == sizeof result) memcpy(to, &result, size);
    return copy(&state->copied_out, from, to, size);
}

CUresult cuModuleLoadData(CUmodule *out, const void *image) { ENTER_CONTEXT(); NEED(strstr(image, ".entry spin("), INVALID_PTX); *out = HANDLE(CUmodule, 2); return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
    ENTER_CONTEXT();
    NEED(module == HANDLE(CUmodule, 2) && !strcmp(name, "spin"), NOT_FOUND);
    *out = HANDLE(CUfunction, 3);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters, void **extra) {
    ENTER_CONTEXT();
    NEED(function == HANDLE(CUfunction, 3), INVALID_HANDLE);
    NEED(grid_x && grid_y * grid_z * block_y * block_z == 1 && block_x <= 1024 && !shared_bytes && !stream && !extra, INVALID_VALUE);
    NEED(*(CUdeviceptr *)parameters[0] == BUFFER_ADDRESS, ILLEGAL_ADDRESS);
    /* A display's watchdog, far stricter than a real one. */
    NEED(*(uint64_t *)parameters[1] <= 50000000, LAUNCH_TIMEOUT);
    if (has_fault("skip")) return CUDA_SUCCESS;
    kernel_ns = *(uint64_t *)parameters[1];
    state->blocks = grid_x;
    state->busy_since = now_ns();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    ENTER_CONTEXT();
    uint64_t since = state->busy_since;
    if (!since) return CUDA_SUCCESS;
    if (kernel_ns > SHORTEST_KERNEL_NS) {
        sleep_until(since + kernel_ns);
    } else {
        /* Short kernels keep to a timetable, so that their rate is steady on a busy test machine. */
        if (paced_until + CATCH_UP_NS < since) paced_until = since;
        sleep_until(paced_until += SHORTEST_KERNEL_NS + state->delay_ns);
    }
    result = kernel_ns;
    state->busy_since = 0;
    state->busy_ns += now_ns() - since;
    return CUDA_SUCCESS;
}
