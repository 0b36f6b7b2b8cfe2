// All-gather with matmul, and matmul with reduce-scatter.
#include <stdlib.h>
#include <string.h>

#include "harness/harness.h"
#include "harness/overlap.h"
#include "harness/products.h"

static const symm_mem_dtype_t types[] = {SYMM_MEM_FLOAT32, SYMM_MEM_FLOAT16, SYMM_MEM_BFLOAT16};

// With fewer rows, a GPU multiplies all shards at once.
enum { OVERLAPPED_ROWS = 128 };

// The rounds 0 to 5 are both operations in each type.
static matmul_t matmul_for(int round, symm_mem_group_t* group, size_t m, size_t k, size_t n) {
  return (matmul_t){group, round % 2, types[round / 2 % 3], SYMM_MEM_SUM, m, k, n, .seed = round};
}

static matmul_t random_matmul(int round, symm_mem_group_t* group, board_t* board) {
  random_t shared = {.seed = round};
  const size_t m = 1 + random_below(&shared, 24), k = 1 + random_size(&shared, 300);
  matmul_t matmul = matmul_for(round, group, m, k, 1 + random_size(&shared, 100));
  if (job.on_gpu && random_below(&shared, 2)) matmul.m += OVERLAPPED_ROWS;
  matmul.op = random_below(&shared, 2) ? SYMM_MEM_SUM : SYMM_MEM_AVG;
  matmul.is_uneven = random_below(&shared, 2);
  place_matmul(&matmul, board, 1);
  return matmul;
}

static void check_captured(matmul_t* matmul) {
  begin_capture();
  CHECK_OK(call_matmul(matmul));
  void* graph = end_capture();
  // Instantiating allocates, which may wait for a peer's kernel.
  sync_ranks();
  for (int replay = 0; replay < 2; replay++) {
    matmul->seed += 1000;
    prepare_matmul(matmul);
    CUDA(cuGraphLaunch(graph, job.stream));
    verify_matmul(matmul);
  }
  sync_ranks();
}

TEST(matmul, at_random) {
  symm_mem_group_t* group = new_overlap_group();
  board_t board = new_board(group, job.size * MIB);
  for (int round = 0; round < affordable_rounds(job.on_gpu ? 48 : 150); round++) {
    const matmul_t matmul = random_matmul(round, group, &board);
    if (round % job.size == job.rank) delay_stream(500);
    run_matmul(&matmul);
  }
}

// In a launch of its own, so that cuBLAS starts, and the workspace grows, during a capture.
TEST(matmul, captured_from_the_first_use_on, .backends = CUDA_ONLY, .isolated = true) {
  symm_mem_group_t* group = new_overlap_group();
  board_t board = new_board(group, job.size * MIB);
  for (int round = 0; round < 18; round++) {
    matmul_t matmul = matmul_for(round, group, OVERLAPPED_ROWS, 128, 64);
    place_matmul(&matmul, &board, 8);
    if (round >= 6) matmul = random_matmul(round, group, &board);
    check_captured(&matmul);
  }
}

// Such a stream waits for the legacy one, so any use of that as cuBLAS starts spoils the capture.
TEST(matmul, first_use_is_captured_on_a_blocking_stream, .backends = CUDA_ONLY, .max_ranks = 2,
     .isolated = true) {
  enum { STREAM_DEFAULT = 0 };
  // The launch ends with this test, so nothing needs the job's own stream again.
  CUDA(cuStreamCreate(&job.stream, STREAM_DEFAULT));
  symm_mem_group_t* group = new_overlap_group();
  board_t board = new_board(group, job.size * MIB);
  for (int round = 0; round < 6; round++) {
    matmul_t matmul = matmul_for(round, group, OVERLAPPED_ROWS, 128, 64);
    place_matmul(&matmul, &board, 8);
    check_captured(&matmul);
  }
}

TEST(matmul, only_shards_of_many_rows_are_overlapped, .backends = CUDA_ONLY, .min_ranks = 2) {
  symm_mem_group_t* group = new_overlap_group();
  board_t board = new_board(group, job.size * MIB);
  for (int round = 0; round < 4; round++) {
    const bool has_many = round >= 2;
    matmul_t matmul = matmul_for(round, group, OVERLAPPED_ROWS - 1 + has_many, 64, 64);
    place_matmul(&matmul, &board, 8);
    run_matmul(&matmul);
    CHECK_EQ(last_algorithm(group) == SYMM_MEM_ALGORITHM_COPIES, has_many && !is_wired());
  }
}

