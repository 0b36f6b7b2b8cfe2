// The part of the CUDA driver that the tests use. It is loaded at run time, so that one binary
// builds and runs without CUDA. Handles and device addresses are plain pointers here.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  int type;
  int device;
} cuda_location_t;

typedef struct {
  int type;
  int handle_types;
  cuda_location_t location;
  void* unused[2];
} cuda_allocation_properties_t;

typedef struct {
  cuda_location_t location;
  int access;
} cuda_access_t;

// Each entry is a function's exported name and its parameters.
#define CUDA_FUNCTIONS(F)                                                                        \
  F(cuInit, unsigned)                                                                            \
  F(cuGetErrorName, int, const char**)                                                           \
  F(cuDeviceGetCount, int*)                                                                      \
  F(cuDeviceGet, int*, int)                                                                      \
  F(cuDeviceGetAttribute, int*, int, int)                                                        \
  F(cuDeviceGetUuid_v2, uint8_t*, int)                                                           \
  F(cuDevicePrimaryCtxRetain, void**, int)                                                       \
  F(cuCtxCreate_v2, void**, unsigned, int)                                                       \
  F(cuCtxDestroy_v2, void*)                                                                      \
  F(cuCtxPopCurrent_v2, void**)                                                                  \
  F(cuCtxGetCurrent, void**)                                                                     \
  F(cuCtxSetCurrent, void*)                                                                      \
  F(cuCtxSynchronize, void)                                                                      \
  F(cuStreamCreate, void**, unsigned)                                                            \
  F(cuStreamDestroy_v2, void*)                                                                   \
  F(cuStreamSynchronize, void*)                                                                  \
  F(cuStreamWaitEvent, void*, void*, unsigned)                                                   \
  F(cuEventCreate, void**, unsigned)                                                             \
  F(cuEventRecord, void*, void*)                                                                 \
  F(cuEventDestroy_v2, void*)                                                                    \
  F(cuStreamBeginCapture_v2, void*, int)                                                         \
  F(cuStreamGetCaptureInfo_v2, void*, int*, uint64_t*, void**, void***, size_t*)                 \
  F(cuStreamEndCapture, void*, void**)                                                           \
  F(cuGraphInstantiateWithFlags, void**, void*, uint64_t)                                        \
  F(cuGraphLaunch, void*, void*)                                                                 \
  F(cuGraphDestroy, void*)                                                                       \
  F(cuGraphExecDestroy, void*)                                                                   \
  F(cuMemAlloc_v2, void**, size_t)                                                               \
  F(cuMemGetInfo_v2, size_t*, size_t*)                                                           \
  F(cuMemFree_v2, void*)                                                                         \
  F(cuMemAllocAsync, void**, size_t, void*)                                                      \
  F(cuMemFreeAsync, void*, void*)                                                                \
  F(cuMemGetAllocationGranularity, size_t*, const cuda_allocation_properties_t*, int)            \
  F(cuMemCreate, uint64_t*, size_t, const cuda_allocation_properties_t*, uint64_t)               \
  F(cuMemRelease, uint64_t)                                                                      \
  F(cuMemAddressReserve, void**, size_t, size_t, void*, uint64_t)                                \
  F(cuMemAddressFree, void*, size_t)                                                             \
  F(cuMemMap, void*, size_t, size_t, uint64_t, uint64_t)                                         \
  F(cuMemUnmap, void*, size_t)                                                                   \
  F(cuMemSetAccess, void*, size_t, const cuda_access_t*, size_t)                                 \
  F(cuPointerGetAttribute, void*, int, const void*)                                              \
  F(cuMemcpyHtoDAsync_v2, void*, const void*, size_t, void*)                                     \
  F(cuMemcpyDtoHAsync_v2, void*, const void*, size_t, void*)                                     \
  F(cuMemcpyDtoDAsync_v2, void*, const void*, size_t, void*)                                     \
  F(cuModuleLoadData, void**, const void*)                                                       \
  F(cuModuleGetFunction, void**, void*, const char*)                                             \
  F(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)

typedef struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
  CUDA_FUNCTIONS(DECLARE)
#undef DECLARE
  int device;
  void* context;
  // Ranks share a GPU without MPS, so each wait for a peer costs milliseconds.
  bool ranks_take_turns;
} cuda_t;

extern cuda_t cuda;

#define CUDA(call) check_cuda(__FILE__, __LINE__, #call, cuda.call)
void check_cuda(const char* file, int line, const char* call, int result);

// Returns why the machine has no GPU, or NULL. A GPU that is there but does not work is a failure.
const char* load_cuda(void);
// Makes the primary context of this rank's GPU current, and sets the job's device and stream.
void start_cuda(int local_rank);

// As in sm_90.
int cuda_architecture(void);

// These last until the test ends.
void* new_stream(void);
void* cuda_plain_memory(size_t bytes);
void* cuda_pool_memory(size_t bytes);
void* cuda_mapped_memory(size_t bytes);

// Captures the job's stream in the strictest mode, and gives a graph that is ready to launch.
void begin_capture(void);
void* end_capture(void);
// Begins a capture and invalidates it, as a forbidden call of the program would.
void begin_spoiled_capture(void);
void end_spoiled_capture(void);

bool cuda_has_mapped(const void* address);
