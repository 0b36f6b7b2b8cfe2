// All-reduce, residual add and RMSNorm in one kernel: each all-reduce algorithm, arranged by rows.
#pragma once

#include "packets.cuh"
#include "rms_norm.cuh"
#include "two_shot.cuh"

// Block 0 has the headers, and no rows.
template <class Math, class Buffer>
INLINE Rows<Math, Buffer> inline_rows(const Norm& norm) {
  const u64 first = blockIdx.x == 0 ? norm.rows : blockIdx.x - 1;
  return {norm, norm.call.input.address, first, gridDim.x - 1};
}

// Replaces our own `word` by the sum over all ranks, and returns whether their packets came.
template <class Reducer>
INLINE bool sum_packets(const Epoch& epoch, u32 slot, u32 spacing, u64& word) {
  Reducer reducer{};
  const auto add = [&](int sender, u64 value) { reducer.add(epoch.call, sender, value); };
  if (!receive_packets(epoch, kNobody, slot, spacing, word, add)) return false;
  word = reducer.result(epoch.call);
  return true;
}

template <class Math, class Buffer>
INLINE void one_shot_inline_norm(const Group& group, const Norm& norm) {
  const u32 spacing = sender_spacing(kNobody, static_cast<u32>(norm.rows) * norm.row_words);
  auto rows = inline_rows<Math, Buffer>(norm);
  rows.load_the_rest();
  run_inline(group, norm.call, [&](const Epoch& epoch) {
    rows.for_each_word([&](u32 position, u64 word) {
      send_packets(epoch, epoch.rank() * spacing + position, [&](int) { return word; });
      return true;
    });
    rows.normalise(true, [&](u32 position, u64& word) {
      return sum_packets<typename Math::Reducer>(epoch, position, spacing, word);
    });
  });
}

// Ranks own runs of 32 words in turn, so that each has a share of every row.
struct Ownership {
  int owner;
  // The word's place among its owner's.
  u32 slot;

  static constexpr u32 kTurn = 32 * kRanks;

  // The turns start with different ranks, or the same threads would do all of a rank's sums.
  static INLINE Ownership of(u32 position) {
    const u32 turn = position / kTurn;
    return {static_cast<int>((position / 32 + turn * kTurn / MAX_THREADS) % kRanks),
            turn * 32 + position % 32};
  }
};

template <class Math, class Buffer>
INLINE void two_shot_inline_norm(const Group& group, const Norm& norm) {
  const u32 words = static_cast<u32>(norm.rows) * norm.row_words;
  const u32 slice = (words + Ownership::kTurn - 1) / Ownership::kTurn * 32,
            results = kRanks * slice;
  const int rank = group.rank;
  auto rows = inline_rows<Math, Buffer>(norm);
  run_inline(group, norm.call, [&](const Epoch& epoch) {
    rows.for_each_word([&](u32 position, u64 word) {
      const auto [owner, slot] = Ownership::of(position);
      store_relaxed_if(owner != rank, epoch.packet(owner, rank * slice + slot),
                       pack(word, epoch.flag()));
      return true;
    });
    const bool summed = rows.for_each_word([&](u32 position, u64 word) {
      const auto [owner, slot] = Ownership::of(position);
      if (owner != rank) return true;
      if (!sum_packets<typename Math::Reducer>(epoch, slot, slice, word)) return false;
      send_packets(epoch, results + position, [&](int) { return word; });
      store_relaxed(epoch.packet(rank, results + position), pack(word, epoch.flag()));
      return true;
    });
    // Loaded sooner, these would take registers from the sums.
    rows.load_the_rest();
    // Warps that polled for the results meanwhile would slow those that sum.
    rows.normalise(__syncthreads_and(summed), [&](u32 position, u64& word) {
      Vector packet;
      const Vector* result = epoch.packet(rank, results + position);
      const bool came = wait_for(
          epoch, [&] { return carries(packet = load_relaxed(result), epoch.flag()); },
          [&] { return Ownership::of(position).owner; });
      word = unpack(packet);
      return came;
    });
  });
}

// The sum goes to one of the outputs, in slices that have nothing to do with rows.
template <class Math>
INLINE void two_shot_norm(const Group& group, const Norm& norm) {
  run_epoch(group, norm.call, [&](const Epoch& epoch) {
    if (!two_shot<typename Math::Reducer>(epoch) || !meet_own_blocks(epoch)) return;
    const u64 addresses = norm.residual | norm.weight | norm.new_residual | norm.output;
    if ((addresses | norm.row_bytes) % 8 == 0 && norm.row_bytes >> 32 == 0) {
      normalise_sums<Math, WholeWords>(norm);
    } else {
      normalise_sums<Math, Words>(norm);
    }
  });
}
