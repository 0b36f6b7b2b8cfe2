// Adds a residual to summed rows, and normalises them. A block takes a row at a time.
//
// Every algorithm adds a row's squares in the same order, so that its result does not depend on the
// batch around it: over each run of 32 words, then over the runs whose numbers are equal modulo 32,
// and then over those 32 totals.
#pragma once

#include "reduce.cuh"

template <class Format>
struct RowMath {
  using Reducer = Sum<Format>;
  using Lanes = FloatLanes<Format>;

  static INLINE u64 add(u16, u64 sum, u64 residual) {
    Lanes lanes = Lanes::widen(sum);
    lanes.combine(kSum, residual);
    return lanes.narrow(false);
  }

  static INLINE float squares(u16, u64 word) {
    const Lanes wide = Lanes::widen(word);
    float squares = 0;
#pragma unroll
    for (const float lane : wide.lanes) squares = fmaf(lane, lane, squares);
    return squares;
  }

  static INLINE u64 scale(u16, u64 word, float factor, u64 weight) {
    Lanes wide = Lanes::widen(word);
#pragma unroll
    for (float& lane : wide.lanes) lane *= factor;
    wide.combine(kProduct, weight);
    return wide.narrow(false);
  }
};

// The same for a type that is chosen at run time.
struct AnyRowMath {
  using Reducer = AnyReduction;

  static OUTLINE u64 add(u16 dtype, u64 sum, u64 residual) {
    return with_math(dtype, [&](auto math) { return math.add(dtype, sum, residual); });
  }
  static OUTLINE float squares(u16 dtype, u64 word) {
    return with_math(dtype, [&](auto math) { return math.squares(dtype, word); });
  }
  static OUTLINE u64 scale(u16 dtype, u64 word, float factor, u64 weight) {
    return with_math(dtype, [&](auto math) { return math.scale(dtype, word, factor, weight); });
  }

 private:
  template <class Use>
  static INLINE auto with_math(u16 dtype, Use use) -> decltype(use(RowMath<Float32>{})) {
    if (dtype == kF32) return use(RowMath<Float32>{});
    return dtype == kF16 ? use(RowMath<Float16>{}) : use(RowMath<Bfloat16>{});
  }
};

INLINE float total_over_warp(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0u, value, distance);
  }
  return value;
}

INLINE float scale_for(const Norm& norm, float squares) {
  return rsqrtf(fmaf(squares, norm.per_column, norm.epsilon));
}

// Replaces each warp's `value` by the block's total, unless a thread is not `ready`. It adds as the
// last four steps of total_over_warp do. Calls that follow one another must differ in `half`.
INLINE bool total_over_block(float& value, bool ready, bool half) {
  static_assert(MAX_THREADS / 32 == 16);
  __shared__ float4 totals[2][4];
  if (threadIdx.x % 32 == 0) reinterpret_cast<float*>(totals[half])[threadIdx.x / 32] = value;
  if (!__syncthreads_and(ready)) return false;
  const float4 a = totals[half][0], b = totals[half][1], c = totals[half][2], d = totals[half][3];
  const auto column = [&](float float4::* it) { return (a.*it + c.*it) + (b.*it + d.*it); };
  value = (column(&float4::x) + column(&float4::z)) + (column(&float4::y) + column(&float4::w));
  return true;
}

// The rows `first`, `first + step`, and so on. The block has MAX_THREADS threads.
template <class Math, class Buffer>
class Rows {
 public:
  // Starts to load the first row of `source`, which has this rank's input or else the sum.
  INLINE Rows(const Norm& norm, u64 source, u64 first, u32 step)
      : norm_(norm), source_(source), first_(first), step_(step), sources_(load(source, first)) {}

  // Starts to load what else `normalise` needs for the first row, and so must come before it.
  INLINE void load_the_rest() {
    residuals_ = load(norm_.residual, first_);
    weights_ = load(norm_.weight, 0);
  }

