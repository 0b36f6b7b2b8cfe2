// Each transfer makes progress on its own, and needs only its two ranks.
#include "harness/harness.h"

static const size_t sizes[] = {SMALL_MESSAGE, LARGE_MESSAGE};

static void swap_while_the_others_sleep(symm_mem_group_t* group) {
  batch_t* batch = new_batch(new_pool(group, 4 * LARGE_MESSAGE, ONLY_ORDINARY));
  tally_t* swapped = new_tally();
  if (job.rank == 1 || job.rank == 2) {
    for (int i = 0; i < 2; i++) {
      add_message(batch, (message_t){1, 2, .count = sizes[i]});
      add_message(batch, (message_t){2, 1, .count = sizes[i]});
    }
    run_batch(batch);
    add_to_tally(swapped);
  }
  sleep_until_tally(swapped, 2);
}

TEST(p2p_progress, a_pair_swaps_straight_after_init, .min_ranks = 3) {
  swap_while_the_others_sleep(new_world(job.device));
}

TEST(p2p_progress, a_lazy_group_stays_lazy, .min_ranks = 3) {
  symm_mem_group_t* group = new_group_with((symm_mem_group_options_t){0});
  swap_while_the_others_sleep(group);
  CHECK(!is_initialized(group));
  run_sum(group, 100);
  CHECK(is_initialized(group));
}

TEST(p2p_progress, one_receive_does_not_hold_up_another, .min_ranks = 3, .max_ranks = 3) {
  batch_t* batch = new_batch(new_pool(new_group(), 2 * LARGE_MESSAGE, ONLY_ORDINARY));
  tally_t* sent = new_tally();
  for (int round = 0; round < 4; round++) {
    const int early = round % 2;
    start_over(batch);
    add_message(batch, (message_t){0, 2, .count = sizes[round / 2], .seed = round});
    add_message(batch, (message_t){1, 2, .count = sizes[round / 2], .seed = round});
    if (job.rank == 1 - early) sleep_until_tally(sent, round + 1);
    run_batch(batch);
    if (job.rank == early) add_to_tally(sent);
    sync_ranks();
  }
}

TEST(p2p_progress, every_order_within_a_batch, .min_ranks = 2, .max_ranks = 2) {
  enum { OPS = 4, ORDERS = 24 };
  const message_t messages[OPS] = {{0, 1, .count = SMALL_MESSAGE, .tag = 1},
                                   {1, 0, .count = SMALL_MESSAGE, .tag = 1},
                                   {0, 1, .count = 300000, .tag = 2},
                                   {1, 0, .count = 300000, .tag = 2}};
  batch_t* batch = new_batch(new_pool(new_group(), MIB, ONLY_JOINED | ONLY_ORDINARY));
  // The larger sends must wait for their receives. On a GPU, ordinary ones of this size do not.
  if (job.on_gpu) batch->pool->kind = JOINED;
  for (int round = 0; round < affordable_rounds(ORDERS * ORDERS); round++) {
    describe_step("round %d", round);
    start_over(batch);
    // Over all rounds, each order of rank 0 meets each of rank 1.
    int order = (round + job.rank * (round / ORDERS)) % ORDERS, unused[OPS] = {0, 1, 2, 3};
    for (int left = OPS; left > 0; order /= left--) {
      message_t message = messages[unused[order % left]];
      unused[order % left] = unused[left - 1];
      message.seed = round;
      add_message(batch, message);
    }
    run_batch(batch);
  }
}

TEST(p2p_progress, both_sides_may_send_or_receive_first, .max_ranks = 2) {
  pool_t* pool = new_pool(new_group(), 2 * LARGE_MESSAGE, ONLY_ORDINARY);
  batch_t* batches[] = {new_batch(pool), new_batch(pool)};
  const int peer = job.size - 1 - job.rank;
  for (int round = 0; round < 4; round++) {
    for (int i = 0; i < 2; i++) start_over(batches[i]);
    add_send(batches[0], (message_t){job.rank, peer, .count = sizes[round / 2], .seed = round});
    add_receive(batches[1], (message_t){peer, job.rank, .count = sizes[round / 2], .seed = round});
    for (int i = 0; i < 2; i++) prepare_batch(batches[i]);
    for (int i = 0; i < 2; i++) post_batch(batches[(round + i) % 2]);
    for (int i = 0; i < 2; i++) finish_batch(batches[(round + i) % 2]);
  }
}

