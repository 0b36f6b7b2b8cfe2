// ncclGroupStart and ncclGroupEnd, and the sends and receives that need them.
#include "support/calls.h"

static int next_rank(void) { return (job.rank + 1) % job.size; }
static int previous_rank(void) { return (job.rank + job.size - 1) % job.size; }

TEST(groups, launch_nothing_before_their_outermost_end, .min_ranks = 2) {
  const seat_t seat = new_seat(new_comm(), job.stream);
  const call_t call = sum_call(SOME, 1);
  fill_buffers(&seat, &call);
  const uint32_t before = read_word(seat.output);
  NCCL(ncclGroupStart());
  NCCL(ncclGroupStart());
  NCCL(make_call(&seat, &call));
  NCCL(ncclGroupEnd());
  CHECK_EQ(read_word(seat.output), before);
  NCCL(ncclGroupEnd());
  check_result(&seat, &call);
  REFUSED(ncclGroupEnd(), ncclInvalidUsage, "call ncclGroupStart first");
}

TEST(groups, do_not_hold_back_the_collectives_of_a_lone_rank, .max_ranks = 1) {
  const seat_t seat = new_seat(new_comm(), job.stream);
  const call_t call = sum_call(SOME, 1);
  fill_buffers(&seat, &call);
  NCCL(ncclGroupStart());
  NCCL(make_call(&seat, &call));
  check_result(&seat, &call);
  NCCL(ncclGroupEnd());
}

TEST(groups, with_a_refused_call_or_a_simulated_end_launch_nothing, .min_ranks = 2) {
  const seat_t seat = new_seat(new_comm(), job.stream);
  const call_t dropped = sum_call(FEW, 1);
  if (job.rank == 0) {
    NCCL(ncclGroupStart());
    NCCL(make_call(&seat, &dropped));
    CHECK_CODE(ncclSend(seat.input, 1, ncclInt8, job.size, seat.comm, job.stream),
               ncclInvalidArgument);
    REFUSED(ncclGroupEnd(), ncclInvalidArgument, "`peer`");

    NCCL(ncclGroupStart());
    NCCL(make_call(&seat, &dropped));
    REFUSED(ncclGroupSimulateEnd(&(ncclSimInfo_t)NCCL_SIM_INFO_INITIALIZER), ncclInvalidUsage,
            "needs the real NCCL");
  }
  run_call(&seat, sum_call(SOME, 2));
}

TEST(groups, keep_the_order_of_ranks_that_use_none, .min_ranks = 2) {
  ncclComm_t comms[] = {new_comm(), new_comm()};
  uint32_t* words = allocate(ORDINARY, 4 * sizeof *words, NULL);
  write_word(words, 1);
  if (job.rank == 0) NCCL(ncclGroupStart());
  NCCL(ncclAllReduce(words, words + 1, 1, ncclUint32, ncclSum, comms[1], job.stream));
  if (job.rank == 0) NCCL(ncclSend(words + 1, 1, ncclUint32, 1, comms[1], job.stream));
  if (job.rank == 1) NCCL(ncclRecv(words + 3, 1, ncclUint32, 0, comms[1], job.stream));
  NCCL(ncclAllReduce(words + 1, words + 2, 1, ncclUint32, ncclSum, comms[0], job.stream));
  if (job.rank == 0) NCCL(ncclGroupEnd());
  CHECK_EQ(read_word(words + 2), job.size * job.size);
  if (job.rank == 1) CHECK_EQ(read_word(words + 3), job.size);
}

TEST(transfers, match_in_order_in_groups_of_any_length) {
  enum { MESSAGES = 700, LARGE_WORDS = 470000, WORDS = MESSAGES + LARGE_WORDS };
  const seat_t seat = new_seat(new_comm(), job.stream);
  const values_t values = {SYMM_MEM_UINT32, PLAIN_VALUES, 1, job.size};
  uint32_t *image = scratch(WORDS * sizeof *image), *expected = scratch(WORDS * sizeof *image);
  fill_with_input(image, WORDS, values, job.rank);
  fill_with_input(expected, WORDS, values, previous_rank());
  upload(seat.input, image, WORDS * sizeof *image);
  // All sends come first, and the first waits for its receive.
  NCCL(ncclGroupStart());
  for (int call = 0; call < 2 * MESSAGES; call++) {
    const size_t index = call % MESSAGES, offset = index ? 4 * (LARGE_WORDS + index) : 0;
    const size_t count = index ? 1 : LARGE_WORDS + 1;
    NCCL(call < MESSAGES
             ? ncclSend(seat.input + offset, count, ncclUint32, next_rank(), seat.comm, job.stream)
             : ncclRecv(seat.output + offset, 4 * count, ncclInt8, previous_rank(), seat.comm,
                        job.stream));
  }
  NCCL(ncclGroupEnd());
  download(image, seat.output, WORDS * sizeof *image);
  check_elements("the messages", SYMM_MEM_UINT32, image, expected, WORDS, false);
}

TEST(groups, follow_and_hold_back_all_their_streams, .min_ranks = 2) {
  const seat_t seat = new_seat(new_comm(), job.stream);
  void *first = new_stream(), *last = new_stream();
  uint32_t *input = (uint32_t*)seat.input, *output = (uint32_t*)seat.output;
  upload(input, (uint32_t[]){0, 100 + job.rank}, 2 * sizeof *input);
  delay_stream(SETTLE_US);
  copy_on_stream(input, input + 1, sizeof *input);
  NCCL(ncclGroupStart());
  NCCL(ncclBroadcast(input, output, 1, ncclUint32, 0, seat.comm, first));
  NCCL(ncclRecv(output + 1, 1, ncclUint32, previous_rank(), seat.comm, job.stream));
  NCCL(ncclSend(input, 1, ncclUint32, next_rank(), seat.comm, last));
  NCCL(ncclGroupEnd());
  CUDA(cuMemcpyDtoDAsync_v2(output + 2, output, 2 * sizeof *output, last));
  CUDA(cuStreamSynchronize(last));
  CHECK_EQ(read_word(output + 2), 100);
  CHECK_EQ(read_word(output + 3), 100 + previous_rank());
}

TEST(transfers, into_one_buffer_leave_the_last_message) {
  const seat_t seat = new_seat(new_comm(), job.stream);
  upload(seat.input, (uint32_t[]){1, 2}, 8);
  NCCL(ncclGroupStart());
  for (int i = 0; i < 2; i++) {
    NCCL(ncclSend(seat.input + 4 * i, 1, ncclUint32, next_rank(), seat.comm, job.stream));
    NCCL(ncclRecv(seat.output, 1, ncclUint32, previous_rank(), seat.comm, job.stream));
  }
  NCCL(ncclGroupEnd());
  CHECK_EQ(read_word(seat.output), 2);
}

TEST(transfers, to_oneself_need_their_other_end_in_the_group) {
  const seat_t seat = new_seat(new_comm(), job.stream);
  REFUSED(ncclRecv(seat.output, 1, ncclInt8, job.rank, seat.comm, job.stream), ncclInvalidUsage,
          "into one group");
  run_call(&seat, sum_call(FEW, 1));
}
