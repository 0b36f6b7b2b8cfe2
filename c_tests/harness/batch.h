// A batch of sends and receives, checked byte by byte. Its steps are separate, so that a test can
// capture it or have several in flight.
#pragma once

#include <symm_mem.h>

#include "harness/arena.h"

// A message of either size takes the same route on both back ends: at once, or after a handshake.
enum { SMALL_MESSAGE = 1000, LARGE_MESSAGE = 5 << 20 };
// It needs a handshake on the host, and is too large for a GPU's packets.
enum { MEDIUM_MESSAGE = 150000 };
// On a GPU, a message of so many bytes needs a handshake even from an ordinary buffer.
enum { BEYOND_A_GPUS_SLOTS = 1840000 };
enum { GPU_BATCH_LIMIT = 512 };

// What both ends know. The content follows from all the fields.
typedef struct {
  int from, to;  // group ranks
  size_t count;
  symm_mem_dtype_t dtype;  // bytes by default
  int tag;
  uint64_t seed;
} message_t;

// Hands out guarded buffers, one after the other.
typedef struct {
  symm_mem_group_t* group;
  char* memory[MEMORY_KINDS];
  size_t bytes, used;
  // Those of the next buffers.
  memory_kind_t kind;
  size_t offset;
} pool_t;

typedef struct {
  pool_t* pool;
  size_t count;
  symm_mem_p2p_op_t ops[GPU_BATCH_LIMIT + 1];
  message_t messages[GPU_BATCH_LIMIT + 1];
  symm_mem_work_t* work;
} batch_t;

// Has room for a full batch of `bytes` in all, and starts with ORDINARY, which `kinds` includes.
// Collective over the job; a rank outside the group gives NULL.
pool_t* new_pool(symm_mem_group_t* group, size_t bytes, unsigned kinds);

batch_t* new_batch(pool_t* pool);
// Empties the batch and its pool.
void start_over(batch_t* batch);
void add_send(batch_t* batch, message_t message);
void add_receive(batch_t* batch, message_t message);
// Adds the ends that this rank has: none, one or both.
void add_message(batch_t* batch, message_t message);
// A prepared batch with this rank's ends of one message.
batch_t* batch_of(pool_t* pool, message_t message);

// Writes what is sent, and poisons the guards and what is received.
void prepare_batch(const batch_t* batch);
// These two use the job's stream. The second also releases the work.
void post_batch(batch_t* batch);
void wait_for_batch(batch_t* batch);
// Waits for the job's stream, then checks all buffers and guards.
void verify_batch(const batch_t* batch);
// Verifies as soon as all data is there, and does not call the library.
void sleep_until_arrived(const batch_t* batch);
// Waits, checks the group, and verifies.
void finish_batch(batch_t* batch);
// Prepares, posts and finishes.
void run_batch(batch_t* batch);

// Whether a receive's buffer and guards are still poisoned.
bool is_untouched(const symm_mem_p2p_op_t* receive);
// It is untouched. On a wire, only its guards need be.
void check_failed_receive(const symm_mem_p2p_op_t* receive);
// Makes the operation's call of symm_mem_send or symm_mem_recv, on the job's stream.
symm_mem_status_t call_in_stream(const symm_mem_p2p_op_t* op, symm_mem_group_t* group);
// Each rank sends to the next, and receives from the one before.
void add_ring_shift(batch_t* batch, size_t bytes, uint64_t seed);
// Has all pairs of a group of all ranks talk, and empties the pool. Collective.
pool_t* connect_pairs(pool_t* pool);
// For ranks that post in turn: on a wire, a pair's first transfer waits on the host for the peer.
pool_t* connect_pairs_if_wired(pool_t* pool);
