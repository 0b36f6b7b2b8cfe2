// Which receive a send meets, and what happens when the two disagree.
#include "harness/harness.h"

#define PAIR .min_ranks = 2, .max_ranks = 2

enum { MANY_FLOATS = BEYOND_A_GPUS_SLOTS / sizeof(float) };

static pool_t* new_small_pool(void) {
  return connect_pairs_if_wired(new_pool(new_group(), 2 * MIB, ONLY_JOINED | ONLY_ORDINARY));
}

// Rank 0 posts its batch before or after rank 1 does.
static void run_in_turn(batch_t* batch, int first) {
  prepare_batch(batch);
  if (job.rank != first) sync_ranks();
  post_batch(batch);
  if (job.rank == first) sync_ranks();
  finish_batch(batch);
}

TEST(p2p_matching, by_tag_within_a_batch, PAIR) {
  batch_t* batch = new_batch(new_small_pool());
  const int tags[][6] = {{7, 9, 7, INT32_MIN, INT32_MAX, -1}, {-1, 9, INT32_MAX, 7, INT32_MIN, 7}};
  for (int round = 0; round < 6; round++) {
    describe_step("round %d", round);
    start_over(batch);
    int sevens = 0;
    for (size_t i = 0; i < COUNT_OF(tags[0]); i++) {
      const int tag = tags[job.rank][i];
      // Messages of one size, which only their content tells apart, and then of both sizes.
      const bool is_small = round < 2 || (round >= 4 && tag == 7);
      add_message(batch, (message_t){0, 1, .count = is_small ? SMALL_MESSAGE : MEDIUM_MESSAGE,
                                     .tag = tag, .seed = mix(round, tag == 7 ? sevens++ : 0)});
    }
    run_in_turn(batch, round % 2);
  }
}

// Each message is a batch of its own. All are posted before any is waited for.
static void run_as_separate_batches(pool_t* pool, const message_t* messages, size_t count,
                                    int first) {
  batch_t** batches = scratch(count * sizeof(batch_t*));
  pool->used = 0;
  for (size_t i = 0; i < count; i++) batches[i] = batch_of(pool, messages[i]);
  if (job.rank != first) sync_ranks();
  for (size_t i = 0; i < count; i++) post_batch(batches[i]);
  if (job.rank == first) sync_ranks();
  for (size_t i = count; i-- > 0;) finish_batch(batches[i]);
}

TEST(p2p_matching, in_posting_order_across_batches, PAIR) {
  pool_t* pool = new_small_pool();
  message_t messages[12];
  for (int round = 0; round < 4; round++) {
    pool->kind = round < 2 ? ORDINARY : JOINED;
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
      messages[i] = (message_t){0, 1, .count = i % 4 < 2 ? MEDIUM_MESSAGE : SMALL_MESSAGE,
                                .seed = mix(round, i)};
    }
    run_as_separate_batches(pool, messages, COUNT_OF(messages), round % 2);
  }
}

TEST(p2p_matching, by_tag_across_batches, .backends = HOST_ONLY, PAIR) {
  pool_t* pool = new_small_pool();
  for (int round = 0; round < 4; round++) {
    const size_t count = round < 2 ? SMALL_MESSAGE : MEDIUM_MESSAGE;
    message_t messages[2];
    messages[job.rank] = (message_t){0, 1, .count = count, .tag = 7, .seed = round};
    messages[1 - job.rank] = (message_t){0, 1, .count = count, .tag = 9, .seed = round};
    run_as_separate_batches(pool, messages, COUNT_OF(messages), round % 2);
  }
}

TEST(p2p_matching, the_ends_may_be_batched_differently, PAIR) {
  batch_t* batch = new_batch(new_small_pool());
  for (int round = 0; round < 2; round++) {
    start_over(batch);
    for (int i = 0; i < 6; i++) {
      // On a wire, a batch goes in the order of its tags.
      add_message(batch, (message_t){0, 1, .count = i % 3 ? SMALL_MESSAGE : MEDIUM_MESSAGE,
                                     .tag = is_wired() ? i / 2 : i % 2, .seed = mix(round, i)});
    }
    if (job.rank == round) {
      run_batch(batch);
      continue;
    }
    prepare_batch(batch);
    for (size_t i = 0; i < batch->count; i++) {
      CHECK_OK(call_in_stream(&batch->ops[i], batch->pool->group));
    }
    verify_batch(batch);
  }
}

TEST(p2p_matching, groups_keep_their_messages_apart, PAIR) {
  batch_t* batches[2];
  for (int i = 0; i < 2; i++) {
    batches[i] = new_batch(new_small_pool());
    add_message(batches[i], (message_t){0, 1, .count = SMALL_MESSAGE});
    run_batch(batches[i]);
    batches[i]->messages[0].seed = i + 1;
    prepare_batch(batches[i]);
    sync_ranks();
  }
  for (int i = 0; i < 2; i++) post_batch(batches[i ^ job.rank]);
  for (int i = 0; i < 2; i++) finish_batch(batches[i]);
}

