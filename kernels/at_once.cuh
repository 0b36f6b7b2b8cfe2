// A small message that meets no obstacle. Its latency is that of one thread's instructions, and
// this runs a fraction of those of a Task.
#pragma once

#include "channel.cuh"

template <class Crew>
class AtOnce {
 public:
  // The whole crew calls this, and its first thread attends to the channel. After false, a Task
  // must follow: no slot has been used, but the turn may have been taken.
  static INLINE bool transfer(ChannelEnd end, const Transfer& transfer) {
    if (transfer.bytes() > INLINE_BYTES) return false;
    const auto [offset, bytes] = transfer.piece(end.channel);
    const u64 address = transfer.address + offset;
    const auto move = [&](auto data) {
      if (data.has(kWordsEach * Crew::size())) return false;
      return end.lane.receives ? receive(end, transfer, data) : send(end, transfer, data);
    };
    const bool is_done =
        (address | bytes) % 8 == 0 ? move(WholeWords{address, bytes}) : move(Words{address, bytes});
    if (is_done && attends()) end.end_turn();
    return is_done;
  }

 private:
  // Enough for a whole block and the usual piece. The largest groups have longer pieces.
  static constexpr u32 kWordsEach = BYTES_PER_CHANNEL / 8 / MAX_THREADS + 1;

  struct Slot {
    Vector* packets;
    Serial serial;
  };

  static INLINE bool attends() { return threadIdx.x == 0; }

  template <class Buffer, class Each>
  static INLINE void for_each_word(Buffer data, Each each) {
#pragma unroll
    for (u32 index = 0; index < kWordsEach; ++index) {
      const u32 word = index * Crew::size() + threadIdx.x;
      if (!data.has(word)) return;
      each(index, word);
    }
  }

  static INLINE bool open_slot(ChannelEnd& end, Slot& slot) {
    __shared__ Slot crews_slots[Crew::kMostCrews];
    Slot& current = crews_slots[Crew::crew()];
    bool is_open = false;
    if (attends() && end.take_turn()) {
      is_open = end.lane.receives || end.slots_in_flight() < kSlots;
      current = {at<Vector>(end.packets()), end.serial()};
    }
    if (!Crew::any(is_open)) return false;
    slot = current;
    return true;
  }

  template <class Buffer>
  static INLINE bool send(ChannelEnd& end, const Transfer& transfer, Buffer data) {
    u64 words[kWordsEach] = {};
    for_each_word(data, [&](u32 index, u32 word) { words[index] = data.load(word); });
    Slot slot;
    if (!open_slot(end, slot)) return false;
    for_each_word(data, [&](u32 index, u32 word) {
      store_relaxed(slot.packets + word, slot.serial.pack(words[index]));
    });
    // This may overtake the packets, which the receiver awaits by their marks.
    if (attends()) end.post_header(transfer);
    return true;
  }

  template <class Buffer>
  static INLINE bool receive(ChannelEnd& end, const Transfer& transfer, Buffer data) {
    Slot slot;
    if (!open_slot(end, slot)) return false;
    Vector packets[kWordsEach] = {};
    bool has_all = false;
#pragma unroll 1
    for (u32 polls = 0; !has_all && polls < kPollsPerLook; ++polls) {
      for_each_word(
          data, [&](u32 index, u32 word) { packets[index] = load_relaxed(slot.packets + word); });
      has_all = true;
      if (attends()) {
        const Header sent = end.header().load();
        has_all = end.is_posted() && sent.is_marked(slot.serial) && transfer.agrees_with(sent);
      }
      for_each_word(data, [&](u32 index, u32) { has_all &= slot.serial.marks(packets[index]); });
    }
    if (!Crew::all(has_all)) return false;
    for_each_word(data, [&](u32 index, u32 word) { data.store(word, unpack(packets[index])); });
    if (attends()) end.free_slot();
    // The next batch on the lane may have the same buffer.
    Crew::meet();
    return true;
  }
};
