/* The functions of the CUDA driver and of NCCL that the peer calls. They are loaded at run time, so
 * that one build, which needs no toolkit, serves any release of NCCL. */

#ifndef GPU_LIBRARIES_H
#define GPU_LIBRARIES_H

#include <stddef.h>

enum {
  CUDA_NOT_READY = 600,
  CUDA_STREAM_NON_BLOCKING = 1,
  CUDA_EVENT_DISABLE_TIMING = 2,
  CUDA_CAPTURE_THREAD_LOCAL = 1,
  NCCL_SUM = 0,
  NCCL_FLOAT32 = 7,
  NCCL_BFLOAT16 = 9,
  NCCL_WINDOW_SYMMETRIC = 1,
};

/* A context, stream, event, graph or communicator. */
typedef void* handle_t;

typedef struct {
  char bytes[128];
} nccl_id_t;

/* Each entry has a function's result, name and parameters. */
#define CUDA_FUNCTIONS(X)                                                                      \
  X(int, cuInit, unsigned)                                                                     \
  X(int, cuGetErrorName, int, const char**)                                                    \
  X(int, cuDeviceGetCount, int*)                                                               \
  X(int, cuDeviceGet, int*, int)                                                               \
  X(int, cuDevicePrimaryCtxRetain, handle_t*, int)                                             \
  X(int, cuCtxSetCurrent, handle_t)                                                            \
  X(int, cuMemAlloc_v2, char**, size_t)                                                        \
  X(int, cuMemcpyHtoDAsync_v2, char*, const void*, size_t, handle_t)                           \
  X(int, cuMemcpyDtoHAsync_v2, void*, const char*, size_t, handle_t)                           \
  X(int, cuMemcpyDtoDAsync_v2, char*, const char*, size_t, handle_t)                           \
  X(int, cuModuleLoad, handle_t*, const char*)                                                 \
  X(int, cuModuleGetFunction, handle_t*, handle_t, const char*)                                \
  X(int, cuLaunchKernel, handle_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, handle_t, void**, void**)                                                        \
  X(int, cuStreamCreate, handle_t*, unsigned)                                                  \
  X(int, cuStreamQuery, handle_t)                                                              \
  X(int, cuStreamSynchronize, handle_t)                                                        \
  X(int, cuEventCreate, handle_t*, unsigned)                                                   \
  X(int, cuEventRecord, handle_t, handle_t)                                                    \
  X(int, cuEventElapsedTime, float*, handle_t, handle_t)                                       \
  X(int, cuStreamBeginCapture_v2, handle_t, int)                                               \
  X(int, cuStreamEndCapture, handle_t, handle_t*)                                              \
  X(int, cuGraphInstantiateWithFlags, handle_t*, handle_t, unsigned long long)                 \
  X(int, cuGraphLaunch, handle_t, handle_t)                                                    \
  X(int, cuGraphExecDestroy, handle_t)                                                         \
  X(int, cuGraphDestroy, handle_t)

#define NCCL_FUNCTIONS(X)                                                             \
  X(int, ncclGetVersion, int*)                                                        \
  X(const char*, ncclGetErrorString, int)                                             \
  X(const char*, ncclGetLastError, handle_t)                                          \
  X(int, ncclGetUniqueId, nccl_id_t*)                                                 \
  X(int, ncclCommInitRank, handle_t*, int, nccl_id_t, int)                            \
  X(int, ncclCommAbort, handle_t)                                                     \
  X(int, ncclCommDestroy, handle_t)                                                   \
  X(int, ncclAllReduce, const void*, void*, size_t, int, int, handle_t, handle_t)     \
  X(int, ncclAllGather, const void*, void*, size_t, int, handle_t, handle_t)          \
  X(int, ncclReduceScatter, const void*, void*, size_t, int, int, handle_t, handle_t) \
  X(int, ncclBroadcast, const void*, void*, size_t, int, int, handle_t, handle_t)     \
  X(int, ncclSend, const void*, size_t, int, int, handle_t, handle_t)                 \
  X(int, ncclRecv, void*, size_t, int, int, handle_t, handle_t)                       \
  X(int, ncclGroupStart, void)                                                        \
  X(int, ncclGroupEnd, void)

/* From NCCL 2.27 on. */
#define NCCL_WINDOW_FUNCTIONS(X)       \
  X(int, ncclMemAlloc, char**, size_t) \
  X(int, ncclCommWindowRegister, handle_t, void*, size_t, handle_t*, int)

#define DECLARE_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
  CUDA_FUNCTIONS(DECLARE_POINTER)
  NCCL_FUNCTIONS(DECLARE_POINTER)
  NCCL_WINDOW_FUNCTIONS(DECLARE_POINTER)
  /* NULL before NCCL 2.28. */
  DECLARE_POINTER(int, ncclAlltoAll, const void*, void*, size_t, int, handle_t, handle_t)
} gpu_libraries_t;

extern gpu_libraries_t libraries;

void load_nccl(const char* path);
void load_nccl_windows(void);
void load_cuda_driver(void);
void check_cuda(const char* function, int code);
void check_nccl(const char* function, int code);

/* Calls that end the job if they fail. */
#define CUDA(function, ...) check_cuda(#function, libraries.function(__VA_ARGS__))
#define NCCL(function, ...) check_nccl(#function, libraries.function(__VA_ARGS__))

#endif
