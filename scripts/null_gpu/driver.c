/* The CUDA calls whose answers torch and Triton read, answered as an H100 would. No kernel runs.
 *
 * Device memory is a range of addresses with nothing behind them, and what is copied from it is zero.
 * library.py defines every other CUDA function as one that does nothing and succeeds.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "driver_types.h"

/* Read by counting.py. */
long null_gpu_launches, null_gpu_waits;

/* The card. */

#define MEMORY (81559ull << 20)
#define SHARED_PER_BLOCK 49152
#define SHARED_PER_BLOCK_AT_MOST 232448
#define SHARED_PER_PROCESSOR 233472

/* The runtime and the driver number these alike. */
static const int ATTRIBUTES[256] = {
    [cudaDevAttrComputeCapabilityMajor] = 9,
    [cudaDevAttrMultiProcessorCount] = 132,
    [cudaDevAttrWarpSize] = 32,
    [cudaDevAttrClockRate] = 1980000,
    [cudaDevAttrMemoryClockRate] = 2619000,
    [cudaDevAttrGlobalMemoryBusWidth] = 5120,
    [cudaDevAttrL2CacheSize] = 50 << 20,
    [cudaDevAttrMaxThreadsPerBlock] = 1024,
    [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
    [cudaDevAttrMaxBlocksPerMultiprocessor] = 32,
    [cudaDevAttrMaxBlockDimX] = 1024,
    [cudaDevAttrMaxBlockDimY] = 1024,
    [cudaDevAttrMaxBlockDimZ] = 64,
    [cudaDevAttrMaxGridDimX] = INT32_MAX,
    [cudaDevAttrMaxGridDimY] = 65535,
    [cudaDevAttrMaxGridDimZ] = 65535,
    [cudaDevAttrMaxRegistersPerBlock] = 65536,
    [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
    [cudaDevAttrMaxSharedMemoryPerBlock] = SHARED_PER_BLOCK,
    [cudaDevAttrMaxSharedMemoryPerBlockOptin] = SHARED_PER_BLOCK_AT_MOST,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = SHARED_PER_PROCESSOR,
    [cudaDevAttrReservedSharedMemoryPerBlock] = 1024,
};

int cudaDeviceGetAttribute(int *value, unsigned attribute) {
    *value = attribute < 256 ? ATTRIBUTES[attribute] : 0;
    return cudaSuccess;
}

int cuDeviceGetAttribute(int *value, unsigned attribute) { return cudaDeviceGetAttribute(value, attribute); }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    const int *of = ATTRIBUTES;
    *properties = (struct cudaDeviceProp){
        .name = "NVIDIA H100 80GB HBM3",
        .totalGlobalMem = MEMORY,
        .major = of[cudaDevAttrComputeCapabilityMajor],
        .multiProcessorCount = of[cudaDevAttrMultiProcessorCount],
        .warpSize = of[cudaDevAttrWarpSize],
        .memoryBusWidth = of[cudaDevAttrGlobalMemoryBusWidth],
        .l2CacheSize = of[cudaDevAttrL2CacheSize],
        .maxThreadsPerBlock = of[cudaDevAttrMaxThreadsPerBlock],
        .maxThreadsPerMultiProcessor = of[cudaDevAttrMaxThreadsPerMultiProcessor],
        .maxBlocksPerMultiProcessor = of[cudaDevAttrMaxBlocksPerMultiprocessor],
        .maxThreadsDim = {of[cudaDevAttrMaxBlockDimX], of[cudaDevAttrMaxBlockDimY], of[cudaDevAttrMaxBlockDimZ]},
        .maxGridSize = {of[cudaDevAttrMaxGridDimX], of[cudaDevAttrMaxGridDimY], of[cudaDevAttrMaxGridDimZ]},
        .regsPerBlock = of[cudaDevAttrMaxRegistersPerBlock],
        .regsPerMultiprocessor = of[cudaDevAttrMaxRegistersPerMultiprocessor],
        .sharedMemPerBlock = SHARED_PER_BLOCK,
        .sharedMemPerBlockOptin = SHARED_PER_BLOCK_AT_MOST,
        .sharedMemPerMultiprocessor = SHARED_PER_PROCESSOR,
    };
    return cudaSuccess;
}

/* Questions with one answer, which goes to the first argument. */

#define ANSWER(function, type, value) \
    int function(type *answer) {      \
        *answer = (value);            \
        return cudaSuccess;           \
    }

#define CONTEXT 8
#define VERSION 13000

ANSWER(cudaGetDeviceCount, int, 1)
ANSWER(cuDeviceGetCount, int, 1)
ANSWER(cudaGetDevice, int, 0)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cuCtxGetDevice, int, 0)
ANSWER(cuCtxGetCurrent, intptr_t, CONTEXT)
ANSWER(cuDevicePrimaryCtxRetain, intptr_t, CONTEXT)
ANSWER(cuCtxGetLimit, size_t, 1 << 30)
ANSWER(cudaDriverGetVersion, int, VERSION)
ANSWER(cudaRuntimeGetVersion, int, VERSION)
ANSWER(cuDriverGetVersion, int, VERSION)
ANSWER(cudaEventElapsedTime, float, 1) /* So autotuning keeps its first candidate. */
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)

