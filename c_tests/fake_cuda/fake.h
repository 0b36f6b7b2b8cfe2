// A CUDA driver and an NVRTC for machines without a GPU, and how a test steers and watches them.
//
// GPU memory is host memory. Of the kernels, only the multimem self-test does anything. A call that
// breaks a rule of CUDA's documentation ends the process.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FAKE_GPUS = 8, FAKE_PAGE_BYTES = 2 << 20 };

typedef struct {
  // The library asks once in a process.
  bool lacks_multicast, lacks_mps;
  size_t multicast_granularity;
  // Counts down with each call that can fail, or with each to `only`. The call that takes it from 1
  // to 0 fails, and leaves its name in `failed`.
  int calls_until_fault;
  const char *only, *failed;
  // If set, that call first calls this with NULL.
  void (*on_fault)(void*);
  // The self-test's sums of 16-bit types leave out a rank, or its stores miss the last GPU.
  bool adds_wrongly, stores_wrongly;
  // The GPU cannot map memory that another process made.
  bool lacks_peer_access;
  // What the driver says is free, whatever has been allocated.
  size_t free_bytes;
  // No event completes while this is set.
  atomic_bool is_busy;

  // What the process holds.
  atomic_int handles, reservations, objects, bindings;
  // What it has done.
  atomic_int multicast_calls, compilations, self_tests, early_launches, load_balanced_launches;
  const char* last_kernel;
  // The threads are those of one crew.
  unsigned last_blocks, last_crews, last_threads;
  // The word that a stream was last made to wait for.
  atomic_uint* awaited_word;
} fake_cuda_t;

extern fake_cuda_t fake;

// The memory that a multicast address stands for on the object's GPU number `member`, counted in
// the order in which they were added. It is NULL past the last.
void* fake_replica(const void* multicast, int member);

// A bit for each GPU, other than the memory's own, that has been given access to it.
unsigned fake_peers_with_access(const void* address);

// Memory of the current GPU, for the fakes of other libraries. It costs nothing until it is
// touched.
void* fake_allocate(size_t bytes);
void fake_free(void* memory);
