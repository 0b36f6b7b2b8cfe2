// The steps of a stress run that move data.
#include <string.h>

#include "topics/stress.h"

static symm_mem_status_t with_low_contention(const trial_t* trial, symm_mem_stream_t stream) {
  const trial_t t = *trial;
  return t.collective == ALL_GATHER
             ? symm_mem_low_contention_all_gather(t.input, t.output, t.count, t.dtype, t.group,
                                                  stream)
             : symm_mem_low_contention_reduce_scatter(t.input, t.output, t.count, t.dtype, t.op,
                                                      t.group, stream);
}

// The shards pass through the workspace, which grows as they do.
static symm_mem_status_t skip_shard(void* context, int32_t source, const void* shard,
                                    symm_mem_stream_t stream) {
  (void)source, (void)shard, (void)stream, (void)context;
  return SYMM_MEM_OK;
}

static symm_mem_status_t pipelined(const trial_t* trial, symm_mem_stream_t stream) {
  const trial_t t = *trial;
  return symm_mem_pipelined_all_gather(t.input, t.output, t.count, t.dtype, skip_shard, NULL,
                                       t.group, stream);
}

symm_mem_status_t stress_collective(const party_t* party, uint64_t seed) {
  random_t shared = {.seed = ~seed};
  trial_t trial = random_trial(&party->arena, random_below(&shared, COLLECTIVE_COUNT), seed);
  const size_t form = random_below(&shared, 3);
  const bool gathers = trial.collective == ALL_GATHER;
  if (form == 1 && (gathers || trial.collective == REDUCE_SCATTER))
    trial.call = with_low_contention;
  if (form == 2 && gathers) trial.call = pipelined;
  prepare_trial(&trial);
  TRY(outcome(call_trial(&trial, job.stream), trial.group));
  overlook_failed_groups(true);
  verify_trial(&trial);
  overlook_failed_groups(false);
  return SYMM_MEM_OK;
}

// This rank's ends of `count` messages, each in any kind of memory.
static batch_t* random_batch(const party_t* party, uint64_t seed, int count, bool to_self) {
  random_t shared = {.seed = seed}, own = {.seed = mix(seed, job.rank)};
  pool_t* pool = scratch(sizeof *pool);
  *pool = (pool_t){.group = party->arena.group, .bytes = stress_capacity()};
  memcpy(pool->memory, party->arena.outputs, sizeof pool->memory);
  batch_t* batch = new_batch(pool);
  const size_t most_bytes = STRESS_BYTES / count / (to_self ? 2 : 1) - KIB;
  for (int tag = 0; tag < count; tag++) {
    const int from = (int)random_below(&shared, party->size);
    const int distance = to_self ? (int)random_below(&shared, party->size)
                                 : 1 + (int)random_below(&shared, party->size - 1);
    pool->kind = random_below(&own, ORDINARY + 1);
    pool->offset = random_below(&own, MAX_OFFSET + 1);
    const bool is_large = job.on_gpu && count == 1 && distance > 0 && random_below(&shared, 3) == 0;
    const size_t bytes = is_large ? BEYOND_A_GPUS_SLOTS + random_size(&shared, 64 * KIB)
                                  : random_size(&shared, most_bytes);
    add_message(
        batch, (message_t){from, (from + distance) % party->size, bytes, .tag = tag, .seed = seed});
  }
  prepare_batch(batch);
  return batch;
}

symm_mem_status_t stress_batch(const party_t* party, uint64_t seed) {
  symm_mem_group_t* group = party->arena.group;
  batch_t* batch = random_batch(party, seed, 1 + (int)(seed % 6), true);
  TRY(symm_mem_batch_isend_irecv(batch->ops, batch->count, group, job.stream, &batch->work));
  const symm_mem_status_t status = outcome(symm_mem_work_wait(batch->work, 0, job.stream), group);
  if (status == SYMM_MEM_OK) verify_batch(batch);
  if (status == SYMM_MEM_ERROR_TIMEOUT && !job.on_gpu) {
    // The work goes on, and has the buffers until a wait has seen its end.
    CHECK_OK(symm_mem_group_abort(group));
    if (symm_mem_work_wait(batch->work, 0, job.stream) == SYMM_MEM_OK) verify_batch(batch);
  }
  CHECK_OK(symm_mem_work_release(batch->work));
  return status;
}

symm_mem_status_t stress_send(const party_t* party, uint64_t seed) {
  if (party->size == 1) return SYMM_MEM_OK;
  const batch_t* batch = random_batch(party, seed, 1, false);
  if (batch->count == 0) return SYMM_MEM_OK;
  TRY(outcome(call_in_stream(batch->ops, party->arena.group), party->arena.group));
  verify_batch(batch);
  return SYMM_MEM_OK;
}

// Each rank fills the next one's mailbox. The barrier then frees all mailboxes.
symm_mem_status_t stress_signals(const party_t* party, uint64_t seed) {
  symm_mem_group_t* group = party->arena.group;
  const int rank = group_rank(group), size = party->size, which = (int)(seed % 2);
  const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
  const int channel = 1 + (int)(seed / 2 % 4);
  const size_t bytes = on_nccl() && lacks_pointers() ? 0 : 1 + seed / 8 % MAILBOX_BYTES;
  symm_mem_handle_t* handle = party->handles[which];
  char* letter = party->arena.inputs[ORDINARY];
  fill_bytes(letter, mix(seed, rank), bytes);
  TRY(bytes ? symm_mem_put_with_signal(handle, next, 0, letter, bytes, channel, 0, job.stream)
            : symm_mem_put_signal(handle, next, channel, 0, job.stream));
  TRY(outcome(symm_mem_wait_signal(handle, previous, channel, 0, job.stream), group));
  CHECK(is_filled_with(party->allocations[which], mix(seed, previous), bytes));
  return outcome(symm_mem_barrier(handle, 0, 0, job.stream), group);
}
