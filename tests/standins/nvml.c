/* A scriptable stand-in for libnvidia-ml.so.1 and nvml.dll, with the struct layouts of NVIDIA's nvml.h.
 *
 * $FAKE_NVML names a file of "KEY VALUE" lines, which is read again whenever it is replaced.
 * A device's keys start with its index ("0.util 93 40"), a MIG instance's with "0/2.".
 * A key that is absent makes its call return NOT_SUPPORTED. nvml.py writes the file.
 *
 *   0.fault.nvmlDeviceGetFanSpeed 999   that call returns this code; * stands for every call
 *   0.fault.field.147 999               so does that entry of a call for field values
 *   0.fault.* sleep 300 | segv          it takes so many ms, or crashes
 *   0.fault.* hang | hang_all           it does not return; hang_all keeps the driver's lock too
 *   0.fault.* once 2 | once segv        only the first such call of any process fails
 *   log PATH                            append every call to this file
 *   gpm_first_ms MS                     each GPU's first GPM sample takes this long
 *   vary 1                              load, temperature and power change with the clock
 *
 * These make it as awkward as real drivers are reported to be. nvml.py turns them on by default.
 *
 *   delay US       each call takes this long, under one lock for all GPUs
 *   clock MS       samples are stamped this far from the host's clock; "boot" counts from the boot
 *   depth N        only the last N samples are kept. They are a sixth of a second apart
 *   linger MS      a process with a hung call takes this long to end, even after SIGKILL
 *   hotplug 1      without it, a GPU that is added shows only after a shutdown and a new start
 *
 * -DBRANCH=n exports what that driver branch does. 535 is its early form with 32-byte entries.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <fcntl.h>
#include <nvml.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>
#ifdef _WIN32
#include "mingw.h"
#else
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#endif

#define MAX_GPUS 64
#define MIG_SLOTS 7
#define TABLE_SIZE 16384
#define SAMPLE_US 166667
#define MAX_SAMPLED 4096

typedef unsigned long long u64;
typedef unsigned int u32;
struct nvmlDevice_st { char name[8]; int gpu, slot; };
typedef struct { char *text; struct { const char *key, *value; } entries[TABLE_SIZE]; } Script;

static struct nvmlDevice_st devices[MAX_GPUS][1 + MIG_SLOTS];
static Script *script;
static struct stat loaded;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static int sessions, has_faults, xids_delivered, delay_us, count_at_start;
static const char *log_path;

static u64 now_us(void) {
    struct timeval now;
    gettimeofday(&now, NULL);
    return now.tv_sec * 1000000ULL + now.tv_usec;
}

static u32 slot_of(Script *in, const char *key) {
    u32 hash = 5381;
    for (const char *c = key; *c; c++) hash = hash * 33 + (unsigned char)*c;
    while (in->entries[hash % TABLE_SIZE].key && strcmp(in->entries[hash % TABLE_SIZE].key, key))
        hash++;
    return hash % TABLE_SIZE;
}

static const char *get(nvmlDevice_t device, const char *key) {
    char full[160];
    if (!script) return NULL;
    if (device) stpcpy(stpcpy(stpcpy(full, device->name), "."), key);
    Script *current = script;
    return current->entries[slot_of(current, device ? full : key)].value;
}

static long long setting(const char *key) {
    const char *text = get(NULL, key);
    return text ? atoll(text) : 0;
}

/* A script is freed only long after it was replaced: another thread may still be reading it. */
static void retire(Script *old) {
    static Script *retired[32];
    static unsigned count;
    Script **slot = &retired[count++ % 32];
    if (*slot) free((*slot)->text), free(*slot);
    *slot = old;
}

static void reload(void) {
    struct stat status;
    const char *path = getenv("FAKE_NVML");
    if (!path || (script && get(NULL, "frozen"))) return;
    pthread_mutex_lock(&lock);
    FILE *file = fopen(path, "r");
    if (file && !fstat(fileno(file), &status) &&
        (status.st_ino != loaded.st_ino || memcmp(&status.st_mtim, &loaded.st_mtim, sizeof status.st_mtim))) {
        Script *next = calloc(1, sizeof *next);
        next->text = calloc(1, status.st_size + 1);
        if (fread(next->text, 1, status.st_size, file) != (size_t)status.st_size) abort();
        has_faults = strstr(next->text, "fault.") != NULL;
        char *rest = next->text, *line;
        while ((line = strsep(&rest, "\n"))) {
            char *key = strsep(&line, " ");
            u32 slot = slot_of(next, key);
            next->entries[slot].key = key;
            next->entries[slot].value = line ? line : "";
        }
        retire(script);
        script = next;
        loaded = status;
        log_path = get(NULL, "log");
        delay_us = setting("delay");
    }
    if (file) fclose(file);
    pthread_mutex_unlock(&lock);
}

