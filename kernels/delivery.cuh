// Sends a one-shot collective's packets ahead of it, without waiting. The last rank to do so opens
// all ranks' gates, at which their streams wait. See src/backend/cuda/gate.rs.
//
// The collective then sends the same packets again, and so is right whenever its gate opens.
#pragma once

#include "packets.cuh"

INLINE void deliver_headers(const Epoch& epoch, u32* gates) {
  // Closed before any peer can have our header, so that no opening is lost.
  if (threadIdx.x == 0) store_relaxed(gates + epoch.rank(), 0);
  __threadfence_system();
  __syncthreads();
  epoch.send_headers([](int, int) { return 0ull; });
  // Of two ranks that come at once, at least one sees the other.
  __threadfence_system();
  __syncthreads();
  bool is_last = true;
  for (u32 peer = threadIdx.x; peer < kRanks; peer += blockDim.x) {
    is_last = is_last && epoch.has_arrived(peer);
  }
  if (!__syncthreads_and(is_last)) return;
  __threadfence_system();
  for (u32 peer = threadIdx.x; peer < kRanks; peer += blockDim.x) store_relaxed(gates + peer, 1);
}

INLINE void deliver_data(const Epoch& epoch) {
  const Collective& call = epoch.call;
  const u32 words = (static_cast<u32>(call.bytes) + 7) / 8;
  const u32 first_slot = epoch.rank() * sender_spacing(call.sender, words);
  const u64 input = call.preload ? call.preload : call.input.address;
#pragma unroll 1
  for (int peer = 0; peer < kRanks; ++peer) {
    if (peer == epoch.rank() || !call.receives(peer)) continue;
    const Words part{input + peer * call.input_stride, call.bytes};
    for (u32 word = first_word(); word < words; word += word_stride()) {
      store_relaxed(epoch.packet(peer, first_slot + word), pack(part.load(word), epoch.flag()));
    }
  }
}

INLINE void deliver(const Group& group, const Delivery& delivery) {
  const Segment::Clock now = read_clock(group);
  const Epoch epoch{group, delivery.call, (now.ticket >> 16) + 1};
  if (__syncthreads_or(is_abandoned(now.abandoned, epoch.epoch))) {
    if (threadIdx.x == 0) store_relaxed(delivery.gates + epoch.rank(), 1);
  } else if (blockIdx.x == 0) {
    deliver_headers(epoch, delivery.gates);
  } else if (delivery.call.sends(epoch.rank())) {
    deliver_data(epoch);
  }
}
