// The fused all-reduce, residual add and RMSNorm, against the same steps in double precision.
#include <math.h>
#include <string.h>

#include "harness/harness.h"

typedef enum { INPUT, RESIDUAL, WEIGHT, NEW_RESIDUAL, OUTPUT, BUFFERS } role_t;

typedef struct {
  symm_mem_group_t* group;
  size_t rows, columns;
  symm_mem_dtype_t dtype;
  float epsilon;
  uint64_t seed;
  char* buffers[BUFFERS];
} norm_t;

static const symm_mem_dtype_t norm_dtypes[] = {SYMM_MEM_BFLOAT16, SYMM_MEM_FLOAT16,
                                               SYMM_MEM_FLOAT32};

// Has a slot for each buffer, of `bytes` at any offset.
static arena_t new_norm_arena(symm_mem_group_t* group, size_t bytes) {
  return new_arena(group, BUFFERS * (bytes + KIB), ONLY_JOINED | ONLY_ORDINARY);
}

static char* slot(const arena_t* arena, memory_kind_t kind, role_t role) {
  return arena->inputs[kind] + role * (arena->bytes / BUFFERS);
}

static norm_t plain_norm(const arena_t* arena, size_t rows, size_t columns) {
  norm_t norm = {arena->group, rows, columns, SYMM_MEM_BFLOAT16, .epsilon = 1e-6f};
  for (role_t role = 0; role < BUFFERS; role++) norm.buffers[role] = slot(arena, JOINED, role);
  return norm;
}

static norm_t random_norm(const arena_t* arena, uint64_t seed) {
  random_t shared = {.seed = seed}, own = {.seed = mix(seed, job.rank)};
  norm_t norm = {arena->group, .dtype = norm_dtypes[random_below(&shared, 3)], .seed = seed};
  const size_t room = (arena->bytes / BUFFERS - KIB) / dtypes[norm.dtype].size;
  const bool is_regular = random_below(&shared, 2);
  norm.columns = 1 + random_size(&shared, room < 20000 ? room - 4 : 20000);
  if (is_regular) norm.columns = (norm.columns + 3) / 4 * 4;
  norm.rows = 1 + random_size(&shared, room / norm.columns - 1);
  // The larger one shows in the result.
  norm.epsilon = random_below(&own, 2) ? 1e-6f : 0.5f;
  const size_t alignment = is_regular && random_below(&own, 4) ? 8 : 1;
  for (role_t role = 0; role < BUFFERS; role++) {
    norm.buffers[role] = slot(arena, random_below(&own, 2) ? JOINED : ORDINARY, role) +
                         random_below(&own, MAX_OFFSET + 1) / alignment * alignment;
  }
  const role_t reused = random_below(&own, 2) ? INPUT : RESIDUAL;
  if (random_below(&own, 2)) norm.buffers[OUTPUT] = norm.buffers[reused];
  if (random_below(&own, 2)) norm.buffers[NEW_RESIDUAL] = norm.buffers[INPUT + RESIDUAL - reused];
  return norm;
}

static size_t count_of(const norm_t* norm, role_t role) {
  return role == WEIGHT ? norm->columns : norm->rows * norm->columns;
}

static size_t bytes_of(const norm_t* norm, role_t role) {
  return count_of(norm, role) * dtypes[norm->dtype].size;
}

// Each rank has a residual and a weight of its own, too.
static values_t values_of(const norm_t* norm, role_t role) {
  return (values_t){norm->dtype, PLAIN_VALUES, mix(norm->seed, role), job.size};
}

static void prepare_norm(const norm_t* norm) {
  describe_step("%zu rows of %zu %s, seed %llu", norm->rows, norm->columns,
                dtypes[norm->dtype].name, (unsigned long long)norm->seed);
  for (role_t role = NEW_RESIDUAL; role <= OUTPUT; role++) {
    fill_bytes(norm->buffers[role] - GUARD_BYTES, POISON, bytes_of(norm, role) + 2 * GUARD_BYTES);
  }
  for (role_t role = INPUT; role <= WEIGHT; role++) {
    char* data = scratch(bytes_of(norm, role));
    fill_with_input(data, count_of(norm, role), values_of(norm, role), job.rank);
    upload(norm->buffers[role], data, bytes_of(norm, role));
    clean_up_now(data);
  }
}

