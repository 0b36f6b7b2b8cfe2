// How many blocks and crews the kernel of a transfer takes.
#include "fake_cuda/topics/fixture.h"

// A long message has 32 channels at this size, and the fake GPUs have 132 SMs.
#define EIGHT_RANKS .min_ranks = 8, .max_ranks = 8

static unsigned blocks_of_a_long_send(symm_mem_group_t* group) {
  const void* data = allocate(UNJOINED, MIB, NULL);
  const int next = (job.rank + 1) % job.size;
  CHECK_OK(symm_mem_send(data, MIB, SYMM_MEM_UINT8, next, 0, group, STREAM));
  const unsigned blocks = fake.last_blocks;
  sync_ranks();
  return blocks;
}

TEST(transfer_blocks, are_not_shared_with_ranks_on_other_gpus, EIGHT_RANKS) {
  CHECK_EQ(blocks_of_a_long_send(new_group_on(job.rank)), 32);
  check_nothing_leaks();
}

TEST(transfer_blocks, leave_room_for_all_ranks_of_a_gpu, EIGHT_RANKS) {
  CHECK_EQ(blocks_of_a_long_send(new_group_on(0)), 16);
  check_nothing_leaks();
}

// Past four crews, the general kernel takes over.
TEST(transfer_blocks, split_into_crews_until_each_channel_has_one, EIGHT_RANKS) {
  const char* const blocks[] = {"32", "31", "16", "15", "8", "7"};
  const unsigned crews[] = {1, 2, 2, 4, 4, 1};
  for (size_t i = 0; i < COUNT_OF(blocks); i++) {
    set_variable("SYMM_MEM_MAX_BLOCKS", blocks[i]);
    blocks_of_a_long_send(new_group_on(job.rank));
    CHECK_EQ(fake.last_crews, crews[i]);
    CHECK_EQ(fake.last_threads, 512 / crews[i]);
  }
  check_nothing_leaks();
}

TEST(transfer_blocks, follow_the_lowest_setting, EIGHT_RANKS) {
  if (is_last_rank()) set_variable("SYMM_MEM_MAX_BLOCKS", "5");
  CHECK_EQ(blocks_of_a_long_send(new_group_on(job.rank)), 5);
  check_nothing_leaks();
}