#ifndef _WIN32
/* A thread that is stuck in the kernel cannot be killed. The nearest thing outside the kernel is a
 * thread whose tracer holds it at its exit. Returns the tracer, which is no child of ours. */
static pid_t hold_at_exit(int milliseconds) {
    pid_t thread = syscall(SYS_gettid), tracer = 0;
    int told[2], status;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    if (!milliseconds || pipe(told)) return 0;
    pid_t middle = fork();
    if (!middle) {
        if (fork()) _exit(0);
        tracer = ptrace(PTRACE_SEIZE, thread, 0, PTRACE_O_TRACEEXIT) ? 0 : getpid();
        if (write(told[1], &tracer, sizeof tracer) < 0 || !tracer) _exit(0);
        for (int descriptor = 0; descriptor < 1024; descriptor++) close(descriptor);
        while (waitpid(thread, &status, __WALL) > 0 && WIFSTOPPED(status) && status >> 16 != PTRACE_EVENT_EXIT) {
            if (status >> 16 != PTRACE_EVENT_STOP) ptrace(PTRACE_CONT, thread, 0, WSTOPSIG(status));
            else ptrace(WSTOPSIG(status) == SIGTRAP ? PTRACE_CONT : PTRACE_LISTEN, thread, 0, 0);
        }
        usleep(1000 * milliseconds);
        _exit(0);
    }
    close(told[1]);
    waitpid(middle, NULL, 0);
    if (read(told[0], &tracer, sizeof tracer) < 0) tracer = 0;
    close(told[0]);
    return tracer;
}
#endif

static const char *fault_of(nvmlDevice_t device, const char *function) {
    char key[160];
    snprintf(key, sizeof key, "fault.%s", function);
    const char *fault = get(device, key);
    return fault ? fault : get(device, "fault.*");
}

static int is_hang(const char *fault) { return fault && !strncmp(fault, "hang", 4); }

static void hang(nvmlDevice_t device, const char *function, int locked) {
    pid_t tracer = hold_at_exit(setting("linger"));
    if (locked) pthread_mutex_lock(&driver_lock);
    while (is_hang(fault_of(device, function))) usleep(20000), reload();
    if (locked) pthread_mutex_unlock(&driver_lock);
    if (tracer) kill(tracer, SIGKILL);
}

/* A file remembers it, since the process may not survive. */
static int is_first_time(nvmlDevice_t device, const char *function) {
    char path[4096];
    snprintf(path, sizeof path, "%s.once.%d.%s", getenv("FAKE_NVML"), device ? device->gpu : -1, function);
    return !mkdir(path, 0700);
}

static nvmlReturn_t apply_fault(nvmlDevice_t device, const char *function);

