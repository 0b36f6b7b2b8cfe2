// One fused matrix product, checked against integer arithmetic.
//
// The elements are whole numbers whose sums are exact in float32, in any order, but not in TF32 or
// a narrower type. So every GEMM that keeps the promises gives the same bits.
#pragma once

#include "harness/random.h"
#include "harness/trial.h"

enum { MOST_PRODUCTS = 3, BOARD_KINDS = 2 };

// A symmetric and an ordinary buffer, in which all matrices lie. All their bytes are checked.
typedef struct {
  size_t bytes;
  char* memory[BOARD_KINDS];
  char* expected[BOARD_KINDS];  // on the host
  size_t used[BOARD_KINDS];
} board_t;

typedef struct {
  // The same on all ranks.
  symm_mem_group_t* group;
  bool scatters;
  symm_mem_dtype_t dtype;
  symm_mem_reduce_op_t op;
  size_t m, k, n;
  // Whether the ranks differ in what they may: k if it scatters, else n and the number of products.
  bool is_uneven;
  // For a gather: whether rank 0 has all the products, and its peers none.
  bool is_lopsided;
  uint64_t seed;
  // This rank's own.
  board_t* board;
  char *a, *gathered_a;
  symm_mem_product_t products[MOST_PRODUCTS];
  size_t product_count;
} matmul_t;

// Collective.
board_t new_board(symm_mem_group_t* group, size_t bytes);

// Draws this rank's memory kinds, offsets and layouts. Offsets and strides are multiples of
// `granule` elements. It takes the whole board.
void place_matmul(matmul_t* matmul, board_t* board, size_t granule);
// Writes the inputs that follow from the seed, and NaN everywhere else.
void prepare_matmul(const matmul_t* matmul);
symm_mem_status_t call_matmul(const matmul_t* matmul);
void verify_matmul(const matmul_t* matmul);
void run_matmul(const matmul_t* matmul);
