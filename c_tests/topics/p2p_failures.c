// No transfer waits for ever: it ends by its deadline, an abort or the loss of its peer.
#include "harness/harness.h"

// All pairs have talked, so that a failure finds transfers under way and not set-up.
static pool_t* new_connected_pool(symm_mem_group_t* group) {
  return connect_pairs(new_pool(group, 2 * LARGE_MESSAGE, ONLY_JOINED | ONLY_ORDINARY));
}

TEST(p2p_failure, a_host_wait_can_be_repeated_after_its_timeout, .min_ranks = 2, .max_ranks = 2) {
  enum { TIMEOUT_MS = 30 };
  pool_t* pool = new_connected_pool(new_group());
  for (int early = 0; early < 2; early++) {
    batch_t* batch = batch_of(pool, (message_t){0, 1, .count = LARGE_MESSAGE, .seed = early});
    if (job.rank == early) post_batch(batch);
    for (int attempt = 0; job.rank == early && attempt < 2; attempt++) {
      const double start = seconds_now();
      CHECK_STATUS(symm_mem_work_wait(batch->work, TIMEOUT_MS, SYMM_MEM_ON_HOST),
                   SYMM_MEM_ERROR_TIMEOUT);
      CHECK(seconds_now() - start >= TIMEOUT_MS / 1000.0);
      CHECK_ERROR_SAYS("rank %d did not arrive", 1 - early);
    }
    sync_ranks();
    if (job.rank != early) post_batch(batch);
    CHECK_OK(symm_mem_work_wait(batch->work, SYMM_MEM_NO_TIMEOUT, SYMM_MEM_ON_HOST));
    finish_batch(batch);
  }
}

TEST(p2p_failure, an_expired_recv_fails_the_group, .min_ranks = 3, .max_ranks = 3) {
  pool_t* pool = new_connected_pool(new_impatient_group());
  const batch_t* batch = batch_of(pool, (message_t){2, 0, .count = SMALL_MESSAGE});
  if (job.rank == 0) {
    CHECK_STATUS(outcome(call_in_stream(batch->ops, pool->group), pool->group),
                 SYMM_MEM_ERROR_TIMEOUT);
  }
  CHECK_STATUS(await_failure(pool->group), SYMM_MEM_ERROR_TIMEOUT);
  CHECK_ERROR_SAYS("rank 2 did not arrive");
  if (job.rank == 2) CHECK_STATUS(call_in_stream(batch->ops, pool->group), SYMM_MEM_ERROR_TIMEOUT);
  sync_ranks();
  if (job.rank == 0) check_failed_receive(batch->ops);
}

TEST(p2p_failure, a_late_peer_learns_that_a_swap_has_expired, .backends = CUDA_ONLY, .min_ranks = 2,
     .max_ranks = 2) {
  pool_t* pool = new_connected_pool(new_impatient_group());
  batch_t* batch = new_batch(pool);
  add_send(batch, (message_t){job.rank, 1 - job.rank, .count = LARGE_MESSAGE});
  add_receive(batch, (message_t){1 - job.rank, job.rank, .count = LARGE_MESSAGE});
  // The first rank's host does not look at its failure, so the second has only its kernel's word.
  for (int rank = 0; rank < 2; rank++) {
    if (job.rank == rank) {
      symm_mem_work_t* work;
      const symm_mem_status_t posted =
          symm_mem_batch_isend_irecv(batch->ops, batch->count, pool->group, job.stream, &work);
      // A wire's watchdog does look, and may have told the second rank by now.
      if (rank == 0 || !is_wired()) CHECK_OK(posted);
      if (posted == SYMM_MEM_OK) {
        symm_mem_work_wait(work, 0, job.stream);
        CUDA(cuStreamSynchronize(job.stream));
        CHECK_OK(symm_mem_work_release(work));
      }
      if (rank == 1) CHECK_STATUS(symm_mem_group_status(pool->group), SYMM_MEM_ERROR_TIMEOUT);
    }
    sync_ranks();
  }
  CHECK_STATUS(await_failure(pool->group), SYMM_MEM_ERROR_TIMEOUT);
}

static symm_mem_status_t post_and_wait(void* argument) {
  batch_t* batch = argument;
  symm_mem_status_t status = symm_mem_batch_isend_irecv(
      batch->ops, batch->count, batch->pool->group, job.stream, &batch->work);
  if (status != SYMM_MEM_OK) return status;
  status = symm_mem_work_wait(batch->work, 0, SYMM_MEM_ON_HOST);
  // Failed work must never pass for finished.
  bool done;
  CHECK_STATUS(symm_mem_work_test(batch->work, &done), status);
  CHECK_OK(symm_mem_work_release(batch->work));
  return status;
}

