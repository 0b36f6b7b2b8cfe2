/* Forming a group, and making a buffer symmetric. */

#include "engine.h"

enum { LATER_GROUPS = SAMPLES, BUFFER_FLOATS = 1 << 18, MIB = 1 << 20 };

static void measure_forming(const char* way, void (*form)(void), void (*end)(void)) {
  int64_t nanoseconds[1 + LATER_GROUPS];
  for (int sample = 0; sample <= LATER_GROUPS; sample++) {
    if (sample > 0) end();
    board_barrier();
    int64_t start = now_in_nanoseconds();
    form();
    nanoseconds[sample] = now_in_nanoseconds() - start;
  }
  report("a process's first group", way, summarise(nanoseconds, 1, 1));
  report("a later group", way, summarise(nanoseconds + 1, LATER_GROUPS, 1));
}

static void form_world(void) { world = new_world(); }

static void end_world(void) {
  board_barrier();
  check(symm_mem_group_release(world));
  check(symm_mem_await_releases(TIMEOUT_MS));
}

static void form_nccl(void) { form_communicator(&job); }

void measure_set_up(void) {
  measure_forming("`symm_mem_init`", form_world, end_world);
  measure_forming("`ncclCommInitRank`", form_nccl, end_communicator);
  size_t bytes = 0;
  check(symm_mem_group_memory_bytes(world, NULL, &bytes));
  report_figure("a group's own GPU memory", "symm_mem", (double)bytes / MIB, "MiB");

  int64_t nanoseconds[1 + SAMPLES];
  for (int sample = 0; sample <= SAMPLES; sample++) {
    board_barrier();
    int64_t start = now_in_nanoseconds();
    new_symmetric(BUFFER_FLOATS, NULL);
    nanoseconds[sample] = now_in_nanoseconds() - start;
  }
  report("empty and rendezvous, 1 MiB", "symm_mem", summarise(nanoseconds + 1, SAMPLES, 1));
}
