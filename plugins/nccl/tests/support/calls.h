// One operation on a communicator: its data, the call, and the check against the reference.
#pragma once

#include "support/comms.h"

// Parts up to the first two go with the ready flags. The last is beyond every inline algorithm, for
// 4-byte elements on two ranks or more.
enum { FEW = 3, SOME = 1021, MANY = 600001 };

// One rank of a communicator. Its buffers hold MANY words for each rank.
typedef struct {
  ncclComm_t comm;
  int rank, size;
  void* stream;
  char *input, *output;
} seat_t;

typedef enum {
  CALL_ALL_REDUCE,
  CALL_REDUCE_SCATTER,
  CALL_REDUCE,
  CALL_ALL_GATHER,
  CALL_ALL_TO_ALL,
  CALL_BROADCAST,
  CALL_GATHER,
  CALL_SCATTER,
  // An all-to-all of grouped sends and receives.
  CALL_SWAP,
  CALL_KINDS,
} call_kind_t;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): tests give the first fields in order.
typedef struct {
  call_kind_t kind;
  ncclDataType_t dtype;
  // Built in, or PREMUL_SUM.
  int op;
  size_t count;
  int root;
  flavour_t flavour;
  bool in_place;
  uint64_t seed;
  // If set, the factor of a pre-multiplied sum goes there.
  void* factor_on_gpu;
  // If set, the call is the function's `Config` form.
  const ncclCollConfig_t* config;
} call_t;

size_t seat_bytes(int size);
// With buffers from cuMemAlloc on the current GPU. Collective over the job.
seat_t new_seat(ncclComm_t comm, void* stream);
// With buffers from ncclMemAlloc.
seat_t new_registrable_seat(ncclComm_t comm, void* stream);
void* nccl_memory(size_t bytes);

call_t sum_call(size_t count, uint64_t seed);
void fill_buffers(const seat_t* seat, const call_t* call);
// Any thread may call this one.
ncclResult_t make_call(const seat_t* seat, const call_t* call);
// Waits for the seat's stream first.
void check_result(const seat_t* seat, const call_t* call);
void run_call(const seat_t* seat, call_t call);
// A short sum of int32 on the job's stream, which the fake NCCL can do too.
void check_sum(ncclComm_t comm);