TEST(p2p_matching, any_source_takes_each_sender_once, .backends = HOST_ONLY) {
  batch_t* batch = new_batch(new_small_pool());
  for (int round = 0; round < 4; round++) {
    message_t message = {job.rank, 0, .count = round < 2 ? SMALL_MESSAGE : MEDIUM_MESSAGE,
                         .tag = round};
    start_over(batch);
    for (int i = 0; job.rank == 0 && i < job.size; i++) {
      add_receive(batch, message);
      batch->ops[i].peer = SYMM_MEM_ANY_SOURCE;
      batch->ops[i].peer_kind = round % 2 ? SYMM_MEM_GLOBAL_RANK : SYMM_MEM_GROUP_RANK;
    }
    add_send(batch, message);
    prepare_batch(batch);
    post_batch(batch);
    CHECK_OK(symm_mem_work_wait(batch->work, 0, job.stream));
    bool seen[SYMM_MEM_MAX_RANKS] = {false};
    for (size_t i = 0; i + 1 < batch->count; i++) {
      int32_t source;
      CHECK_OK(symm_mem_work_peer(batch->work, i, &source));
      CHECK(source >= 0 && source < job.size && !seen[source]);
      seen[source] = true;
      batch->messages[i].from = source;
    }
    finish_batch(batch);
  }
}

TEST(p2p_matching, the_oldest_receive_wins_with_or_without_a_source, .backends = HOST_ONLY, PAIR) {
  batch_t* batch = new_batch(new_small_pool());
  for (int round = 0; round < 4; round++) {
    start_over(batch);
    for (int i = 0; i < 2; i++) {
      add_message(batch, (message_t){0, 1, .count = SMALL_MESSAGE, .seed = mix(round, i)});
    }
    if (job.rank == 1) batch->ops[round / 2].peer = SYMM_MEM_ANY_SOURCE;
    run_in_turn(batch, round % 2);
  }
}

TEST(p2p_matching, any_source_is_unsupported, .backends = CUDA_ONLY, .max_ranks = 1) {
  batch_t* batch = new_batch(new_small_pool());
  add_receive(batch, (message_t){SYMM_MEM_ANY_SOURCE, 0, .count = SMALL_MESSAGE});
  CHECK_STATUS(call_in_stream(batch->ops, batch->pool->group), SYMM_MEM_ERROR_UNSUPPORTED);
  CHECK_OK(symm_mem_group_status(batch->pool->group));
}

static void check_mismatch(message_t sent, message_t expected, memory_kind_t kind) {
  pool_t* pool = new_small_pool();
  pool->kind = kind;
  batch_t* batch = batch_of(pool, job.rank == 0 ? sent : expected);
  sync_ranks();
  const symm_mem_status_t status = outcome(call_in_stream(batch->ops, pool->group), pool->group);
  // Such a send is done before it meets its receive.
  const bool is_eager = sent.count <= SMALL_MESSAGE ||
                        (job.on_gpu && !is_wired() && kind == ORDINARY && sent.count < MANY_FLOATS);
  if (job.rank != 0 || !is_eager || status != SYMM_MEM_OK)
    CHECK_STATUS(status, SYMM_MEM_ERROR_MISMATCH);
  CHECK_STATUS(await_failure(pool->group), SYMM_MEM_ERROR_MISMATCH);
  // A sending kernel learns only that the receiving one gave up, and may be the first to tell.
  if (!job.on_gpu || sent.count <= SMALL_MESSAGE) {
    CHECK_ERROR_SAYS("rank 0 sent %zu %s with tag %d", sent.count, dtypes[sent.dtype].name,
                     sent.tag);
    CHECK_ERROR_SAYS("rank 1 expected %zu %s with tag %d", expected.count,
                     dtypes[expected.dtype].name, expected.tag);
  }
  sync_ranks();
  if (job.rank == 1) check_failed_receive(batch->ops);
}

static message_t floats(size_t count) {
  return (message_t){0, 1, .count = count, .dtype = SYMM_MEM_FLOAT32};
}

TEST(p2p_matching, another_count_is_a_mismatch, PAIR) {
  const size_t counts[][2] = {{100, 99},
                              {100, 101},
                              {0, 1},
                              {1, 0},
                              {100, MEDIUM_MESSAGE},
                              {MEDIUM_MESSAGE, 100},
                              {MEDIUM_MESSAGE, MEDIUM_MESSAGE - 1},
                              {MANY_FLOATS, MANY_FLOATS - 1}};
  for (size_t i = 0; i < COUNT_OF(counts); i++) {
    if (!is_affordable_case(i, 5)) continue;
    describe_step("%zu sent to %zu", counts[i][0], counts[i][1]);
    check_mismatch(floats(counts[i][0]), floats(counts[i][1]), i % 2 ? ORDINARY : JOINED);
  }
}

TEST(p2p_matching, another_type_of_the_same_size_is_a_mismatch, PAIR) {
  const size_t counts[] = {100, MEDIUM_MESSAGE};
  for (size_t i = 0; i < COUNT_OF(counts); i++) {
    if (!is_affordable_case(i, 2)) continue;
    const message_t integers = {0, 1, .count = counts[i], .dtype = SYMM_MEM_INT32};
    check_mismatch(floats(counts[i]), integers, ORDINARY);
  }
}

TEST(p2p_matching, another_tag_is_a_mismatch, .backends = CUDA_ONLY, PAIR) {
  const size_t counts[] = {100, MEDIUM_MESSAGE};
  for (size_t i = 0; i < COUNT_OF(counts); i++) {
    if (!is_affordable_case(i, 2)) continue;
    check_mismatch((message_t){0, 1, .count = counts[i], .tag = 7},
                   (message_t){0, 1, .count = counts[i], .tag = 9}, ORDINARY);
  }
}