// Both ranks post in turn. Then the `waiter`, if there is one, is the only one to call the library.
static void check_unattended(batch_t* batch, size_t bytes, int first, int waiter) {
  tally_t* steps = new_tally();
  start_over(batch);
  add_message(batch, (message_t){0, 1, .count = bytes, .seed = mix(first, waiter)});
  prepare_batch(batch);
  if (job.rank != first) sleep_until_tally(steps, 1);
  post_batch(batch);
  add_to_tally(steps);

  if (job.rank == waiter) {
    CHECK_OK(symm_mem_work_wait(batch->work, 0, SYMM_MEM_ON_HOST));
    add_to_tally(steps);
  } else if (waiter < 0 && job.rank == 1) {
    sleep_until_arrived(batch);
    add_to_tally(steps);
  }
  sleep_until_tally(steps, 3);
  finish_batch(batch);
}

TEST(p2p_progress, goes_on_while_the_callers_sleep, .min_ranks = 2, .max_ranks = 2) {
  pool_t* pool =
      connect_pairs_if_wired(new_pool(new_group(), LARGE_MESSAGE, ONLY_JOINED | ONLY_ORDINARY));
  batch_t* batch = new_batch(pool);
  // Ordinary memory twice, with a small and a large message; then symmetric on either side.
  for (int route = 0; route < 4; route++) {
    pool->kind = route == 2 + job.rank ? JOINED : ORDINARY;
    for (int first = 0; first < 2; first++) {
      for (int waiter = -1; waiter < 2; waiter++) {
        describe_step("route %d, rank %d posts first, rank %d waits", route, first, waiter);
        check_unattended(batch, sizes[route > 0], first, waiter);
      }
    }
  }
}

TEST(p2p_progress, a_send_reaches_a_receive_that_has_long_been_left_alone, .max_ranks = 2) {
  symm_mem_group_t* group = new_group();
  batch_t* batch = new_batch(new_pool(group, 2 * LARGE_MESSAGE, ONLY_ORDINARY));
  for (int round = 0; round < 4; round++) {
    describe_step("round %d", round);
    const int peer = job.size - 1 - job.rank;
    start_over(batch);
    add_receive(batch, (message_t){peer, job.rank, .count = sizes[round % 2], .seed = round});
    add_send(batch, (message_t){job.rank, peer, .count = sizes[round % 2], .seed = round});
    prepare_batch(batch);
    CHECK_OK(symm_mem_batch_isend_irecv(&batch->ops[0], 1, group, job.stream, &batch->work));
    sleep_us(SETTLE_US);
    CHECK_OK(call_in_stream(&batch->ops[1], group));
    sleep_until_arrived(batch);
    finish_batch(batch);
  }
}

TEST(p2p_progress, thousands_of_sends_ahead_of_their_receives, .backends = HOST_ONLY,
     .min_ranks = 2, .max_ranks = 2) {
  enum { SENDS = 20000 };
  symm_mem_group_t* group = new_group();
  int64_t* values = scratch(SENDS * sizeof *values);
  symm_mem_work_t** works = scratch(SENDS * sizeof(symm_mem_work_t*));
  for (int i = 0; job.rank == 0 && i < SENDS; i++) {
    values[i] = i + 1;
    CHECK_OK(symm_mem_isend(&values[i], 1, SYMM_MEM_INT64, 1, i == SENDS - 1, group, job.stream,
                            &works[i]));
  }
  sync_ranks();
  for (int i = 0; i < SENDS; i++) {
    if (job.rank == 0) {
      CHECK_OK(symm_mem_work_wait(works[i], 0, job.stream));
      CHECK_OK(symm_mem_work_release(works[i]));
    } else {
      // The last send is wanted first, so it has to get past all the others.
      CHECK_OK(symm_mem_recv(values, 1, SYMM_MEM_INT64, 0, i == 0, group, job.stream, NULL));
      CHECK_EQ(*values, i == 0 ? SENDS : i);
    }
  }
}

