/* NVIDIA's two libraries at their C interface. The files in $FAKE_GPUS say what the driver sees:
 * count, init.error, and for each GPU N.pids, N.error (when asked for processes), N.lost and N.used (GiB).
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
    snprintf(uuid, size, "GPU-%02lx000000-0000-0000-0000-000000000000", 0xa0 + handle - 1);
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *out) {
    unsigned pid, found = 0, room = *count;
    char proc[32];
    FILE *file = state("pids", handle - 1);
    while (file && fscanf(file, "%u", &pid) == 1) {
        snprintf(proc, sizeof proc, "/proc/%u", pid);
        if (access(proc, F_OK) == 0 && found++ < room) out[found - 1] = (struct process){pid, 3ULL << 30};
    }
    if (file) fclose(file);
    *count = found;
    return number("error", handle - 1) ?: found > room ? 7 : 0;
}

int nvmlDeviceGetMemoryInfo(long handle, unsigned long long memory[3]) {
    memory[0] = 80ULL << 30;
    memory[2] = (unsigned long long) number("used", handle - 1) << 30;
    memory[1] = memory[0] - memory[2];
    return 0;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned rates[2]) {
    rates[0] = rates[1] = number("used", handle - 1);
    return 0;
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
