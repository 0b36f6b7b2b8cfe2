/* The CPU's time for an eager call. A burst has too few for the stream's queue to fill up.
 *
 * A launch's cost drifts by more than the differences that we look for. So the ways take turns,
 * and a rank's sample is the median of several bursts.
 */

#include <stdlib.h>

#include "engine.h"

enum { CALLS = 100, BURSTS = 9, COUNT = 256 };

static float *symmetric, *ordinary;
static handle_t nothing, event;

static void launch_nothing(void) { launch(nothing, 1, 1, NULL); }

static void launch_and_record(void) {
  launch_nothing();
  CUDA(cuEventRecord, event, stream);
}

static void sum(const float* input, float* output) {
  check(symm_mem_all_reduce(input, output, COUNT, SYMM_MEM_FLOAT32, SYMM_MEM_SUM, world, stream));
}

static void sum_symmetric(void) { sum(symmetric, symmetric); }
static void sum_ordinary(void) { sum(ordinary, ordinary); }
static void sum_out_of_place(void) { sum(ordinary, ordinary + COUNT); }

static void sum_with_nccl(void) {
  NCCL(ncclAllReduce, ordinary, ordinary, COUNT, NCCL_FLOAT32, NCCL_SUM, communicator, stream);
}

static const struct {
  const char* name;
  void (*enqueue)(void);
} ways[] = {
    {"a bare kernel", launch_nothing},
    {"a bare kernel and an event", launch_and_record},
    {"symm_mem, symmetric", sum_symmetric},
    {"symm_mem, ordinary", sum_ordinary},
    {"symm_mem, ordinary, out of place", sum_out_of_place},
    {"NCCL", sum_with_nccl},
};

enum { WAYS = sizeof ways / sizeof ways[0] };

static void enqueue_each_way(const void* unused) {
  (void)unused;
  for (int way = 0; way < WAYS; way++) ways[way].enqueue();
}

static double time_burst(void (*enqueue)(void)) {
  board_barrier();
  int64_t start = now_in_nanoseconds();
  for (int call = 0; call < CALLS; call++) enqueue();
  int64_t nanoseconds = now_in_nanoseconds() - start;
  CUDA(cuStreamSynchronize, stream);
  return (double)nanoseconds;
}

static void take_sample(int64_t nanoseconds[WAYS][SAMPLES], int sample) {
  double bursts[WAYS][BURSTS];
  for (int burst = 0; burst < BURSTS; burst++) {
    for (int way = 0; way < WAYS; way++) bursts[way][burst] = time_burst(ways[way].enqueue);
  }
  for (int way = 0; way < WAYS; way++) {
    qsort(bursts[way], BURSTS, sizeof(double), compare_doubles);
    nanoseconds[way][sample] = (int64_t)bursts[way][BURSTS / 2];
  }
}

void measure_enqueuing(void) {
  symmetric = new_symmetric(COUNT, NULL);
  ordinary = new_ordinary((size_t)2 * COUNT);
  nothing = kernel_named("nothing");
  CUDA(cuEventCreate, &event, CUDA_EVENT_DISABLE_TIMING);
  /* NCCL connects and loads its kernel at the first call, which on a shared GPU can wait for a
   * peer's kernel that waits for us. In a capture, no kernel runs yet. */
  destroy_graph(capture(enqueue_each_way, NULL, 1));

  int64_t nanoseconds[WAYS][SAMPLES];
  for (int sample = 0; sample < SAMPLES; sample++) take_sample(nanoseconds, sample);
  for (int way = 0; way < WAYS; way++) {
    report("enqueuing, on the CPU", ways[way].name, summarise(nanoseconds[way], SAMPLES, CALLS));
  }
  check(symm_mem_group_status(world));
}
