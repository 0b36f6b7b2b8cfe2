#include "harness/products.h"

#include <stdlib.h>
#include <string.h>

#include "harness/check.h"
#include "harness/device.h"
#include "harness/dtype.h"
#include "harness/job.h"
#include "harness/reference.h"

// A NaN in all three types.
enum { UNSET = 0xff };
// Stands for A among the numbers of the products.
enum { MATRIX_A = MOST_PRODUCTS };

board_t new_board(symm_mem_group_t* group, size_t bytes) {
  return (board_t){bytes,
                   .memory = {allocate(JOINED, bytes, group), allocate(ORDINARY, bytes, NULL)},
                   .expected = {scratch(bytes), scratch(bytes)}};
}

static size_t k_of(const matmul_t* matmul, int rank) {
  return matmul->k + (matmul->is_uneven && matmul->scatters ? rank : 0);
}

static size_t a_rows(const matmul_t* matmul) {
  return matmul->m * (matmul->scatters ? job.size : 1);
}

static size_t c_rows(const matmul_t* matmul) {
  return matmul->m * (matmul->scatters ? 1 : job.size);
}

static char* carve(const matmul_t* matmul, size_t count, size_t granule, random_t* random) {
  board_t* board = matmul->board;
  const size_t kind = random_below(random, BOARD_KINDS), size = dtypes[matmul->dtype].size;
  const size_t start =
      (board->used[kind] / 256 + 1) * 256 + random_below(random, 8) * granule * size;
  board->used[kind] = start + count * size + GUARD_BYTES;
  CHECK(board->used[kind] <= board->bytes);
  return board->memory[kind] + start;
}

void place_matmul(matmul_t* matmul, board_t* board, size_t granule) {
  random_t own = {.seed = mix(matmul->seed, job.rank)};
  const size_t k = k_of(matmul, job.rank), shard = matmul->m * k;
  matmul->board = board;
  memset(board->used, 0, sizeof board->used);
  const size_t gathering = matmul->scatters ? 0 : random_below(&own, 3);
  matmul->gathered_a = gathering ? carve(matmul, shard * job.size, granule, &own) : NULL;
  matmul->a = gathering == 2 ? matmul->gathered_a + job.rank * shard * dtypes[matmul->dtype].size
                             : carve(matmul, a_rows(matmul) * k, granule, &own);

  const bool varies = matmul->is_uneven && !matmul->scatters;
  matmul->product_count = varies ? random_below(&own, MOST_PRODUCTS + 1) : 1;
  if (matmul->is_lopsided) matmul->product_count = job.rank == 0 ? MOST_PRODUCTS : 0;
  for (size_t i = 0; i < matmul->product_count; i++) {
    symm_mem_product_t* product = &matmul->products[i];
    const size_t n = varies ? random_below(&own, matmul->n + 1) : matmul->n;
    const bool transposed = random_below(&own, 2);
    const size_t stride = (transposed ? k : n) + random_below(&own, 3) * granule;
    *product = (symm_mem_product_t){sizeof *product, .n = n, .b_transposed = transposed};
    if (stride != (transposed ? k : n) || random_below(&own, 2)) product->b_stride = stride;
    product->b = carve(matmul, (transposed ? n : k) * stride, granule, &own);
    product->c = carve(matmul, c_rows(matmul) * n, granule, &own);
  }
}

// Rounds to nearest even.
static uint64_t encode(symm_mem_dtype_t dtype, int32_t value) {
  if (value == 0) return 0;
  const dtype_info_t type = dtypes[dtype];
  const int exponent = 31 - __builtin_clz(abs(value));
  const uint64_t scaled = (uint64_t)abs(value) << type.fraction_bits, unit = 1ull << exponent;
  uint64_t significand = scaled / unit;
  significand += 2 * (scaled % unit) + significand % 2 > unit;
  // The leading bit adds one to the exponent, and two after a carry.
  const uint64_t biased = exponent + (1 << (type.exponent_bits - 1)) - 2;
  const uint64_t sign = (uint64_t)(value < 0) << (8 * type.size - 1);
  return sign | ((biased << type.fraction_bits) + significand);
}

// A's rows, or B's columns, one after the other. The caller frees them.
static int32_t* draw_matrix(const matmul_t* matmul, int matrix, int rank, size_t lines) {
  const int32_t for_a = matmul->dtype == SYMM_MEM_FLOAT32 ? 5000 : 60;
  const int32_t most = matrix == MATRIX_A ? for_a : 3;
  const size_t count = lines * k_of(matmul, rank);
  CHECK(k_of(matmul, rank) * for_a * 3 < 1 << 24);
  int32_t* values = scratch(count * sizeof *values);
  random_t random = {.seed = mix(mix(matmul->seed, matrix), rank)};
  for (size_t i = 0; i < count; i++)
    values[i] = (int32_t)random_below(&random, 2 * most + 1) - most;
  return values;
}

static char* mirror(const board_t* board, char* const images[BOARD_KINDS], const void* address) {
  const int kind = (uintptr_t)address - (uintptr_t)board->memory[0] >= board->bytes;
  return images[kind] + ((const char*)address - board->memory[kind]);
}

static void expect(const matmul_t* matmul, const void* matrix, size_t index, uint64_t bits) {
  store_element(matmul->dtype, mirror(matmul->board, matmul->board->expected, matrix), index, bits);
}

