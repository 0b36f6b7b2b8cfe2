// Every sender writes its part into every receiver's packets: one one-way trip. Any pattern.
#pragma once

#include "packets.cuh"
#include "reduce.cuh"

template <class Reducer, class Buffer>
INLINE void one_shot_inline(const Group& group, const Collective& call) {
  const int rank = group.rank, root = kReduces<Reducer> ? kNobody : call.sender;
  const bool sends = root == kNobody || root == rank;
  const bool awaits = call.receives(rank) && root != rank;
  const u32 words = (static_cast<u32>(call.bytes) + 7) / 8;
  const u32 spacing = sender_spacing(root, words);
  const auto input_for = [&](int receiver) {
    const u64 input = call.preload ? call.preload : call.input.address;
    return Buffer{input + receiver * call.input_stride, sends ? call.bytes : 0};
  };
  const auto output_from = [&](int sender) {
    return Buffer{call.output.address + sender * call.output_stride, call.bytes};
  };

  const auto send = [&](const Epoch& epoch, u32 word, u64 ours) {
    const u32 slot = rank * spacing + word;
    if (call.receiver != kNobody) {
      store_relaxed_if(call.receiver != rank, epoch.packet(call.receiver, slot),
                       pack(ours, epoch.flag()));
    } else if (call.input_stride != 0) {
      send_packets(epoch, slot, [&](int peer) { return input_for(peer).load(word); });
    } else {
      send_packets(epoch, slot, [&](int) { return ours; });
    }
    if (!kReduces<Reducer> && call.receives(rank)) output_from(rank).store(word, ours);
    return true;
  };
  // Only a reduction uses `ours`. Returns whether the packets came.
  const auto receive = [&](const Epoch& epoch, u32 word, u64 ours) {
    if constexpr (kReduces<Reducer>) {
      if (call.preload) Buffer{call.input.address, call.bytes}.store(word, ours);
      Reducer reducer{};
      const auto add = [&](int sender, u64 value) { reducer.add(call, sender, value); };
      if (!receive_packets(epoch, root, word, spacing, ours, add)) return false;
      output_from(0).store(word, reducer.result(call));
      return true;
    } else {
      return receive_packets(epoch, root, word, spacing, 0, [&](int sender, u64 value) {
        if (sender != rank) output_from(sender).store(word, value);
      });
    }
  };

  const u32 first = first_word();
  const u64 first_of_ours = input_for(rank).load(first);
  // Takes this thread's words through `stage`, and loads one word ahead.
  const auto for_each_word = [&](const Epoch& epoch, auto stage) {
    u64 ours = first_of_ours;
#pragma unroll 1
    for (u32 word = first; word < words; word += word_stride()) {
      const u64 next = input_for(rank).load(word + word_stride());
      if (!stage(epoch, word, ours)) return;
      ours = next;
    }
  };

  run_inline(group, call, [&](const Epoch& epoch) {
    if (words > word_stride()) {
      // All of a thread's words are sent before it awaits any, so that their trips overlap.
      if (sends) for_each_word(epoch, send);
      if (awaits) for_each_word(epoch, receive);
    } else if (first < words) {
      // The loops would add to a small message's latency.
      if (sends) send(epoch, first, first_of_ours);
      if (awaits) receive(epoch, first, first_of_ours);
    }
  });
}
