// On a GPU, batches follow their stream without blocking it, and can be captured in graphs.
#include "harness/harness.h"

#define GPU_PAIR .backends = CUDA_ONLY, .min_ranks = 2, .max_ranks = 2

static const size_t sizes[] = {SMALL_MESSAGE, MEDIUM_MESSAGE, LARGE_MESSAGE};

static pool_t* new_gpu_pool(void) {
  return new_pool(new_group(), 8 * LARGE_MESSAGE, ONLY_JOINED | ONLY_ORDINARY);
}

TEST(p2p_stream, a_batch_starts_after_earlier_work_and_a_wait_precedes_later, GPU_PAIR) {
  pool_t* pool = new_gpu_pool();
  batch_t* batch = new_batch(pool);
  for (size_t i = 0; i < COUNT_OF(sizes); i++) {
    // The message goes from a buffer that the stream has yet to fill, to one that it then copies.
    const message_t message = {0, 1, .count = sizes[i]};
    start_over(batch);
    (job.rank == 0 ? add_send : add_receive)(batch, message);
    add_receive(batch, message);
    prepare_batch(batch);
    void *first = batch->ops[0].data, *second = batch->ops[1].data;
    symm_mem_p2p_op_t op = batch->ops[0];
    if (job.rank == 0) {
      op.data = second;
      delay_stream(20000);
      copy_on_stream(second, first, sizes[i]);
    }
    CHECK_OK(symm_mem_batch_isend_irecv(&op, 1, pool->group, job.stream, &batch->work));
    wait_for_batch(batch);
    if (job.rank == 1) copy_on_stream(second, first, sizes[i]);
    verify_batch(batch);
  }
}

TEST(p2p_stream, a_pending_receive_blocks_neither_its_stream_nor_later_work, GPU_PAIR) {
  pool_t* pool = new_gpu_pool();
  trial_t sum = run_sum(pool->group, 100);
  batch_t* pending = batch_of(pool, (message_t){0, 1, .count = LARGE_MESSAGE});
  batch_t* later = batch_of(pool, (message_t){1, 0, .count = LARGE_MESSAGE});
  if (job.rank == 1) post_batch(pending);
  delay_stream(1);
  finish_stream();
  run_batch(later);
  sum.seed++;
  run_trial(&sum);
  if (job.rank == 1) CHECK(is_untouched(pending->ops));
  sync_ranks();
  if (job.rank == 0) post_batch(pending);
  finish_batch(pending);
}

TEST(p2p_stream, posting_order_holds_across_delayed_streams, GPU_PAIR) {
  pool_t* pool = new_gpu_pool();
  void* streams[] = {new_stream(), new_stream()};
  batch_t* batches[] = {new_batch(pool), new_batch(pool)};
  for (size_t round = 0; round < 2 * COUNT_OF(sizes); round++) {
    for (int i = 0; i < 2; i++) start_over(batches[i]);
    for (int i = 0; i < 2; i++) {
      add_ring_shift(batches[i], sizes[round / 2], mix(round, i));
      prepare_batch(batches[i]);
    }
    sync_ranks();
    launch_delay(10000, streams[(job.rank + round) % 2]);
    for (int i = 0; i < 2; i++) {
      batch_t* batch = batches[i];
      CHECK_OK(symm_mem_batch_isend_irecv(batch->ops, 2, pool->group, streams[i], &batch->work));
    }
    for (int i = 0; i < 2; i++) finish_batch(batches[i]);
  }
}

typedef struct {
  void* launchable;
  batch_t* batches[3];
  int count;
} graph_t;

