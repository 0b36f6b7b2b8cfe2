// Each collective takes any size, offset, type and kind of buffer, differing by rank.
#include "harness/harness.h"

static void check_random_trials(collective_t collective) {
  // First with the default thresholds, then with small messages on the paths of large ones.
  const arena_t arenas[] = {
      new_arena(new_group(), 3 * MIB, COMMON_KINDS),
      new_arena(new_group_for(SYMM_MEM_ALGORITHM_TWO_SHOT), 64 * KIB, COMMON_KINDS)};
  for (int round = 0; round < affordable_rounds(240); round++) {
    const trial_t trial = random_trial(&arenas[round % 3 == 2], collective, mix(collective, round));
    run_trial(&trial);
  }
}

TEST(all_reduce, random_trials) { check_random_trials(ALL_REDUCE); }
TEST(one_shot, random_trials) { check_random_trials(ONE_SHOT); }
TEST(one_shot, random_trials_with_copy) { check_random_trials(ONE_SHOT_COPY); }
TEST(two_shot, random_trials) { check_random_trials(TWO_SHOT); }
TEST(reduce_scatter, random_trials) { check_random_trials(REDUCE_SCATTER); }
TEST(all_gather, random_trials) { check_random_trials(ALL_GATHER); }
TEST(broadcast, random_trials) { check_random_trials(BROADCAST); }
TEST(reduce, random_trials) { check_random_trials(REDUCE); }
TEST(gather, random_trials) { check_random_trials(GATHER); }
TEST(scatter, random_trials) { check_random_trials(SCATTER); }
TEST(all_to_all, random_trials) { check_random_trials(ALL_TO_ALL); }

TEST(collectives, counts_0_and_1) {
  const arena_t arena = new_arena(new_group(), job.size * sizeof(float), COMMON_KINDS);
  for (collective_t collective = 0; collective < COLLECTIVE_COUNT; collective++) {
    trial_t trial = sum_trial(arena.group, 0, collective);
    trial.collective = collective;
    describe_step("collective %d without buffers", collective);
    CHECK_OK(outcome(call_trial(&trial, job.stream), arena.group));
    for (trial.count = 0; trial.count <= 1; trial.count++) {
      place_at_random(&trial, &arena);
      run_trial(&trial);
    }
  }
}

// A default from docs/settings.md. `shared` has its KiB times W for 2, 4 and more ranks on a GPU.
static size_t inline_limit(const size_t shared[3]) {
  int gpus;
  CUDA(cuDeviceGetCount(&gpus));
  const size_t measured = shared[(job.size > 2) + (job.size > 4)] * KIB / job.size;
  const size_t modelled = 1200000 / (job.size > 1 ? job.size - 1 : 1);
  return (gpus == 1 && job.size > 1) || measured < modelled ? measured : modelled;
}

TEST(collectives, go_inline_by_the_size_of_a_part, .backends = CUDA_ONLY) {
  const arena_t arena = new_arena(new_group(), 3 * MIB, COMMON_KINDS);
  const size_t limit = inline_limit((size_t[]){3072, 2048, 768});
  const size_t broadcasts_limit = inline_limit((size_t[]){4608, 5120, 3584});
  const collective_t collectives[] = {REDUCE_SCATTER, ALL_GATHER, BROADCAST,
                                      GATHER,         SCATTER,    ALL_TO_ALL};
  for (size_t round = 0; round < 3 * COUNT_OF(collectives); round++) {
    const collective_t collective = collectives[round / 3];
    const size_t largest = (collective == BROADCAST ? broadcasts_limit : limit) / sizeof(float);
    trial_t trial = sum_trial(arena.group, largest - round % 3, round);
    trial.collective = collective;
    trial.root = job.size - 1;
    place_at_random(&trial, &arena);
    run_trial(&trial);
    check_algorithm(&trial, SYMM_MEM_ALGORITHM_ONE_SHOT_INLINE);
  }
}

