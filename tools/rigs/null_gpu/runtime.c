// A CUDA runtime and driver that launch nothing, so that torch's real CUDA build runs on a machine with no GPU.
// __init__.py sets the NULL_GPU_* variables. The calls in idle_calls.txt do nothing, and report success.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CUDA_VERSION 13000
#define PROCESSORS 128
#define THREADS_PER_BLOCK 1024
#define REGISTERS 65536
#define STATIC_SHARED_BYTES 49152
#define MS_PER_LAUNCH 0.01f
#define UNBACKED_FROM (8 << 20)

// Python reads these.
long launches;
long stray_launches;  // On another stream than the one that is captured.
long illegal_calls;   // Waits and host copies during a capture.
long refused_pins;

static size_t setting(const char *name) { return strtoull(getenv(name), NULL, 10); }
static int capability(void) { return setting("NULL_GPU_CAPABILITY"); }
static void *new_handle(void) {
  static long last = 0x1000;
  return (void *)__sync_add_and_fetch(&last, 16);
}

static __thread cudaError_t last_error;
static cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// ---- The device ----

static int shared_bytes(void) {
  switch (capability()) {
    case 75: return 65536;
    case 80: return 166912;
    case 90: return 232448;
    default: return 101376;
  }
}

// The runtime and the driver number their attributes alike.
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMultiProcessorCount: return PROCESSORS;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_bytes();
    case cudaDevAttrMaxSharedMemoryPerBlock: return STATIC_SHARED_BYTES;
    case cudaDevAttrMaxRegistersPerBlock: return REGISTERS;
    default: return THREADS_PER_BLOCK;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .major = capability() / 10,
      .minor = capability() % 10,
      .totalGlobalMem = setting("NULL_GPU_BYTES"),
      .multiProcessorCount = PROCESSORS,
      .warpSize = 32,
      .maxThreadsPerBlock = THREADS_PER_BLOCK,
      .maxThreadsPerMultiProcessor = 1536,
      .maxBlocksPerMultiProcessor = 16,
      .regsPerBlock = REGISTERS,
      .regsPerMultiprocessor = REGISTERS,
      .sharedMemPerBlock = STATIC_SHARED_BYTES,
      .sharedMemPerBlockOptin = shared_bytes(),
      .sharedMemPerMultiprocessor = shared_bytes(),
      .l2CacheSize = 4 << 20,
      .maxThreadsDim = {THREADS_PER_BLOCK, THREADS_PER_BLOCK, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .memoryBusWidth = 384,
  };
  snprintf(properties->name, sizeof properties->name, "%s", getenv("NULL_GPU_NAME"));
  return cudaSuccess;
}

#define ANSWER(place, value) { *(place) = (value); return 0; }
cudaError_t cudaGetDeviceCount(int *count) ANSWER(count, 1)
cudaError_t cudaGetDevice(int *device) ANSWER(device, 0)
cudaError_t cudaDriverGetVersion(int *version) ANSWER(version, CUDA_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(version, CUDA_VERSION)
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) ANSWER(value, attribute(which))
int cuDeviceGetAttribute(int *value, int which, int device) ANSWER(value, attribute(which))
int cuDriverGetVersion(int *version) ANSWER(version, CUDA_VERSION)
int cuDeviceGet(int *device, int ordinal) ANSWER(device, 0)
int cuCtxGetDevice(int *device) ANSWER(device, 0)
int cuCtxGetCurrent(void **context) ANSWER(context, (void *)16)
int cuGetErrorString(int error, const char **text) ANSWER(text, "the null GPU has no such call")
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = 1;
  return 0;
}

// ---- Streams, events and graphs ----

static cudaStream_t captured;
static unsigned long long capture_number;
static __thread enum cudaStreamCaptureMode capture_mode;

static cudaError_t launch(cudaStream_t stream) {
  launches++;
  stray_launches += captured && stream != captured;
  return cudaSuccess;
}

static cudaError_t forbidden_in_capture(const char *what) {
  if (!captured) return cudaSuccess;
  illegal_calls++;
  fprintf(stderr, "null GPU: %s during a capture\n", what);
  return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return forbidden_in_capture("a wait for a stream"); }
cudaError_t cudaDeviceSynchronize(void) { return forbidden_in_capture("a wait for the device"); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return forbidden_in_capture("a wait for an event"); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) ANSWER(stream, new_handle())
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) ANSWER(priority, 0)
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

// An event holds the count of launches, which stands in for a clock. So a replayed graph is faster than its kernels.
cudaError_t cudaEventCreate(cudaEvent_t *event) ANSWER(event, calloc(1, sizeof launches))
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) ANSWER((long *)event, launches)
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
    ANSWER((long *)event, launches)
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end)
    ANSWER(ms, MS_PER_LAUNCH * (1 + *(long *)end - *(long *)start))
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  captured = stream;
  capture_number++;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  captured = NULL;
  *graph = new_handle();
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    ANSWER(status, captured && stream == captured)
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *number, cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  if (number) *number = capture_number;
  if (graph) *graph = (cudaGraph_t)16;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) ANSWER(count, 1)
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags)
    ANSWER(runnable, new_handle())
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) { return launch(stream); }

// ---- Memory ----

typedef struct {
  char *start;
  size_t size;
  enum cudaMemoryType type;
} Allocation;

static void *allocations;  // A search tree, by address.
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;
static size_t in_use[3];  // By cudaMemoryType.

