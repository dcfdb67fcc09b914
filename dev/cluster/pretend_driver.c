/* libcuda's calls that list devices; see pretend_driver.py. PRETEND_DEV stands in for /dev outside a pod. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NO_DEVICE = 100 };
static int visible[MOST], count;

static int find(const char *prefix, int *numbers) {
    int found = 0;
    for (int number = 0; number < MOST; number++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%s%d", getenv("PRETEND_DEV") ?: "/dev", prefix, number);
        if (!access(path, R_OK | W_OK)) numbers[found++] = number;
    }
    return found;
}

int cuInit(unsigned flags) {
    int present[MOST], size = find("nvidia-caps/nvidia-cap", present) ?: find("nvidia", present);
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    count = wanted ? 0 : size;
    memcpy(visible, present, sizeof present);
    for (char *name = wanted ? strtok(strdup(wanted), ",") : NULL; name; name = strtok(NULL, ",")) {
        int uuid = -1, before = count;
        sscanf(name, "%*3[A-Z]-%2x", &uuid);
        for (int index = 0; index < size && count < MOST; index++)
            if (uuid < 0 ? index == atoi(name) : present[index] == uuid) visible[count++] = present[index];
        if (count == before) break; /* CUDA ignores all that follows an unknown name */
    }
    return count ? SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { *version = 12080; return SUCCESS; }
int cuDeviceGetCount(int *result) { *result = count; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = visible[ordinal]; return SUCCESS; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Pretend GPU"); return SUCCESS; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0, 16); uuid[0] = device; return SUCCESS; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_NO_DEVICE"; return SUCCESS; }
