// Transfers deliver every byte and touch no other, whatever the size, address and kind of memory.
#include "harness/harness.h"

static const memory_kind_t routes[][2] = {
    {ORDINARY, ORDINARY}, {JOINED, ORDINARY}, {ORDINARY, JOINED}, {JOINED, JOINED}};

// The first rank sends to the last, which may be itself, by each route.
static void check_every_route(batch_t* batch, size_t bytes) {
  pool_t* pool = batch->pool;
  for (size_t route = 0; route < COUNT_OF(routes); route++) {
    describe_step("%zu bytes by route %zu", bytes, route);
    const message_t message = {0, job.size - 1, .count = bytes, .seed = route};
    // Both aligned, either one, both odd alike, and both odd but unlike.
    const size_t offsets[][2] = {{0, 0}, {1, 0}, {0, 4}, {3, 3}, {9, 255}};
    const size_t* offset = offsets[(bytes + route) % COUNT_OF(offsets)];
    start_over(batch);
    pool->kind = routes[route][0];
    pool->offset = offset[0];
    if (job.rank == message.from) add_send(batch, message);
    pool->kind = routes[route][1];
    pool->offset = offset[1];
    if (job.rank == message.to) add_receive(batch, message);
    run_batch(batch);
  }
}

TEST(p2p_data, sizes_around_every_threshold, .max_ranks = 2) {
  // A record's first line, a streamed piece, the eager limit, the credit, the ring, a direct piece.
  const size_t on_host[] = {1, 32, 16 * KIB, 32 * KIB, 128 * KIB, 256 * KIB, MIB};
  // A vector, one and two channels, the inline limit, all channels, and one and two slots of each.
  const size_t on_gpu[] = {1, 16, 16 * KIB, 32 * KIB, 128 * KIB, 256 * KIB, 1784 * KIB, 3568 * KIB};
  batch_t* batch = new_batch(new_pool(new_group(), 8 * MIB, ONLY_JOINED | ONLY_ORDINARY));
  for (size_t i = 0; i < (job.on_gpu ? COUNT_OF(on_gpu) : COUNT_OF(on_host)); i++) {
    const size_t threshold = job.on_gpu ? on_gpu[i] : on_host[i];
    for (size_t bytes = threshold - 1; bytes <= threshold + 1; bytes++) {
      check_every_route(batch, bytes);
    }
    // Channels get their shares in steps of 128 bytes, which moves the edge of the slots.
    if (job.on_gpu && threshold >= MIB) check_every_route(batch, threshold - 4 * KIB - 1);
  }
}

TEST(p2p_data, tens_of_mebibytes, .max_ranks = 2) {
  const size_t bytes = 24 * MIB + 5;
  pool_t* pool = new_pool(new_group(), 2 * bytes, ONLY_JOINED | ONLY_ORDINARY);
  check_every_route(new_batch(pool), bytes);
}

TEST(p2p_data, nothing_needs_no_buffer) {
  batch_t* batch = new_batch(new_pool(new_group(), 0, ONLY_ORDINARY));
  add_ring_shift(batch, 0, 0);
  for (size_t i = 0; i < batch->count; i++) batch->ops[i].data = NULL;
  post_batch(batch);
  wait_for_batch(batch);
  // An empty message that was left over would meet this receive, as a mismatch.
  start_over(batch);
  add_ring_shift(batch, SMALL_MESSAGE, 0);
  run_batch(batch);
}

TEST(p2p_data, ring_shift) {
  pool_t* pool = new_pool(new_group(), 2 * LARGE_MESSAGE, COMMON_KINDS);
  batch_t* batch = new_batch(pool);
  for (int round = 0; round < 6; round++) {
    start_over(batch);
    pool->kind = (job.rank + round) % 3;
    add_ring_shift(batch, round < 3 ? SMALL_MESSAGE : LARGE_MESSAGE, round);
    run_batch(batch);
  }
}

