// A barrier among the blocks that have the same index on each rank.
#pragma once

#include "epoch.cuh"

class BlockBarrier {
 public:
  INLINE explicit BlockBarrier(const Epoch& epoch)
      : epoch_(epoch), passed_(ours().barriers_passed[blockIdx.x]) {}

  // Publishes this block's writes to its partners and theirs to it. Returns to the whole block
  // whether they all came.
  INLINE bool pass() {
    ++passed_;
    __syncthreads();
    bool arrived = true;
    // The last thread is in another warp than those that poll, so neither delays the other.
    const int peer = threadIdx.x, rank = epoch_.rank();
    if (peer == blockDim.x - 1) {
      ours().barriers_passed[blockIdx.x] = passed_;
      // A rank that gave up has its buffers back, so what this block read from them may be wrong.
      arrived = !is_abandoned(load_volatile(&ours().clock.abandoned), epoch_.epoch);
      if (!arrived) give_up(epoch_, reason_when_abandoned(epoch_.group), rank);
    } else if (peer < kRanks && peer != rank) {
      store_release(&epoch_.group.segment(peer).barrier_flags[blockIdx.x][rank], passed_);
      const u32* flag = &ours().barrier_flags[blockIdx.x][peer];
      // A partner can be one barrier ahead, and the counters wrap.
      arrived = wait_for(epoch_, peer,
                         [&] { return static_cast<int>(load_acquire(flag) - passed_) >= 0; });
    }
    return __syncthreads_and(arrived);
  }

 private:
  INLINE Segment& ours() const { return epoch_.group.segment(epoch_.rank()); }

  const Epoch& epoch_;
  u32 passed_;
};

// A barrier among all of this rank's blocks. Returns to the whole block whether they all came.
INLINE bool meet_own_blocks(const Epoch& epoch) {
  __syncthreads();
  bool arrived = true;
  if (threadIdx.x == 0) {
    u32* meetings = &epoch.group.segment(epoch.rank()).meetings;
    // What peers wrote is passed on too, since this block has acquired it.
    fence_on_this_gpu();
    const u32 before = atomicAdd(meetings, share_of_this_block()) >> 16;
    arrived = wait_for(epoch, epoch.rank(), [&] { return load_acquire(meetings) >> 16 != before; });
  }
  return __syncthreads_and(arrived);
}