static nvmlReturn_t enter(nvmlDevice_t device, const char *function) {
    reload();
    if (log_path) {
        int file = open(log_path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
        dprintf(file, "%s %s\n", function, device ? device->name : "-");
        close(file);
    }
    if (!sessions && strncmp(function, "nvmlInit", 8)) return NVML_ERROR_UNINITIALIZED;
    pthread_mutex_lock(&driver_lock);
    if (delay_us) usleep(delay_us);
    pthread_mutex_unlock(&driver_lock);
    return apply_fault(device, function);
}

static nvmlReturn_t apply_fault(nvmlDevice_t device, const char *function) {
    const char *fault = has_faults ? fault_of(device, function) : NULL;
    if (is_hang(fault)) {
        hang(device, function, !strcmp(fault, "hang_all"));
        fault = fault_of(device, function);
    }
    if (fault && !strncmp(fault, "once ", 5)) fault = is_first_time(device, function) ? fault + 5 : NULL;
    if (!fault) return NVML_SUCCESS;
    if (!strcmp(fault, "segv")) *(volatile int *)NULL = 0;
    if (!strncmp(fault, "sleep ", 6)) return usleep(1000 * atoi(fault + 6)), NVML_SUCCESS;
    return atoi(fault);
}

#define ENTER(device) do { nvmlReturn_t code = enter(device, __func__); if (code) return code; } while (0)
#define NEED(text, device, key) const char *text = get(device, key); if (!text) return NVML_ERROR_NOT_SUPPORTED
#define DEVICE(text, key) if (!device) abort(); ENTER(device); NEED(text, device, key)

static u64 nth(const char *text, int n) {
    char *end;
    u64 value = strtoull(text, &end, 0);
    while (n--) value = strtoull(end, &end, 0);
    return value;
}

/* With "vary", a value wanders below its scripted one, differently in each tenth of a second. */
static u64 varied(u64 value, u64 span, u64 salt) {
    if (!get(NULL, "vary") || !span) return value;
    u64 mixed = (now_us() / 100000 + salt * 7919) * 0x9E3779B97F4A7C15ULL;
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9ULL;
    return value - (mixed >> 33) % span;
}

#define SCALAR(function, type, key, n) \
    nvmlReturn_t function(nvmlDevice_t device, type *out) { DEVICE(text, key); *out = nth(text, n); return 0; }
#define PAIR(function, type, key) \
    nvmlReturn_t function(nvmlDevice_t device, type *a, type *b) { \
        DEVICE(text, key); *a = nth(text, 0); *b = nth(text, 1); return 0; }
#define STRING(function, key) \
    nvmlReturn_t function(nvmlDevice_t device, char *out, u32 size) { DEVICE(text, key); snprintf(out, size, "%s", text); return 0; }

static int visible_count(void) { return get(NULL, "hotplug") ? setting("count") : count_at_start; }

nvmlReturn_t nvmlInitWithFlags(u32 flags) {
    char path[4096];
    ENTER(NULL);
    if (!sessions++) count_at_start = setting("count");
    /* It tells nvml.py that from now on somebody may be watching. */
    snprintf(path, sizeof path, "%s.started", getenv("FAKE_NVML"));
    mkdir(path, 0700);
    return 0;
}
nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlShutdown(void) { ENTER(NULL); sessions--; return 0; }
const char *nvmlErrorString(nvmlReturn_t code) { return "stand-in error"; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *out, u32 size) { ENTER(NULL); NEED(text, NULL, "driver"); snprintf(out, size, "%s", text); return 0; }
nvmlReturn_t nvmlSystemGetNVMLVersion(char *out, u32 size) { return nvmlSystemGetDriverVersion(out, size); }
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out) { ENTER(NULL); NEED(text, NULL, "cuda"); *out = nth(text, 0); return 0; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
nvmlReturn_t nvmlDeviceGetCount_v2(u32 *out) { ENTER(NULL); *out = visible_count(); return 0; }

static nvmlDevice_t handle(int gpu, int slot) {
    nvmlDevice_t device = &devices[gpu][slot + 1];
    if (!device->name[0]) {
        device->gpu = gpu;
        device->slot = slot;
        sprintf(device->name, slot < 0 ? "%d" : "%d/%d", gpu, slot);
    }
    return device;
}

static nvmlDevice_t find(const char *key, const char *value) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
        const char *text = get(handle(gpu, -1), key);
        if (text && !strcasecmp(text, value)) return handle(gpu, -1);
    }
    return NULL;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(u32 index, nvmlDevice_t *out) {
    if (index >= visible_count() || !get(handle(index, -1), "uuid")) return NVML_ERROR_INVALID_ARGUMENT;
    ENTER(handle(index, -1));
    *out = handle(index, -1);
    return 0;
}
#define HANDLE_BY(function, key) nvmlReturn_t function(const char *value, nvmlDevice_t *out) { \
    nvmlDevice_t device = find(key, value); if (!device) return NVML_ERROR_NOT_FOUND; ENTER(device); *out = device; return 0; }
HANDLE_BY(nvmlDeviceGetHandleByPciBusId_v2, "bus")
HANDLE_BY(nvmlDeviceGetHandleByUUID, "uuid")

STRING(nvmlDeviceGetName, "name")
STRING(nvmlDeviceGetUUID, "uuid")
SCALAR(nvmlDeviceGetMinorNumber, u32, "minor", 0)
SCALAR(nvmlDeviceGetFanSpeed, u32, "fan", 0)
SCALAR(nvmlDeviceGetEnforcedPowerLimit, u32, "power_limit", 0)
SCALAR(nvmlDeviceGetPowerManagementLimit, u32, "power_limit", 0)
SCALAR(nvmlDeviceGetPerformanceState, nvmlPstates_t, "pstate", 0)
SCALAR(nvmlDeviceGetPersistenceMode, nvmlEnableState_t, "persistence", 0)
SCALAR(nvmlDeviceGetDisplayActive, nvmlEnableState_t, "display", 0)
SCALAR(nvmlDeviceGetDisplayMode, nvmlEnableState_t, "display", 0)
SCALAR(nvmlDeviceGetComputeMode, nvmlComputeMode_t, "compute_mode", 0)
SCALAR(nvmlDeviceGetCurrentClocksThrottleReasons, u64, "throttle", 0)
SCALAR(nvmlDeviceGetCurrPcieLinkGeneration, u32, "pcie", 0)
SCALAR(nvmlDeviceGetCurrPcieLinkWidth, u32, "pcie", 1)
SCALAR(nvmlDeviceGetMaxPcieLinkGeneration, u32, "pcie", 2)
SCALAR(nvmlDeviceGetMaxPcieLinkWidth, u32, "pcie", 3)
SCALAR(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "retirement_pending", 0)
SCALAR(nvmlDeviceGetGpuInstanceId, u32, "instance", 0)
SCALAR(nvmlDeviceGetComputeInstanceId, u32, "instance", 1)
PAIR(nvmlDeviceGetEncoderUtilization, u32, "encoder")
PAIR(nvmlDeviceGetDecoderUtilization, u32, "decoder")
PAIR(nvmlDeviceGetEccMode, nvmlEnableState_t, "ecc")
PAIR(nvmlDeviceGetDriverModel, nvmlDriverModel_t, "model")
PAIR(nvmlDeviceGetMigMode, u32, "mig")
PAIR(nvmlDeviceGetCudaComputeCapability, int, "capability")

