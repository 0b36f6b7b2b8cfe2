// All kernels of one group size. src/backend/cuda/module.rs looks them up by these names.

#include "all_reduce_rms_norm.cuh"
#include "batch.cuh"
#include "delivery.cuh"
#include "one_shot.cuh"
#include "one_shot_inline.cuh"
#include "signal.cuh"
#include "two_shot.cuh"
#include "two_shot_inline.cuh"
#include "uneven.cuh"

#define INLINE_KERNEL(algorithm, variant, Reducer, Buffer) \
  KERNEL(algorithm##_##variant, Collective) { algorithm<Reducer, Buffer>(group, call); }

#define BULK_KERNEL(algorithm, variant, Reducer)                                   \
  KERNEL(algorithm##_##variant, Collective) {                                      \
    run_epoch(group, call, [](const Epoch& epoch) { algorithm<Reducer>(epoch); }); \
  }

#define INLINE_REDUCTIONS(variant, Reducer, Buffer)        \
  INLINE_KERNEL(one_shot_inline, variant, Reducer, Buffer) \
  INLINE_KERNEL(two_shot_inline, variant, Reducer, Buffer)

#define REDUCTIONS(variant, Reducer, Buffer)  \
  INLINE_REDUCTIONS(variant, Reducer, Buffer) \
  BULK_KERNEL(one_shot, variant, Reducer)     \
  BULK_KERNEL(two_shot, variant, Reducer)

REDUCTIONS(sum_f32, Sum<Float32>, WholeWords)
REDUCTIONS(sum_bf16, Sum<Bfloat16>, WholeWords)
REDUCTIONS(sum_f16, Sum<Float16>, WholeWords)
REDUCTIONS(any, AnyReduction, Words)
INLINE_REDUCTIONS(ragged_sum_f32, Sum<Float32>, Elements<u32>)
INLINE_REDUCTIONS(ragged_sum_bf16, Sum<Bfloat16>, Elements<u16>)
INLINE_REDUCTIONS(ragged_sum_f16, Sum<Float16>, Elements<u16>)

INLINE_KERNEL(one_shot_inline, concatenate_u64, Concatenation, WholeWords)
INLINE_KERNEL(one_shot_inline, concatenate_u32, Concatenation, Elements<u32>)
INLINE_KERNEL(one_shot_inline, concatenate_u16, Concatenation, Elements<u16>)
INLINE_KERNEL(one_shot_inline, concatenate_u8, Concatenation, Elements<u8>)
BULK_KERNEL(one_shot, concatenate, Concatenation)

KERNEL(delivery, Delivery) { deliver(group, call); }

// One block. It is a collective of its own, ahead of the one that needs the factors.
KERNEL(share_factors, Factor) {
  run_epoch(group, call.call, [&](const Epoch& epoch) {
    epoch.send_headers([&](int, int) { return call.in_every_lane(); });
    epoch.receive_headers([&](int peer, int word, u64 factor) {
      if (word == 0) call.call.factors[peer] = factor;
    });
  });
}

KERNEL(uneven_all_to_all, Uneven) {
  run_epoch(group, call.call, [&](const Epoch& epoch) { UnevenAllToAll(epoch, call).run(); });
}

#define INLINE_NORMS(variant, Math, Buffer)          \
  KERNEL(one_shot_inline_norm_##variant, Norm) {     \
    one_shot_inline_norm<Math, Buffer>(group, call); \
  }                                                  \
  KERNEL(two_shot_inline_norm_##variant, Norm) { two_shot_inline_norm<Math, Buffer>(group, call); }

#define NORMS(variant, Format)                       \
  INLINE_NORMS(variant, RowMath<Format>, WholeWords) \
  KERNEL(two_shot_norm_##variant, Norm) { two_shot_norm<RowMath<Format>>(group, call); }

NORMS(sum_f32, Float32)
NORMS(sum_bf16, Bfloat16)
NORMS(sum_f16, Float16)
INLINE_NORMS(any, AnyRowMath, Words)

#if __CUDA_ARCH__ >= 900
#include "cluster_norm.cuh"

KERNEL(cluster_norm_sum_f32, Norm) { cluster_norm<RowMath<Float32>>(group, call); }
KERNEL(cluster_norm_sum_bf16, Norm) { cluster_norm<RowMath<Bfloat16>>(group, call); }
KERNEL(cluster_norm_sum_f16, Norm) { cluster_norm<RowMath<Float16>>(group, call); }
#endif

KERNEL(signal_pads, Signal) { run_signal(group, call); }

// The driver copies a kernel's whole parameter list, so most batches use a short one.
KERNEL(single_transfer, Batch<1>) { run_lone_transfers<ThisFullBlock>(group, call); }
KERNEL(lone_transfers, Batch<SMALL_BATCH>) { run_lone_transfers<ThisFullBlock>(group, call); }
KERNEL(crewed_transfers, Batch<SMALL_BATCH>) { run_lone_transfers<ThisCrew>(group, call); }
KERNEL(small_batch, Batch<SMALL_BATCH>) { run_batch(group, call); }
KERNEL(large_batch, Batch<LARGE_BATCH>) { run_batch(group, call); }