static symm_mem_status_t call_norm(const norm_t* norm) {
  char* const* buffers = norm->buffers;
  return symm_mem_all_reduce_rms_norm(
      buffers[INPUT], buffers[RESIDUAL], buffers[WEIGHT], buffers[NEW_RESIDUAL], buffers[OUTPUT],
      norm->rows, norm->columns, norm->epsilon, norm->dtype, norm->group, job.stream);
}

static char* fetch(const norm_t* norm, role_t role) {
  char* data = scratch(bytes_of(norm, role));
  download(data, norm->buffers[role], bytes_of(norm, role));
  CHECK(is_filled_with(norm->buffers[role] - GUARD_BYTES, POISON, GUARD_BYTES));
  CHECK(is_filled_with(norm->buffers[role] + bytes_of(norm, role), POISON, GUARD_BYTES));
  return data;
}

static void verify_norm(const norm_t* norm) {
  CHECK_OK(outcome(SYMM_MEM_OK, norm->group));
  const symm_mem_dtype_t dtype = norm->dtype;
  char sums[VALUES_PERIOD * sizeof(float)];
  uint64_t added_bits[VALUES_PERIOD];
  double added[VALUES_PERIOD], weights[VALUES_PERIOD];
  fill_with_reduction(sums, VALUES_PERIOD, values_of(norm, INPUT), SYMM_MEM_SUM);
  for (size_t i = 0; i < VALUES_PERIOD; i++) {
    const uint64_t terms[] = {load_element(dtype, sums, i),
                              element_of(values_of(norm, RESIDUAL), job.rank, i)};
    added_bits[i] = reference_reduce(dtype, SYMM_MEM_SUM, terms, 2);
    added[i] = float_value(dtype, added_bits[i]);
    weights[i] = float_value(dtype, element_of(values_of(norm, WEIGHT), job.rank, i));
  }

  // One rounding to the type, after some in f32. Below float16's normal range, the step is fixed.
  const double relative = ldexp(1, -dtypes[dtype].fraction_bits - 1) + 4e-6, absolute = 3e-8;
  char *new_residual = fetch(norm, NEW_RESIDUAL), *output = fetch(norm, OUTPUT);
  for (size_t start = 0; start < count_of(norm, OUTPUT); start += norm->columns) {
    double squares = 0;
    for (size_t i = start; i < start + norm->columns; i++) {
      CHECK_EQ(load_element(dtype, new_residual, i), added_bits[i % VALUES_PERIOD]);
      squares += added[i % VALUES_PERIOD] * added[i % VALUES_PERIOD];
    }
    const double rms = sqrt(squares / (double)norm->columns + norm->epsilon);
    for (size_t i = start; i < start + norm->columns; i++) {
      const double expected = added[i % VALUES_PERIOD] / rms * weights[(i - start) % VALUES_PERIOD];
      const double actual = float_value(dtype, load_element(dtype, output, i));
      if (!(fabs(actual - expected) <= relative * fabs(expected) + absolute)) {
        FAIL("element %zu of the output is %.9g, not %.9g", i, actual, expected);
      }
    }
  }
  clean_up_now(output);
  clean_up_now(new_residual);
}

static void run_norm(const norm_t* norm) {
  prepare_norm(norm);
  CHECK_OK(call_norm(norm));
  verify_norm(norm);
}

TEST(rms_norm, random_trials) {
  const arena_t usual = new_norm_arena(new_group(), MIB);
  for (int round = 0; round < affordable_rounds(60); round++) {
    const norm_t norm = random_norm(&usual, round);
    run_norm(&norm);
  }
  FOR_EACH_ALGORITHM(algorithm) {
    if (algorithm == SYMM_MEM_ALGORITHM_ONE_SHOT) continue;
    const arena_t arena = new_norm_arena(new_group_for(algorithm), 96 * KIB);
    for (int round = 0; round < affordable_rounds(50); round++) {
      const norm_t norm = random_norm(&arena, mix(algorithm, round));
      run_norm(&norm);
    }
  }
}

