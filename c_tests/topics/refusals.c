// A collective with bad arguments is refused and not counted. Only rank 0 makes the bad calls, so
// the good one that follows would mismatch if they were.
#include "harness/harness.h"

#define F32_SUM SYMM_MEM_FLOAT32, SYMM_MEM_SUM

TEST(refusals, unknown_type_operator_or_root) {
  symm_mem_group_t* group = new_group();
  const trial_t good = run_sum(group, 8);
  void *in = good.input, *out = good.output;
  if (job.rank == 0) {
    CHECK_INVALID(symm_mem_all_reduce(in, out, 1, DTYPE_COUNT, SYMM_MEM_SUM, group, job.stream));
    CHECK_INVALID(symm_mem_all_reduce(in, out, 1, -1, SYMM_MEM_SUM, group, job.stream));
    CHECK_INVALID(symm_mem_all_reduce(in, out, 1, SYMM_MEM_INT8, OP_COUNT, group, job.stream));
    CHECK_INVALID(symm_mem_all_reduce(in, out, 1, SYMM_MEM_INT8, -1, group, job.stream));
    CHECK_INVALID(symm_mem_broadcast(in, out, 1, SYMM_MEM_INT8, job.size, group, job.stream));
    CHECK_INVALID(symm_mem_broadcast(in, out, 1, SYMM_MEM_INT8, -1, group, job.stream));
  }
  run_trial(&good);
}

TEST(refusals, operator_that_the_type_lacks) {
  symm_mem_group_t* group = new_group();
  const trial_t good = run_sum(group, 8);
  const collective_t collectives[] = {ALL_REDUCE, ONE_SHOT, TWO_SHOT, REDUCE_SCATTER, REDUCE};
  for (int pair = 0; job.rank == 0 && pair < DTYPE_COUNT * OP_COUNT; pair++) {
    trial_t bad = good;
    bad.dtype = pair / OP_COUNT;
    bad.op = pair % OP_COUNT;
    bad.count = 0;
    if (has_operator(bad.dtype, bad.op)) continue;
    for (size_t i = 0; i < COUNT_OF(collectives); i++) {
      bad.collective = collectives[i];
      CHECK_STATUS(call_trial(&bad, job.stream), SYMM_MEM_ERROR_UNSUPPORTED);
      CHECK_ERROR_SAYS("%s cannot be reduced by %s: ", dtypes[bad.dtype].name, op_names[bad.op]);
    }
    CHECK_STATUS(
        symm_mem_low_contention_reduce_scatter(NULL, NULL, 0, bad.dtype, bad.op, group, job.stream),
        SYMM_MEM_ERROR_UNSUPPORTED);
  }
  run_trial(&good);
}

TEST(refusals, byte_size_that_overflows) {
  symm_mem_group_t* group = new_group();
  const trial_t good = run_sum(group, 8);
  // The second would wrap around to 4 bytes.
  const size_t counts[] = {SIZE_MAX, SIZE_MAX / 4 + 2};
  for (size_t i = 0; job.rank == 0 && i < COUNT_OF(counts); i++) {
    for (collective_t collective = 0; collective < COLLECTIVE_COUNT; collective++) {
      trial_t bad = good;
      bad.collective = collective;
      bad.count = counts[i];
      describe_step("collective %d of %zu elements", collective, bad.count);
      CHECK_INVALID(call_trial(&bad, job.stream));
      CHECK_ERROR_SAYS("overflows");
    }
  }
  run_trial(&good);
}

TEST(refusals, missing_overlapping_or_short_buffers) {
  symm_mem_group_t* group = new_group();
  const trial_t good = run_sum(group, 100);
  char* joined = allocate(JOINED, 400, group);
  if (job.rank == 0) {
    CHECK_INVALID(symm_mem_all_reduce(NULL, good.output, 1, F32_SUM, group, job.stream));
    CHECK_INVALID(symm_mem_all_reduce(good.input, NULL, 1, F32_SUM, group, job.stream));
    CHECK_INVALID(symm_mem_all_reduce(joined, joined + 4, 2, F32_SUM, group, job.stream));
    CHECK_ERROR_SAYS("overlap");
    CHECK_INVALID(symm_mem_one_shot_all_reduce(joined, joined, 2, F32_SUM, group, job.stream));
    CHECK_INVALID(symm_mem_all_reduce(joined + 4, good.output, 100, F32_SUM, group, job.stream));
    CHECK_INVALID(symm_mem_all_reduce(good.input, joined + 1, 100, F32_SUM, group, job.stream));
    CHECK_INVALID(symm_mem_two_shot_all_reduce(joined, 101, F32_SUM, group, job.stream));
  }
  run_trial(&good);
}

TEST(refusals, memory_of_another_device_than_the_stream, .backends = CUDA_ONLY) {
  symm_mem_group_t* group = new_group();
  const trial_t good = run_sum(group, 8);
  void *on_gpu = allocate(JOINED, 4, group), *on_host;
  const symm_mem_device_t cpu = {SYMM_MEM_DEVICE_CPU, 0};
  CHECK_OK(symm_mem_empty(&(int64_t){1}, 1, SYMM_MEM_FLOAT32, cpu, &on_host));
  own_symmetric(on_host);
  if (job.rank == 0) {
    CHECK_INVALID(symm_mem_all_reduce(on_gpu, on_gpu, 1, F32_SUM, group, SYMM_MEM_ON_HOST));
    CHECK_INVALID(symm_mem_all_reduce(on_host, on_host, 1, F32_SUM, group, job.stream));
    CHECK_INVALID(symm_mem_memset32(on_gpu, 0, 0, 1, SYMM_MEM_ON_HOST));
  }
  run_trial(&good);
}

TEST(refusals, buffers_that_the_gpu_cannot_reach, .backends = CUDA_ONLY) {
  symm_mem_group_t* group = new_group();
  const trial_t good = run_sum(group, 8);
  void* const nowhere = (void*)256;
  const size_t beyond_any_gpu = (size_t)1 << 40;
  const struct {
    void *input, *output;
    size_t count;
    const char* culprit;
  } cases[] = {{nowhere, good.output, 8, "the input"},
               {good.input, nowhere, 8, "the output"},
               {nowhere, nowhere, 8, "the input"},
               {good.output, good.output, beyond_any_gpu, "the input"}};
  for (size_t i = 0; job.rank == 0 && i < COUNT_OF(cases); i++) {
    CHECK_INVALID(symm_mem_all_reduce(cases[i].input, cases[i].output, cases[i].count, F32_SUM,
                                      group, job.stream));
    CHECK_ERROR_SAYS("%s, at", cases[i].culprit);
    CHECK_ERROR_SAYS("can reach");
  }
  run_trial(&good);
}
