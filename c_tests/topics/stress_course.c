// The course of a stress run, and its steps that make groups and memory.
#include <string.h>

#include "topics/stress.h"

enum { LEAD_BYTES = MAILBOX_BYTES + 256 };

static int rank_in(const party_t* party) {
  for (int rank = 0; rank < party->size; rank++) {
    if (party->members[rank] == job.rank) return rank;
  }
  return -1;
}

// On a GPU, set-up can wait for a kernel that waits for this rank. So no rank starts one meanwhile.
static symm_mem_status_t settle(const stress_t* stress) {
  if (!job.on_gpu) return SYMM_MEM_OK;
  return symm_mem_group_barrier(stress->parties[0].arena.group, SYMM_MEM_ON_HOST);
}

// Each rank lets go in an order of its own.
static void release_in_any_order(void** resources, size_t count, uint64_t seed) {
  for (random_t own = {.seed = mix(seed, job.rank)}; count > 0; count--) {
    void** drawn = &resources[random_below(&own, count)];
    if (*drawn) clean_up_now(*drawn);
    *drawn = resources[count - 1];
  }
}

static symm_mem_status_t reallocate(party_t* party, int which, uint64_t seed) {
  release_in_any_order((void*[]){party->allocations[which], party->handles[which]}, 2, seed);
  const int64_t bytes = LEAD_BYTES + MAX_OFFSET + stress_capacity() + GUARD_BYTES + seed % 10000;
  void** data = &party->allocations[which];
  CHECK_OK(symm_mem_empty(&bytes, 1, SYMM_MEM_UINT8, job.device, data));
  (which ? party->arena.outputs : party->arena.inputs)[JOINED] =
      (char*)own_symmetric(*data) + LEAD_BYTES;
  TRY(symm_mem_rendezvous(*data, party->arena.group, &party->handles[which]));
  own_handle(party->handles[which]);
  return SYMM_MEM_OK;
}

static symm_mem_status_t furnish(const stress_t* stress, party_t* party, symm_mem_group_t* group,
                                 uint64_t seed) {
  party->arena = stress->unjoined;
  party->arena.group = group;
  for (int which = 0; group && which < 2; which++) TRY(reallocate(party, which, mix(seed, which)));
  return SYMM_MEM_OK;
}

// A child of some of the parent's ranks, in any order, takes the place of `party`.
static symm_mem_status_t regroup(stress_t* stress, party_t* party, const party_t* parent,
                                 uint64_t seed) {
  random_t shared = {.seed = seed};
  int32_t ranks[SYMM_MEM_MAX_RANKS] = {0};
  for (int i = 0; i < parent->size; i++) {
    const size_t place = random_below(&shared, i + 1);
    ranks[i] = ranks[place];
    ranks[place] = i;
  }
  party_t child = {.size = parent->size - (int)random_below(&shared, parent->size / 2 + 1)};
  for (int i = 0; i < child.size; i++) child.members[i] = parent->members[ranks[i]];

  enum { BY_LIST, BY_SPLIT, BY_MEMBERS };
  const size_t way = random_below(&shared, stress->avoids_members_only ? 2 : 3);
  const symm_mem_group_options_t options = {.struct_size = sizeof options,
                                            .members_only = way == BY_MEMBERS};
  const int rank = rank_in(&child), color = rank < 0 ? SYMM_MEM_NO_COLOR : 0;
  symm_mem_group_t *group = NULL, *from = parent->arena.group;
  if (from) {
    TRY(way == BY_SPLIT ? symm_mem_group_split(from, color, rank, &options, &group)
                        : symm_mem_new_group(from, ranks, child.size, &options, &group));
  }
  CHECK_EQ(group ? group_rank(own_group(group)) : -1, rank);
  void* old[] = {party->arena.group, party->allocations[0], party->allocations[1],
                 party->handles[0], party->handles[1]};
  release_in_any_order(old, COUNT_OF(old), seed);
  *party = child;
  return furnish(stress, party, group, seed);
}

stress_t* new_stress(uint64_t seed) {
  stress_t* stress = scratch(sizeof *stress);
  stress->seed = mix(seed, job.size);
  stress->unjoined = new_arena(NULL, stress_capacity(), 1 << UNJOINED | 1 << ORDINARY);
  // Larger collectives would spend the run on their reference.
  stress->unjoined.bytes = STRESS_BYTES;
  party_t* all = &stress->parties[0];
  for (; all->size < job.size; all->size++) all->members[all->size] = all->size;
  CHECK_OK(furnish(stress, all, new_unused_group(), stress->seed));
  for (int i = 1; i < PARTY_COUNT; i++) {
    CHECK_OK(regroup(stress, &stress->parties[i], all, mix(~stress->seed, i)));
    sync_ranks();
  }
  return stress;
}

static void overwrite_buffers(const arena_t* arena) {
  for (memory_kind_t kind = JOINED; kind <= ORDINARY; kind++) {
    fill_bytes(arena->inputs[kind], 0x3c, stress_capacity());
    fill_bytes(arena->outputs[kind], 0x3c, stress_capacity());
  }
}

symm_mem_status_t take_stress_step(stress_t* stress) {
  static symm_mem_status_t (*const traffic[])(const party_t*, uint64_t) = {
      stress_collective, stress_collective, stress_collective, stress_collective,
      stress_batch,      stress_batch,      stress_send,       stress_signals};
  random_t shared = {.seed = mix(stress->seed, stress->steps_taken++)};
  const size_t index = random_below(&shared, PARTY_COUNT);
  const size_t action = random_below(&shared, COUNT_OF(traffic) + 2);
  const uint64_t seed = random_bits(&shared);
  party_t *parties = stress->parties, *party = &parties[index];
  describe_step("step %d, action %zu in party %zu", stress->steps_taken, action, index);
  if (action < COUNT_OF(traffic)) {
    if (!party->arena.group) return SYMM_MEM_OK;
    const size_t owned = owned_count();
    const symm_mem_status_t status = traffic[action](party, seed);
    if (status != SYMM_MEM_OK) overwrite_buffers(&party->arena);
    clean_up_beyond(owned);
    return status;
  }
  TRY(settle(stress));
  if (action > COUNT_OF(traffic) && index > 0) {
    TRY(regroup(stress, party, &parties[random_below(&shared, index)], seed));
  } else if (party->arena.group) {
    TRY(reallocate(party, (int)(seed % 2), seed));
  }
  return settle(stress);
}

stress_t* run_stress(uint64_t seed, int steps) {
  stress_t* stress = new_stress(seed);
  for (int step = 0; step < steps; step++) CHECK_OK(take_stress_step(stress));
  sync_ranks();
  return stress;
}
