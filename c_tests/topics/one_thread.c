// One thread drives two ranks, while another allocates and frees memory on their device.
#include <pthread.h>

#include "harness/harness.h"
#include "harness/overlap.h"

enum { DRIVEN = 2, ROUNDS = 100, MOST_BYTES = 4 << 20 };

static void make_groups(symm_mem_group_t* groups[DRIVEN]) {
  symm_mem_init_options_t options[DRIVEN];
  for (int i = 0; i < DRIVEN; i++) {
    options[i] = (symm_mem_init_options_t){
        .struct_size = sizeof options[i], .device_id = job.device, .timeout_ms = GROUP_TIMEOUT_MS};
  }
  symm_mem_group_t* worlds[DRIVEN];
  CHECK_OK(symm_mem_init_all(options, DRIVEN, worlds));
  CHECK_OK(symm_mem_new_group_all(worlds, DRIVEN, RANKS(1, 0), NULL, groups));
  for (int i = 0; i < DRIVEN; i++) {
    CHECK_EQ(group_rank(own_group(worlds[i])), i);
    CHECK_EQ(group_rank(own_group(groups[i])), DRIVEN - 1 - i);
  }
}

static void join(symm_mem_group_t* groups[DRIVEN], void* first, void* second) {
  symm_mem_handle_t* handles[DRIVEN];
  CHECK_OK(symm_mem_rendezvous_all((void*[]){first, second}, groups, DRIVEN, handles));
  for (int i = 0; i < DRIVEN; i++) own_handle(handles[i]);
}

// cuMemFree waits for running kernels, and holds back every launch of the process meanwhile. So
// beside it, both ranks' work must be one launch.
typedef enum { NO_CHURN, WITHOUT_CUDA_FREE, WITH_CUDA_FREE } churn_kind_t;

typedef struct {
  churn_kind_t kind;
  void* stream;
  pthread_t thread;
  tally_t cycles;
  atomic_bool stops;
} churn_t;

static void* allocate_and_free(void* argument) {
  churn_t* churn = argument;
  if (job.on_gpu) CUDA(cuCtxSetCurrent(cuda.context));
  while (!atomic_load(&churn->stops)) {
    void* memory;
    CHECK_OK(symm_mem_empty(&(int64_t){MOST_BYTES}, 1, SYMM_MEM_UINT8, job.device, &memory));
    CHECK_OK(symm_mem_free(memory));
    if (job.on_gpu) {
      CUDA(cuMemAllocAsync(&memory, 4 * MIB, churn->stream));
      CUDA(cuMemFreeAsync(memory, churn->stream));
      CUDA(cuStreamSynchronize(churn->stream));
    }
    if (churn->kind == WITH_CUDA_FREE) {
      CUDA(cuMemAlloc_v2(&memory, 4 * MIB));
      CUDA(cuMemFree_v2(memory));
    }
    add_to_tally(&churn->cycles);
    sleep_us(100);
  }
  return NULL;
}

static void run_rounds(void (*run_round)(void*, int), void* ranks, churn_kind_t kind) {
  churn_t churn = {.kind = kind, .stream = job.on_gpu ? new_stream() : NULL};
  const bool with_churn = kind != NO_CHURN;
  if (with_churn) CHECK_EQ(pthread_create(&churn.thread, NULL, allocate_and_free, &churn), 0);
  for (int round = 0; round < ROUNDS; round++) {
    // Neither thread can finish before the other has got going.
    if (with_churn) sleep_until_tally(&churn.cycles, round + 1);
    run_round(ranks, round);
  }
  atomic_store(&churn.stops, true);
  if (with_churn) CHECK_EQ(pthread_join(churn.thread, NULL), 0);
}

static void swap_buffers(void* argument, int round) {
  batch_t** batches = argument;
  const size_t bytes = random_size(&(random_t){.seed = round}, MOST_BYTES);
  describe_step("round %d", round);
  for (int i = 0; i < DRIVEN; i++) {
    start_over(batches[i]);
    batches[i]->pool->kind = round >> i & 1 ? UNJOINED : ORDINARY;
    add_ring_shift(batches[i], bytes, round);
    prepare_batch(batches[i]);
  }
  for (int i = 0; i < DRIVEN; i++) post_batch(batches[i]);
  for (int i = 0; i < DRIVEN; i++) finish_batch(batches[i]);
}

static void drive_batches(churn_kind_t churn) {
  symm_mem_group_t* groups[DRIVEN];
  batch_t* batches[DRIVEN];
  make_groups(groups);
  for (int i = 0; i < DRIVEN; i++) {
    batches[i] = new_batch(new_pool(groups[i], 2 * MOST_BYTES, 1 << UNJOINED | ONLY_ORDINARY));
  }
  join(groups, batches[0]->pool->memory[UNJOINED], batches[1]->pool->memory[UNJOINED]);
  run_rounds(swap_buffers, batches, churn);
}

