/* A fake CUDA driver (libcuda.so.1), on which the real cuda-bindings and PyCUDA run.
 *
 * Device memory is host memory. An enqueued operation does not execute until its stream is
 * synchronized, so a missing synchronization produces wrong results. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_CONTEXT = 201,
};

#define QUEUE_CAPACITY 2048
#define ALIGNMENT_BYTES 256
#define REPORTED_MEMORY_BYTES (8ul << 30)
#define ALLOCATION_LIMIT_BYTES (1ul << 36)
/* Handles up to this value (CU_STREAM_PER_THREAD) are default streams, not pointers. */
#define MAX_DEFAULT_STREAM_HANDLE 2

/* A call of `callback(user_data)` if `callback` is set, and otherwise a memory copy. */
typedef struct {
    void *destination;
    void *source;
    size_t size_bytes;
    int is_download;
    void (*callback)(void *);
    void *user_data;
} Operation;

/* The pending operations of a stream, or the operations of a graph. */
typedef struct {
    Operation operations[QUEUE_CAPACITY];
    int count;
} OperationQueue;

typedef struct {
    OperationQueue pending;
    OperationQueue *captured_graph; /* NULL unless the stream is capturing */
} Stream;

/* These two structs have the memory layout of CUDA_MEMCPY2D. */
typedef struct {
    size_t x_bytes, y;
    int memory_type;
    char *host, *device;
    void *array;
    size_t pitch;
} Memcpy2DOperand;

typedef struct {
    Memcpy2DOperand source, destination;
    size_t width_bytes, height;
} Memcpy2DParams;

/* The tests set these variables. */
int gpu_count;
int cuda_version;
int injected_error;      /* the result of every synchronization */
Stream *external_stream; /* the only stream that cuCtxSynchronize executes */

/* The tests read these counters. */
int live_allocation_count;
int total_allocation_count;
int graph_launch_count;
int enqueued_upload_bytes;   /* excludes graph launches */
int enqueued_download_bytes; /* excludes graph launches */
int executed_download_bytes; /* includes graph launches */

static __thread int context_depth;
/* The context is opaque, so any non-null address serves as its handle. */
static void *const PRIMARY_CONTEXT = &gpu_count;

/* Device and context management */

int cuInit(unsigned flags) { return gpu_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

int cuDriverGetVersion(int *version) {
    *version = cuda_version;
    return CUDA_SUCCESS;
}

int cuGetErrorString(int error, const char **message) {
    *message = "an error in the fake driver";
    return CUDA_SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = 0;
    return CUDA_SUCCESS;
}

int cuDeviceGetName(char *name, int max_length, int device) {
    strncpy(name, "Fake GPU", max_length);
    return CUDA_SUCCESS;
}

/* Every attribute is 8, so the compute capability is 8.8. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = 8;
    return CUDA_SUCCESS;
}

int cuDeviceComputeCapability(int *major, int *minor, int device) {
    *major = *minor = 8;
    return CUDA_SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = PRIMARY_CONTEXT;
    return CUDA_SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device) { return CUDA_SUCCESS; }

int cuCtxPushCurrent_v2(void *context) {
    context_depth++;
    return CUDA_SUCCESS;
}

int cuCtxPopCurrent_v2(void **context) {
    *context = PRIMARY_CONTEXT;
    return context_depth-- ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

/* Memory management */

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = *total_bytes = REPORTED_MEMORY_BYTES;
    return CUDA_SUCCESS;
}