nvmlReturn_t nvmlDeviceGetTemperatureThreshold(nvmlDevice_t device, nvmlTemperatureThresholds_t kind, u32 *out) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetBAR1MemoryInfo(nvmlDevice_t device, nvmlBAR1Memory_t *out) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, u32 *out) { ENTER(device); *out = device->gpu; return 0; }
nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, u32 *out) { ENTER(device); *out = device->slot >= 0; return 0; }
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, u32 *out) { ENTER(device); *out = get(device, "mig") ? MIG_SLOTS : 0; return 0; }
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, u32 slot, nvmlDevice_t *out) {
    ENTER(device);
    if (slot >= MIG_SLOTS || !get(handle(device->gpu, slot), "uuid")) return NVML_ERROR_NOT_FOUND;
    const char *fault = fault_of(handle(device->gpu, slot), __func__);
    if (fault) return atoi(fault);
    *out = handle(device->gpu, slot);
    return 0;
}

static void fill_pci(nvmlPciInfo_t *out, const char *bus) {
    memset(out, 0, sizeof *out);
    snprintf(out->busId, sizeof out->busId, "%s", bus);
    snprintf(out->busIdLegacy, sizeof out->busIdLegacy, "%s", bus + 4);
    sscanf(bus, "%x:%x:%x", &out->domain, &out->bus, &out->device);
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *out) { DEVICE(text, "bus"); fill_pci(out, text); return 0; }

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *out) {
    DEVICE(text, "util");
    out->gpu = varied(nth(text, 0), nth(text, 0), device->gpu);
    out->memory = varied(nth(text, 1), nth(text, 1), device->gpu + 100);
    return 0;
}
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, u32 *out) {
    DEVICE(text, "temperature"); *out = varied(nth(text, 0), 20, device->gpu + 200); return 0;
}
static nvmlReturn_t power(nvmlDevice_t device, u32 *out) {
    NEED(text, device, "power"); *out = varied(nth(text, 0), nth(text, 0) / 2, device->gpu + 300); return 0;
}
/* The counter runs at the scripted power. */
static nvmlReturn_t energy(nvmlDevice_t device, u64 *out) {
    NEED(text, device, "energy_since"); *out = (now_us() - nth(text, 0)) / 1000 * nth(text, 1) / 1000; return 0;
}
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, u32 *out) { ENTER(device); return power(device, out); }
nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, u64 *out) { ENTER(device); return energy(device, out); }
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, u32 *out) { DEVICE(text, "clocks"); *out = nth(text, type); return 0; }
nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t device, nvmlClockType_t type, u32 *out) { DEVICE(text, "max_clocks"); *out = nth(text, type); return 0; }
nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter, u64 *out) {
    DEVICE(text, "ecc_errors"); *out = nth(text, 2 * counter + type); return 0;
}
nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, u32 *corrected, u32 *uncorrected, u32 *pending, u32 *failed) {
    DEVICE(text, "remap"); *corrected = *uncorrected = 0; *pending = nth(text, 0); *failed = nth(text, 1); return 0;
}
nvmlReturn_t nvmlDeviceGetPcieThroughput(nvmlDevice_t device, nvmlPcieUtilCounter_t counter, u32 *out) {
    DEVICE(text, "pcie_kib"); usleep(20000); *out = varied(nth(text, counter), nth(text, counter), counter); return 0;
}

/* "memory USED TOTAL RESERVED": the first version counts reserved memory as used. */
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *out) {
    DEVICE(text, "memory");
    out->total = nth(text, 1);
    out->used = nth(text, 0) + (BRANCH >= 510 ? nth(text, 2) : 0);
    out->free = out->total - out->used;
    return 0;
}