typedef struct {
  arena_t arena;
  void* stream;
} driven_t;

static void prepare_round(const driven_t* ranks, int round, trial_t trials[DRIVEN]) {
  const collective_t collectives[] = {ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST};
  for (int i = 0; i < DRIVEN; i++) {
    trials[i] = random_trial(&ranks[i].arena, collectives[round % COUNT_OF(collectives)], round);
    prepare_trial(&trials[i]);
  }
}

static void launch_each(void* argument, int round) {
  const driven_t* ranks = argument;
  trial_t trials[DRIVEN];
  prepare_round(ranks, round, trials);
  for (int i = 0; i < DRIVEN; i++) CHECK_OK(call_trial(&trials[i], ranks[i].stream));
  for (int i = 0; i < DRIVEN; i++) CUDA(cuStreamSynchronize(ranks[i].stream));
  for (int i = 0; i < DRIVEN; i++) verify_trial(&trials[i]);
}

// Each rank's call is a branch of one graph.
static void launch_together(void* argument, int round) {
  enum { CAPTURE_RELAXED = 2, EVENT_WITHOUT_TIMING = 2 };
  const driven_t* ranks = argument;
  trial_t trials[DRIVEN];
  prepare_round(ranks, round, trials);
  void* event;
  CUDA(cuEventCreate(&event, EVENT_WITHOUT_TIMING));
  CUDA(cuStreamBeginCapture_v2(job.stream, CAPTURE_RELAXED));
  CUDA(cuEventRecord(event, job.stream));
  for (int i = 0; i < DRIVEN; i++) CUDA(cuStreamWaitEvent(ranks[i].stream, event, 0));
  for (int i = 0; i < DRIVEN; i++) {
    CHECK_OK(call_trial(&trials[i], ranks[i].stream));
    CUDA(cuEventRecord(event, ranks[i].stream));
    CUDA(cuStreamWaitEvent(job.stream, event, 0));
  }
  void* graph = end_capture();
  CUDA(cuGraphLaunch(graph, job.stream));
  for (int i = 0; i < DRIVEN; i++) verify_trial(&trials[i]);
  clean_up_now(graph);
  CUDA(cuEventDestroy_v2(event));
}

static void drive_collectives(void (*launch)(void*, int), churn_kind_t churn) {
  symm_mem_group_t* groups[DRIVEN];
  driven_t ranks[DRIVEN];
  make_groups(groups);
  for (int i = 0; i < DRIVEN; i++) {
    ranks[i].arena = new_arena(groups[i], MOST_BYTES, 1 << UNJOINED | ONLY_ORDINARY);
    ranks[i].stream = new_stream();
  }
  join(groups, ranks[0].arena.inputs[UNJOINED], ranks[1].arena.inputs[UNJOINED]);
  join(groups, ranks[0].arena.outputs[UNJOINED], ranks[1].arena.outputs[UNJOINED]);
  run_rounds(launch, ranks, churn);
}

TEST(one_thread, drives_batches, .max_ranks = 1) { drive_batches(NO_CHURN); }

TEST(one_thread, drives_batches_while_another_allocates, .max_ranks = 1) {
  drive_batches(WITHOUT_CUDA_FREE);
}

// A collective on the host blocks, so there each rank needs a thread.
TEST(one_thread, drives_collectives, .backends = CUDA_ONLY, .max_ranks = 1) {
  drive_collectives(launch_each, NO_CHURN);
}

TEST(one_thread, drives_collectives_while_another_allocates, .backends = CUDA_ONLY,
     .max_ranks = 1) {
  drive_collectives(launch_each, WITHOUT_CUDA_FREE);
}

TEST(one_thread, drives_one_graph_while_another_calls_cuda_free, .backends = CUDA_ONLY,
     .max_ranks = 1) {
  drive_collectives(launch_together, WITH_CUDA_FREE);
}

static void get_workspaces(symm_mem_group_t* groups[DRIVEN], size_t bytes,
                           symm_mem_stream_t streams[DRIVEN], char* buffers[DRIVEN]) {
  symm_mem_handle_t* handles[DRIVEN];
  CHECK_OK(symm_mem_get_workspace_all(groups, DRIVEN, bytes, streams, handles));
  for (int i = 0; i < DRIVEN; i++) {
    buffers[i] = buffer_of(own_handle(handles[i]), group_rank(groups[i]));
  }
}

static void* call_on_the_host(void* trial) {
  CHECK_OK(call_trial(trial, SYMM_MEM_ON_HOST));
  return NULL;
}

