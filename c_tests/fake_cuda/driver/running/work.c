// Copies, fills, pools and launches, as work on a stream; and how a kernel gives up.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "fake_cuda/driver/running/running.h"

int cuStreamIsCapturing(void* stream, unsigned* status);

// For tests: the timeout that the last of the library's kernels was given.
uint64_t fake_last_timeout_ns;

typedef struct {
  void* to;
  const void* from;
  size_t size;
  uint32_t word;
} copy_t;

static void copy_bytes(void* argument) {
  const copy_t* copy = argument;
  memcpy(copy->to, copy->from, copy->size);
}

static void fill_words(void* argument) {
  const copy_t* fill = argument;
  for (size_t i = 0; i < fill->size; i++) ((uint32_t*)fill->to)[i] = fill->word;
}

static void free_memory(void* memory) { fake_free(*(void**)memory); }

int cuMemcpyAsync(void* to, const void* from, size_t bytes, void* stream) {
  return enqueue(stream, copy_bytes, &(copy_t){to, from, bytes, 0}, sizeof(copy_t));
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  return cuMemcpyAsync(to, from, bytes, stream);
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  cuMemcpyAsync(to, from, bytes, stream);
  return cuStreamSynchronize(stream);
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
  return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
}

int cuMemsetD32Async(void* to, uint32_t word, size_t count, void* stream) {
  return enqueue(stream, fill_words, &(copy_t){to, NULL, count, word}, sizeof(copy_t));
}

// A real graph may allocate, but its launch can then wait for a peer's kernel.
int cuMemAllocAsync(void** memory, size_t bytes, void* stream) {
  unsigned is_capturing;
  cuStreamIsCapturing(stream, &is_capturing);
  REQUIRE(!is_capturing);
  *memory = fake_allocate(bytes);
  return SUCCESS;
}

int cuMemFreeAsync(void* memory, void* stream) {
  return enqueue(stream, free_memory, &memory, sizeof memory);
}

// Of a reset there is only the new id.
static uint64_t context_id;

int cuDevicePrimaryCtxReset_v2(void) {
  context_id++;
  return SUCCESS;
}

int cuCtxGetId(void* context, uint64_t* id) {
  REQUIRE(context != NULL);
  *id = context_id;
  return SUCCESS;
}

// A program's code begins with its number of ranks.
int nvrtcCompileProgram(char* program, int count, const char* const* options) {
  const char* prefix = "-DRANKS=";
  for (int i = 0; i < count; i++) {
    if (strncmp(options[i], prefix, strlen(prefix)) == 0) {
      snprintf(program, strlen(program), "%s", options[i] + strlen(prefix));
    }
  }
  return SUCCESS;
}

typedef struct {
  int ranks;
  char name[64];
} kernel_t;

int cuModuleGetFunction(kernel_t** kernel, const char* module, const char* name) {
  *kernel = malloc(sizeof **kernel);
  REQUIRE(*kernel != NULL);
  (*kernel)->ranks = (int)strtol(module, NULL, 10);
  snprintf((*kernel)->name, sizeof(*kernel)->name, "%s", name);
  return SUCCESS;
}

static void sleep_for(void* nanoseconds) {
  const uint64_t time = *(uint64_t*)nanoseconds;
  nanosleep(&(struct timespec){time / 1000000000, time % 1000000000}, NULL);
}

int cuLaunchKernel(const kernel_t* kernel, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** parameters) {
  (void)shared_bytes;
  MAY_FAIL();
  REQUIRE(blocks > 0 && threads > 0 && grid_y * grid_z * block_z == 1);
  const char* name = kernel->name;
  REQUIRE((block_y > 1) == (strcmp(name, "crewed_transfers") == 0));
  // The harness's.
  if (strcmp(name, "delay") == 0)
    return enqueue(stream, sleep_for, parameters[0], sizeof(uint64_t));

  const bool shares_factors = strcmp(name, "share_factors") == 0;
  const int capacity = strcmp(name, "single_transfer") == 0 ? 1
                       : strstr(name, "_transfers")         ? 16
                       : strcmp(name, "small_batch") == 0   ? 16
                       : strcmp(name, "large_batch") == 0   ? 512
                                                            : 0;
  REQUIRE(capacity || shares_factors || (strstr(name, "_shot_") && !strstr(name, "norm")));
  REQUIRE(kernel->ranks <= MOST_RANKS);
  const size_t bytes = capacity ? batch_bytes(capacity) : collective_bytes(shares_factors);
  launch_t* launch = calloc(1, sizeof *launch + bytes);
  REQUIRE(launch != NULL);
  memcpy(&launch->group, parameters[0], offsetof(group_t, segments[kernel->ranks]));
  memcpy(launch->call, parameters[1], bytes);
  launch->ranks = kernel->ranks, launch->capacity = capacity;
  fake_last_timeout_ns = launch->group.timeout_ns;
  void (*work)(void*) = capacity ? run_batch : shares_factors ? share_factors : run_collective;
  enqueue(stream, work, launch, sizeof *launch + bytes);
  free(launch);
  return SUCCESS;
}

uint64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

void pause_briefly(void) { sleep_for(&(uint64_t){20000}); }

bool has_failed(const group_t* group) { return group->mailbox->reason != NO_REASON; }

int obstacle(const group_t* group, int peer, uint64_t started_ns) {
  if (group->mailbox->aborted) return ABORTED;
  if (group->mailbox->presence[peer] != 0) return PEER_LOST;
  return now_ns() - started_ns > group->timeout_ns ? TIMED_OUT : NO_REASON;
}

void report(const group_t* group, int reason, int subject, int peer) {
  mailbox_t* mailbox = group->mailbox;
  mailbox->peer = peer, mailbox->subject = subject, mailbox->timeout_ns = group->timeout_ns;
  mailbox->missing[peer] = true;
  mailbox->reason = reason;
}