/* "compute PID:BYTES ...", written with the entry size of the symbol that was called. */
static nvmlReturn_t processes(nvmlDevice_t device, const char *key, u32 *count, void *out, size_t size) {
    const char *text = get(device, key), *instance = get(device, "instance");
    u32 capacity = out ? *count : 0, found = 0;
    for (char *end = (char *)text; end && *end; found++) {
        struct { u32 pid; u64 memory; u32 gpu_instance, compute_instance; u64 protected; } entry = {0};
        entry.pid = strtoul(end, &end, 0);
        entry.memory = strtoull(end + 1, &end, 0);
        entry.gpu_instance = instance ? nth(instance, 0) : 0xFFFFFFFF;
        entry.compute_instance = instance ? nth(instance, 1) : 0xFFFFFFFF;
        if (found < capacity) memcpy((char *)out + found * size, &entry, size);
    }
    *count = found;
    return found > capacity ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}
#define PROCESSES(kind, suffix, key, type, size) \
    nvmlReturn_t nvmlDeviceGet##kind##RunningProcesses##suffix(nvmlDevice_t device, u32 *count, type *out) { \
        ENTER(device); return processes(device, key, count, out, size); }
PROCESSES(Compute, , "compute", nvmlProcessInfo_v1_t, 16)
PROCESSES(Graphics, , "graphics", nvmlProcessInfo_v1_t, 16)

/* What a GPU does now is "util LOAD ..." and "shares PID:PERCENT ...". What it did before is
 * "past UNTIL LOAD PID:PERCENT ...;UNTIL ...", the oldest first, in the host's microseconds.
 * Samples are numbered from 1970 by the host's clock. "sampled_until US" stops them. */
typedef struct { long long first, last; } Span;
typedef struct { u32 pid; u64 sum, stamp; } Share;

static long long clock_offset(void) {
    static long long boot;
    const char *text = get(NULL, "clock");
    struct timespec up;
    if (!text || strcmp(text, "boot")) return 1000 * setting("clock");
    if (!boot && !clock_gettime(CLOCK_BOOTTIME, &up)) boot = now_us() - up.tv_sec * 1000000LL;
    return -boot;
}

static u64 stamp_of(long long sample) { return sample * SAMPLE_US + clock_offset(); }

static Span kept_since(nvmlDevice_t device, u64 since) {
    const char *stopped = get(device, "sampled_until");
    long long last = (stopped ? nth(stopped, 0) : now_us()) / SAMPLE_US, oldest = last - setting("depth") + 1;
    long long first = ((long long)since - clock_offset()) / SAMPLE_US + 1;
    return (Span){first > oldest ? first : oldest, last};
}

/* The stretch after *past, or NULL at the end. Its samples are those up to *last. */
static const char *next_stretch(const char **past, long long *last) {
    char *rest;
    if (!*past || !**past) return NULL;
    *last = strtoull(*past, &rest, 0) / SAMPLE_US;
    *past = strchrnul(rest, ';');
    *past += **past == ';';
    return rest;
}

static u32 load_at(nvmlDevice_t device, long long sample) {
    const char *past = get(device, "past"), *stretch, *now = get(device, "util");
    long long last;
    while ((stretch = next_stretch(&past, &last)))
        if (sample <= last) return nth(stretch, 0);
    return now ? varied(nth(now, 0), nth(now, 0), sample) : 0;
}

nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t device, nvmlSamplingType_t type, u64 since, nvmlValueType_t *kind, u32 *count, nvmlSample_t *out) {
    DEVICE(text, "sampled");
    NEED(load, device, "util");
    Span span = kept_since(device, since);
    u32 capacity = *count;
    if (span.first > span.last) return NVML_ERROR_NOT_FOUND;
    *kind = NVML_VALUE_TYPE_UNSIGNED_INT;
    *count = span.last - span.first + 1;
    if (!out) return NVML_SUCCESS;
    if (*count > capacity) return NVML_ERROR_INSUFFICIENT_SIZE;
    /* It is a ring, so the oldest need not come first. */
    for (long long sample = span.first; sample <= span.last; sample++)
        out[sample % *count] = (nvmlSample_t){stamp_of(sample), {.uiVal = load_at(device, sample)}};
    return NVML_SUCCESS;
}

