// Compiled programs rely on the layout of the watch. Here the test plays the part of their kernels.
#include "fake_cuda/topics/fixture.h"

typedef struct {
  _Atomic uint64_t report;
  atomic_int group_status;
  int unused;
  uint64_t* stop_word;
  atomic_uchar has_left[];
} watch_t;

static watch_t* watch_of(buffer_t buffer) {
  symm_mem_peers_t peers;
  CHECK_OK(symm_mem_handle_peers(buffer.handle, &peers));
  CHECK(peers.buffers[job.rank] == buffer.data);
  CHECK(peers.signal_pads[job.rank] == pad_of(buffer.handle, job.rank));
  watch_t* watch = peers.watch;
  CHECK(watch->report == 0 && watch->group_status == SYMM_MEM_OK);
  sync_ranks();
  return watch;
}

TEST(watch, a_kernels_report_fails_the_group_on_all_ranks, .min_ranks = 2) {
  const char* operations[] = {"barrier(channel 70000)", "put_signal(to rank 1, channel 70000)",
                              "wait_signal(from rank 1, channel 70000)"};
  for (size_t action = 0; action < COUNT_OF(operations); action++) {
    const symm_mem_status_t status =
        action == 1 ? SYMM_MEM_ERROR_PEER_LOST : SYMM_MEM_ERROR_TIMEOUT;
    const buffer_t buffer = joined_buffer(new_group_on(job.rank), KIB);
    watch_t* watch = watch_of(buffer);
    if (job.rank == 0) watch->report = 70000ull << 32 | 1 << 16 | action << 8 | status;
    CHECK_STATUS(await_failure(buffer.group), status);
    CHECK_ERROR_SAYS("%s of the program's own kernel on rank 0", operations[action]);
    CHECK_ERROR_SAYS(": rank 1 ");
    AWAIT(watch->group_status, status);
  }
}

TEST(watch, shows_who_has_left, .min_ranks = 2) {
  const buffer_t buffer = joined_buffer(new_group_on(job.rank), KIB);
  const watch_t* watch = watch_of(buffer);
  if (job.rank == 1) {
    clean_up_now(buffer.handle);
    clean_up_now(buffer.group);
    return;
  }
  const double deadline = seconds_now() + GROUP_TIMEOUT_MS / 1000.0;
  while (!watch->has_left[1] && seconds_now() < deadline) sleep_us(1000);
  for (int rank = 0; rank < job.size; rank++) CHECK_EQ(watch->has_left[rank], rank == 1);
}

TEST(watch, a_timeout_says_what_the_missing_rank_last_did, .min_ranks = 2, .max_ranks = 2) {
  const buffer_t buffer = joined_buffer(new_group_on(job.rank), KIB);
  for (int i = 0; i < 3 - job.rank; i++) CHECK_OK(symm_mem_group_barrier(buffer.group, STREAM));
  symm_mem_peers_t peers;
  CHECK_OK(symm_mem_handle_peers(buffer.handle, &peers));
  tally_t *ready = new_tally(), *done = new_tally();
  if (job.rank == 1) CHECK_OK(symm_mem_group_barrier(buffer.group, STREAM));
  add_to_tally(ready);
  sleep_until_tally(ready, 2);
  if (job.rank == 0) {
    *(_Atomic uint64_t*)peers.watch = 1 << 16 | SYMM_MEM_ERROR_TIMEOUT;
    CHECK_STATUS(symm_mem_group_status(buffer.group), SYMM_MEM_ERROR_TIMEOUT);
    CHECK_ERROR_SAYS("rank 1: barrier as collective 3 of group");
    add_to_tally(done);
  }
  sleep_until_tally(done, 1);
}