static symm_mem_status_t call_first_op(void* argument) {
  const batch_t* batch = argument;
  return call_in_stream(batch->ops, batch->pool->group);
}

// A large message waits for its peer in either direction.
static batch_t* batch_that_needs(int peer, bool sends, pool_t* pool) {
  batch_t* batch = new_batch(pool);
  if (sends) {
    add_send(batch, (message_t){job.rank, peer, .count = LARGE_MESSAGE});
  } else {
    add_receive(batch, (message_t){peer, job.rank, .count = LARGE_MESSAGE});
  }
  return batch;
}

TEST(p2p_failure, an_abort_ends_sends_and_receives, .min_ranks = 2, .max_ranks = 3) {
  for (int variant = 0; variant < 4; variant++) {
    if (!is_affordable_case(variant, 3)) continue;
    describe_step("variant %d", variant);
    pool_t* pool = new_connected_pool(new_group());
    check_abort_ends(variant & 1 ? post_and_wait : call_first_op,
                     batch_that_needs(job.size - 1, variant & 2, pool), pool->group);
  }
}

// The other ranks wait for `lost`, to send or to receive, while it does `leave`.
static symm_mem_group_t* check_loss_is_reported(int lost, bool sends, void (*leave)(void*)) {
  pool_t* pool = new_connected_pool(new_group());
  if (job.rank == lost) {
    sleep_us(SETTLE_US);
    leave(pool->group);
    return NULL;
  }
  const double start = seconds_now();
  CHECK_STATUS(post_and_wait(batch_that_needs(lost, sends, pool)), SYMM_MEM_ERROR_PEER_LOST);
  CHECK_ERROR_SAYS(": rank %d ", lost);
  check_ended_before_the_timeout(start);
  return pool->group;
}

TEST(p2p_failure, a_peer_releases_the_group, .min_ranks = 2, .max_ranks = 3) {
  for (int sends = 0; sends < 2; sends++) check_loss_is_reported(1, sends, clean_up_now);
}

TEST(p2p_failure, a_peer_exits, .min_ranks = 2, .max_ranks = 3, .ends_rank = true,
     .without_mps = true) {
  const int lost = 3 - job.size;
  carry_on_without(lost, check_loss_is_reported(lost, job.rank == 2, exit_abruptly));
}

TEST(p2p_failure, a_peer_is_killed, .backends = HOST_ONLY, .min_ranks = 3, .max_ranks = 4,
     .kills_rank = true) {
  const int lost = job.size == 3 ? 0 : 2;
  carry_on_without(lost, check_loss_is_reported(lost, job.rank == 3, die));
}

// Transfers to this rank itself never pause, and these would go on for many seconds. Gives the
// last.
static symm_mem_work_t* post_long_traffic(symm_mem_group_t* group) {
  symm_mem_p2p_op_t ops[2];
  for (int i = 0; i < 2; i++) {
    ops[i] = (symm_mem_p2p_op_t){.kind = i ? SYMM_MEM_IRECV : SYMM_MEM_ISEND,
                                 .peer = job.rank,
                                 .peer_kind = SYMM_MEM_GROUP_RANK,
                                 .data = scratch(16 * MIB),
                                 .count = 16 * MIB,
                                 .dtype = SYMM_MEM_UINT8};
  }
  symm_mem_work_t* work = NULL;
  for (int i = 0; i < 4000; i++) {
    if (work) CHECK_OK(symm_mem_work_release(work));
    CHECK_OK(symm_mem_batch_isend_irecv(ops, COUNT_OF(ops), group, job.stream, &work));
  }
  return work;
}

TEST(p2p_failure, a_loss_is_noticed_amid_other_traffic, .backends = HOST_ONLY, .min_ranks = 2,
     .max_ranks = 2) {
  for (int polls = 0; polls < 2; polls++) {
    describe_step("%s", polls ? "polling" : "waiting");
    symm_mem_group_t* group = new_group();
    if (job.rank == 1) {
      sync_ranks();
      clean_up_now(group);
      continue;
    }
    symm_mem_work_t *work, *traffic = post_long_traffic(group);
    CHECK_OK(symm_mem_irecv(scratch(1), 1, SYMM_MEM_UINT8, 1, 0, group, job.stream, &work));
    sync_ranks();
    bool done;
    symm_mem_status_t status = polls ? SYMM_MEM_OK : symm_mem_work_wait(work, 0, job.stream);
    while (status == SYMM_MEM_OK) status = symm_mem_work_test(work, &done);
    CHECK_STATUS(status, SYMM_MEM_ERROR_PEER_LOST);
    // So it had not run out.
    CHECK_STATUS(symm_mem_work_test(traffic, &done), SYMM_MEM_ERROR_PEER_LOST);
    CHECK_OK(symm_mem_work_release(work));
    CHECK_OK(symm_mem_work_release(traffic));
  }
}