static void expect_a(const matmul_t* matmul, const void* place, int rank) {
  int32_t* a = draw_matrix(matmul, MATRIX_A, rank, a_rows(matmul));
  for (size_t i = 0; i < a_rows(matmul) * k_of(matmul, rank); i++) {
    expect(matmul, place, i, encode(matmul->dtype, a[i]));
  }
  clean_up_now(a);
}

void prepare_matmul(const matmul_t* matmul) {
  const board_t* board = matmul->board;
  const size_t k = k_of(matmul, job.rank);
  describe_step("%s of %s with m %zu, k %zu, n %zu, seed %llu",
                matmul->scatters ? "matmul_reduce_scatter" : "all_gather_matmul",
                dtypes[matmul->dtype].name, matmul->m, k, matmul->n,
                (unsigned long long)matmul->seed);
  for (int i = 0; i < BOARD_KINDS; i++) memset(board->expected[i], UNSET, board->used[i]);
  expect_a(matmul, matmul->a, job.rank);
  for (size_t number = 0; number < matmul->product_count; number++) {
    const symm_mem_product_t it = matmul->products[number];
    const size_t stride = it.b_stride ? it.b_stride : it.b_transposed ? k : it.n;
    int32_t* b = draw_matrix(matmul, number, job.rank, it.n);
    for (size_t column = 0; column < it.n; column++) {
      for (size_t row = 0; row < k; row++) {
        expect(matmul, it.b, it.b_transposed ? column * stride + row : row * stride + column,
               encode(matmul->dtype, b[column * k + row]));
      }
    }
    clean_up_now(b);
  }
  for (int i = 0; i < BOARD_KINDS; i++)
    upload(board->memory[i], board->expected[i], board->used[i]);
}

symm_mem_status_t call_matmul(const matmul_t* it) {
  if (it->scatters) {
    return symm_mem_matmul_reduce_scatter(it->a, it->m, k_of(it, job.rank), it->products, it->dtype,
                                          it->op, it->group, job.stream);
  }
  return symm_mem_all_gather_matmul(it->a, it->gathered_a, it->m, it->k, it->products,
                                    it->product_count, it->dtype, it->group, job.stream);
}

// What `rank` contributes to this rank's result: m rows of n, whose elements lie `step` apart.
static void multiply(const matmul_t* matmul, int number, int rank, uint64_t* bits, size_t step) {
  const size_t k = k_of(matmul, rank), n = matmul->products[number].n;
  int32_t* a = draw_matrix(matmul, MATRIX_A, rank, a_rows(matmul));
  int32_t* b = draw_matrix(matmul, number, matmul->scatters ? rank : job.rank, n);
  const int32_t* rows = a + (matmul->scatters ? job.rank * matmul->m * k : 0);
  for (size_t i = 0; i < matmul->m * n; i++) {
    const int32_t *row = rows + i / n * k, *column = b + i % n * k;
    int32_t sum = 0;
    for (size_t j = 0; j < k; j++) sum += row[j] * column[j];
    bits[i * step] = encode(matmul->dtype, sum);
  }
  clean_up_now(a);
  clean_up_now(b);
}

static void expect_c(const matmul_t* matmul, int number, char* const actual[BOARD_KINDS]) {
  const symm_mem_product_t product = matmul->products[number];
  const symm_mem_dtype_t dtype = matmul->dtype;
  const size_t shard = matmul->m * product.n;
  uint64_t* bits = scratch(shard * job.size * sizeof *bits);
  for (int rank = 0; rank < job.size; rank++) {
    multiply(matmul, number, rank, bits + rank * (matmul->scatters ? 1 : shard),
             matmul->scatters ? job.size : 1);
  }
  char* c = mirror(matmul->board, actual, product.c);
  for (size_t i = 0; i < c_rows(matmul) * product.n; i++) {
    expect(matmul, product.c, i,
           matmul->scatters ? reference_reduce(dtype, matmul->op, bits + i * job.size, job.size)
                            : bits[i]);
    // The sign of a zero depends on how a GEMM starts its sums.
    const uint64_t minus_zero = 1ull << (8 * dtypes[dtype].size - 1);
    if (load_element(dtype, c, i) == minus_zero) store_element(dtype, c, i, 0);
  }
  clean_up_now(bits);
  check_elements("C", dtype, c, mirror(matmul->board, matmul->board->expected, product.c),
                 c_rows(matmul) * product.n, false);
}

void verify_matmul(const matmul_t* matmul) {
  const board_t* board = matmul->board;
  CHECK_OK(outcome(SYMM_MEM_OK, matmul->group));
  char* actual[BOARD_KINDS];
  for (int i = 0; i < BOARD_KINDS; i++) {
    actual[i] = scratch(board->used[i]);
    download(actual[i], board->memory[i], board->used[i]);
  }
  const size_t shard_bytes = matmul->m * matmul->k * dtypes[matmul->dtype].size;
  for (int rank = 0; matmul->gathered_a && rank < job.size; rank++) {
    expect_a(matmul, matmul->gathered_a + rank * shard_bytes, rank);
  }
  for (size_t number = 0; number < matmul->product_count; number++) {
    expect_c(matmul, number, actual);
  }
  for (int i = 0; i < BOARD_KINDS; i++) {
    check_elements("the memory around C", SYMM_MEM_UINT8, actual[i], board->expected[i],
                   board->used[i], false);
    clean_up_now(actual[i]);
  }
}

void run_matmul(const matmul_t* matmul) {
  prepare_matmul(matmul);
  CHECK_OK(call_matmul(matmul));
  verify_matmul(matmul);
}