  // Calls `each(position, word)` with this thread's words of the source, until it returns false.
  // Positions count the words of all rows.
  template <class Each>
  INLINE bool for_each_word(Each each) const {
#pragma unroll 1
    for (u64 row = first_; row < norm_.rows; row += step_) {
#pragma unroll 1
      for (u32 index = 0; word_of(index) < norm_.row_words; ++index) {
        const bool is_held = row == first_ && index < kHeld;
        const u64 word = is_held ? (index == 0 ? sources_.words[0] : sources_.words[1])
                                 : row_of(source_, row).load(word_of(index));
        if (!each(position(row, word_of(index)), word)) return false;
      }
    }
    return true;
  }

  // `complete(position, word)` turns a word of the source into the sum, and returns whether it
  // could.
  template <class Complete>
  INLINE void normalise(bool ready, Complete complete) {
    const u16 dtype = norm_.call.dtype;
    bool half = false;
#pragma unroll 1
    for (u64 row = first_; row < norm_.rows; row += step_, half = !half) {
      const Buffer new_residual = row_of(norm_.new_residual, row);
      const auto add = [&](u32 word, u64 sum, u64 residual) -> u64 {
        if (word >= norm_.row_words || !(ready = ready && complete(position(row, word), sum)))
          return 0;
        const u64 added = Math::add(dtype, sum, residual);
        new_residual.store(word, added);
        return added;
      };
      u64 added[kHeld];
#pragma unroll
      for (int index = 0; index < kHeld; ++index) {
        added[index] = add(word_of(index), sources_.words[index], residuals_.words[index]);
      }
      const auto squares_of_run = [&](u64 word) {
        return total_over_warp(Math::squares(dtype, word));
      };
      float even = squares_of_run(added[0]), odd = squares_of_run(added[1]);
#pragma unroll 1
      for (u32 index = kHeld; index * MAX_THREADS < norm_.row_words; ++index) {
        const u32 word = word_of(index);
        const float run = squares_of_run(
            add(word, row_of(source_, row).load(word), row_of(norm_.residual, row).load(word)));
        even += index % 2 ? 0 : run, odd += index % 2 ? run : 0;
      }
      if (row + step_ < norm_.rows) {
        sources_ = load(source_, row + step_);
        residuals_ = load(norm_.residual, row + step_);
      }

      float squares = even + odd;
      if (!total_over_block(squares, ready, half)) return;
      const float factor = scale_for(norm_, squares);
      const Buffer output = row_of(norm_.output, row);
#pragma unroll
      for (int index = 0; index < kHeld; ++index) {
        output.store(word_of(index),
                     Math::scale(dtype, added[index], factor, weights_.words[index]));
      }
#pragma unroll 1
      for (u32 word = word_of(kHeld); word < norm_.row_words; word += MAX_THREADS) {
        const u64 weight = row_of(norm_.weight, 0).load(word);
        output.store(word, Math::scale(dtype, new_residual.load(word), factor, weight));
      }
    }
  }

 private:
  // A thread's first words of a row stay in registers. That is all of a row of up to 8 KiB.
  static constexpr int kHeld = 2;
  struct Held {
    u64 words[kHeld];
  };

  static INLINE u32 word_of(u32 index) { return index * MAX_THREADS + threadIdx.x; }
  INLINE u32 position(u64 row, u32 word) const {
    return static_cast<u32>(row) * norm_.row_words + word;
  }
  INLINE Buffer row_of(u64 matrix, u64 row) const {
    return {matrix + row * norm_.row_bytes, row < norm_.rows ? norm_.row_bytes : 0};
  }
  INLINE Held load(u64 matrix, u64 row) const {
    Held held;
#pragma unroll
    for (int index = 0; index < kHeld; ++index) {
      held.words[index] = row_of(matrix, row).load(word_of(index));
    }
    return held;
  }

  const Norm& norm_;
  const u64 source_, first_;
  const u32 step_;
  Held sources_, residuals_, weights_;
};

// For rows whose sums are in `norm.call.output` already.
template <class Math, class Buffer>
INLINE void normalise_sums(const Norm& norm) {
  Rows<Math, Buffer> rows(norm, norm.call.output.address, blockIdx.x, gridDim.x);
  rows.load_the_rest();
  rows.normalise(true, [](u32, u64&) { return true; });
}