static void run_on_all(trial_t trials[DRIVEN], symm_mem_stream_t streams[DRIVEN]) {
  for (int i = 0; i < DRIVEN; i++) prepare_trial(&trials[i]);
  if (job.on_gpu) {
    for (int i = 0; i < DRIVEN; i++) CHECK_OK(call_trial(&trials[i], streams[i]));
    for (int i = 0; i < DRIVEN; i++) CUDA(cuStreamSynchronize(streams[i]));
  } else {
    pthread_t threads[DRIVEN];
    for (int i = 0; i < DRIVEN; i++) {
      CHECK_EQ(pthread_create(&threads[i], NULL, call_on_the_host, &trials[i]), 0);
    }
    for (int i = 0; i < DRIVEN; i++) CHECK_EQ(pthread_join(threads[i], NULL), 0);
  }
  for (int i = 0; i < DRIVEN; i++) verify_trial(&trials[i]);
}

// Each form gets just the documented size. Each rank's stream and side stream need a queue.
TEST(one_thread, sizes_the_workspace_for_large_overlapped_calls, .max_ranks = 1,
     .before_start = ask_for_hardware_queues) {
  const size_t count = 100001, shard = (count * sizeof(float) + 255) / 256 * 256;
  const size_t shards[FORM_COUNT] = {1, DRIVEN, DRIVEN, 2 * DRIVEN - 1};
  symm_mem_group_t* groups[DRIVEN];
  symm_mem_stream_t streams[DRIVEN];
  arena_t arenas[DRIVEN];
  make_groups(groups);
  for (int i = 0; i < DRIVEN; i++) {
    arenas[i] = new_arena(groups[i], MOST_BYTES, ONLY_ORDINARY);
    streams[i] = job.on_gpu ? new_stream() : SYMM_MEM_ON_HOST;
  }
  FOR_EACH_FORM(form) {
    char *before[DRIVEN], *after[DRIVEN];
    get_workspaces(groups, shards[form - forms] * shard, streams, before);
    trial_t trials[DRIVEN];
    for (int i = 0; i < DRIVEN; i++) {
      trials[i] = in_form(form, sum_trial(groups[i], count, form - forms));
      place_trial(&trials[i], &arenas[i], ORDINARY);
    }
    run_on_all(trials, streams);
    if (job.on_gpu || form->is_pipelined) {
      CHECK_EQ(last_algorithm(groups[0]), SYMM_MEM_ALGORITHM_COPIES);
    }
    get_workspaces(groups, 1, streams, after);
    for (int i = 0; i < DRIVEN; i++) CHECK(after[i] == before[i]);
  }
}

// No rank may start, since it would wait for the one that is refused.
TEST(one_thread, a_bad_entry_refuses_all_workspaces, .max_ranks = 1) {
  symm_mem_group_t* groups[DRIVEN];
  make_groups(groups);
  symm_mem_stream_t streams[] = {job.on_gpu ? new_stream() : job.stream, job.stream};
  symm_mem_stream_t mixed[] = {SYMM_MEM_ON_HOST, NULL};
  symm_mem_group_t *twice[] = {groups[0], groups[0]}, *foreign[] = {groups[0], job.world};
  symm_mem_handle_t* handles[DRIVEN] = {0};
  CHECK_INVALID(symm_mem_get_workspace_all(twice, DRIVEN, KIB, streams, handles));
  CHECK_ERROR_SAYS("given twice");
  CHECK_INVALID(symm_mem_get_workspace_all(foreign, DRIVEN, KIB, streams, handles));
  CHECK_ERROR_SAYS("entry 1");
  CHECK_INVALID(symm_mem_get_workspace_all(groups, DRIVEN, KIB, mixed, handles));
  CHECK_ERROR_SAYS("SYMM_MEM_ON_HOST");
  CHECK_INVALID(symm_mem_get_workspace_all(groups, DRIVEN, SIZE_MAX, streams, handles));
  CHECK_INVALID(symm_mem_get_workspace_all(groups, 0, KIB, streams, handles));
  CHECK_INVALID(symm_mem_get_workspace_all(NULL, DRIVEN, KIB, streams, handles));
  CHECK_INVALID(symm_mem_get_workspace_all(groups, DRIVEN, KIB, NULL, handles));
  CHECK_INVALID(symm_mem_get_workspace_all(groups, DRIVEN, KIB, streams, NULL));
  if (job.on_gpu) {
    begin_capture();
    CHECK_INVALID(symm_mem_get_workspace_all(groups, DRIVEN, KIB, streams, handles));
    CHECK_ERROR_SAYS("capture");
    delay_stream(0);
    end_capture();
  }
  CHECK(handles[0] == NULL && handles[1] == NULL);
  char* buffers[DRIVEN];
  get_workspaces(groups, KIB, streams, buffers);
}