static u32 add_shares(Share *shares, u32 found, const char *text, Span span) {
    u32 earlier = found;
    for (char *end = (char *)text; span.first <= span.last && *end && *end != ';' && found < MAX_SAMPLED;) {
        u32 pid = strtoul(end, &end, 0), percent = strtoul(end + 1, &end, 0), at = 0;
        while (at < earlier && shares[at].pid != pid) at++;
        if (at == earlier) shares[at = found++] = (Share){pid};
        shares[at].sum += varied(percent, percent, pid) * (span.last - span.first + 1);
        shares[at].stamp = stamp_of(span.last);
    }
    return found;
}

/* One row for each process that worked: its mean over the samples asked for, as `sum`, and the
 * time of its last. */
static u32 shares_since(nvmlDevice_t device, u64 since, Share *shares) {
    Span whole = kept_since(device, since), part = whole;
    const char *past = get(device, "past"), *stretch;
    u32 found = 0;
    long long last, count = whole.last - whole.first + 1;
    while ((stretch = next_stretch(&past, &last))) {
        char *after_load;
        strtoul(stretch, &after_load, 0);
        found = add_shares(shares, found, after_load, (Span){part.first, last < whole.last ? last : whole.last});
        if (last >= part.first) part.first = last + 1;
    }
    found = add_shares(shares, found, get(device, "shares"), part);
    for (u32 n = 0; n < found; n++) shares[n].sum = (shares[n].sum + count - 1) / count;
    return found;
}

/* With "video 1" the work is the encoder's. With "video 2" it is the JPEG decoder's, for which only
 * this call's successor has a field. "zeros 1" makes this call give 0, and 2 its successor too. */
#define FILL_SHARES(out, count, since, zeros_from, jpeg) \
    DEVICE(text, "shares"); \
    Share shares[MAX_SAMPLED]; \
    u32 capacity = out ? count : 0; \
    const char *zeros = get(device, "zeros"), *video = get(device, "video"); \
    count = shares_since(device, since, shares); \
    for (u32 n = 0; n < count && n < capacity; n++) { \
        memset(&out[n], 0, sizeof out[n]); \
        out[n].pid = shares[n].pid, out[n].timeStamp = shares[n].stamp; \
        if (!zeros || nth(zeros, 0) < zeros_from) *(!video ? &out[n].smUtil : nth(video, 0) == 1 ? &out[n].encUtil : &jpeg) = shares[n].sum; \
    } \
    return !count ? NVML_ERROR_NOT_FOUND : count > capacity ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS

nvmlReturn_t nvmlDeviceGetProcessUtilization(nvmlDevice_t device, nvmlProcessUtilizationSample_t *out, u32 *count, u64 since) {
    u32 unreported;
    FILL_SHARES(out, *count, since, 1, unreported);
}

/* "field.ID VALUE [PER_SECOND]". With "narrow declared" or "narrow hidden" it wraps at 32 bits, and
 * says so or does not. The NVLink counters are scripted as the sum of all links. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    ENTER(device);
    for (nvmlFieldValue_t *each = values; each < values + count; each++) {
        char key[32];
        sprintf(key, "field.%u", each->fieldId);
        const char *text = get(device, key), *narrow = get(device, "narrow"), *fault = has_faults ? fault_of(device, key) : NULL;
        int link_counter = each->fieldId == 138 || each->fieldId == 139;
        if (BRANCH < 555 && each->fieldId >= 197) text = NULL;
        each->nvmlReturn = fault && atoi(fault) ? atoi(fault) : text ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        each->valueType = narrow && !strcmp(narrow, "declared") ? NVML_VALUE_TYPE_UNSIGNED_INT : NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        each->timestamp = now_us();
        each->value.ullVal = text ? nth(text, 0) + (u64)(nth(text, 1) * (now_us() % 1000000000000 / 1e6)) : 0;
        if (narrow) each->value.ullVal &= 0xFFFFFFFF;
        if (link_counter && each->scopeId != 0xFFFFFFFF) each->value.ullVal /= 12;
        /* These two are served by the same work as their calls, and so share those calls' faults. */
        if (each->fieldId == NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION)
            each->nvmlReturn = apply_fault(device, "nvmlDeviceGetTotalEnergyConsumption") ?: energy(device, &each->value.ullVal);
        if (each->fieldId == NVML_FI_DEV_POWER_INSTANT && BRANCH >= 535) {
            each->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
            each->nvmlReturn = apply_fault(device, "nvmlDeviceGetPowerUsage") ?: power(device, &each->value.uiVal);
        }
    }
    return 0;
}