TEST(matmul, empty_dimensions) {
  symm_mem_group_t* group = new_overlap_group();
  board_t board = new_board(group, job.size * MIB);
  const size_t shapes[][3] = {{0, 9, 9}, {133, 41, 0}, {133, 0, 41}, {1, 0, 1}, {0, 0, 0}};
  for (size_t round = 0; round < 6 * COUNT_OF(shapes); round++) {
    const size_t* shape = shapes[round / 6];
    matmul_t matmul = matmul_for(round, group, shape[0], shape[1], shape[2]);
    place_matmul(&matmul, &board, 1);
    run_matmul(&matmul);
    sync_ranks();
    if (job.on_gpu && round % 6 >= 4) check_captured(&matmul);
  }
}

// Aligned for a GPU's fastest kernels, and each in turn longer than a tile of the host's.
TEST(matmul, long_dimensions, .max_ranks = 3) {
  symm_mem_group_t* group = new_group();
  board_t board = new_board(group, 16 * MIB);
  const size_t shapes[][3] = {{528, 272, 72}, {136, 64, 1040}, {16, 1096, 24}};
  for (size_t round = 0; round < 6 * COUNT_OF(shapes); round++) {
    const size_t* shape = shapes[round / 6];
    matmul_t matmul = matmul_for(round, group, shape[0], shape[1], shape[2]);
    place_matmul(&matmul, &board, 8);
    run_matmul(&matmul);
  }
}

// A product may start only on SMs that are free together, which the peers' next collective would
// take while it waits for that very rank.
TEST(matmul, late_products_find_room_on_a_shared_gpu, .backends = CUDA_ONLY, .min_ranks = 2) {
  for (int overlaps = 0; overlaps < 2; overlaps++) {
    symm_mem_group_t* group = overlaps ? new_overlap_group() : new_group();
    board_t board = new_board(group, 4 * MIB);
    const trial_t next = run_sum(group, 128 * KIB);
    for (int round = 2; round < 6; round++) {
      matmul_t matmul = matmul_for(round, group, 1584 / job.size, 272, 72);
      matmul.is_lopsided = !matmul.scatters;
      place_matmul(&matmul, &board, 8);
      // Loading cuBLAS's kernels would wait for the delay.
      run_matmul(&matmul);
      prepare_matmul(&matmul);
      prepare_trial(&next);
      sync_ranks();
      delay_stream(20000);
      CHECK_OK(call_matmul(&matmul));
      CHECK_OK(call_trial(&next, job.stream));
      verify_matmul(&matmul);
      verify_trial(&next);
    }
    sync_ranks();
  }
}

TEST(matmul, ranks_disagree, .min_ranks = 2) {
  enum { SHAPE, ROWS, TYPE, OPERATION, ORDINARY_COLLECTIVE, DIFFERENCES };
  board_t board = new_board(new_group(), job.size * MIB);
  for (int round = 0; round < 2 * DIFFERENCES; round++) {
    if (!is_affordable_case(round, 3)) continue;
    const int difference = round / 2;
    matmul_t matmul = matmul_for(round % 2, new_overlap_group(), 130, 30, 30);
    // A small call, against a collective that never comes to the host.
    if (difference == ORDINARY_COLLECTIVE) matmul.m = 1;
    matmul_t odd = matmul;
    if (difference == SHAPE) odd.m = 30, odd.k = odd.n = 130;
    if (difference == ROWS) odd.m = 200;
    if (difference == TYPE) odd.dtype = SYMM_MEM_BFLOAT16;
    if (difference == OPERATION) odd.scatters = true, odd.op = SYMM_MEM_AVG;
    const char* const in_error[] = {"30 rows of 130", "200 rows of 30", "bfloat16", "avg",
                                    "barrier"};
    place_matmul(&matmul, &board, 1);
    run_matmul(&matmul);
    if (job.rank == 1) matmul = odd;
    place_matmul(&matmul, &board, 1);
    sync_ranks();
    const symm_mem_status_t returned = job.rank == 1 && difference == ORDINARY_COLLECTIVE
                                           ? symm_mem_group_barrier(matmul.group, job.stream)
                                           : call_matmul(&matmul);
    CHECK_STATUS(outcome(returned, matmul.group), SYMM_MEM_ERROR_MISMATCH);
    CHECK_ERROR_SAYS("%zu rows of 30, float32",
                     difference == ORDINARY_COLLECTIVE ? 1 : (size_t)130);
    CHECK_ERROR_SAYS("%s", in_error[difference]);
    finish_stream();
    sync_ranks();
  }
}

#define CHECK_REFUSED(status, cause, change) \
  do {                                       \
    matmul_t bad = *good;                    \
    change;                                  \
    CHECK_STATUS(call_matmul(&bad), status); \
    CHECK_ERROR_SAYS(cause);                 \
  } while (0)

