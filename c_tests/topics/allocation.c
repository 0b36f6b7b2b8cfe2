// Allocating symmetric memory, in all its forms.
#include "harness/harness.h"

static size_t buffer_bytes(const symm_mem_handle_t* handle) {
  void* data;
  size_t bytes;
  CHECK_OK(symm_mem_get_buffer(handle, reachable_rank(handle, 0), &data, &bytes));
  return bytes;
}

TEST(allocation, any_shape_and_type) {
  const struct {
    size_t ndim;
    int64_t shape[3], strides[3];
    bool is_strided;
    symm_mem_dtype_t dtype;
    size_t bytes;
  } cases[] = {
      {0, {0}, {0}, false, SYMM_MEM_FLOAT64, 8},
      {1, {1}, {0}, false, SYMM_MEM_INT8, 1},
      {3, {3, 5, 7}, {0}, false, SYMM_MEM_BFLOAT16, 210},
      {1, {0}, {0}, false, SYMM_MEM_FLOAT32, 0},
      {3, {INT64_MAX, INT64_MAX, 0}, {0}, false, SYMM_MEM_FLOAT32, 0},
      {2, {4, 3}, {1, 4}, true, SYMM_MEM_FLOAT32, 48},    // transposed
      {2, {4, 3}, {10, 2}, true, SYMM_MEM_FLOAT32, 140},  // with gaps
      {2, {4, 3}, {0, 1}, true, SYMM_MEM_FLOAT32, 12},    // one row, repeated
      {2, {0, 3}, {3, 1}, true, SYMM_MEM_FLOAT32, 0},
  };
  symm_mem_group_t* group = new_group();
  void* data[COUNT_OF(cases)];
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    describe_step("shape %zu", i);
    CHECK_OK(
        cases[i].is_strided
            ? symm_mem_empty_strided(cases[i].shape, cases[i].strides, cases[i].ndim,
                                     cases[i].dtype, job.device, NULL, &data[i])
            : symm_mem_empty(cases[i].shape, cases[i].ndim, cases[i].dtype, job.device, &data[i]));
    CHECK(own_symmetric(data[i]) != NULL);
    CHECK_EQ((uintptr_t)data[i] % 256, 0);
    for (size_t earlier = 0; earlier < i; earlier++) CHECK(data[earlier] != data[i]);
    CHECK_EQ(buffer_bytes(rendezvous(data[i], group)), cases[i].bytes);
  }
}

TEST(allocation, bad_requests_are_refused) {
  void* const untouched = &job;
  void* data = untouched;
  const int64_t pair[] = {2, 2}, negative[] = {2, -1},
                wrapping[] = {(int64_t)1 << 32, (int64_t)1 << 32};
  const int64_t too_many[65] = {0};
  CHECK_INVALID(symm_mem_empty(negative, 2, SYMM_MEM_INT8, job.device, &data));
  CHECK_ERROR_SAYS("negative");
  CHECK_INVALID(symm_mem_empty(wrapping, 2, SYMM_MEM_INT8, job.device, &data));
  CHECK_ERROR_SAYS("overflows");
  CHECK_INVALID(symm_mem_empty(&(int64_t){(int64_t)1 << 61}, 1, SYMM_MEM_INT64, job.device, &data));
  CHECK_INVALID(symm_mem_empty(too_many, COUNT_OF(too_many), SYMM_MEM_INT8, job.device, &data));
  CHECK_INVALID(symm_mem_empty(NULL, 2, SYMM_MEM_INT8, job.device, &data));
  CHECK_INVALID(symm_mem_empty(pair, 2, DTYPE_COUNT, job.device, &data));
  CHECK_INVALID(symm_mem_empty(pair, 2, SYMM_MEM_INT8, (symm_mem_device_t){77, 0}, &data));
  CHECK_INVALID(symm_mem_empty(pair, 2, SYMM_MEM_INT8, job.device, NULL));
  CHECK_INVALID(symm_mem_empty_strided(pair, negative, 2, SYMM_MEM_INT8, job.device, NULL, &data));
  const int64_t far_apart[] = {INT64_MAX, INT64_MAX};
  CHECK_INVALID(
      symm_mem_empty_strided(pair, far_apart, 2, SYMM_MEM_INT32, job.device, NULL, &data));
  CHECK(data == untouched);
}

TEST(allocation, more_than_the_machine_has, .max_ranks = 1) {
  const int64_t tebibyte = (int64_t)1 << 40, bytes = job.on_gpu ? tebibyte : 64 * tebibyte;
  void* data;
  CHECK_STATUS(symm_mem_empty(&bytes, 1, SYMM_MEM_INT8, job.device, &data),
               SYMM_MEM_ERROR_OUT_OF_MEMORY);
  run_sum(new_group(), 1);
}

