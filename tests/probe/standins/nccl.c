/* A stand-in libnccl that really sums between processes, in a file that the unique ID names. Its memory follows
   what NCCL 2.28.9 took on an H100. STANDIN_FAULT is hang, wrong, crash or refuse. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef NCCL_VERSION_CODE /* with `-include nccl.h`, the compiler checks each signature against the real one */
typedef int ncclResult_t, ncclDataType_t, ncclRedOp_t;
typedef struct ncclComm *ncclComm_t;
typedef struct CUstream_st *cudaStream_t;
typedef struct { char internal[128]; } ncclUniqueId;
enum { ncclSum = 0, ncclFloat32 = 7, ncclInvalidArgument = 4, ncclInvalidUsage = 5 };
#endif

enum { MIB = 1 << 20, MOST_FLOATS = 4 * MIB };
struct shared { _Atomic int arrived; char places[64][64]; float sum[MOST_FLOATS]; };
struct ncclComm { struct shared *shared; int rank, ranks, barriers; };
int standin_gpu(void), standin_owns(const void *address, size_t size);
void standin_hold(long bytes);
static int communicators, connected;
static const char *last_error = "";

static int fault(const char *name) { return getenv("STANDIN_FAULT") && !strcmp(getenv("STANDIN_FAULT"), name); }

static void barrier(ncclComm_t comm) {
    comm->barriers++;
    comm->shared->arrived++;
    while (comm->shared->arrived < comm->barriers * comm->ranks) usleep(200);
}

ncclResult_t ncclGetVersion(int *version) { *version = 22809; return 0; }
const char *ncclGetErrorString(ncclResult_t result) { return result == ncclInvalidUsage ? "invalid usage" : "invalid argument"; }
const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

/* A real ID holds zero bytes too, so only the whole of it, passed by value, gets through. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    static int made;
    memset(id->internal, 0, sizeof *id);
    sprintf(id->internal + 64, "%d-%d", getpid(), made++);
    id->internal[127] = (char)0xff;
    return 0;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int ranks, ncclUniqueId id, int rank) {
    char path[4096];
    if (id.internal[127] != (char)0xff || rank >= ranks || standin_gpu() < 0) return ncclInvalidArgument;
    if (fault("refuse")) return last_error = "no socket interface found", ncclInvalidUsage;
    snprintf(path, sizeof path, "%s/nccl-%s", getenv("SIM_HOST"), id.internal + 64);
    int file = open(path, O_RDWR | O_CREAT, 0600);
    ftruncate(file, sizeof(struct shared));
    ncclComm_t comm = *made = malloc(sizeof *comm);
    *comm = (struct ncclComm){mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), rank, ranks};
    snprintf(comm->shared->places[rank], 64, "%d %s", standin_gpu(), getenv("NCCL_HOSTID") ?: "");
    barrier(comm);
    unlink(path);
    for (int other = 0; other < rank; other++)
        if (!strcmp(comm->shared->places[other], comm->shared->places[rank]))
            return last_error = "Duplicate GPU detected", ncclInvalidUsage;
    standin_hold((communicators++ ? 16L : 214L) * MIB);
    return 0;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
    size_t size = count * sizeof(float);
    if (type != ncclFloat32 || operation != ncclSum || stream || count > MOST_FLOATS) return ncclInvalidArgument;
    if (!standin_owns(from, size) || !standin_owns(to, size)) return ncclInvalidArgument;
    if (!connected++) {
        standin_hold(186L * MIB);
        printf("host:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] %s\n", getenv("NCCL_HOSTID") ? "[send] via NET/Socket/0" : "via P2P/CUMEM");
    }
    while (fault("hang")) pause();
    if (fault("crash") && comm->rank == 1) raise(SIGSEGV);
    float *sum = comm->shared->sum;
    for (int turn = 0; turn < comm->ranks; turn++) {
        if (turn == comm->rank)
            for (size_t i = 0; i < count; i++) sum[i] = (turn ? sum[i] : 0) + ((const float *)from)[i];
        barrier(comm);
    }
    memcpy(to, sum, size);
    if (fault("wrong") && comm->rank == 1 && size > MIB) ((float *)to)[count - 1] += 1;
    barrier(comm);
    return 0;
}