// A row of one element takes four times its size in packets.
TEST(rms_norm, many_short_rows) {
  const arena_t arena = new_norm_arena(new_group_for(SYMM_MEM_ALGORITHM_ONE_SHOT_INLINE), MIB);
  const norm_t norm = plain_norm(&arena, 100000, 1);
  run_norm(&norm);
}

TEST(rms_norm, padding_counts_towards_a_pairs_limit, .backends = CUDA_ONLY, .min_ranks = 2,
     .max_ranks = 2) {
  const arena_t arena = new_norm_arena(new_group(), MIB);
  const norm_t norm = plain_norm(&arena, 300000, 1);
  run_norm(&norm);
  CHECK_EQ(last_algorithm(arena.group),
           is_wired() ? SYMM_MEM_ALGORITHM_MESSAGES : SYMM_MEM_ALGORITHM_TWO_SHOT);
}

TEST(rms_norm, larger_than_the_stage, .max_ranks = 3) {
  const size_t rows = job.on_gpu ? 1100 : 30;
  const arena_t arena = new_norm_arena(new_group(), rows * 16 * KIB);
  norm_t norm = plain_norm(&arena, rows, 4096);
  norm.dtype = SYMM_MEM_FLOAT32;
  norm.buffers[INPUT] = norm.buffers[OUTPUT] = slot(&arena, ORDINARY, INPUT);
  run_norm(&norm);
}

static symm_mem_algorithm_t algorithm_for_many_rows(void) {
  if (is_wired()) return SYMM_MEM_ALGORITHM_MESSAGES;
  return !job.on_gpu && job.size <= 2 ? SYMM_MEM_ALGORITHM_ONE_SHOT : SYMM_MEM_ALGORITHM_TWO_SHOT;
}

// In one shot, a peer would read results where it expects the input. Only some ranks are in place.
TEST(rms_norm, in_place_in_rows_shorter_and_longer_than_the_stage, .backends = HOST_ONLY,
     .max_ranks = 3) {
  const arena_t arena = new_norm_arena(new_group(), MIB);
  for (int round = 0; round < 8; round++) {
    norm_t norm = round % 2 ? plain_norm(&arena, 70, 3001) : plain_norm(&arena, 3, 70001);
    const bool is_in_place = round < 4 || job.rank == 0;
    if (is_in_place) norm.buffers[round / 2 % 2 ? OUTPUT : NEW_RESIDUAL] = norm.buffers[INPUT];
    run_norm(&norm);
    CHECK_EQ(last_algorithm(arena.group), algorithm_for_many_rows());
    CHECK_EQ(was_zero_copy(arena.group), !is_in_place || job.size > 2);
  }
}

TEST(rms_norm, captured, .backends = CUDA_ONLY) {
  FOR_EACH_ALGORITHM(algorithm) {
    if (algorithm == SYMM_MEM_ALGORITHM_ONE_SHOT) continue;
    const arena_t arena = new_norm_arena(new_group_for(algorithm), 96 * KIB);
    for (int round = 0; round < 3; round++) {
      norm_t norm = random_norm(&arena, mix(algorithm, round));
      begin_capture();
      CHECK_OK(call_norm(&norm));
      void* graph = end_capture();
      sync_ranks();
      for (int replay = 0; replay < 3; replay++, norm.seed++) {
        prepare_norm(&norm);
        CUDA(cuGraphLaunch(graph, job.stream));
        verify_norm(&norm);
      }
      sync_ranks();
    }
  }
}