int cuMemAlloc_v2(void **address, size_t size_bytes) {
    if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (size_bytes >= ALLOCATION_LIMIT_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
    if (posix_memalign(address, ALIGNMENT_BYTES, size_bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    __sync_fetch_and_add(&live_allocation_count, 1);
    total_allocation_count++;
    return CUDA_SUCCESS;
}

int cuMemFree_v2(void *address) {
    if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
    free(address);
    __sync_fetch_and_sub(&live_allocation_count, 1);
    return CUDA_SUCCESS;
}

int cuMemHostAlloc(void **address, size_t size_bytes, unsigned flags) {
    return cuMemAlloc_v2(address, size_bytes);
}

int cuMemFreeHost(void *address) { return cuMemFree_v2(address); }

/* Streams and asynchronous operations */

int cuStreamCreate(Stream **stream, unsigned flags) {
    *stream = calloc(1, sizeof(Stream));
    return CUDA_SUCCESS;
}

int cuStreamDestroy_v2(Stream *stream) {
    free(stream);
    return CUDA_SUCCESS;
}

static int enqueue_operation(Stream *stream, Operation operation) {
    OperationQueue *queue = stream->captured_graph ? stream->captured_graph : &stream->pending;
    if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (queue->count == QUEUE_CAPACITY) return CUDA_ERROR_INVALID_VALUE;
    queue->operations[queue->count++] = operation;
    return CUDA_SUCCESS;
}

int cuLaunchHostFunc(Stream *stream, void (*callback)(void *), void *user_data) {
    return enqueue_operation(stream, (Operation){.callback = callback, .user_data = user_data});
}

int cuMemcpyDtoDAsync_v2(void *destination, void *source, size_t size_bytes, Stream *stream) {
    return enqueue_operation(stream, (Operation){destination, source, size_bytes});
}

int cuMemcpyHtoDAsync_v2(void *destination, void *source, size_t size_bytes, Stream *stream) {
    enqueued_upload_bytes += size_bytes;
    return cuMemcpyDtoDAsync_v2(destination, source, size_bytes, stream);
}

int cuMemcpyDtoHAsync_v2(void *destination, void *source, size_t size_bytes, Stream *stream) {
    Operation download = {destination, source, size_bytes, .is_download = 1};
    enqueued_download_bytes += size_bytes;
    return enqueue_operation(stream, download);
}

/* Only copies from the device to the host are supported. */
int cuMemcpy2DAsync_v2(Memcpy2DParams *params, Stream *stream) {
    for (size_t row = 0; row < params->height; row++) {
        Memcpy2DOperand source = params->source, destination = params->destination;
        if (destination.host) {
            cuMemcpyDtoHAsync_v2(destination.host + row * destination.pitch,
                                 source.device + row * source.pitch, params->width_bytes, stream);
        } else {
            cuMemcpyHtoDAsync_v2(destination.device + row * destination.pitch,
                                 source.host + row * source.pitch, params->width_bytes, stream);
        }
    }
    return CUDA_SUCCESS;
}

int cuStreamSynchronize(Stream *stream) {
    if ((size_t)stream <= MAX_DEFAULT_STREAM_HANDLE) return injected_error;
    OperationQueue *pending = &stream->pending;
    for (Operation *operation = pending->operations; pending->count; operation++) {
        if (operation->is_download) executed_download_bytes += operation->size_bytes;
        if (operation->callback) {
            operation->callback(operation->user_data);
        } else {
            memcpy(operation->destination, operation->source, operation->size_bytes);
        }
        pending->count--;
    }
    return injected_error;
}

int cuCtxSynchronize(void) {
    return external_stream ? cuStreamSynchronize(external_stream) : injected_error;
}

/* Graphs */

int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    stream->captured_graph = calloc(1, sizeof(OperationQueue));
    return CUDA_SUCCESS;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    *status = stream->captured_graph != NULL;
    return CUDA_SUCCESS;
}

int cuStreamEndCapture(Stream *stream, OperationQueue **graph) {
    *graph = stream->captured_graph;
    stream->captured_graph = NULL;
    return CUDA_SUCCESS;
}

int cuGraphInstantiateWithFlags(OperationQueue **graph_exec, OperationQueue *graph,
                                unsigned long long flags) {
    *graph_exec = memcpy(malloc(sizeof(OperationQueue)), graph, sizeof(OperationQueue));
    return CUDA_SUCCESS;
}

int cuGraphDestroy(OperationQueue *graph) {
    free(graph);
    return CUDA_SUCCESS;
}

int cuGraphExecDestroy(OperationQueue *graph_exec) {
    free(graph_exec);
    return CUDA_SUCCESS;
}

int cuGraphLaunch(OperationQueue *graph_exec, Stream *stream) {
    graph_launch_count++;
    for (int index = 0; index < graph_exec->count; index++) {
        enqueue_operation(stream, graph_exec->operations[index]);
    }
    return CUDA_SUCCESS;
}

/* Resolves `symbol` in this library, and prefers its `_v2` variant. */
int cuGetProcAddress_v2(const char *symbol, void **function, int version, unsigned long long flags,
                        int *symbol_status) {
    char v2_symbol[128];
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(v2_symbol, sizeof v2_symbol, "%s_v2", symbol);
    *function = dlsym(library, v2_symbol) ?: dlsym(library, symbol);
    return CUDA_SUCCESS;
}