static void make_bad_calls(const matmul_t* good) {
  const symm_mem_status_t invalid = SYMM_MEM_ERROR_INVALID_ARGUMENT;
  CHECK_REFUSED(SYMM_MEM_ERROR_UNSUPPORTED, "int32", bad.dtype = SYMM_MEM_INT32);
  CHECK_REFUSED(invalid, "`a` is NULL", bad.a = NULL);
  CHECK_REFUSED(invalid, "`b` is NULL", bad.products[0].b = NULL);
  CHECK_REFUSED(invalid, "`c` is NULL", bad.products[0].c = NULL);
  CHECK_REFUSED(invalid, "struct_size", bad.products[0].struct_size = 0);
  CHECK_REFUSED(invalid, "b_stride is 1,", bad.products[0].b_stride = 1);
  CHECK_REFUSED(invalid, "overflows", bad.products[0].b_stride = SIZE_MAX);
  CHECK_REFUSED(invalid, "too large", bad.m = SIZE_MAX / 2);
  CHECK_REFUSED(invalid, "not aligned", bad.products[0].c = (char*)bad.products[0].c + 1);
  CHECK_REFUSED(invalid, "overlaps", bad.products[0].c = bad.a);
  if (good->scatters) {
    CHECK_REFUSED(SYMM_MEM_ERROR_UNSUPPORTED, "max", bad.op = SYMM_MEM_MAX);
  } else {
    CHECK_REFUSED(invalid, "overlaps", bad.products[bad.product_count++] = good->products[0]);
    CHECK_REFUSED(invalid, "partly overlap", bad.gathered_a = bad.a + 4);
  }
}

// Only one rank makes the bad calls, so the good one that follows shows that none was counted.
TEST(matmul, refused_calls_do_nothing) {
  symm_mem_group_t* group = new_overlap_group();
  board_t board = new_board(group, job.size * MIB);
  for (int round = 0; round < 2; round++) {
    matmul_t matmul = matmul_for(round, group, 20, 30, 40);
    place_matmul(&matmul, &board, 1);
    prepare_matmul(&matmul);
    if (job.rank == 0) make_bad_calls(&matmul);
    CHECK_OK(call_matmul(&matmul));
    verify_matmul(&matmul);
  }
}

TEST(matmul, products_of_a_later_version) {
  symm_mem_group_t* group = new_overlap_group();
  board_t board = new_board(group, job.size * MIB);
  matmul_t matmul = matmul_for(0, group, 5, 70, 9);
  matmul.is_uneven = true;
  // The layout is each rank's own, but the values follow from a seed that all share.
  for (; matmul.product_count < 2; matmul.seed++) place_matmul(&matmul, &board, 1);
  matmul.seed = 0;
  struct {
    symm_mem_product_t known;
    uint64_t later;
  } grown[MOST_PRODUCTS];
  memset(grown, 0, sizeof grown);
  for (size_t i = 0; i < MOST_PRODUCTS; i++) {
    grown[i].known = matmul.products[i];
    grown[i].known.struct_size = sizeof grown[i];
  }
  prepare_matmul(&matmul);
  for (int is_set = 1; is_set >= 0; is_set--) {
    grown[1].later = is_set;
    CHECK_STATUS(
        symm_mem_all_gather_matmul(matmul.a, matmul.gathered_a, matmul.m, matmul.k, &grown[0].known,
                                   matmul.product_count, matmul.dtype, group, job.stream),
        is_set ? SYMM_MEM_ERROR_UNSUPPORTED : SYMM_MEM_OK);
  }
  verify_matmul(&matmul);
}

TEST(matmul, missing_cublas_is_named_and_can_be_mended, .backends = CUDA_ONLY, .max_ranks = 2,
     .isolated = true) {
  symm_mem_group_t* group = new_group();
  board_t board = new_board(group, MIB);
  matmul_t matmul = matmul_for(0, group, 8, 8, 8);
  place_matmul(&matmul, &board, 8);
  const char* given = getenv("SYMM_MEM_CUBLAS_LIBRARY");
  const char* before = defer(free, strdup(given ? given : ""));
  set_variable("SYMM_MEM_CUBLAS_LIBRARY", "/nowhere/libcublas.so");
  CHECK_STATUS(call_matmul(&matmul), SYMM_MEM_ERROR_UNAVAILABLE);
  CHECK_ERROR_SAYS("/nowhere/libcublas.so");
  CHECK_ERROR_SAYS("SYMM_MEM_CUBLAS_LIBRARY");
  set_variable("SYMM_MEM_CUBLAS_LIBRARY", before);
  run_matmul(&matmul);
}
