// Bulk copies and reductions, 16 bytes a thread at a time.
//
// Bytes 16n to 16n+15 of a range always belong to the block of thread n, modulo the grid. So blocks
// of one index touch the same bytes on all ranks, and a barrier among them is enough.
#pragma once

#include "reduce.cuh"
#include "threads.cuh"

// Loads that a thread keeps in flight.
constexpr int kDepth = 8;

// Calls `each(index)` for this thread's 8-byte words from byte `start` to byte `end`.
template <class Threads, class Each>
INLINE void for_remaining_words(u64 start, u64 end, Each each) {
  if (start == end) return;
  u64 offset = Threads::first();
  if (start > offset)
    offset += (start - offset + Threads::stride() - 1) / Threads::stride() * Threads::stride();
#pragma unroll 1
  for (; offset < end; offset += Threads::stride()) {
#pragma unroll 1
    for (u64 word = offset / 8; word * 8 < min(offset + 16, end); ++word) each(word);
  }
}

struct Copy {
  u64 from, to, bytes;

  // The leading bytes that whole, aligned vectors cover.
  INLINE u64 vector_bytes() const { return (from | to) % 16 == 0 ? bytes / 16 * 16 : 0; }
};

// For a copy whose addresses and length are multiples of a Piece. A block's bytes are dealt out to
// its threads piece by piece, so that a warp's accesses are still contiguous.
template <class Piece, class Threads>
OUTLINE void copy_pieces(Copy copy) {
  constexpr int kInFlight = 16, kInVector = sizeof(Vector) / sizeof(Piece);
#pragma unroll 1
  for (u64 base = Threads::first() - threadIdx.x * (sizeof(Vector) - sizeof(Piece));
       base < copy.bytes; base += kInFlight / kInVector * Threads::stride()) {
    Piece values[kInFlight] = {};
    const u32 left = min(copy.bytes - base, u64{~0u});
    const auto for_each_piece = [&](auto use) {
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        const u32 offset =
            slot / kInVector * Threads::stride() + slot % kInVector * blockDim.x * sizeof(Piece);
        if (offset < left) use(base + offset, values[slot]);
      }
    };
    for_each_piece([&](u64 offset, Piece& value) { value = *at<Piece>(copy.from + offset); });
    for_each_piece([&](u64 offset, Piece& value) { *at<Piece>(copy.to + offset) = value; });
  }
}

// Copies what lies behind the whole vectors.
template <class Threads>
INLINE void copy_rest(const Copy& copy, u64 vector_bytes) {
  if (copy.bytes - vector_bytes >= sizeof(Vector)) {
    const u64 address_bits = copy.from | copy.to | copy.bytes;
    if (address_bits % 4 == 0) return copy_pieces<u32, Threads>(copy);
    if (address_bits % 2 == 0) return copy_pieces<u16, Threads>(copy);
    return copy_pieces<u8, Threads>(copy);
  }
  for_remaining_words<Threads>(vector_bytes, copy.bytes, [&](u64 word) {
    Words{copy.to, copy.bytes}.store(word, Words{copy.from, copy.bytes}.load(word));
  });
}

// Does `kCopies` copies side by side. `describe(index)` gives each. All `Threads` call this.
template <int kCopies, class Threads = WholeGrid, class Describe>
INLINE void copy_all(Describe describe) {
  constexpr int kWidth = kCopies < kDepth ? kCopies : kDepth, kUnroll = kDepth / kWidth;
  __shared__ Copy crews_copies[Threads::kMostCrews][kCopies];
  __shared__ u64 crews_vector_bytes[Threads::kMostCrews][kCopies + kWidth];
  auto& copies = crews_copies[Threads::crew()];
  auto& vector_bytes = crews_vector_bytes[Threads::crew()];
  Threads::meet();
  if (threadIdx.x < kCopies) {
    copies[threadIdx.x] = describe(threadIdx.x);
    vector_bytes[threadIdx.x] = copies[threadIdx.x].vector_bytes();
  } else if (threadIdx.x < kCopies + kWidth) {
    vector_bytes[threadIdx.x] = 0;
  }
  Threads::meet();

#pragma unroll 1
  for (int first = 0; first < kCopies; first += kWidth) {
    u64 longest = 0;
#pragma unroll
    for (int index = 0; index < kWidth; ++index)
      longest = max(longest, vector_bytes[first + index]);
#pragma unroll 1
    for (u64 base = Threads::first(); base < longest; base += kUnroll * Threads::stride()) {
      // Without a value on every path, each would hold its registers across the whole kernel.
      Vector values[kUnroll * kWidth] = {};
      const auto for_each_vector = [&](auto use) {
#pragma unroll
        for (int slot = 0; slot < kUnroll * kWidth; ++slot) {
          const int index = first + slot % kWidth;
          const u64 offset = base + slot / kWidth * Threads::stride();
          if (offset < vector_bytes[index]) use(copies[index], offset, values[slot]);
        }
      };
      for_each_vector([](const Copy& copy, u64 offset, Vector& value) {
        value = *at<Vector>(copy.from + offset);
      });
      for_each_vector([](const Copy& copy, u64 offset, Vector& value) {
        *at<Vector>(copy.to + offset) = value;
      });
    }
  }

#pragma unroll 1
  for (int index = 0; index < kCopies; ++index) {
    copy_rest<Threads>(copies[index], vector_bytes[index]);
  }
}