static void check_released_work_arrives(int releaser, bool also_the_group, memory_kind_t kind) {
  pool_t* pool =
      connect_pairs_if_wired(new_pool(new_group(), LARGE_MESSAGE, ONLY_JOINED | ONLY_ORDINARY));
  pool->kind = kind;
  batch_t* batch = batch_of(pool, (message_t){0, 1, .count = LARGE_MESSAGE});
  if (job.rank == releaser) {
    post_batch(batch);
    CHECK_OK(symm_mem_work_release(batch->work));
    if (also_the_group) clean_up_now(pool->group);
  }
  sync_ranks();
  if (job.rank != releaser) {
    post_batch(batch);
    finish_batch(batch);
  }
  sleep_until_arrived(batch);
  sync_ranks();
}

TEST(p2p_progress, released_work_still_arrives, .min_ranks = 2, .max_ranks = 2) {
  for (int variant = 0; variant < 8; variant++) {
    if (!is_affordable_case(variant, 3)) continue;
    describe_step("variant %d", variant);
    check_released_work_arrives(variant & 1, variant & 2, variant & 4 ? JOINED : ORDINARY);
  }
}

// On one GPU, each pair's kernels must leave room for those of pairs that it knows nothing of.
TEST(p2p_progress, disjoint_pairs_exchange_large_messages_at_once, .min_ranks = 8, .max_ranks = 8) {
  const int32_t ranks[] = {job.rank & ~1, job.rank | 1};
  symm_mem_group_t* pair = new_child(new_group(), ranks, 2, (symm_mem_group_options_t){0});
  batch_t* batch = new_batch(new_pool(pair, 2 * LARGE_MESSAGE, ONLY_JOINED | ONLY_ORDINARY));
  trial_t sum = run_sum(pair, MIB);
  for (int round = 0; round < 4; round++) {
    start_over(batch);
    batch->pool->kind = round % 2 ? JOINED : ORDINARY;
    add_ring_shift(batch, LARGE_MESSAGE, mix(round, ranks[0]));
    prepare_batch(batch);
    sum.seed = mix(round, ranks[0]);
    prepare_trial(&sum);
    sync_ranks();
    // One rank of each pair gets there first, and holds its share of the GPU while it waits.
    if (job.rank % 2 == round / 2) sleep_us(SETTLE_US / 5);
    post_batch(batch);
    wait_for_batch(batch);
    CHECK_OK(call_trial(&sum, job.stream));
    verify_trial(&sum);
    verify_batch(batch);
  }
}

// A stage of a pipeline posts both at once, and the next stage answers only once it has its input.
TEST(p2p_progress, a_batch_sends_while_its_receive_waits, .min_ranks = 2, .max_ranks = 2) {
  const size_t counts[] = {SMALL_MESSAGE, 12 * MIB};
  pool_t* pool = connect_pairs_if_wired(new_pool(new_group(), 25 * MIB, ONLY_ORDINARY));
  batch_t* batch = new_batch(pool);
  for (size_t i = 0; i < COUNT_OF(counts); i++) {
    start_over(batch);
    add_message(batch, (message_t){0, 1, .count = counts[i], .seed = 2 * i});
    add_message(batch, (message_t){1, 0, .count = counts[i], .seed = 2 * i + 1});
    if (job.rank == 0) {
      run_batch(batch);
      continue;
    }
    prepare_batch(batch);
    for (size_t op = 0; op < batch->count; op++) {
      CHECK_OK(outcome(call_in_stream(&batch->ops[op], pool->group), pool->group));
    }
    verify_batch(batch);
  }
}
