// symm_mem in your own CUDA kernels: peers' buffers, signals and barriers. It needs C++17 and sm_70
// or later, with nvcc or NVRTC, and nothing to link.
//
// Get a symm_mem_peers_t from symm_mem_handle_peers(), and pass it to the kernel by value. The
// signals are those of symm_mem_put_signal(), symm_mem_wait_signal() and symm_mem_barrier().
//
// A timeout_ms of 0 means the group's. No function traps, and each one that waits returns:
//
//   SYMM_MEM_OK
//   SYMM_MEM_ERROR_INVALID_ARGUMENT  the rank or channel is out of range; nothing happened
//   SYMM_MEM_ERROR_TIMEOUT           the wait expired
//   SYMM_MEM_ERROR_PEER_LOST         the awaited rank has died, exited or let go of the group
//   the group's status               it failed meanwhile, for example by an abort
//
// After the last three, symm_mem_group_status() explains the failure, and the pads are undefined.
// The group's collectives and signals that this rank has enqueued behind the kernel fail too.
#ifndef SYMM_MEM_DEVICE_CUH
#define SYMM_MEM_DEVICE_CUH

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "symm_mem_device.cuh needs sm_70 or later; name your GPU with -arch"
#endif

#ifndef __CUDACC_RTC__
#include "symm_mem.h"
#else
// NVRTC lacks the system headers that symm_mem.h includes, so this repeats what kernels need of it.
#define SYMM_MEM_NO_TIMEOUT (~0ull)
#define SYMM_MEM_OK 0
#define SYMM_MEM_ERROR_INVALID_ARGUMENT 1
#define SYMM_MEM_ERROR_TIMEOUT 4
#define SYMM_MEM_ERROR_PEER_LOST 5
#define SYMM_MEM_ERROR_ABORTED 6

typedef int symm_mem_status_t;

struct symm_mem_peers_t {
  int rank;
  int size;
  void* const* buffers;
  unsigned* const* signal_pads;
  void* multicast;
  size_t buffer_bytes;
  size_t signal_pad_bytes;
  unsigned long timeout_ns;
  void* watch;
  unsigned long reserved[4];
};
#endif

static_assert(sizeof(symm_mem_peers_t) == 96, "symm_mem needs a 64-bit target");

namespace symm_mem::device {

// The start of a rank's buffer, or nullptr if there is no such rank.
template <class T = void>
__device__ inline T* buffer(const symm_mem_peers_t& peers, int rank) {
  return rank >= 0 && rank < peers.size ? static_cast<T*>(peers.buffers[rank]) : nullptr;
}

// Likewise its signal pad. A signal from rank s on channel c is word `c * peers.size + s`.
__device__ inline unsigned* signal_pad(const symm_mem_peers_t& peers, int rank) {
  return rank >= 0 && rank < peers.size ? peers.signal_pads[rank] : nullptr;
}

namespace detail {

using u64 = unsigned long long;

// In host memory. All versions of the library keep this layout.
struct Watch {
  // 0, or from a wait that gave up: its status, its Action, 16 bits of peer and 32 of channel.
  u64 report;
  int group_status;
  int unused;
  // In this GPU's memory. All ones there stop the collectives and signals of this rank.
  u64* stop_word;
  // Last, so that it can grow.
  unsigned char has_left[256];
};

enum class Action { kBarrier, kPut, kWait };

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ inline bool try_put(unsigned* word) {
  unsigned before;
  asm volatile("atom.acq_rel.sys.cas.b32 %0, [%1], 0, 1;" : "=r"(before) : "l"(word) : "memory");
  return before == 0;
}

__device__ inline bool try_consume(unsigned* word) {
  if (*static_cast<volatile unsigned*>(word) != 1) return false;
  unsigned before;
  asm volatile("atom.acq_rel.sys.cas.b32 %0, [%1], 1, 0;" : "=r"(before) : "l"(word) : "memory");
  return before == 1;
}

// The channel must be below 2^32, so that this cannot overflow.
__device__ inline bool has_channel(const symm_mem_peers_t& peers, u64 channel) {
  return peers.size > 0 && (channel + 1) * peers.size * sizeof(unsigned) <= peers.signal_pad_bytes;
}

// One thread's waits on one channel. They share a deadline.
class Waiter {
 public:
  __device__ Waiter(const symm_mem_peers_t& peers, Action action, unsigned channel, u64 timeout_ms)
      : peers_(peers), action_(action), channel_(channel), timeout_ns_(peers.timeout_ns) {
    constexpr u64 kNsPerMs = 1000000, kForEver = ~0ull;
    if (timeout_ms > kForEver / kNsPerMs) {
      timeout_ns_ = kForEver;
    } else if (timeout_ms != 0) {
      timeout_ns_ = timeout_ms * kNsPerMs;
    }
  }

  __device__ symm_mem_status_t put(int to) { return wait<true>(word(peers_.rank, to), to); }
  __device__ symm_mem_status_t consume(int from) {
    return wait<false>(word(from, peers_.rank), from);
  }

 private:
  static constexpr int kPollsPerLook = 64;

  __device__ unsigned* word(int from, int to) const {
    return peers_.signal_pads[to] + channel_ * peers_.size + from;
  }

  __device__ volatile Watch& watch() const { return *static_cast<volatile Watch*>(peers_.watch); }

  template <bool kPuts>
  __device__ symm_mem_status_t wait(unsigned* word, int peer) {
    // A verdict stands only after more polls: the peer may have signalled and then left.
    for (symm_mem_status_t verdict = SYMM_MEM_OK;; verdict = look_around(peer)) {
#pragma unroll 1
      for (int polls = 0; polls < kPollsPerLook; ++polls) {
        if (kPuts ? try_put(word) : try_consume(word)) return SYMM_MEM_OK;
      }
      if (verdict != SYMM_MEM_OK) return give_up(verdict, peer);
    }
  }