TEST(allocation, free_takes_only_a_live_start) {
  char* data = allocate(UNJOINED, KIB, NULL);
  CHECK_OK(symm_mem_free(NULL));
  CHECK_INVALID(symm_mem_free(data + 1));
  CHECK_INVALID(symm_mem_free(allocate(ORDINARY, KIB, NULL)));
  clean_up_now(data);
  CHECK_INVALID(symm_mem_free(data));
}

static symm_mem_status_t allocate_with(symm_mem_empty_options_t options, int64_t bytes,
                                       void** data) {
  options.struct_size = sizeof options;
  return symm_mem_empty_strided(&bytes, NULL, 1, SYMM_MEM_UINT8, job.device, &options, data);
}

TEST(allocation, names_its_group_in_advance) {
  void *named, *nameless = allocate(UNJOINED, KIB, NULL);
  CHECK_OK(allocate_with((symm_mem_empty_options_t){.group_name = "shards"}, KIB, &named));
  own_symmetric(named);
  symm_mem_handle_t* handle;
  CHECK_INVALID(symm_mem_rendezvous(named, NULL, &handle));
  CHECK_ERROR_SAYS("shards");

  symm_mem_group_t* group = new_group_with((symm_mem_group_options_t){.name = "shards"});
  symm_mem_group_t* found;
  CHECK_OK(symm_mem_group_by_name("shards", &found));
  CHECK(found == group);
  const char* name;
  CHECK_OK(symm_mem_group_name(group, &name));
  CHECK_TEXT(name, "shards");
  CHECK_INVALID(symm_mem_rendezvous(nameless, NULL, &handle));
  CHECK_EQ(buffer_bytes(rendezvous(named, NULL)), KIB);
  // This is local only if it was that group which the buffer joined.
  if (job.rank == 0) rendezvous(named, group);
}

TEST(allocation, persistent_id_keeps_address_and_rendezvous) {
  const symm_mem_empty_options_t options = {.persistent_id = 7};
  symm_mem_group_t* group = new_group();
  void *first, *second, *other;
  CHECK_OK(allocate_with(options, KIB, &first));
  CHECK_INVALID(allocate_with(options, KIB, &second));
  clean_up_now(rendezvous(first, group));
  write_word(first, 100 + job.rank);
  CHECK_OK(symm_mem_free(first));

  CHECK_INVALID(allocate_with(options, 2 * KIB, &second));
  CHECK_OK(allocate_with((symm_mem_empty_options_t){.persistent_id = 8}, KIB, &other));
  CHECK(own_symmetric(other) != first);
  CHECK_OK(allocate_with(options, KIB, &second));
  CHECK(own_symmetric(second) == first);
  sync_ranks();
  if (job.rank == 0) {
    const symm_mem_handle_t* handle = rendezvous(second, group);
    const int last = reachable_rank(handle, job.size - 1);
    CHECK_EQ(read_word(buffer_of(handle, last)), 100 + last);
  }
}

static symm_mem_handle_t* workspace(symm_mem_group_t* group, size_t min_bytes) {
  symm_mem_handle_t* handle;
  CHECK_OK(symm_mem_get_workspace(group, min_bytes, job.stream, &handle));
  CHECK(buffer_bytes(own_handle(handle)) >= min_bytes);
  return handle;
}

TEST(allocation, workspace_grows_on_demand) {
  symm_mem_group_t* group = new_group();
  symm_mem_handle_t* small = workspace(group, 1000);
  const int next = reachable_rank(small, (job.rank + 1) % job.size);
  write_word(buffer_of(small, job.rank), 10 + job.rank);
  CHECK_INVALID(symm_mem_free(buffer_of(small, job.rank)));
  if (job.rank == 0) CHECK(buffer_of(workspace(group, 500), 0) == buffer_of(small, 0));
  CHECK(buffer_of(workspace(new_group(), 500), job.rank) != buffer_of(small, job.rank));

  const size_t bytes = buffer_bytes(small) + 3 * MIB;
  symm_mem_handle_t* large = workspace(group, bytes);
  write_word(buffer_of(large, job.rank) + bytes - 4, 20 + job.rank);
  sync_ranks();
  CHECK_EQ(read_word(buffer_of(small, next)), 10 + next);
  CHECK_EQ(read_word(buffer_of(large, next) + bytes - 4), 20 + next);
  CHECK(buffer_of(workspace(group, 1000), next) == buffer_of(large, next));

  trial_t trial = sum_trial(group, 2560 * KIB / sizeof(float), 1);
  share_buffer(&trial, buffer_of(large, job.rank) + GUARD_BYTES);
  run_trial(&trial);
  check_zero_copy(group, true);
}
