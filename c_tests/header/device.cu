// The device header needs nothing before it, and says the same under NVRTC as symm_mem.h does under
// nvcc. scripts/lint compiles this with both.
#include <symm_mem_device.cuh>
// Again.
#include <symm_mem_device.cuh>

// NVRTC has no offsetof of its own.
#ifdef __CUDACC_RTC__
#define offsetof(owner, name) __INTADDR__(&static_cast<owner*>(nullptr)->name)
#endif

#define FIELD(owner, name, offset, bytes) \
  static_assert(offsetof(owner, name) == offset && sizeof(owner::name) == bytes)

FIELD(symm_mem_peers_t, rank, 0, 4);
FIELD(symm_mem_peers_t, size, 4, 4);
FIELD(symm_mem_peers_t, buffers, 8, 8);
FIELD(symm_mem_peers_t, signal_pads, 16, 8);
FIELD(symm_mem_peers_t, multicast, 24, 8);
FIELD(symm_mem_peers_t, buffer_bytes, 32, 8);
FIELD(symm_mem_peers_t, signal_pad_bytes, 40, 8);
FIELD(symm_mem_peers_t, timeout_ns, 48, 8);
FIELD(symm_mem_peers_t, watch, 56, 8);
FIELD(symm_mem_peers_t, reserved, 64, 32);

FIELD(symm_mem::device::detail::Watch, report, 0, 8);
FIELD(symm_mem::device::detail::Watch, group_status, 8, 4);
FIELD(symm_mem::device::detail::Watch, stop_word, 16, 8);
FIELD(symm_mem::device::detail::Watch, has_left, 24, 256);

static_assert(SYMM_MEM_OK == 0 && SYMM_MEM_ERROR_INVALID_ARGUMENT == 1 &&
              SYMM_MEM_ERROR_TIMEOUT == 4 && SYMM_MEM_ERROR_PEER_LOST == 5 &&
              SYMM_MEM_ERROR_ABORTED == 6 && SYMM_MEM_NO_TIMEOUT == ~0ull);

// From docs/one-sided.md.

// One block. Each rank takes a number from the rank before it.
__global__ void shift(symm_mem_peers_t peers, const float* ours, float* theirs) {
  namespace device = symm_mem::device;
  if (threadIdx.x == 0) *device::buffer<float>(peers, (peers.rank + 1) % peers.size) = *ours;
  if (device::barrier(peers) != SYMM_MEM_OK) return;
  if (threadIdx.x == 0) *theirs = *device::buffer<float>(peers, peers.rank);
  if (device::barrier(peers) != SYMM_MEM_OK) return;
}
