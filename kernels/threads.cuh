// The threads that share a range: where each starts, how far they all reach in one pass, and how
// those of one block meet.
#pragma once

#include "access.cuh"

struct AsOneCrew {
  static constexpr int kMostCrews = 1;

  static INLINE u32 crew() { return 0; }
  static INLINE void meet() { __syncthreads(); }
  static INLINE bool any(bool vote) { return __syncthreads_or(vote); }
  static INLINE bool all(bool vote) { return __syncthreads_and(vote); }
};

struct WholeGrid : AsOneCrew {
  static INLINE u64 first() { return (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(Vector); }
  static INLINE u64 stride() { return gridDim.x * blockDim.x * sizeof(Vector); }
};

struct OneRow {
  static INLINE u64 first() { return threadIdx.x * sizeof(Vector); }
  static INLINE u64 stride() { return blockDim.x * sizeof(Vector); }
};

struct ThisBlock : OneRow, AsOneCrew {};

// A block of MAX_THREADS. A known size shortens a small transfer.
struct ThisFullBlock : ThisBlock {
  static constexpr u32 size() { return MAX_THREADS; }
};

// One row of a block that has several. It has a barrier of its own, and so waits for no other row.
struct ThisCrew : OneRow {
  static constexpr int kMostCrews = MOST_CREWS;

  static INLINE u32 size() { return blockDim.x; }
  static INLINE u32 crew() { return threadIdx.y; }
  static INLINE void meet() { any(false); }
  // With the barrier's number in a register, a block would reserve all 16, and fewer blocks fit.
  template <u32 kCrew = 0>
  static INLINE bool any(bool vote) {
    if constexpr (kCrew + 1 < kMostCrews) {
      if (crew() != kCrew) return any<kCrew + 1>(vote);
    }
    u32 result;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(result)
        : "n"(kCrew), "r"(size()), "r"(u32{vote})
        : "memory");
    return result;
  }
  static INLINE bool all(bool vote) { return !any(!vote); }
};
