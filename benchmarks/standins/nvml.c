/* A libnvidia-ml.so.1 with eight RTX 3090s, for the real binding to load. A call costs next to nothing.
 * The file that $STANDIN_USERS names has one `struct user` for each card; see engine.py. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CARDS = 8 };
enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9 };
#define TOTAL (24ULL << 30)
#define RESERVED (452ULL << 20)

struct user { uint64_t pid, bytes; };
struct memory { uint64_t total, free, used; };
struct memory_v2 { unsigned version; uint64_t total, reserved, free, used; };
struct process { unsigned pid; uint64_t bytes; unsigned gpu_instance, compute_instance; };
struct pci { char short_id[16]; unsigned domain, bus, device, model, subsystem; char id[32]; };

typedef const struct user *card;
static card cards;

static int index_of(card handle) { return (int)(handle - cards); }

int nvmlInitWithFlags(unsigned flags) {
    if (cards) return OK;
    const char *path = getenv("STANDIN_USERS");
    int file = path ? open(path, O_RDONLY) : -1;
    if (file < 0) return DRIVER_NOT_LOADED;
    void *mapped = mmap(NULL, CARDS * sizeof *cards, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED) return DRIVER_NOT_LOADED;
    cards = mapped;
    return OK;
}

int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.95.05"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = CARDS; return OK; }
int nvmlDeviceGetIndex(card handle, unsigned *index) { *index = index_of(handle); return OK; }
int nvmlDeviceGetName(card handle, char *text, unsigned size) { snprintf(text, size, "GeForce RTX 3090"); return OK; }
int nvmlDeviceGetCudaComputeCapability(card handle, int *major, int *minor) { *major = 8; *minor = 6; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card *handle) {
    if (index >= CARDS) return INVALID_ARGUMENT;
    *handle = cards + index;
    return OK;
}

int nvmlDeviceGetUUID(card handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-00000000-0000-0000-0000-%012d", index_of(handle));
    return OK;
}

int nvmlDeviceGetMemoryInfo(card handle, struct memory *memory) {
    uint64_t used = RESERVED + handle->bytes;
    *memory = (struct memory){TOTAL, TOTAL - used, used};
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(card handle, struct memory_v2 *memory) {
    uint64_t used = handle->bytes;
    *memory = (struct memory_v2){memory->version, TOTAL, RESERVED, TOTAL - RESERVED - used, used};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(card handle, unsigned *count, struct process *list) {
    struct user user = *handle;
    unsigned room = *count;
    *count = user.pid != 0;
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) *list = (struct process){user.pid, user.bytes, ~0u, ~0u};
    return OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(card handle, unsigned *count) { *count = 0; return OK; }
int nvmlDeviceGetMPSComputeRunningProcesses_v3(card handle, unsigned *count) { *count = 0; return OK; }
int nvmlDeviceGetMigMode(void) { return NOT_SUPPORTED; }

/* Only nvitop asks for the rest. Without answers it would spend its time on errors. */
#define ANSWER(name, value) int nvmlDeviceGet##name(card handle, unsigned *out) { *out = value; return OK; }
#define ANSWER_OF_KIND(name, value) \
    int nvmlDeviceGet##name(card handle, int kind, unsigned *out) { *out = value; return OK; }
#define TWO_ANSWERS(name) \
    int nvmlDeviceGet##name(card handle, unsigned *out, unsigned *period) { *out = 0; *period = 1000; return OK; }

ANSWER(FanSpeed, 30)
ANSWER(PowerUsage, 25000)
ANSWER(PowerManagementLimit, 350000)
ANSWER(PerformanceState, 8)
ANSWER_OF_KIND(Temperature, 40)
ANSWER_OF_KIND(ClockInfo, 210)
ANSWER_OF_KIND(MaxClockInfo, 2100)
ANSWER_OF_KIND(PcieThroughput, 0)
TWO_ANSWERS(EncoderUtilization)
TWO_ANSWERS(DecoderUtilization)

int nvmlDeviceGetUtilizationRates(card handle, unsigned *rates) { rates[0] = rates[1] = 0; return OK; }
int nvmlDeviceIsMigDeviceHandle(card handle, unsigned *is_mig) { *is_mig = 0; return OK; }
int nvmlDeviceGetProcessUtilization(void) { return NOT_FOUND; }
int nvmlDeviceGetFieldValues(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetPciInfo_v3(card handle, struct pci *pci) {
    memset(pci, 0, sizeof *pci);
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", index_of(handle) + 1);
    return OK;
}