// All batches are in flight together, and the longest needs the kernel for long batches.
static graph_t capture_ring_shifts(pool_t* pool, int count) {
  graph_t graph = {.count = count};
  for (int i = 0; i < count; i++) {
    graph.batches[i] = new_batch(pool);
    pool->kind = (job.rank + count + i) % 2 ? JOINED : ORDINARY;
    add_ring_shift(graph.batches[i], sizes[(count + i) % COUNT_OF(sizes)], 0);
    for (int extra = 0; i == 2 && extra < 10; extra++) add_ring_shift(graph.batches[i], extra, 0);
  }
  begin_capture();
  for (int i = 0; i < count; i++) post_batch(graph.batches[i]);
  for (int i = 0; i < count; i++) wait_for_batch(graph.batches[i]);
  graph.launchable = end_capture();
  // Instantiating allocates, which may wait for a peer's kernel.
  sync_ranks();
  return graph;
}

static void prepare_anew(batch_t* batch, uint64_t seed) {
  for (size_t i = 0; i < batch->count; i++) batch->messages[i].seed = seed;
  prepare_batch(batch);
}

static void replay_on_new_content(const graph_t* graph, uint64_t seed) {
  for (int i = 0; i < graph->count; i++) prepare_anew(graph->batches[i], mix(seed, i));
  CUDA(cuGraphLaunch(graph->launchable, job.stream));
  CHECK_OK(outcome(SYMM_MEM_OK, graph->batches[0]->pool->group));
  for (int i = 0; i < graph->count; i++) verify_batch(graph->batches[i]);
}

TEST(p2p_graph, replays_in_any_order_among_eager_batches, .backends = CUDA_ONLY, .max_ranks = 4) {
  pool_t* pool = new_gpu_pool();
  batch_t* eager = new_batch(new_pool(pool->group, MIB, ONLY_ORDINARY));
  add_ring_shift(eager, SMALL_MESSAGE, 0);
  run_batch(eager);
  sync_ranks();
  graph_t graphs[3];
  for (int i = 0; i < 3; i++) graphs[i] = capture_ring_shifts(pool, i + 1);

  random_t shared = {.seed = 1};
  for (int round = 0; round < affordable_rounds(100); round++) {
    const size_t choice = random_below(&shared, COUNT_OF(graphs) + 1);
    describe_step("round %d, choice %zu", round, choice);
    if (choice < COUNT_OF(graphs)) {
      replay_on_new_content(&graphs[choice], round);
    } else {
      start_over(eager);
      add_ring_shift(eager, random_size(&shared, MIB / 2), round);
      run_batch(eager);
    }
  }
}

// In a launch of its own, so that no earlier test has made the library's streams.
TEST(p2p_graph, capture_is_the_first_transfer, .backends = CUDA_ONLY, .max_ranks = 3,
     .isolated = true) {
  const graph_t graph = capture_ring_shifts(new_gpu_pool(), 3);
  for (int round = 0; round < 3; round++) replay_on_new_content(&graph, round);
}

TEST(p2p_graph, a_captured_send_or_recv_meets_an_eager_one, GPU_PAIR) {
  pool_t* pool = connect_pairs_if_wired(new_gpu_pool());
  for (int captures = 0; captures < 2; captures++) {
    graph_t graph = {.batches = {new_batch(pool)}, .count = 1};
    batch_t* batch = graph.batches[0];
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
      add_message(batch, (message_t){0, 1, .count = sizes[i]});
    }
    if (job.rank == captures) {
      begin_capture();
      for (size_t i = 0; i < batch->count; i++) {
        CHECK_OK(call_in_stream(&batch->ops[i], pool->group));
      }
      graph.launchable = end_capture();
    }
    sync_ranks();
    for (int round = 0; round < 3; round++) {
      if (job.rank == captures) {
        replay_on_new_content(&graph, round);
      } else {
        prepare_anew(batch, mix(round, 0));
        post_batch(batch);
        finish_batch(batch);
      }
    }
    sync_ranks();
  }
}

static size_t dependencies_of_the_next_node(void) {
  int status;
  void** nodes;
  size_t count;
  CUDA(cuStreamGetCaptureInfo_v2(job.stream, &status, NULL, NULL, &nodes, &count));
  return count;
}

