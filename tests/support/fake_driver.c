/* NVIDIA's two libraries at their C interface. The files in $FAKE_GPUS say what the driver sees:
 * count, init.error, and for each GPU N.pids, N.error (when asked for processes), N.lost and N.used (GiB).
 * N.graphics and N.mps list processes as N.pids does: each as PID, which uses 3 GiB, or as PID=MIB.
 * N.exclusive sets the compute mode. N.mig is a number of MIG slices of 10 GiB, or -1 for MIG with none.
 * Slice S of GPU N has the files of GPU 100 * (N + 1) + S.
 * Minor numbers run backwards, so that nobody can take an index for one. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static FILE *state(const char *name, long gpu) {
    char path[4096];
    if (gpu < 0) snprintf(path, sizeof path, "%s/%s", getenv("FAKE_GPUS"), name);
    else snprintf(path, sizeof path, "%s/%ld.%s", getenv("FAKE_GPUS"), gpu, name);
    return fopen(path, "r");
}

static int number(const char *name, long gpu) {
    int value = 0;
    FILE *file = state(name, gpu);
    if (file) { fscanf(file, "%d", &value); fclose(file); }
    return value;
}

static int minor_of(long gpu) { return number("count", -1) - 1 - gpu; }

struct process { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; };

int nvmlInitWithFlags(unsigned flags) { return number("init.error", -1); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = number("count", -1); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return number("lost", index); }
int nvmlDeviceGetMinorNumber(long handle, unsigned *minor) { *minor = minor_of(handle - 1); return 0; }
int nvmlDeviceGetName(long handle, char *name, unsigned size) { strcpy(name, "Fake H100"); return 0; }

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    if (handle > 100) snprintf(uuid, size, "MIG-%08ld-0000-0000-0000-000000000000", handle - 1);
    else snprintf(uuid, size, "GPU-%02lx000000-0000-0000-0000-000000000000", 0xa0 + handle - 1);
    return 0;
}

int nvmlDeviceGetComputeMode(long handle, int *mode) { *mode = number("exclusive", handle - 1) ? 3 : 0; return 0; }
int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *next) { *now = !!number("mig", handle - 1); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetGpuInstanceId(long handle, unsigned *id) { *id = 6 + handle % 100; return 0; }
int nvmlDeviceGetComputeInstanceId(long handle, unsigned *id) { *id = 0; return 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(long card, int index, long *handle) {
    *handle = 100 * card + index + 1;
    return index < number("mig", card - 1) ? 0 : 6;
}

static int processes(const char *name, long handle, unsigned *count, struct process *out) {
    unsigned pid, found = 0, room = *count;
    char proc[32];
    if (number("mig", handle - 1)) return 4;
    FILE *file = state(name, handle - 1);
    while (file && fscanf(file, "%u", &pid) == 1) {
        unsigned long long mib = 3 << 10;
        fscanf(file, "=%llu", &mib);
        snprintf(proc, sizeof proc, "/proc/%u", pid);
        if (access(proc, F_OK) == 0 && found++ < room) out[found - 1] = (struct process){pid, mib << 20};
    }
    if (file) fclose(file);
    *count = found;
    return number("error", handle - 1) ?: found > room ? 7 : 0;
}

#define PROCESSES(kind, name) int nvmlDeviceGet##kind##RunningProcesses_v3(long handle, unsigned *count, void *out) { \
    return processes(name, handle, count, out); }
PROCESSES(Compute, "pids")
PROCESSES(Graphics, "graphics")
PROCESSES(MPSCompute, "mps")

int nvmlDeviceGetMemoryInfo(long handle, unsigned long long memory[3]) {
    memory[0] = (handle > 100 ? 10ULL : 80ULL) << 30;
    memory[2] = (unsigned long long) number("used", handle - 1) << 30;
    memory[1] = memory[0] - memory[2];
    return number("mig", handle - 1) ? 4 : 0;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned rates[2]) {
    rates[0] = rates[1] = number("used", handle - 1);
    return handle > 100 ? 3 : 0;
}

/* With the file `renumber`, CUDA leaves out the GPUs whose nodes it cannot open. */
static int visible[16], visible_count;

int cuInit(unsigned flags) {
    char node[32];
    for (int gpu = 0; gpu < number("count", -1); gpu++) {
        snprintf(node, sizeof node, "/dev/nvidia%d", minor_of(gpu));
        if (!number("renumber", -1) || open(node, O_RDWR) >= 0) visible[visible_count++] = gpu;
    }
    return visible_count ? 0 : 100;
}

int cuDeviceGetCount(int *count) { *count = visible_count; return 0; }
int cuDeviceGet(int *device, int index) { *device = visible[index]; return 0; }
int cuDeviceGetUuid(unsigned char uuid[16], int device) { memset(uuid, 0, 16); uuid[0] = 0xa0 + device; return 0; }