// A block then splits into two or four crews, of which some may be idle, or serves them all in
// turn.
TEST(p2p_data, more_channels_than_blocks, .backends = CUDA_ONLY, .max_ranks = 3) {
  const char* const blocks[] = {"1", "3", "16"};
  const size_t counts[] = {SMALL_MESSAGE, 17000, 60000, 300001, 2 * MIB};
  for (size_t i = 0; i < COUNT_OF(blocks); i++) {
    if (!is_affordable_case(i, 3)) continue;
    set_variable("SYMM_MEM_MAX_BLOCKS", blocks[i]);
    batch_t* batch = new_batch(new_pool(new_group(), 4 * MIB, ONLY_JOINED | ONLY_ORDINARY));
    for (size_t round = 0; round < 2 * COUNT_OF(counts); round++) {
      describe_step("%zu bytes on %s blocks", counts[round / 2], blocks[i]);
      start_over(batch);
      batch->pool->kind = (job.rank + round) % 2 ? JOINED : ORDINARY;
      add_ring_shift(batch, counts[round / 2], round);
      run_batch(batch);
    }
  }
}

static void shuffle(batch_t* batch, random_t* random) {
  for (size_t left = batch->count; left > 1; left--) {
    const size_t last = left - 1, other = random_below(random, left);
    const symm_mem_p2p_op_t op = batch->ops[last];
    const message_t message = batch->messages[last];
    batch->ops[last] = batch->ops[other];
    batch->messages[last] = batch->messages[other];
    batch->ops[other] = op;
    batch->messages[other] = message;
  }
}

TEST(p2p_data, random_batches_among_all_ranks) {
  enum { MOST_MESSAGES = 24, MOST_BYTES = 600000 };
  const int kinds = job.on_gpu ? MEMORY_KINDS : ORDINARY + 1;
  const size_t bytes = MOST_MESSAGES * MOST_BYTES + 2 * BEYOND_A_GPUS_SLOTS;
  pool_t* pool = new_pool(new_group(), 2 * bytes, (1 << kinds) - 1);
  batch_t* batch = new_batch(pool);
  random_t shared = {.seed = 1}, own = {.seed = mix(2, job.rank)};
  for (int round = 0; round < affordable_rounds(300); round++) {
    describe_step("round %d", round);
    start_over(batch);
    // The tags differ, so that each rank may post in an order of its own.
    for (int tag = (int)random_below(&shared, MOST_MESSAGES + 1); tag > 0; tag--) {
      message_t message = {.tag = tag, .seed = round};
      message.from = random_below(&shared, job.size);
      message.to = random_below(&shared, job.size);
      message.dtype = random_below(&shared, DTYPE_COUNT);
      message.count = random_size(&shared, MOST_BYTES / dtypes[message.dtype].size);
      if (job.on_gpu && round % 4 == 0 && tag <= 2) {
        message.count += BEYOND_A_GPUS_SLOTS / dtypes[message.dtype].size;
      }
      pool->kind = random_below(&own, kinds);
      pool->offset = random_below(&own, 2) ? random_below(&own, MAX_OFFSET + 1) : 0;
      add_message(batch, message);
    }
    shuffle(batch, &own);
    run_batch(batch);
  }
}

TEST(p2p_data, long_batches, .max_ranks = 3) {
  batch_t* batch = new_batch(new_pool(new_group(), 16 * MIB, ONLY_ORDINARY));
  // A GPU has one kernel for up to 16 operations, and another for more.
  const size_t lengths[] = {16, 18, GPU_BATCH_LIMIT};
  for (size_t i = 0; i < COUNT_OF(lengths); i++) {
    start_over(batch);
    for (int shift = 0; batch->count < lengths[i]; shift++) {
      add_ring_shift(batch, shift % 8 == 1 ? MEDIUM_MESSAGE : shift, shift);
    }
    run_batch(batch);
  }
}

TEST(p2p_data, one_buffer_may_be_sent_to_all) {
  batch_t* batch = new_batch(new_pool(new_group(), 2 * MIB, ONLY_ORDINARY));
  const message_t message = {0, 0, .count = MIB};
  add_receive(batch, message);
  if (job.rank == 0) add_send(batch, message);
  for (int peer = 1; job.rank == 0 && peer < job.size; peer++) {
    batch->messages[batch->count] = message;
    batch->ops[batch->count] = batch->ops[1];
    batch->ops[batch->count++].peer = peer;
  }
  run_batch(batch);
}
