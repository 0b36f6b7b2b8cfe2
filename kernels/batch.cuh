// A batch of sends and receives. Each thread polls at most one task, and the whole block does the
// moves that are ready. So no transfer waits for another, however few blocks there are.
#pragma once

#include "at_once.cuh"
#include "transfer.cuh"

// Takes a task through its steps, and keeps the deadline of each.
template <class Task>
class Attendant {
 public:
  INLINE explicit Attendant(Task& task) : task_(task) {}

  INLINE bool has_failed() const { return failure_ != Reason::kNone; }

  // Polls once, and returns whether a step is ready.
  INLINE bool poll(Move& move) {
    const Step step = task_.poll(move);
    if (step == Step::kMismatch) failure_ = Reason::kMismatch;
    if (step == Step::kNotReady) keep_waiting();
    return step == Step::kReady;
  }

  // Follows a step's move. One that is not done comes up again.
  INLINE void settle(const Move& move, bool is_done) {
    if (!is_done) return keep_waiting();
    vigil_ = {}, polls_ = 0;
    if (!task_.commit(move)) failure_ = Reason::kPeerGaveUp;
  }

  // Reports the task's own failure, and tells the peer if the task was cut short.
  INLINE void conclude(const Group& group) const {
    if (task_.is_done()) return;
    if (has_failed()) {
      const Reason peers_reason = task_.end().peers_reason();
      if (peers_reason != Reason::kNone) {
        group.segment(group.rank).quitter = quitter_word(peer(), group.rank, peers_reason);
      }
      give_up(task_.context(), failure_, peer());
    }
    task_.end().abandon(has_failed() ? failure_ : Reason::kPeerGaveUp);
  }

 private:
  INLINE int peer() const { return task_.end().lane.peer; }

  // A verdict stands only after one more try.
  INLINE void keep_waiting() {
    failure_ = vigil_.verdict;
    if (has_failed() || ++polls_ % kPollsPerLook != 0) return;
    vigil_ = look_around(task_.context(), vigil_, peer());
    if (vigil_.verdict == Reason::kPeerLost && task_.waits_for_this_rank())
      vigil_.verdict = Reason::kNone;
    if (task_.end().peers_reason() != Reason::kNone) vigil_.verdict = Reason::kPeerGaveUp;
  }

  Task& task_;
  Vigil vigil_;
  u32 polls_ = 0;
  Reason failure_ = Reason::kNone;
};

template <int kCapacity>
INLINE void run_batch(const Group& group, const Batch<kCapacity>& batch) {
  constexpr int kMostTasks = 2 * kRanks * CHANNELS;
  static_assert(kMostTasks <= MAX_THREADS && kCapacity <= MAX_THREADS);
  __shared__ u32 matched[kCapacity], move_count;
  __shared__ Move moves[kMostTasks];
  if (threadIdx.x < kCapacity) matched[threadIdx.x] = 0;
  if (threadIdx.x == 0) move_count = 0;
  __syncthreads();

  const u32 number = threadIdx.x * gridDim.x + blockIdx.x;
  const bool has_task = number < batch.task_count;
  const u32 or_first = has_task ? number : 0;
  Task<false> task({group, batch, batch.lane_of(or_first), or_first}, batch.transfers, matched);
  Attendant attendant(task);

  // A block ends its tasks together, since any failure is the whole group's.
  while (__syncthreads_or(has_task && !task.is_done()) &&
         !__syncthreads_or(attendant.has_failed())) {
    Move move;
    const bool is_ready = has_task && !task.is_done() && attendant.poll(move);
    u32 place = kMostTasks;
    if (is_ready && move.copy.bytes != 0) moves[place = atomicAdd(&move_count, 1)] = move;
    if (!__syncthreads_or(is_ready)) continue;
    const u32 count = move_count;
    bool is_done = true;
    for (u32 index = 0; index < count; ++index) {
      is_done &= moves[index].perform<ThisFullBlock>() || index != place;
    }
    __syncthreads();
    if (threadIdx.x == 0) move_count = 0;
    // Holding `move` through the copies would cost registers.
    if (is_ready) attendant.settle(place == kMostTasks ? Move{} : moves[place], is_done);
  }

  if (has_task) attendant.conclude(group);
}

// The usual batch, with one transfer on each lane and a crew for each channel. It has a fraction
// of the instructions to run.
template <class Crew, int kCapacity>
INLINE void run_lone_transfers(const Group& group, const Batch<kCapacity>& batch) {
  __shared__ Move crews_moves[Crew::kMostCrews];
  Move& move = crews_moves[Crew::crew()];
  // A block's crews are far apart in the batch, so that each block has its share of every lane.
  const u32 number = Crew::crew() * gridDim.x + blockIdx.x;
  if (Crew::crew() > 0 && number >= batch.task_count) return;
  const u32 lane = batch.lane_of(number);
  const ChannelEnd end(group, batch, lane, number);
  if (AtOnce<Crew>::transfer(end, batch.transfers[lane])) return;

  Task<true> task(end, batch.transfers + lane, nullptr);
  Attendant attendant(task);
  const bool attends = threadIdx.x == 0;
  do {
    while (attends && !attendant.poll(move) && !attendant.has_failed()) {
    }
    // Were it not volatile, the compiler would let all threads load it while one writes it.
    const bool has_copy = attends && load_volatile(&move.copy.bytes) != 0;
    const bool is_done = !Crew::any(has_copy) || move.perform<Crew>();
    if (attends && !attendant.has_failed()) attendant.settle(move, is_done);
  } while (!Crew::any(task.is_done() || attendant.has_failed()));
  if (attends) attendant.conclude(group);
}