// Gives `words` the `bytes` at `offset` in each of a batch of ranks' `sources`, from rank `first`
// on. Only the first piece costs a round trip, and all ranks share that.
INLINE void load_ragged_batch(const u64* sources, int first, u64 offset, u32 bytes, u64* words) {
  const auto for_each_source = [&](auto use) {
#pragma unroll
    for (int index = 0; index < kBatch && first + index < kRanks; ++index) {
      use(sources[first + index], words[index]);
    }
  };
  const auto in_pieces_like = [&](auto piece) {
#pragma unroll 1
    for (u32 done = 0; done < bytes; done += sizeof piece) {
      for_each_source([&](u64 source, u64& word) {
        word |= u64{*at<decltype(piece)>(source + offset + done)} << 8 * done;
      });
    }
  };
  u32 address_bits = bytes;
  for_each_source([&](u64 source, u64& word) { address_bits |= source, word = 0; });
  if (address_bits % 4 == 0) return in_pieces_like(u32{});
  if (address_bits % 2 == 0) return in_pieces_like(u16{});
  in_pieces_like(u8{});
}

// Reduces `bytes` at `source(rank)` over all ranks, and writes the result to `destination(index)`
// for each index below `copies`. The whole block calls this.
template <class Reducer, int kMostCopies, class Source, class Destination>
INLINE void reduce_all(const Collective& call, u64 bytes, Source source, int copies,
                       Destination destination) {
  constexpr int kUnroll = kDepth / kBatch < 4 ? kDepth / kBatch : 4;
  __shared__ u64 sources[kRanks], destinations[kMostCopies];
  __syncthreads();
  u64 address_bits = 0;
  if (threadIdx.x < kRanks) address_bits |= sources[threadIdx.x] = source(threadIdx.x);
  if (threadIdx.x < copies) {
    address_bits |= destinations[threadIdx.x] = destination(threadIdx.x);
  }
  const u64 vector_bytes = __syncthreads_or(address_bits % 16) ? 0 : bytes / 16 * 16;

#pragma unroll 1
  for (u64 base = WholeGrid::first(); base < vector_bytes; base += kUnroll * WholeGrid::stride()) {
    const auto for_each_offset = [&](auto use) {
#pragma unroll
      for (int step = 0; step < kUnroll; ++step) {
        const u64 offset = base + step * WholeGrid::stride();
        if (step == 0 || offset < vector_bytes) use(step, offset);
      }
    };
    Reducer low[kUnroll] = {}, high[kUnroll] = {};
#pragma unroll 1
    for (int first = 0; first < kRanks; first += kBatch) {
      Vector values[kUnroll][kBatch] = {};
      for_each_offset([&](int step, u64 offset) {
#pragma unroll
        for (int index = 0; index < kBatch && first + index < kRanks; ++index) {
          values[step][index] = *at<Vector>(sources[first + index] + offset);
        }
      });
      for_each_offset([&](int step, u64) {
#pragma unroll
        for (int index = 0; index < kBatch && first + index < kRanks; ++index) {
          low[step].add(call, first + index, values[step][index].low);
          high[step].add(call, first + index, values[step][index].high);
        }
      });
    }
    for_each_offset([&](int step, u64 offset) {
      const Vector result{low[step].result(call), high[step].result(call)};
#pragma unroll kBatch
      for (int index = 0; index < kMostCopies; ++index) {
        if (index < copies) *at<Vector>(destinations[index] + offset) = result;
      }
    });
  }

  for_remaining_words<WholeGrid>(vector_bytes, bytes, [&](u64 word) {
    Reducer reducer{};
#pragma unroll 1
    for (int first = 0; first < kRanks; first += kBatch) {
      u64 words[kBatch];
      load_ragged_batch(sources, first, word * 8, min(bytes - word * 8, 8ull), words);
#pragma unroll
      for (int index = 0; index < kBatch && first + index < kRanks; ++index) {
        reducer.add(call, first + index, words[index]);
      }
    }
    const u64 result = reducer.result(call);
#pragma unroll 1
    for (int index = 0; index < copies; ++index) {
      Words{destinations[index], bytes}.store(word, result);
    }
  });
}