TEST(collectives, a_pair_reduces_in_one_shot_for_longer, .backends = CUDA_ONLY, .min_ranks = 2,
     .max_ranks = 2) {
  const arena_t arena = new_arena(new_group(), 2 * MIB, COMMON_KINDS);
  const size_t largest = inline_limit((size_t[]){3584, 0, 0}) / sizeof(float);
  const collective_t collectives[] = {ALL_REDUCE, REDUCE, ONE_SHOT, ONE_SHOT_COPY};
  for (size_t round = 0; round < 2 * COUNT_OF(collectives); round++) {
    trial_t trial = sum_trial(arena.group, largest - round % 2, round);
    trial.collective = collectives[round / 2];
    place_at_random(&trial, &arena);
    run_trial(&trial);
    check_algorithm(&trial, SYMM_MEM_ALGORITHM_ONE_SHOT_INLINE);
  }
}

static void check_each_at(size_t bytes) {
  const arena_t arena = new_arena(new_group(), bytes, ONLY_JOINED | ONLY_ORDINARY);
  const collective_t collectives[] = {ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST,
                                      REDUCE,     GATHER,         SCATTER,    ALL_TO_ALL};
  for (size_t i = 0; i < COUNT_OF(collectives); i++) {
    const size_t count = bytes / sizeof(float) / most_parts(collectives[i], job.size);
    trial_t trial = sum_trial(arena.group, count, i);
    trial.collective = collectives[i];
    trial.root = job.size - 1;
    place_trial(&trial, &arena, ORDINARY);
    run_trial(&trial);
  }
  trial_t mixed = sum_trial(arena.group, bytes / sizeof(float), 9);
  // At this size, NCCL needs aligned elements.
  const size_t offset = job.rank * (on_nccl() ? sizeof(float) : 1) % (MAX_OFFSET + 1);
  share_buffer(&mixed, arena.inputs[job.rank % 2 ? ORDINARY : JOINED] + offset);
  run_trial(&mixed);
  mixed.collective = ALL_TO_ALL;
  mixed.count /= job.size;
  run_trial(&mixed);
}

// Ordinary buffers of this size pass through the stage in several rounds.
TEST(collectives, larger_than_the_stage) { check_each_at((job.on_gpu ? 40 : 2) * MIB + 12); }

// From 16 MiB on, outputs are written past the cache.
TEST(collectives, larger_than_the_cache, .backends = HOST_ONLY, .min_ranks = 2, .max_ranks = 2) {
  check_each_at(16 * MIB + 28);
}

static void check_only_the_root_needs_both_buffers(collective_t collective) {
  const arena_t arena = new_arena(new_group(), 2 * MIB, ONLY_ORDINARY);
  const size_t largest = arena.bytes / sizeof(float) / most_parts(collective, job.size);
  for (int round = 0; round < 2 * job.size; round++) {
    trial_t trial = sum_trial(arena.group, round % 2 ? 3 : largest, round);
    trial.collective = collective;
    trial.root = round / 2;
    place_trial(&trial, &arena, ORDINARY);
    prepare_trial(&trial);
    trial_t call = trial;
    if (job.rank != trial.root && flows[collective].only_root_sends) call.input = NULL;
    if (job.rank != trial.root && flows[collective].only_root_receives) call.output = NULL;
    CHECK_OK(call_trial(&call, job.stream));
    verify_trial(&trial);
  }
}

TEST(broadcast, only_the_root_needs_an_input) { check_only_the_root_needs_both_buffers(BROADCAST); }
TEST(scatter, only_the_root_needs_an_input) { check_only_the_root_needs_both_buffers(SCATTER); }
TEST(reduce, only_the_root_needs_an_output) { check_only_the_root_needs_both_buffers(REDUCE); }
TEST(gather, only_the_root_needs_an_output) { check_only_the_root_needs_both_buffers(GATHER); }

TEST(group_barrier, waits_for_the_slowest_rank) {
  symm_mem_group_t* group = new_group();
  uint32_t* stamp = allocate(UNJOINED, sizeof *stamp, NULL);
  symm_mem_handle_t* handle = rendezvous(stamp, group);
  write_word(stamp, 0);
  for (int late = 0; late < job.size; late++) {
    if (job.rank == late) delay_stream(5000);
    CHECK_OK(symm_mem_memset32(stamp, 0, late + 1, 1, job.stream));
    CHECK_OK(symm_mem_group_barrier(group, job.stream));
    void* theirs;
    CHECK_OK(symm_mem_get_buffer(handle, late, &theirs, NULL));
    CHECK_EQ(read_word(theirs), late + 1);
    CHECK_OK(outcome(symm_mem_group_barrier(group, job.stream), group));
  }
}