// In f32, where any other order of the squares would show.
static void check_parts_of_a_batch(size_t rows, size_t columns) {
  const size_t row_bytes = columns * sizeof(float);
  const arena_t arena = new_norm_arena(new_group(), rows * row_bytes);
  norm_t whole = plain_norm(&arena, rows, columns);
  whole.dtype = SYMM_MEM_FLOAT32;
  run_norm(&whole);
  CHECK_EQ(last_algorithm(arena.group), algorithm_for_many_rows());
  const char* expected = fetch(&whole, OUTPUT);

  const size_t first_rows[] = {0, 77, 3, 9, 50, 1}, row_counts[] = {1, 1, 3, 7, 15, 28};
  for (size_t i = 0; i < 2 * COUNT_OF(row_counts); i++) {
    norm_t part = whole;
    const size_t start = first_rows[i / 2] * row_bytes;
    part.rows = row_counts[i / 2];
    part.buffers[INPUT] += start;
    part.buffers[RESIDUAL] += start;
    part.buffers[OUTPUT] = slot(&arena, ORDINARY, OUTPUT) + i % 2;
    describe_step("%zu rows of %zu from row %zu on", part.rows, columns, first_rows[i / 2]);
    CHECK_OK(outcome(call_norm(&part), arena.group));
    char* actual = scratch(bytes_of(&part, OUTPUT));
    download(actual, part.buffers[OUTPUT], bytes_of(&part, OUTPUT));
    check_elements("the output", part.dtype, actual, expected + start, count_of(&part, OUTPUT),
                   false);
  }
}

TEST(rms_norm, a_row_does_not_depend_on_its_batch) {
  check_parts_of_a_batch(150, 4098);
  check_parts_of_a_batch(240, 2560);
}

// On a GPU, a rank whose output is misaligned takes another kernel than its peers.
TEST(rms_norm, rows_that_fill_whole_warps, .backends = CUDA_ONLY) {
  const size_t row_counts[] = {1, 5, 12, 24};
  FOR_EACH_ALGORITHM(algorithm) {
    if (algorithm >= SYMM_MEM_ALGORITHM_ONE_SHOT) continue;
    const arena_t arena = new_norm_arena(new_group_for(algorithm), MIB);
    for (int round = 0; round < affordable_rounds(24); round++) {
      norm_t norm = plain_norm(&arena, row_counts[round % 4], (size_t)512 * job.size);
      norm.dtype = norm_dtypes[round % 3];
      norm.seed = round;
      if (round % 5 == 0) norm.buffers[NEW_RESIDUAL] = norm.buffers[RESIDUAL];
      if (round % 5 <= 1) norm.buffers[OUTPUT] = norm.buffers[INPUT];
      if (round % 5 == 2 && job.rank == 0) norm.buffers[OUTPUT] += 4;
      run_norm(&norm);
    }
  }
}

TEST(rms_norm, nothing_needs_no_buffers) {
  norm_t norm = {new_group(), .rows = 0, .columns = 8, .dtype = SYMM_MEM_FLOAT16};
  CHECK_OK(outcome(call_norm(&norm), norm.group));
  norm.columns = (size_t)512 * job.size;
  CHECK_OK(outcome(call_norm(&norm), norm.group));
  norm.rows = SIZE_MAX;
  norm.columns = 0;
  CHECK_OK(outcome(call_norm(&norm), norm.group));
  run_sum(norm.group, 8);
}

// Rank 0's cluster of blocks must start on the SMs that its peers' waiting kernels have left.
TEST(rms_norm, one_late_row_among_many_is_a_mismatch, .min_ranks = 2) {
  const arena_t arena = new_norm_arena(new_group(), 3 * MIB);
  const norm_t norm = plain_norm(&arena, job.rank == 0 ? 1 : 300, 4096);
  sync_ranks();
  if (job.rank == 0) sleep_us(20000);
  CHECK_STATUS(outcome(call_norm(&norm), arena.group), SYMM_MEM_ERROR_MISMATCH);
  CHECK_ERROR_SAYS("(1 rows of 4096,");
  CHECK_ERROR_SAYS("(300 rows of 4096,");
}

