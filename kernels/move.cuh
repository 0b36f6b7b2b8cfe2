// What a crew does for one step of a transfer: a copy, which may go into packets or out of them.
// Packets show by themselves that they have arrived, and so spare the sender a fence.
#pragma once

#include "epoch.cuh"
#include "stream.cuh"

// The number of a slot, as its packets carry it. The marks of the two halves do not repeat
// together, so a packet that stays untouched needs no scrubbing.
struct Serial {
  u64 number;

  INLINE Vector pack(u64 word) const { return ::pack(word, as_marks()); }
  INLINE bool marks(Vector packet) const { return carries(packet, as_marks()); }

 private:
  INLINE Marks as_marks() const {
    return {static_cast<u32>(number), static_cast<u32>(number + (number >> 32))};
  }
};

struct Move {
  enum Kind : u32 { kPlain, kIntoPackets, kOutOfPackets };

  // Its bytes are those of the data, without the marks.
  Copy copy;
  Kind kind;
  Serial serial;

  // The whole crew calls this, and learns whether it is done: packets may still be on their way.
  template <class Crew>
  INLINE bool perform() const {
    bool is_done = true;
    if (kind == kPlain) {
      copy_all<1, Crew>([&](int) { return copy; });
    } else {
#pragma unroll 1
      for (u32 first = threadIdx.x; first < words(); first += kInFlight * Crew::size()) {
        if (kind == kIntoPackets) {
          write_packets<Crew>(first);
        } else {
          is_done &= read_packets<Crew>(first);
        }
      }
    }
    return Crew::all(is_done);
  }

 private:
  static constexpr int kInFlight = 4;

  INLINE u32 words() const { return (static_cast<u32>(copy.bytes) + 7) / 8; }

  template <class Crew>
  INLINE void write_packets(u32 first) const {
    u64 data[kInFlight];
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      data[index] = Words{copy.from, copy.bytes}.load(first + index * Crew::size());
    }
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      const u32 word = first + index * Crew::size();
      store_relaxed_if(word < words(), at<Vector>(copy.to) + word, serial.pack(data[index]));
    }
  }

  template <class Crew>
  INLINE bool read_packets(u32 first) const {
    Vector packets[kInFlight];
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      const u32 word = first + index * Crew::size();
      packets[index] = serial.pack(0);
      load_relaxed_if(word < words(), at<Vector>(copy.from) + word, packets[index]);
    }
#pragma unroll
    for (int index = 0; index < kInFlight; ++index) {
      if (!serial.marks(packets[index])) return false;
      Words{copy.to, copy.bytes}.store(first + index * Crew::size(), unpack(packets[index]));
    }
    return true;
  }
};
