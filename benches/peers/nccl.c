/* Times NCCL on plain buffers or in windows, by graph replay. compare.py builds and runs it.
 *
 * Usage: symm-mem run -n N [--mps] nccl_peer OPERATION DTYPE BYTES,... LIBRARY [windows]
 */

#include <string.h>

#include "board.h"
#include "data.h"
#include "gpu_job.h"
#include "method.h"

static peer_t peer = {
    .on_gpu = true,
    .functions = {"ncclAllReduce", "ncclAllGather", "ncclReduceScatter", "ncclBroadcast",
                  "grouped ncclSend, ncclRecv", "ncclSend, ncclRecv", "grouped ncclSend, ncclRecv"},
};

char* peer_allocate(size_t bytes) {
  char* buffer = peer.is_symmetric ? new_window(bytes) : NULL;
  if (buffer != NULL) return buffer;
  if (peer.is_symmetric) {
    peer.reason_to_skip = "this release gives no window here";
    peer.most_bytes = 0;
  }
  CUDA(cuMemAlloc_v2, &buffer, bytes);
  return buffer;
}

void peer_write(char* target, const void* source, size_t bytes) {
  CUDA(cuMemcpyHtoDAsync_v2, target, source, bytes, stream);
  CUDA(cuStreamSynchronize, stream);
}

void peer_read(void* target, const char* source, size_t bytes) {
  CUDA(cuMemcpyDtoHAsync_v2, target, source, bytes, stream);
  CUDA(cuStreamSynchronize, stream);
}

static void enqueue_all_to_all(const trial_t* trial, int dtype) {
  check_nccl("ncclGroupStart", libraries.ncclGroupStart());
  for (int rank = 0; rank < peer.ranks; rank++) {
    size_t offset = rank * trial->count * element_bytes(trial->dtype);
    NCCL(ncclSend, trial->input + offset, trial->count, dtype, rank, communicator, stream);
    NCCL(ncclRecv, trial->output + offset, trial->count, dtype, rank, communicator, stream);
  }
  check_nccl("ncclGroupEnd", libraries.ncclGroupEnd());
}

static void enqueue_shift(const trial_t* trial, int dtype) {
  size_t count = trial->count;
  bool is_grouped = trial->operation == SENDRECV, sends_first = !is_grouped && peer.rank == 0;
  if (is_grouped) check_nccl("ncclGroupStart", libraries.ncclGroupStart());
  if (sends_first) NCCL(ncclSend, trial->input, count, dtype, trial->next, communicator, stream);
  NCCL(ncclRecv, trial->output, count, dtype, trial->previous, communicator, stream);
  if (!sends_first) NCCL(ncclSend, trial->input, count, dtype, trial->next, communicator, stream);
  if (is_grouped) check_nccl("ncclGroupEnd", libraries.ncclGroupEnd());
}

static void enqueue(const void* argument) {
  const trial_t* trial = argument;
  int dtype = trial->dtype == FLOAT32 ? NCCL_FLOAT32 : NCCL_BFLOAT16;
  char *input = trial->input, *output = trial->output;
  if (trial->operation == ALL_REDUCE) {
    NCCL(ncclAllReduce, input, output, trial->count, dtype, NCCL_SUM, communicator, stream);
  } else if (trial->operation == ALL_GATHER) {
    NCCL(ncclAllGather, input, output, trial->count, dtype, communicator, stream);
  } else if (trial->operation == REDUCE_SCATTER) {
    NCCL(ncclReduceScatter, input, output, trial->count, dtype, NCCL_SUM, communicator, stream);
  } else if (trial->operation == BROADCAST) {
    NCCL(ncclBroadcast, input, output, trial->count, dtype, ROOT, communicator, stream);
  } else if (trial->operation == ALL_TO_ALL && libraries.ncclAlltoAll != NULL) {
    NCCL(ncclAlltoAll, input, output, trial->count, dtype, communicator, stream);
  } else if (trial->operation == ALL_TO_ALL) {
    enqueue_all_to_all(trial, dtype);
  } else {
    enqueue_shift(trial, dtype);
  }
}

void peer_call_once(const trial_t* trial, bool as_timed) {
  board_barrier();
  if (as_timed) {
    graph_t graph = capture(enqueue, trial, 1);
    CUDA(cuGraphLaunch, graph.executable, stream);
    CUDA(cuStreamSynchronize, stream);
    destroy_graph(graph);
  } else {
    enqueue(trial);
    CUDA(cuStreamSynchronize, stream);
  }
}

void peer_time(const trial_t* trial, int calls, int count, int64_t nanoseconds[]) {
  graph_t graph = capture(enqueue, trial, calls);
  for (int sample = 0; sample < count; sample++) nanoseconds[sample] = time_graph(graph);
  board_barrier();
  destroy_graph(graph);
}

int main(int argc, char** argv) {
  peer.is_symmetric = argc == 6 && strcmp(argv[5], "windows") == 0;
  if (argc != 5 + peer.is_symmetric) {
    peer_fail("usage: nccl_peer OPERATION DTYPE BYTES,... LIBRARY [windows]");
  }
  reserve_stdout();
  plan_t plan = parse_plan(argv + 1);
  start_gpu_job(&peer, argv[4]);
  if (libraries.ncclAlltoAll != NULL) peer.functions[ALL_TO_ALL] = "ncclAlltoAll";
  form_communicator(&peer);

  int code = run_plan(&plan, &peer);
  end_communicator();
  return code;
}