  __device__ symm_mem_status_t known_failure() const {
    const symm_mem_status_t status = watch().group_status;
    return status != SYMM_MEM_OK ? status : static_cast<symm_mem_status_t>(watch().report & 0xff);
  }

  __device__ symm_mem_status_t look_around(int peer) {
    const u64 now = nanoseconds();
    if (started_ns_ == 0) started_ns_ = now;
    const u64 waited = now > started_ns_ ? now - started_ns_ : 0;
    symm_mem_status_t verdict = SYMM_MEM_OK;
    // The watch is across the bus, so it is read only every 4 ms.
    if (const auto tick = static_cast<unsigned>(waited >> 22); tick != last_tick_) {
      last_tick_ = tick;
      verdict = known_failure();
      if (verdict == SYMM_MEM_OK && watch().has_left[peer]) verdict = SYMM_MEM_ERROR_PEER_LOST;
    }
    if (verdict == SYMM_MEM_OK && waited >= timeout_ns_) verdict = SYMM_MEM_ERROR_TIMEOUT;
    if (verdict != SYMM_MEM_OK) __threadfence_system();
    return verdict;
  }

  // Of threads that report at the same moment, any one may prevail.
  __device__ symm_mem_status_t give_up(symm_mem_status_t verdict, int peer) const {
    const symm_mem_status_t earlier = known_failure();
    if (earlier == SYMM_MEM_OK) {
      watch().report = u64{channel_} << 32 | static_cast<u64>(peer) << 16 |
                       static_cast<u64>(action_) << 8 | static_cast<u64>(verdict);
    }
    // The host must find the cause before it hears from a kernel that was stopped.
    __threadfence_system();
    // Else peers would take what this kernel leaves unfinished for a result.
    volatile u64* stop_word = watch().stop_word;
    *stop_word = ~0ull;
    __threadfence_system();
    return earlier != SYMM_MEM_OK ? earlier : verdict;
  }

  const symm_mem_peers_t& peers_;
  Action action_;
  unsigned channel_, last_tick_ = 0;
  u64 timeout_ns_, started_ns_ = 0;
};

__device__ inline bool has_word(const symm_mem_peers_t& peers, int rank, int channel) {
  return rank >= 0 && rank < peers.size && channel >= 0 && has_channel(peers, channel);
}

// Gives all threads of the block the same status, which is a failure if any thread has one.
__device__ inline symm_mem_status_t agree_in_block(symm_mem_status_t status) {
  if (!__syncthreads_or(status != SYMM_MEM_OK)) return SYMM_MEM_OK;
  symm_mem_status_t lowest = 1;
  while (lowest < 0xff && !__syncthreads_or(status == lowest)) ++lowest;
  return lowest;
}

}  // namespace detail

// Signals `dst_rank` on `channel`, once the last signal there was consumed. One thread calls this.
// It publishes that thread's earlier writes, and those of its block before a __syncthreads().
[[nodiscard]] __device__ inline symm_mem_status_t put_signal(const symm_mem_peers_t& peers,
                                                             int dst_rank, int channel,
                                                             unsigned long long timeout_ms = 0) {
  if (!detail::has_word(peers, dst_rank, channel)) return SYMM_MEM_ERROR_INVALID_ARGUMENT;
  return detail::Waiter(peers, detail::Action::kPut, channel, timeout_ms).put(dst_rank);
}

// Waits for a signal from `src_rank` on `channel`, and consumes it. One thread calls this. It then
// sees what the signal published, and so does its block after a __syncthreads().
[[nodiscard]] __device__ inline symm_mem_status_t wait_signal(const symm_mem_peers_t& peers,
                                                              int src_rank, int channel,
                                                              unsigned long long timeout_ms = 0) {
  if (!detail::has_word(peers, src_rank, channel)) return SYMM_MEM_ERROR_INVALID_ARGUMENT;
  return detail::Waiter(peers, detail::Action::kWait, channel, timeout_ms).consume(src_rank);
}

// Waits for the block with the same index on every other rank. Each then sees what the others wrote
// before. All threads of the block call this, and get the same result.
//
// Block b, counted through x, y and z, uses channel `first_channel + b`. The blocks that meet must
// be resident together.
[[nodiscard]] __device__ inline symm_mem_status_t barrier(const symm_mem_peers_t& peers,
                                                          int first_channel = 0,
                                                          unsigned long long timeout_ms = 0) {
  using detail::u64;
  const u64 block = (u64{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const u64 channel = block + first_channel;
  if (first_channel < 0 || channel >> 32 != 0 || !detail::has_channel(peers, channel)) {
    return SYMM_MEM_ERROR_INVALID_ARGUMENT;
  }
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  detail::Waiter waiter(peers, detail::Action::kBarrier, channel, timeout_ms);
  symm_mem_status_t status = SYMM_MEM_OK;
  __syncthreads();
  for (int peer = thread; peer < peers.size && status == SYMM_MEM_OK; peer += threads) {
    if (peer != peers.rank) status = waiter.put(peer);
  }
  for (int peer = thread; peer < peers.size && status == SYMM_MEM_OK; peer += threads) {
    if (peer != peers.rank) status = waiter.consume(peer);
  }
  return detail::agree_in_block(status);
}

}  // namespace symm_mem::device

#endif  // SYMM_MEM_DEVICE_CUH