TEST(p2p_failure, any_source_ends_when_no_sender_is_left, .backends = HOST_ONLY, .min_ranks = 3,
     .max_ranks = 3) {
  pool_t* pool = new_connected_pool(new_group());
  batch_t* batch = batch_of(pool, (message_t){2, 0, .count = LARGE_MESSAGE});
  if (job.rank == 1) clean_up_now(pool->group);
  if (job.rank == 0) batch->ops[0].peer = SYMM_MEM_ANY_SOURCE;
  sync_ranks();
  if (job.rank == 2) sleep_us(2 * SETTLE_US);
  if (job.rank != 1) run_batch(batch);
  if (job.rank == 2) clean_up_now(pool->group);
  if (job.rank == 0) CHECK_STATUS(post_and_wait(batch), SYMM_MEM_ERROR_PEER_LOST);
}

static void check_send_outlives_its_group(size_t bytes) {
  pool_t* pool = new_connected_pool(new_group());
  batch_t* batch = batch_of(pool, (message_t){0, 1, .count = bytes});
  if (job.rank == 0) {
    run_batch(batch);
    clean_up_now(pool->group);
  }
  sync_ranks();
  sleep_us(SETTLE_US);
  if (job.rank == 1) run_batch(batch);
}

TEST(p2p_failure, a_finished_send_outlives_its_group, .min_ranks = 2, .max_ranks = 2) {
  check_send_outlives_its_group(SMALL_MESSAGE);
  // On a GPU, an ordinary buffer that fits in the slots needs no reply either.
  if (job.on_gpu && !is_wired()) check_send_outlives_its_group(1780 * KIB);
}

// Here the message travels in memory that the receiver has not seen before.
TEST(p2p_failure, a_first_send_outlives_its_process, .backends = HOST_ONLY, .min_ranks = 2,
     .max_ranks = 2, .ends_rank = true) {
  pool_t* pool = new_pool(new_group(), SMALL_MESSAGE, ONLY_ORDINARY);
  batch_t* batch = batch_of(pool, (message_t){0, 1, .count = SMALL_MESSAGE});
  if (job.rank == 0) {
    run_batch(batch);
    exit_abruptly(pool->group);
  }
  CHECK_OK(call_in_stream(batch->ops, pool->group));
  verify_batch(batch);
}

// It only takes samples, to be quicker than a copy that may still be under way.
static size_t count_written(const volatile char* buffer, size_t bytes) {
  size_t written = 0;
  for (size_t at = 0; at < bytes; at += 128 * KIB) written += buffer[at] != 0;
  return written;
}

// The sender itself writes to a symmetric destination, and the abort comes while it does.
TEST(p2p_failure, a_failed_receive_is_not_written_to_afterwards, .backends = HOST_ONLY,
     .min_ranks = 2, .max_ranks = 2) {
  const size_t bytes = 16 * MIB;
  char *source = allocate(ORDINARY, bytes, NULL), *destination = allocate(UNJOINED, bytes, NULL);
  fill_bytes(source, 1, bytes);
  for (int round = 0; round < 20; round++) {
    describe_step("round %d", round);
    symm_mem_group_t* group = new_group();
    rendezvous(destination, group);
    symm_mem_status_t status;
    size_t written = 0;
    if (job.rank == 0) {
      status = symm_mem_send(source, bytes, SYMM_MEM_UINT8, 1, 0, group, job.stream);
    } else {
      fill_bytes(destination, 0, bytes);
      symm_mem_work_t* work;
      CHECK_OK(symm_mem_irecv(destination, bytes, SYMM_MEM_UINT8, 0, 0, group, job.stream, &work));
      while (count_written(destination, 1) == 0) sleep_us(50);
      CHECK_OK(symm_mem_group_abort(group));
      status = symm_mem_work_wait(work, 0, job.stream);
      written = count_written(destination, bytes);
      CHECK_OK(symm_mem_work_release(work));
    }
    if (status != SYMM_MEM_OK) CHECK_STATUS(status, SYMM_MEM_ERROR_ABORTED);
    sync_ranks();
    if (job.rank == 1) CHECK_EQ(count_written(destination, bytes), written);
  }
}