static int by_address(const void *first, const void *second) {
  const Allocation *a = first, *b = second;
  return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static void *remember(char *start, size_t size, enum cudaMemoryType type) {
  Allocation *allocation = malloc(sizeof *allocation);
  *allocation = (Allocation){start, size, type};
  pthread_mutex_lock(&allocations_lock);
  tsearch(allocation, &allocations, by_address);
  in_use[type] += size;
  pthread_mutex_unlock(&allocations_lock);
  return start;
}

static Allocation *find(const void *address) {
  pthread_mutex_lock(&allocations_lock);
  Allocation **found = tfind(&(Allocation){(char *)address, 1}, &allocations, by_address);
  Allocation *allocation = found ? *found : NULL;
  pthread_mutex_unlock(&allocations_lock);
  return allocation;
}

static cudaError_t forget(void *address) {
  Allocation *allocation = find(address);
  if (!allocation) return cudaSuccess;
  pthread_mutex_lock(&allocations_lock);
  tdelete(allocation, &allocations, by_address);
  in_use[allocation->type] -= allocation->size;
  pthread_mutex_unlock(&allocations_lock);
  munmap(allocation->start, allocation->size);
  free(allocation);
  return cudaSuccess;
}

static char *addresses(size_t size, int access) {
  return mmap(NULL, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// All such allocations are the same few pages, over and over.
static char *unbacked(size_t size) {
  static int pages;
  if (!pages && ftruncate(pages = memfd_create("unbacked", MFD_CLOEXEC), UNBACKED_FROM)) abort();
  char *start = addresses(size, PROT_NONE);
  for (size_t done = 0; done < size; done += UNBACKED_FROM) {
    size_t length = size - done < UNBACKED_FROM ? size - done : UNBACKED_FROM;
    mmap(start + done, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE, pages, 0);
  }
  return start;
}

static size_t free_bytes(void) {
  return setting("NULL_GPU_BYTES") - setting("NULL_GPU_TAKEN_BYTES") - in_use[cudaMemoryTypeDevice];
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = free_bytes();
  *total = setting("NULL_GPU_BYTES");
  return cudaSuccess;
}

// The host can neither read nor write the device's memory.
cudaError_t cudaMalloc(void **address, size_t size) {
  if (size > free_bytes()) return fail(cudaErrorMemoryAllocation);
  *address = remember(addresses(size, PROT_NONE), size, cudaMemoryTypeDevice);
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  if (address && capture_mode != cudaStreamCaptureModeRelaxed) forbidden_in_capture("cudaFree");
  return forget(address);
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
  if (in_use[cudaMemoryTypeHost] + size > setting("NULL_GPU_PINNABLE_BYTES")) {
    refused_pins++;
    return fail(cudaErrorMemoryAllocation);
  }
  int is_unbacked = setting("NULL_GPU_UNBACKED") && size >= UNBACKED_FROM;
  *address = remember(is_unbacked ? unbacked(size) : addresses(size, PROT_READ | PROT_WRITE), size, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *address) { return forget(address); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  Allocation *allocation = find(address);
  *attributes = (struct cudaPointerAttributes){
      .type = allocation ? allocation->type : cudaMemoryTypeUnregistered,
      .devicePointer = (void *)address,
  };
  return cudaSuccess;
}

// The host reads zeros, but a lone byte is 1: so every test of a whole tensor, such as whether it is finite, is true.
cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) memset(target, size == 1, size);
  if (kind != cudaMemcpyDeviceToDevice && forbidden_in_capture("a copy to or from the host")) return last_error;
  return launch(stream);
}

// ---- Kernels ----

static __thread cudaStream_t configured_stream;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream)
    ANSWER(&configured_stream, stream)
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *shared = 0;
  *stream = configured_stream;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
  return launch(stream);
}
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
  return launch(stream);
}
cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) { return launch(stream); }
int cuLaunchKernel(void *kernel, int gx, int gy, int gz, int bx, int by, int bz, int shared, void *stream) {
  return launch(stream);
}
int cuLaunchKernelEx(struct { unsigned grid[3], block[3], shared; void *stream; } *config) {
  return launch(config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  int built_for = capability() == 89 ? 86 : capability();  // torch's builds have no kernels for 8.9 itself.
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = THREADS_PER_BLOCK, .binaryVersion = built_for, .ptxVersion = built_for, .numRegs = 32};
  return cudaSuccess;
}
int cuFuncGetAttribute(int *value, int which, void *kernel) {
  enum { MOST_THREADS = 0, REGISTERS_USED = 4 };
  *value = which == MOST_THREADS ? THREADS_PER_BLOCK : which == REGISTERS_USED ? 32 : 0;
  return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) ANSWER(blocks, 2)
int cuModuleLoad(void **module, void *file) ANSWER(module, new_handle())
int cuModuleLoadData(void **module, void *image) ANSWER(module, new_handle())
int cuModuleGetFunction(void **kernel, void *module, char *name) ANSWER(kernel, new_handle())
int cuPointerGetAttribute(void **value, int which, void *address) ANSWER(value, address)
int cublasCreate_v2(void **handle) ANSWER(handle, new_handle())
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) ANSWER(found, 1)

// ---- The driver's calls, as the runtime looks them up ----

static int succeed(void) { return 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
int cuGetExportTable(void **table, void *id) {
  *table = NULL;
  return cudaErrorSymbolNotFound;
}
