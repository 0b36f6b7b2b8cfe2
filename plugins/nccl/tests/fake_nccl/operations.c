// Groups, sums, memory and the device API.
#include <string.h>

#include "fake_nccl/comm.h"

typedef struct {
  ncclComm_t comm;
  const int32_t* input;
  int32_t* output;
  size_t count;
  // A sum without a count stands for an init.
  void* stream;
} sum_t;

static _Thread_local int depth, held_count;
static _Thread_local sum_t held[16];

static void run_sum(void* argument) {
  const sum_t* sum = argument;
  shared_t* shared = sum->comm->shared;
  memcpy(shared->words[sum->comm->rank], sum->input, sum->count * sizeof(int32_t));
  barrier(sum->comm, true);
  for (size_t i = 0; i < sum->count; i++) {
    uint32_t total = 0;
    for (int rank = 0; rank < sum->comm->size; rank++) total += shared->words[rank][i];
    sum->output[i] = (int32_t)total;
  }
  barrier(sum->comm, true);
}

static void hold_back(sum_t sum) {
  REQUIRE(held_count < (int)(sizeof held / sizeof *held));
  held[held_count++] = sum;
}

void launch_held_back(ncclComm_t comm) {
  int kept = 0;
  for (int i = 0; i < held_count; i++) {
    if (held[i].comm != comm) {
      held[kept++] = held[i];
    } else if (held[i].count == 0) {
      await_ranks(comm);
    } else {
      enqueue(held[i].stream, run_sum, &held[i], sizeof held[i]);
    }
  }
  held_count = kept;
}

bool await_at_group_end(ncclComm_t comm) {
  if (depth > 0) hold_back((sum_t){.comm = comm});
  return depth > 0;
}

static ncclResult_t end_group(void) {
  if (--depth > 0) return ncclSuccess;
  while (held_count > 0 && held[0].comm->is_blocking) launch_held_back(held[0].comm);
  for (int i = 0; i < held_count; i++) held[i].comm->polls_left = 2;
  return held_count > 0 ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclGroupStart(void) { return depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd(void) {
  REQUIRE(depth > 0);
  return end_group();
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  REQUIRE(depth == 1);
  info->estimatedTime = (float)held_count;
  depth = held_count = 0;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t dtype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (dtype != ncclInt32 || op != ncclSum || count == 0 || count > MOST_WORDS) {
    return fail(ncclInvalidArgument, "the fake has only short sums of int32");
  }
  const sum_t sum = {idle(comm), input, output, count, stream};
  // As in NCCL, a lone rank does not wait for the end of its group.
  if (comm->size == 1) return enqueue(stream, run_sum, &sum, sizeof sum), ncclSuccess;
  depth++;
  hold_back(sum);
  return end_group();
}

ncclResult_t ncclMemAlloc(void** memory, size_t bytes) {
  *memory = fake_allocate(bytes);
  fake_nccl.allocations++;
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* memory) {
  fake_free(memory);
  fake_nccl.allocations--;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, size_t bytes, void** handle) {
  REQUIRE(idle(comm) && bytes > 0);
  *handle = data;
  return ncclSuccess;
}

// A window is GPU memory that holds its communicator.
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* data, size_t bytes, ncclWindow_t* window,
                                    int flags) {
  (void)flags;
  REQUIRE(ncclCommRegister(idle(comm), data, bytes, (void**)window) == ncclSuccess);
  fake_nccl.windows++;
  if (fake_nccl.lacks_symmetric_memory) return ncclSuccess;
  REQUIRE(ncclMemAlloc((void**)window, sizeof(ncclComm_t)) == ncclSuccess);
  *(ncclComm_t*)*window = comm;
  return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  fake_nccl.windows--;
  if (fake_nccl.lacks_symmetric_memory) return idle(comm), ncclSuccess;
  REQUIRE(*(ncclComm_t*)window == idle(comm));
  return ncclMemFree(window);
}

// So does a device communicator.
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, ncclComm_t* output) {
  REQUIRE(requirements != NULL);
  *output = idle(comm);
  fake_nccl.device_comms++;
  return ncclSuccess;
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclComm_t* device_comm) {
  REQUIRE(*device_comm == idle(comm));
  fake_nccl.device_comms--;
  return ncclSuccess;
}
