/* Stand-in GPUs for the real llama-server, into which this file is put with LD_PRELOAD.

   STANDIN_FREE_MIB="6000,4000" gives CUDA0 and CUDA1 that much free memory. Their buffers are never touched and their
   graphs never run, so the server places, fits and reports a model as on real cards, and computes nothing.
   ggml does not install the header for backends, so its tables are declared here, as of its interface version 2. */
#include <ggml-backend.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct ggml_backend_reg { int version; void *name, *count, *device, *procedure, *context; };
struct ggml_backend_buffer_type { void *name, *allocate, *alignment, *unused[3], *device, *context; };
struct buffer_calls { void *release, *base, *init, *fill, *set, *get, *unused[3], *clear, *reset; };
struct ggml_backend_buffer { struct buffer_calls calls; ggml_backend_buffer_type_t type; void *context; size_t size; };
struct ggml_backend { void *guid, *name, *release, *unused[10], *compute, *more[3], *device, *context; };
struct ggml_backend_device {
    void *name, *description, *memory, *kind, *properties, *open, *buffer_type, *unused[2];
    void *supports_op, *supports_type, *offloads_op, *events[3], *registry, *context;
    /* Ours from here on. */
    char label[16];
    size_t free, total;
    struct ggml_backend_buffer_type type;
};
ggml_backend_buffer_t ggml_backend_buffer_init(ggml_backend_buffer_type_t, struct buffer_calls, void *, size_t);

static struct ggml_backend_device devices[8];
static size_t count;
static ggml_guid guid = "stand-in";

static long nothing(void) { return 0; }
static size_t alignment(void) { return 128; }
static void *base(ggml_backend_buffer_t buffer) { return buffer->context; }
static void get(void *buffer, void *tensor, void *data, size_t offset, size_t size) { memset(data, 0, size); }

static void release(ggml_backend_buffer_t buffer) {
    ((ggml_backend_dev_t)buffer->type->device)->free += buffer->size;
    munmap(buffer->context, buffer->size);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_dev_t device = type->device;
    if (size > device->free) return NULL;
    device->free -= size;
    void *memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    struct buffer_calls calls = {release, base, .fill = nothing, .set = nothing, .get = get, .clear = nothing};
    return ggml_backend_buffer_init(type, calls, memory, size);
}

static const char *name(ggml_backend_dev_t device) { return device->label; }
static const char *type_name(ggml_backend_buffer_type_t type) { return name(type->device); }
static const char *backend_name(ggml_backend_t backend) { return name(backend->device); }
static void memory(ggml_backend_dev_t device, size_t *free, size_t *total) { *free = device->free, *total = device->total; }
static enum ggml_backend_dev_type kind(void) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) { return &device->type; }
static bool supports_op(void) { return true; }
/* As CUDA does, it takes over whole batches from layers whose weights are on the CPU. */
static bool offloads_op(void *device, struct ggml_tensor *op) {
    return (op->op == GGML_OP_MUL_MAT ? op->ne[1] : op->op == GGML_OP_MUL_MAT_ID ? op->ne[2] : 0) >= 32;
}
static bool supports_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) { return type == &device->type; }

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *found) {
    *found = (struct ggml_backend_dev_props){device->label, device->label, device->free, device->total, kind()};
    found->caps.async = found->caps.events = true; /* as with CUDA, so that several devices form a pipeline */
}

static ggml_backend_t open_backend(ggml_backend_dev_t device) {
    ggml_backend_t backend = malloc(sizeof *backend);
    *backend = (struct ggml_backend){&guid, backend_name, free, .compute = nothing, .device = device};
    return backend;
}

static const char *registry_name(void) { return "CUDA"; }
static size_t device_count(void) { return count; }
static ggml_backend_dev_t device_at(void *registry, size_t index) { return &devices[index]; }

__attribute__((constructor)) static void add_devices(void) {
    static struct ggml_backend_reg registry = {2, registry_name, device_count, device_at, nothing};
    for (char *text = strtok(strdup(getenv("STANDIN_FREE_MIB")), ","); text; text = strtok(NULL, ",")) {
        ggml_backend_dev_t device = &devices[count];
        *device = (struct ggml_backend_device){
            name, name, memory, kind, properties, open_backend, buffer_type, .supports_op = supports_op,
            .supports_type = supports_type, .offloads_op = offloads_op, .registry = &registry, .type = {type_name, allocate, alignment, .device = device}};
        device->free = device->total = strtoull(text, NULL, 10) << 20;
        snprintf(device->label, sizeof device->label, "CUDA%zu", count++);
    }
    ggml_backend_register(&registry);
    if (ggml_backend_reg_by_name("BLAS")) ggml_backend_unload(ggml_backend_reg_by_name("BLAS")); /* it bars pipelines */
}