/* "xids GPU:CODE ...": each is delivered once. */
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) { ENTER(NULL); *out = (nvmlEventSet_t)&xids_delivered; return 0; }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) { ENTER(NULL); return 0; }
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, u64 types, nvmlEventSet_t set) {
    ENTER(device); return types == nvmlEventTypeXidCriticalError ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, u32 timeout) {
    ENTER(NULL);
    char *end = (char *)get(NULL, "xids");
    for (int n = 0; end && *end; n++) {
        int gpu = strtoul(end, &end, 0);
        *out = (nvmlEventData_t){handle(gpu, -1), nvmlEventTypeXidCriticalError, strtoul(end + 1, &end, 0)};
        if (n == xids_delivered) return xids_delivered++, NVML_SUCCESS;
    }
    if (timeout) usleep(1000 * timeout);
    return NVML_ERROR_TIMEOUT;
}

/* "path.PEER LEVEL", "nvlink.LINK BUS_ID", "cpus WORD ...", "numa WORD". */
static const char *numbered(nvmlDevice_t device, const char *stem, u32 number) {
    char key[32];
    sprintf(key, "%s.%u", stem, number);
    return get(device, key);
}
nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t device, nvmlDevice_t peer, nvmlGpuTopologyLevel_t *out) {
    ENTER(device);
    const char *text = numbered(device, "path", peer->gpu);
    *out = text ? nth(text, 0) : NVML_TOPOLOGY_SYSTEM;
    return 0;
}
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, u32 link, nvmlEnableState_t *out) {
    ENTER(device); *out = 1; return numbered(device, "nvlink", link) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, u32 link, nvmlPciInfo_t *out) {
    ENTER(device);
    if (!numbered(device, "nvlink", link)) return NVML_ERROR_NOT_SUPPORTED;
    fill_pci(out, numbered(device, "nvlink", link));
    return 0;
}
nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t device, nvmlDevice_t peer, nvmlGpuP2PCapsIndex_t index, nvmlGpuP2PStatus_t *out) {
    ENTER(device); *out = get(device, "no_p2p") || get(peer, "no_p2p") ? NVML_P2P_STATUS_NOT_SUPPORTED : NVML_P2P_STATUS_OK; return 0;
}
static nvmlReturn_t mask(const char *text, u32 words, unsigned long *out) {
    for (u32 word = 0; word < words; word++) out[word] = nth(text, word);
    return 0;
}
nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, u32 words, unsigned long *out) { DEVICE(text, "cpus"); return mask(text, words, out); }
nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, u32 words, unsigned long *out, nvmlAffinityScope_t scope) { DEVICE(text, "numa"); return mask(text, words, out); }

#if BRANCH >= 470
PROCESSES(Compute, _v2, "compute", nvmlProcessInfo_v2_t, 24)
PROCESSES(Graphics, _v2, "graphics", nvmlProcessInfo_v2_t, 24)
PROCESSES(MPSCompute, _v2, "mps", nvmlProcessInfo_v2_t, 24)
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, u32 link, nvmlIntNvLinkDeviceType_t *out) {
    ENTER(device);
    if (!numbered(device, "nvlink", link)) return NVML_ERROR_NOT_SUPPORTED;
    *out = find("bus", numbered(device, "nvlink", link)) ? NVML_NVLINK_DEVICE_TYPE_GPU : NVML_NVLINK_DEVICE_TYPE_SWITCH;
    return 0;
}
#endif

#if BRANCH >= 535
PROCESSES(Compute, _v3, "compute", nvmlProcessInfo_t, BRANCH == 535 ? 32 : 24)
PROCESSES(Graphics, _v3, "graphics", nvmlProcessInfo_t, BRANCH == 535 ? 32 : 24)
PROCESSES(MPSCompute, _v3, "mps", nvmlProcessInfo_t, BRANCH == 535 ? 32 : 24)
SCALAR(nvmlDeviceGetCurrentClocksEventReasons, u64, "throttle", 0)
PAIR(nvmlDeviceGetJpgUtilization, u32, "jpeg")
PAIR(nvmlDeviceGetOfaUtilization, u32, "optical_flow")
nvmlReturn_t nvmlDeviceGetConfComputeMemSizeInfo(nvmlDevice_t device, nvmlConfComputeMemSizeInfo_t *out) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *out) {
    if (out->version != nvmlMemory_v2) return NVML_ERROR_FUNCTION_NOT_FOUND;
    DEVICE(text, "memory");
    out->used = nth(text, 0), out->total = nth(text, 1), out->reserved = nth(text, 2);
    out->free = out->total - out->used - out->reserved;
    return 0;
}

/* "gpm SM TENSOR OCCUPANCY DRAM FP32 FP64 ANY_KERNEL", and "gpm.N ..." for GPU instance N. PCIe's rates
 * follow "pcie_kib". As is reported of real drivers, two samples that are no more than 100 ms apart
 * read 0, and first samples that are taken on two threads at once crash. */