// The driver alone would give each batch an edge from every earlier one.
TEST(p2p_graph, batches_that_are_awaited_in_turn_form_a_chain, .backends = CUDA_ONLY,
     .max_ranks = 3) {
  pool_t* pool = new_gpu_pool();
  graph_t graph = {.count = 3};
  for (int i = 0; i < graph.count; i++) {
    add_ring_shift(graph.batches[i] = new_batch(pool), SMALL_MESSAGE, 0);
  }
  begin_capture();
  size_t after_the_first = 0;
  for (int i = 0; i < graph.count; i++) {
    post_batch(graph.batches[i]);
    wait_for_batch(graph.batches[i]);
    if (i == 0) after_the_first = dependencies_of_the_next_node();
  }
  CHECK(after_the_first > 0);
  CHECK_EQ(dependencies_of_the_next_node(), after_the_first);
  graph.launchable = end_capture();
  sync_ranks();
  replay_on_new_content(&graph, 1);
}

TEST(p2p_graph, the_host_cannot_wait_for_captured_work, .backends = CUDA_ONLY, .max_ranks = 1) {
  graph_t graph = {.batches = {new_batch(new_gpu_pool())}, .count = 1};
  batch_t* batch = graph.batches[0];
  add_ring_shift(batch, SMALL_MESSAGE, 0);
  begin_capture();
  post_batch(batch);
  bool done;
  CHECK_INVALID(symm_mem_work_test(batch->work, &done));
  CHECK_INVALID(symm_mem_work_wait(batch->work, 0, SYMM_MEM_ON_HOST));
  wait_for_batch(batch);
  graph.launchable = end_capture();
  replay_on_new_content(&graph, 1);
}

// Rank `both` has a graph's transfer and an eager one open at once. Either may go first.
static void check_lane_is_not_shared(pool_t* pool, int both, bool graph_starts) {
  const message_t message = {0, 1, .count = LARGE_MESSAGE};
  batch_t *eager = batch_of(pool, message), *captured = batch_of(pool, message);
  void *stream = new_stream(), *graph = NULL;
  if (job.rank == both) {
    begin_capture();
    CHECK_OK(call_in_stream(captured->ops, pool->group));
    graph = end_capture();
  }
  sync_ranks();
  // A first launch or transfer may allocate, so it is got out of the way.
  if (graph) CUDA(cuGraphLaunch(graph, job.stream));
  if (!graph) CHECK_OK(call_in_stream(captured->ops, pool->group));
  run_batch(eager);

  char *first = eager->ops[0].data, *second = captured->ops[0].data;
  fill_bytes(first, job.rank == 0 ? 1 : 0, LARGE_MESSAGE);
  fill_bytes(second, job.rank == 0 ? 2 : 0, LARGE_MESSAGE);
  if (graph) {
    if (graph_starts) CUDA(cuGraphLaunch(graph, stream));
    post_batch(eager);
    if (!graph_starts) CUDA(cuGraphLaunch(graph, stream));
    sleep_us(SETTLE_US / 5);
  }
  sync_ranks();
  if (!graph) post_batch(eager);
  wait_for_batch(eager);
  if (!graph) CHECK_OK(call_in_stream(captured->ops, pool->group));
  CUDA(cuStreamSynchronize(stream));
  CHECK_OK(outcome(SYMM_MEM_OK, pool->group));
  const uint8_t value = read_word(first);
  CHECK(value == 1 || value == 2);
  CHECK(is_filled_with(first, value, LARGE_MESSAGE));
  CHECK(is_filled_with(second, 3 - value, LARGE_MESSAGE));
  sync_ranks();
}

TEST(p2p_graph, does_not_mix_with_an_open_eager_batch_on_its_lane, GPU_PAIR) {
  pool_t* pool = new_gpu_pool();
  for (int variant = 0; variant < 4; variant++) {
    describe_step("variant %d", variant);
    check_lane_is_not_shared(pool, variant & 1, variant & 2);
  }
}
