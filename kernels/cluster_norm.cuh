// The one-shot RMSNorm for a few rows, on sm_90 and later. One SM would take longer to move a row's
// packets than they take to travel, so a cluster of blocks shares the row, a word to each thread.
#pragma once

#include "all_reduce_rms_norm.cuh"

INLINE u32 blocks_in_cluster() {
  u32 blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}

// Adds up one value for each warp of a cluster, in the order of rms_norm.cuh. All its threads call
// both functions, also after a failure: writing to a block that has ended would be a fault.
class ClusterTotal {
 public:
  INLINE void open() {
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "fence.mbarrier_init.release.cluster;"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(&arrived_)),
          "r"(warps() * 4)
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  INLINE float add(float value, u32 warp, u64 timeout_ns) {
    const u32 lane = threadIdx.x % 32;
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (lane < blocks_in_cluster()) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                   :
                   : "r"(address_in(lane, &values_[warp])), "r"(__float_as_uint(value)),
                     "r"(address_in(lane, &arrived_))
                   : "memory");
    }
    // The other blocks come within their own timeout, so only a fault of the GPU exceeds this one.
    if (!have_arrived()) {
      const u64 started = nanoseconds();
      while (!have_arrived() && (nanoseconds() - started) / 2 <= timeout_ns / 2 + 1'000'000'000) {
      }
    }
    float total = 0;
#pragma unroll 1
    for (u32 index = lane; index < warps(); index += 32) total += values_[index];
    return total_over_warp(total);
  }

 private:
  static INLINE u32 warps() { return blocks_in_cluster() * blockDim.x / 32; }
  static INLINE u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

  static INLINE u32 address_in(u32 block, const void* shared) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(address_of(shared)), "r"(block));
    return address;
  }

  INLINE bool have_arrived() const {
    u32 have;
    asm volatile(
        "{ .reg .pred done;"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], 0;"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(have)
        : "r"(address_of(&arrived_))
        : "memory");
    return have;
  }

  u64 arrived_;
  float values_[MAX_CLUSTER * MAX_THREADS / 32];
};

// The first cluster has the headers, and no row.
template <class Math>
INLINE void cluster_norm(const Group& group, const Norm& norm) {
  __shared__ ClusterTotal total;
  const u32 blocks = blocks_in_cluster(), row = blockIdx.x / blocks - 1;
  const u32 word = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  const bool has_row = blockIdx.x >= blocks;
  const auto row_at = [&](u64 start) { return WholeWords{start, has_row ? norm.row_bytes : 0}; };
  const u64 offset = row * norm.row_bytes;
  u64 sum = row_at(norm.call.input.address + offset).load(word);
  const u64 residual = row_at(norm.residual + offset).load(word);
  const u64 weight = row_at(norm.weight).load(word);
  if (has_row) total.open();

  bool is_summed = false;
  run_inline(group, norm.call, [&](const Epoch& epoch) {
    if (!has_row || word >= norm.row_words) return;
    const u32 spacing = sender_spacing(kNobody, static_cast<u32>(norm.rows) * norm.row_words);
    const u32 position = row * norm.row_words + word;
    send_packets(epoch, epoch.rank() * spacing + position, [&](int) { return sum; });
    is_summed = sum_packets<typename Math::Reducer>(epoch, position, spacing, sum);
  });
  if (!has_row) return;

  const u16 dtype = norm.call.dtype;
  const u64 added = is_summed ? Math::add(dtype, sum, residual) : 0;
  const float squares =
      total.add(total_over_warp(Math::squares(dtype, added)), word / 32, group.timeout_ns);
  if (!is_summed) return;
  const u64 scaled = Math::scale(dtype, added, scale_for(norm, squares), weight);
  row_at(norm.new_residual + offset).store(word, added);
  row_at(norm.output + offset).store(word, scaled);
}
