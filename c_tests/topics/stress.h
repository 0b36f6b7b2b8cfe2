// A seeded mix of collectives, transfers, signals, allocations and new groups, over groups that
// overlap. All ranks draw the same steps, and each skips those of groups that it is not in, so they
// drift apart. Every result is checked.
#pragma once

#include "harness/harness.h"

#define TRY(call)                           \
  do {                                      \
    const symm_mem_status_t tried = (call); \
    if (tried != SYMM_MEM_OK) return tried; \
  } while (0)

// Larger than the host's stage and ring, so that a message can take every path there.
enum { STRESS_BYTES = 320 << 10, MAILBOX_BYTES = 4096, PARTY_COUNT = 4 };

// What each buffer has room for. On a GPU, the paths of large transfers begin beyond STRESS_BYTES.
static inline size_t stress_capacity(void) {
  return job.on_gpu ? BEYOND_A_GPUS_SLOTS + 100 * KIB : STRESS_BYTES;
}

// A group, and its memory. Ranks outside it know only the members.
typedef struct {
  int size;
  int members[SYMM_MEM_MAX_RANKS];
  arena_t arena;
  // They hold the arena's input and its output. A mailbox for puts comes first in each.
  void* allocations[2];
  symm_mem_handle_t* handles[2];
} party_t;

typedef struct {
  uint64_t seed;
  int steps_taken;
  // Once a rank has stopped following the steps, only a timeout ends a `members_only` call.
  bool avoids_members_only;
  arena_t unjoined;
  // The first has all ranks, and stays. The others come and go.
  party_t parties[PARTY_COUNT];
} stress_t;

// Collective. It lasts until the test ends.
stress_t* new_stress(uint64_t seed);
// After a failure, the step's buffers have been overwritten, as a program is free to do.
symm_mem_status_t take_stress_step(stress_t* stress);
// All of the above, for a run in which nothing fails. It leaves its groups in place.
stress_t* run_stress(uint64_t seed, int steps);

// The steps that move data, for a member of the party. `seed` is the same on all.
symm_mem_status_t stress_collective(const party_t* party, uint64_t seed);
symm_mem_status_t stress_batch(const party_t* party, uint64_t seed);
symm_mem_status_t stress_send(const party_t* party, uint64_t seed);
symm_mem_status_t stress_signals(const party_t* party, uint64_t seed);
