// What the inline algorithms share. Data and flag travel in one store, so the receiver polls its
// own memory, and no fence or barrier is needed.
#pragma once

#include "epoch.cuh"

// Block 0 deals only with the headers, so that they add nothing to the data's latency.
INLINE u32 first_word() {
  return blockIdx.x == 0 ? ~0u / 2 : (blockIdx.x - 1) * blockDim.x + threadIdx.x;
}
INLINE u32 word_stride() { return (gridDim.x - 1) * blockDim.x; }

// How far apart the senders' `words` lie in a receiver's packets. A lone sender has them all.
INLINE u32 sender_spacing(int root, u32 words) { return kRanks > 2 && root == kNobody ? words : 0; }

// Callers load their first input ahead of this, so that it arrives together with the epoch.
template <class MoveData>
INLINE void run_inline(const Group& group, const Collective& call, MoveData move_data) {
  run_epoch(group, call, [&](const Epoch& epoch) {
    if (blockIdx.x != 0) return move_data(epoch);
    epoch.send_headers([](int, int) { return 0ull; });
    epoch.receive_headers([](int, int, u64) {});
  });
}

// One word for each of the ranks from `first` on.
struct WordBatch {
  u64 words[kBatch];

  template <class WordFor>
  static INLINE WordBatch of(int first, WordFor word_for) {
    WordBatch batch{};
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (first + index < kRanks) batch.words[index] = word_for(first + index);
    }
    return batch;
  }

  // Writes each peer's packet number `slot`.
  INLINE void send(const Epoch& epoch, int first, u32 slot) const {
#pragma unroll
    for (int index = 0; index < kBatch && first + index < kRanks; ++index) {
      const int peer = first + index;
      store_relaxed_if(peer != epoch.rank(), epoch.packet(peer, slot),
                       pack(words[index], epoch.flag()));
    }
  }
};

// Sends `word_for(peer)` to each peer from `first` on.
template <class WordFor>
INLINE void send_packets(const Epoch& epoch, u32 slot, WordFor word_for, int first = 0) {
#pragma unroll 1
  for (; first < kRanks; first += kBatch) WordBatch::of(first, word_for).send(epoch, first, slot);
}

// Calls `use(sender, word)` for each sender in rank order, with `ours` as our own word. A sender's
// packet is number `slot + sender * spacing`. Returns whether all came.
template <class Use>
INLINE bool receive_packets(const Epoch& epoch, int root, u32 slot, u32 spacing, u64 ours,
                            Use use) {
#pragma unroll 1
  for (int first = 0; first < kRanks; first += kBatch) {
    const auto sends = [&](int rank) { return rank < kRanks && (root == kNobody || root == rank); };
    Vector packets[kBatch];
#pragma unroll
    for (Vector& packet : packets) packet = pack(ours, epoch.flag());

    // Polling all senders at once takes one round trip after the last has written, not one each.
    const auto all_arrived = [&] {
      u32 differences = 0;
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const int sender = first + index;
        const Vector* packet = epoch.packet(epoch.rank(), slot + sender * spacing);
        load_relaxed_if(sends(sender) && sender != epoch.rank(), packet, packets[index]);
      }
#pragma unroll
      for (const Vector& packet : packets) differences |= flag_differences(packet, epoch.flag());
      return differences == 0;
    };
    const auto awaited = [&] {
      int awaited = 0;
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        if (!carries(packets[index], epoch.flag())) awaited = first + index;
      }
      return awaited;
    };
    if (!wait_for(epoch, all_arrived, awaited)) return false;
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (sends(first + index)) use(first + index, unpack(packets[index]));
    }
  }
  return true;
}
