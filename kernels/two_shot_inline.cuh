// All-reduce in packets: each rank is sent its slice, reduces it, and sends the result to all.
// That takes two one-way trips, but moves about 2/W of the bytes of one_shot_inline.
#pragma once

#include "packets.cuh"
#include "reduce.cuh"

template <class Reducer, class Buffer>
INLINE void two_shot_inline(const Group& group, const Collective& call) {
  const int rank = group.rank;
  const Buffer input{call.input.address, call.bytes}, output{call.output.address, call.bytes};
  // Slices are padded to one length, so that all ranks send and await the same packets.
  const u32 slice = (static_cast<u32>(call.bytes) + 8 * kRanks - 1) / (8 * kRanks);
  const u32 results = kRanks * slice;

  // A thread has the same words of every slice, and reads them before it writes: in place is safe.
  const u32 first = first_word();
  const auto parts = [&](u32 word) {
    return [&, word](int owner) { return word < slice ? input.load(owner * slice + word) : 0; };
  };
  const WordBatch first_parts = WordBatch::of(0, parts(first));
  u64 ours = parts(first)(rank);
  run_inline(group, call, [&](const Epoch& epoch) {
    if (first >= slice) return;
    // Each stage takes all of the thread's words, so that their trips overlap.
    first_parts.send(epoch, 0, rank * slice + first);
    send_packets(epoch, rank * slice + first, parts(first), kBatch);
#pragma unroll 1
    for (u32 word = first + word_stride(); word < slice; word += word_stride()) {
      send_packets(epoch, rank * slice + word, parts(word));
    }
#pragma unroll 1
    for (u32 word = first; word < slice; word += word_stride(), ours = parts(word)(rank)) {
      Reducer reducer{};
      const auto add = [&](int sender, u64 value) { reducer.add(call, sender, value); };
      if (!receive_packets(epoch, kNobody, word, slice, ours, add)) return;
      const u64 result = reducer.result(call);
      send_packets(epoch, results + rank * slice + word, [&](int) { return result; });
      output.store(rank * slice + word, result);
    }
#pragma unroll 1
    for (u32 word = first; word < slice; word += word_stride()) {
      const auto place = [&](int owner, u64 value) {
        if (owner != rank) output.store(owner * slice + word, value);
      };
      if (!receive_packets(epoch, kNobody, results + word, slice, 0, place)) return;
    }
  });
}
