#include "gpu_job.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "board.h"
#include "watchdog.h"

enum { FIRST_VERSION_TO_SHARE_A_GPU = 23003, DRAIN_POLL_MICROSECONDS = 100000 };
enum { FIRST_VERSION_WITH_WINDOWS = 22700, WINDOW_PAGE_BYTES = 2 << 20 };

_Static_assert(sizeof(nccl_id_t) == BOARD_MESSAGE_BYTES, "the board carries the unique id");

handle_t stream;
_Atomic handle_t communicator;
static handle_t context, start_event, stop_event;

static void* abort_communicator(void* taken) {
  libraries.cuCtxSetCurrent(context);
  libraries.ncclCommAbort(taken);
  return NULL;
}

/* An abort makes NCCL's kernels return at once, but then waits for as long as a graph holds the
 * communicator. So it gets a thread, and this one waits only for the stream. */
static void end_kernels(void) {
  handle_t taken = atomic_exchange(&communicator, NULL);
  pthread_t thread;
  if (taken == NULL || pthread_create(&thread, NULL, abort_communicator, taken) != 0) return;
  libraries.cuCtxSetCurrent(context);
  do {
    usleep(DRAIN_POLL_MICROSECONDS);
  } while (libraries.cuStreamQuery(stream) == CUDA_NOT_READY);
}

/* Returns the number of GPUs. */
static int open_gpu(const peer_t* peer) {
  int gpus = 0, device = 0;
  CUDA(cuInit, 0);
  CUDA(cuDeviceGetCount, &gpus);
  if (gpus < 1) peer_fail("there is no GPU; `symm-mem doctor` may say why");
  CUDA(cuDeviceGet, &device, peer->rank % gpus);
  CUDA(cuDevicePrimaryCtxRetain, &context, device);
  CUDA(cuCtxSetCurrent, context);
  CUDA(cuStreamCreate, &stream, CUDA_STREAM_NON_BLOCKING);
  CUDA(cuEventCreate, &start_event, 0);
  CUDA(cuEventCreate, &stop_event, 0);
  return gpus;
}

/* Sets NCCL's variables, and returns the words for how the ranks will reach one another. */
static const char* choose_transport(peer_t* peer, int version, int gpus) {
  setenv("NCCL_SOCKET_IFNAME", "lo", true);
  setenv("NCCL_IB_DISABLE", "1", true);
  /* NCCL's fastest mode for graphs, in which it orders them no more than symm_mem does. */
  setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", false);
  if (peer->ranks <= gpus) return "a GPU for each rank";
  setenv("NCCL_NVLS_ENABLE", "0", true);
  /* The ranks' kernels wait for one another, so all must fit on the GPU at once. */
  setenv("NCCL_MAX_CTAS", peer->ranks > 4 * gpus ? "16" : "32", false);
  if (version >= FIRST_VERSION_TO_SHARE_A_GPU) {
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", true);
    return "shared GPU memory";
  }
  /* Older releases refuse two ranks on one GPU, unless they seem to be on different hosts. */
  char host[32];
  (void)snprintf(host, sizeof host, "rank-%d", peer->rank);
  setenv("NCCL_HOSTID", host, true);
  peer->most_bytes = 16 << 20;
  peer->reason_to_skip = "over sockets, sizes above 16 MiB would take most of the run";
  return "loopback sockets";
}

void start_gpu_job(peer_t* peer, const char* nccl_library) {
  board_open(peer);
  watchdog_start(end_kernels);
  load_nccl(nccl_library);
  load_cuda_driver();

  int version = 0;
  NCCL(ncclGetVersion, &version);
  static char description[64];
  (void)snprintf(description, sizeof description, "%d.%d.%d (%s)", version / 10000,
                 version / 100 % 100, version % 100,
                 choose_transport(peer, version, open_gpu(peer)));
  peer->version = description;
}

void form_communicator(const peer_t* peer) {
  nccl_id_t id = {0};
  if (peer->rank == 0) NCCL(ncclGetUniqueId, &id);
  board_broadcast(id.bytes);
  handle_t formed = NULL;
  NCCL(ncclCommInitRank, &formed, peer->ranks, id, peer->rank);
  communicator = formed;
}

void end_communicator(void) {
  board_barrier();
  NCCL(ncclCommDestroy, atomic_exchange(&communicator, NULL));
}

char* new_window(size_t bytes) {
  int version = 0;
  NCCL(ncclGetVersion, &version);
  if (version < FIRST_VERSION_WITH_WINDOWS || getenv("NCCL_HOSTID") != NULL) return NULL;
  bytes = (bytes + WINDOW_PAGE_BYTES - 1) / WINDOW_PAGE_BYTES * WINDOW_PAGE_BYTES;
  char* buffer = NULL;
  handle_t window = NULL;
  load_nccl_windows();
  NCCL(ncclMemAlloc, &buffer, bytes);
  NCCL(ncclCommWindowRegister, communicator, buffer, bytes, &window, NCCL_WINDOW_SYMMETRIC);
  return window != NULL ? buffer : NULL;
}

graph_t capture(void (*enqueue)(const void*), const void* argument, int calls) {
  graph_t graph = {0};
  /* In the global mode, a call on one of NCCL's threads could spoil the capture. */
  CUDA(cuStreamBeginCapture_v2, stream, CUDA_CAPTURE_THREAD_LOCAL);
  for (int done = 0; done < calls; done++) enqueue(argument);
  CUDA(cuStreamEndCapture, stream, &graph.captured);
  CUDA(cuGraphInstantiateWithFlags, &graph.executable, graph.captured, 0);
  return graph;
}

void destroy_graph(graph_t graph) {
  CUDA(cuGraphExecDestroy, graph.executable);
  CUDA(cuGraphDestroy, graph.captured);
}

int64_t time_graph(graph_t graph) {
  board_barrier();
  /* An untimed round brings the ranks' streams into step, and hides the cost of the launch. */
  CUDA(cuGraphLaunch, graph.executable, stream);
  CUDA(cuEventRecord, start_event, stream);
  CUDA(cuGraphLaunch, graph.executable, stream);
  CUDA(cuEventRecord, stop_event, stream);
  CUDA(cuStreamSynchronize, stream);
  float milliseconds = 0;
  CUDA(cuEventElapsedTime, &milliseconds, start_event, stop_event);
  return (int64_t)(milliseconds * 1e6);
}