static intptr_t last_handle = CONTEXT;
#define NEW_HANDLE(function) ANSWER(function, intptr_t, __atomic_add_fetch(&last_handle, 8, __ATOMIC_RELAXED))

NEW_HANDLE(cudaStreamCreate)
NEW_HANDLE(cudaStreamCreateWithFlags)
NEW_HANDLE(cudaStreamCreateWithPriority)
NEW_HANDLE(cudaEventCreate)
NEW_HANDLE(cudaEventCreateWithFlags)
NEW_HANDLE(cuModuleLoad)
NEW_HANDLE(cuModuleLoadData)
NEW_HANDLE(cuModuleGetFunction)
NEW_HANDLE(__cudaGetKernel)
NEW_HANDLE(cublasCreate_v2)
NEW_HANDLE(cublasLtCreate)
NEW_HANDLE(cublasLtMatmulDescCreate)
NEW_HANDLE(cublasLtMatmulPreferenceCreate)
NEW_HANDLE(cublasLtMatrixLayoutCreate)
NEW_HANDLE(cusolverDnCreate)

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = 1;
    return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

int cudaStreamIsCapturing(void *stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void *stream, enum cudaStreamCaptureStatus *status) {
    return cudaStreamIsCapturing(stream, status);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) {
    *kernel = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
}

int cuFuncGetAttribute(int *value, int attribute) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 }; /* Of cuda.h, whose declarations would clash with these. */
    *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == NUM_REGS ? 32 : 0;
    return cudaSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
    *found = 1;
    return cudaSuccess;
}

const char *cudaGetErrorName(int error) { return "cudaErrorUnknown"; }
const char *cudaGetErrorString(int error) { return "the null GPU refused a call"; }

/* Work, which is counted. */

#define COUNT(function, counter)                           \
    int function(void) {                                   \
        __atomic_add_fetch(&counter, 1, __ATOMIC_RELAXED); \
        return cudaSuccess;                                \
    }

COUNT(cudaLaunchKernel, null_gpu_launches)
COUNT(cudaLaunchKernelExC, null_gpu_launches)
COUNT(__cudaLaunchKernel, null_gpu_launches)
COUNT(cuLaunchKernel, null_gpu_launches)
COUNT(cuLaunchKernelEx, null_gpu_launches)
COUNT(cudaMemsetAsync, null_gpu_launches)
COUNT(cublasGemmEx, null_gpu_launches)
COUNT(cublasGemmStridedBatchedEx, null_gpu_launches)
COUNT(cublasSgemm_v2, null_gpu_launches)
COUNT(cublasSgemmStridedBatched, null_gpu_launches)
COUNT(cublasStrsmBatched, null_gpu_launches)
COUNT(cublasLtMatmul, null_gpu_launches)
COUNT(cudaDeviceSynchronize, null_gpu_waits)
COUNT(cudaStreamSynchronize, null_gpu_waits)
COUNT(cudaEventSynchronize, null_gpu_waits)

/* Memory. It never runs out, so that a peak above the card's size can be reported. */

#define FIRST_ADDRESS (1ull << 45)
#define PAGE (2ull << 20)
static uintptr_t next_address = FIRST_ADDRESS;

static int is_on_device(const void *address) {
    return FIRST_ADDRESS <= (uintptr_t)address && (uintptr_t)address < next_address;
}

int cudaMalloc(uintptr_t *address, size_t size) {
    *address = __atomic_fetch_add(&next_address, (size + PAGE - 1) / PAGE * PAGE, __ATOMIC_RELAXED);
    return cudaSuccess;
}

int cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = MEMORY;
    return cudaSuccess;
}

int cudaHostAlloc(void **address, size_t size) { return posix_memalign(address, 4096, size); }

int cudaFreeHost(void *address) {
    free(address);
    return cudaSuccess;
}

/* A large copy to the host is left unwritten, so that offloaded tensors take none of this machine's memory. */
int cudaMemcpyAsync(void *target, const void *source, size_t size) {
    if (!is_on_device(target) && !is_on_device(source)) {
        memmove(target, source, size);
        return cudaSuccess;
    }
    if (!is_on_device(target) && size < (1 << 20)) memset(target, 0, size);
    return cudaLaunchKernel();
}

int cudaMemcpy(void *target, const void *source, size_t size) {
    cudaMemcpyAsync(target, source, size);
    return cudaStreamSynchronize();
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    enum cudaMemoryType type = is_on_device(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    *attributes = (struct cudaPointerAttributes){.type = type, .devicePointer = address};
    return cudaSuccess;
}

/* Triton asks for a pointer's address on the device, and refuses a CPU's tensor by this error. */
int cuPointerGetAttribute(void **value, int attribute, void *address) {
    *value = address;
    return is_on_device(address) ? cudaSuccess : cudaErrorInvalidValue;
}

/* Loading. */

static int do_nothing(void) { return cudaSuccess; }

int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *status) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : do_nothing;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
    return cudaGetDriverEntryPoint(name, function, flags, status);
}

void **__cudaRegisterFatBinary(void) {
    static void *module;
    return &module;
}