TEST(rms_norm, another_shape_is_a_mismatch, .min_ranks = 2) {
  const size_t shapes[][4] = {{4, 64, 8, 32},
                              {0, 64, 1, 64},
                              {1, 4096, 300, 4096},
                              {30, 4096, 31, 4096},
                              {300, 4096, 600, 2048}};
  for (size_t i = 0; i < COUNT_OF(shapes); i++) {
    if (!is_affordable_case(i, COUNT_OF(shapes))) continue;
    const arena_t arena = new_norm_arena(new_group(), 3 * MIB);
    const size_t* ours = shapes[i] + (job.rank == job.size - 1 ? 2 : 0);
    const norm_t norm = plain_norm(&arena, ours[0], ours[1]);
    CHECK_STATUS(outcome(call_norm(&norm), arena.group), SYMM_MEM_ERROR_MISMATCH);
    CHECK_ERROR_SAYS("(%zu rows of %zu,", shapes[i][0], shapes[i][1]);
    CHECK_ERROR_SAYS("(%zu rows of %zu,", shapes[i][2], shapes[i][3]);
  }
}

// A few rows travel inline, and many do not.
static const size_t few_and_many_rows[] = {1, 300};

TEST(rms_norm, another_type_is_a_mismatch, .min_ranks = 2) {
  for (size_t i = 0; i < COUNT_OF(few_and_many_rows); i++) {
    if (!is_affordable_case(i, 2)) continue;
    const arena_t arena = new_norm_arena(new_group(), 3 * MIB);
    norm_t norm = plain_norm(&arena, few_and_many_rows[i], 4096);
    if (job.rank == 1) norm.dtype = SYMM_MEM_FLOAT16;
    CHECK_STATUS(outcome(call_norm(&norm), arena.group), SYMM_MEM_ERROR_MISMATCH);
    CHECK_ERROR_SAYS("of 4096, bfloat16");
    CHECK_ERROR_SAYS("of 4096, float16");
  }
}

TEST(rms_norm, a_plain_all_reduce_is_a_mismatch, .min_ranks = 2) {
  for (size_t i = 0; i < COUNT_OF(few_and_many_rows); i++) {
    if (!is_affordable_case(i, 2)) continue;
    const arena_t arena = new_norm_arena(new_group(), 3 * MIB);
    const norm_t norm = plain_norm(&arena, few_and_many_rows[i], 4096);
    const symm_mem_status_t returned =
        job.rank == 1
            ? symm_mem_all_reduce(norm.buffers[INPUT], norm.buffers[OUTPUT], count_of(&norm, INPUT),
                                  norm.dtype, SYMM_MEM_SUM, norm.group, job.stream)
            : call_norm(&norm);
    CHECK_STATUS(outcome(returned, arena.group), SYMM_MEM_ERROR_MISMATCH);
    CHECK_ERROR_SAYS("called all_reduce_rms_norm(");
    CHECK_ERROR_SAYS("called all_reduce(");
  }
}

TEST(rms_norm, refusals) {
  const arena_t arena = new_norm_arena(new_group(), KIB);
  const norm_t good = plain_norm(&arena, 2, 64);
  norm_t bad[] = {good, good, good, good, good, good, good, good}, integers = good;
  const char* const causes[] = {"epsilon",          "epsilon",        "the weight is NULL",
                                "the new residual", "the weight",     "the same memory",
                                "too large",        "allocation ends"};
  bad[0].epsilon = -1;
  bad[1].epsilon = NAN;
  bad[2].buffers[WEIGHT] = NULL;
  bad[3].buffers[OUTPUT] = good.buffers[NEW_RESIDUAL];
  bad[4].buffers[OUTPUT] = good.buffers[WEIGHT];
  bad[5].buffers[NEW_RESIDUAL] = good.buffers[RESIDUAL] + 2;
  bad[6].rows = SIZE_MAX / 2;
  bad[7].buffers[OUTPUT] = arena.inputs[JOINED] + arena.bytes + MAX_OFFSET;
  integers.dtype = SYMM_MEM_INT32;
  for (size_t i = 0; job.rank == 0 && i < COUNT_OF(bad); i++) {
    describe_step("bad call %zu", i);
    CHECK_INVALID(call_norm(&bad[i]));
    CHECK_ERROR_SAYS("%s", causes[i]);
  }
  if (job.rank == 0) CHECK_STATUS(call_norm(&integers), SYMM_MEM_ERROR_UNSUPPORTED);
  run_norm(&good);
}
