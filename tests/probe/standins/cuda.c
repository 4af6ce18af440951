/* A stand-in libcuda.so.1 over the simulated GPUs. It has only the versioned names, its addresses need all
   64 bits, and it lists the cards in reverse, as CUDA's order may differ from NVML's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef CUDA_VERSION /* with `-include cuda.h`, the compiler checks each signature against the real one */
typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct { char bytes[16]; } CUuuid;
#endif

enum { INVALID = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, NO_CONTEXT = 201, MIB = 1 << 20, UUID_TEXT = 41 };
static int count, current = -1;
static char contexts[64];
static size_t held, buffer_size;
static void *buffer;

static const char *uuid_text(CUdevice device) { return getenv("CUDA_VISIBLE_DEVICES") + (count - 1 - device) * UUID_TEXT; }

int standin_gpu(void) { return current < 0 ? -1 : (int)(strtoul(uuid_text(current) + 4, NULL, 16) & 0xff); }

void standin_hold(long bytes) {
    char path[4096], next[4096];
    unsigned long long start = 0;
    int pid = 0;
    FILE *file = fopen("/proc/self/stat", "r");
    fscanf(file, "%d", &pid); /* the host's, like NVML's, also in a PID namespace */
    for (int field = 2; field < 22; field++) fscanf(file, "%*s");
    fscanf(file, "%llu", &start);
    fclose(file);
    snprintf(next, sizeof next, "%s/next-%d", getenv("SIM_HOST"), pid);
    snprintf(path, sizeof path, "%s/held/%d-%llu.%d", getenv("SIM_HOST"), pid, start, standin_gpu());
    file = fopen(next, "w");
    fprintf(file, "%zu compute\n", held += bytes);
    fclose(file);
    rename(next, path);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == NO_DEVICE ? "no CUDA-capable device is detected" : "invalid argument";
    return 0;
}

CUresult cuInit(unsigned int flags) {
    if (flags) return INVALID;
    if (getenv("STANDIN_NO_DEVICE")) return NO_DEVICE;
    count = (strlen(getenv("CUDA_VISIBLE_DEVICES")) + 1) / UUID_TEXT;
    return 0;
}

CUresult cuDeviceGetCount(int *found) { *found = count; return count ? 0 : NOT_INITIALIZED; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return ordinal < count ? 0 : INVALID; }

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    const char *text = uuid_text(device) + 4;
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", (unsigned char *)&uuid->bytes[i]);
    }
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = (CUcontext)&contexts[device]; return 0; }

CUresult cuCtxSetCurrent(CUcontext context) {
    if ((char *)context < contexts || (char *)context >= contexts + count) return INVALID;
    current = (char *)context - contexts;
    standin_hold(518L * MIB);
    return 0;
}

CUresult cuCtxGetDevice(CUdevice *device) { *device = current; return current < 0 ? NO_CONTEXT : 0; }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    if (current < 0) return NO_CONTEXT;
    buffer = mmap(NULL, buffer_size = size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address = (CUdeviceptr)buffer;
    standin_hold(size);
    return 0;
}

int standin_owns(const void *address, size_t size) { return buffer && address == buffer && size <= buffer_size; }

CUresult cuMemFree_v2(CUdeviceptr address) {
    if (!standin_owns((void *)address, 0)) return INVALID;
    munmap(buffer, buffer_size);
    buffer = NULL;
    standin_hold(-(long)buffer_size);
    return 0;
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) {
    if (!standin_owns((void *)to, size)) return INVALID;
    memcpy((void *)to, from, size);
    return 0;
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
    if (!standin_owns((void *)from, size)) return INVALID;
    memcpy(to, (void *)from, size);
    return 0;
}

CUresult cuStreamSynchronize(CUstream stream) { return stream ? INVALID : 0; }
