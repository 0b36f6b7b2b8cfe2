// The kernels of a group whose data goes over a vendor's library. They work on local memory.
// src/backend/wired/kernels.rs looks them up by these names.

#include "rms_norm.cuh"
#include "signal.cuh"
#include "stream.cuh"
#include "terms.cuh"

KERNEL(write_terms_to_memory, Terms) { write_terms(group, call); }
KERNEL(compare_swapped_terms, Comparison) { compare_terms(group, call); }
KERNEL(await_matches_and_end, u32) { end_operation(group, call); }
// One thread.
KERNEL(write_factor, Factor) { *call.call.factors = call.in_every_lane(); }

// Our own part is the input, and the others lie `input_stride` apart from `preload` on.
template <class Reducer>
INLINE void reduce_parts(const Group& group, const Collective& call) {
  const auto source = [&](int rank) {
    return rank == group.rank ? call.input.address : call.preload + rank * call.input_stride;
  };
  reduce_all<Reducer, 1>(call, call.bytes, source, 1, [&](int) { return call.output.address; });
}

KERNEL(reduce_sum_f32, Collective) { reduce_parts<Sum<Float32>>(group, call); }
KERNEL(reduce_sum_bf16, Collective) { reduce_parts<Sum<Bfloat16>>(group, call); }
KERNEL(reduce_sum_f16, Collective) { reduce_parts<Sum<Float16>>(group, call); }
KERNEL(reduce_any, Collective) { reduce_parts<AnyReduction>(group, call); }

KERNEL(normalise_rows, Norm) { normalise_sums<AnyRowMath, Words>(call); }

KERNEL(signal_pads, Signal) { run_signal(group, call); }