struct nvmlGpmSample_st { nvmlDevice_t device; char key[16]; u64 taken; };
nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *out) { ENTER(device); out->isSupportedDevice = !!get(device, "gpm"); return 0; }
nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *out) { ENTER(NULL); *out = calloc(1, sizeof **out); return 0; }
nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) { ENTER(NULL); free(sample); return 0; }
static nvmlReturn_t gpm_sample(nvmlDevice_t device, const char *function, const char *key, nvmlGpmSample_t out) {
    static int has_begun[MAX_GPUS], beginning;
    int is_first = !has_begun[device->gpu];
    has_begun[device->gpu] = 1;
    if (is_first && __atomic_fetch_add(&beginning, 1, __ATOMIC_SEQ_CST)) *(volatile int *)NULL = 0;
    nvmlReturn_t code = enter(device, function);
    if (is_first) usleep(1000 * setting("gpm_first_ms")), __atomic_fetch_sub(&beginning, 1, __ATOMIC_SEQ_CST);
    if (code || !get(device, key)) return code ? code : NVML_ERROR_NOT_SUPPORTED;
    *out = (struct nvmlGpmSample_st){.device = device, .taken = now_us()};
    strcpy(out->key, key);
    return 0;
}
nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t out) { return gpm_sample(device, __func__, "gpm", out); }
nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, u32 instance, nvmlGpmSample_t out) {
    char key[16];
    snprintf(key, sizeof key, "gpm.%u", instance);
    return gpm_sample(device, __func__, key, out);
}
/* Negative where there is no such metric. */
static double gpm_value(nvmlGpmSample_t sample, u32 id) {
    static const u32 ids[] = {NVML_GPM_METRIC_SM_UTIL, NVML_GPM_METRIC_ANY_TENSOR_UTIL, NVML_GPM_METRIC_SM_OCCUPANCY,
        NVML_GPM_METRIC_DRAM_BW_UTIL, NVML_GPM_METRIC_FP32_UTIL, NVML_GPM_METRIC_FP64_UTIL, NVML_GPM_METRIC_GRAPHICS_UTIL};
    int is_traffic = id == NVML_GPM_METRIC_PCIE_TX_PER_SEC || id == NVML_GPM_METRIC_PCIE_RX_PER_SEC;
    char *text = (char *)get(sample->device, is_traffic ? "pcie_kib" : sample->key);
    if (text && is_traffic) return nth(text, id == NVML_GPM_METRIC_PCIE_RX_PER_SEC) / 1024.0;
    for (u32 n = 0; text && n < sizeof ids / sizeof *ids; n++) {
        double value = strtod(text, &text);
        if (ids[n] == id) return value * varied(1000, 200, sample->device->gpu * 32 + id + 400) / 1000;
    }
    return -1;
}
nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    ENTER(NULL);
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (!request->sample1->taken || request->sample2->taken < request->sample1->taken) return NVML_ERROR_INVALID_ARGUMENT;
    for (u32 n = 0; n < request->numMetrics; n++) {
        double value = gpm_value(request->sample2, request->metrics[n].metricId);
        request->metrics[n].nvmlReturn = value < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
        request->metrics[n].value = request->sample2->taken > request->sample1->taken + 100000 ? value : 0;
    }
    return 0;
}
#endif

#if BRANCH >= 535
/* "fabric STATE STATUS HEALTH" */
nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *out) {
    DEVICE(text, "fabric");
    *out = (nvmlGpuFabricInfo_t){.state = nth(text, 0), .status = nth(text, 1)};
    return 0;
}
#endif

#if BRANCH > 535
SCALAR(nvmlDeviceGetNumaNodeId, u32, "numa_node", 0)
nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *out) {
    if (BRANCH < 580 || out->version != nvmlGpuFabricInfo_v3) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    DEVICE(text, "fabric");
    out->state = nth(text, 0), out->status = nth(text, 1), out->healthSummary = nth(text, 2);
    return 0;
}
nvmlReturn_t nvmlDeviceGetRunningProcessDetailList(nvmlDevice_t device, nvmlProcessDetailList_t *out) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetProcessesUtilizationInfo(nvmlDevice_t device, nvmlProcessesUtilizationInfo_t *request) {
    if (request->version != nvmlProcessesUtilizationInfo_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    FILL_SHARES(request->procUtilArray, request->processSamplesCount, request->lastSeenTimeStamp, 2, request->procUtilArray[n].jpgUtil);
}
#endif

#if BRANCH >= 565
nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *out) {
    DEVICE(text, "temperature"); out->temperature = varied(nth(text, 0), 20, device->gpu + 200); return 0;
}
#endif
