/* symm_mem: symmetric memory, process groups and collectives, on CPUs and CUDA GPUs.
 *
 * Rules that hold for all functions, unless their own comments say otherwise:
 *
 * - Names. Operations have PyTorch's: docs/names.md has the table. Most functions that query, set
 *   or release a group, handle or work object start with that word.
 * - Arguments. Collectives and transfers take NCCL's order: buffers, count, type, operator, root or
 *   peer, group, stream. Other functions take their object first. Results come last. A callback is
 *   followed by its context, and gets that as its first argument. `count` is in elements.
 * - Collective. All ranks of the group call a function that is marked so, in the same order. They
 *   run in that order whatever their streams; launches of captured graphs are the caller's to
 *   order. Every other function is local.
 * - Blocking. With SYMM_MEM_ON_HOST as its stream, a function returns once it is done. With a CUDA
 *   stream it returns once the work is enqueued, but a collective first waits for all ranks if the
 *   group has yet to connect on its GPU or, where it says so, the buffer has yet to come to a
 *   rendezvous. A function without a stream waits for no peer, unless it is marked as blocking.
 * - Capture. Once a group is connected on its GPU, whatever a function enqueues can be captured in
 *   a CUDA graph. It connects there as it forms if its device_id is a GPU, and else at its first
 *   collective with a CUDA stream or rendezvous of GPU memory. Allocate, rendezvous, free, and test
 *   or wait on the host, outside a capture; symm_mem_work_release() may be called in one.
 * - Devices. A group's GPU is its device_id, else that of its first CUDA operation. A group within
 *   one host also serves host buffers, and SYMM_MEM_ON_HOST takes no others. It refuses symmetric
 *   GPU memory, but does not detect other GPU memory, which is then an invalid pointer.
 * - Back ends. The comments hold for the host and for SYMM_MEM_BACKEND_CUDA. On NCCL and NVSHMEM
 *   some more calls block or are refused, and transfers may run in turn: see docs/backends.md.
 * - Threads. Any thread may call any function. Collective calls on one group take turns, so threads
 *   that share a group must see to one order on all ranks. Callbacks must not throw or longjmp.
 * - Ownership. The caller releases each group, handle, work object and operator that it is given,
 *   and frees each allocation, once and in any order. Text and arrays that the library returns
 *   stay the library's. Options, shapes and lists are read before the call returns; buffers stay in
 *   use until the operation is done.
 * - Errors. A function returns a status, and symm_mem_last_error() explains a failure. Results are
 *   written only on success. Any function may refuse a call as INVALID_ARGUMENT, NOT_SYMMETRIC or
 *   UNSUPPORTED. Such a call is not counted: repeat it or abort the group. One that involves peers
 *   may fail with MISMATCH, TIMEOUT, PEER_LOST or ABORTED, and one that allocates, connects or uses
 *   a GPU with OUT_OF_MEMORY, SYSTEM, UNAVAILABLE or BACKEND. A collective that fails leaves its
 *   group failed, though one that lacked memory or a library to start may leave it usable.
 *   symm_mem_group_status() tells, and enqueued work reports through it.
 * - Pointers. Each must be NULL or valid for what it points to. Groups, handles and work objects
 *   are checked: one that is released, made up or inherited through fork() is an invalid argument.
 * - Options. NULL means all defaults, and zero in a field means its default:
 *       symm_mem_init_options_t options = {.struct_size = sizeof options};
 * - Timeouts. A timeout_ms of 0 means the group's; SYMM_MEM_NO_TIMEOUT waits for ever.
 * - Versions. Later libraries keep every function, constant and field, and only append fields to
 *   the structs that have a struct_size. They may return further statuses, algorithms and back
 *   ends. An older library refuses a field that it does not know as UNSUPPORTED, unless that is zero.
 */

#ifndef SYMM_MEM_H
#define SYMM_MEM_H

/* Generated from src/ffi by `UPDATE_HEADER=1 cargo test --test header`. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * In place of a stream: run on the CPU, and return once the operation is done.
 */
#define SYMM_MEM_ON_HOST ((symm_mem_stream_t)(intptr_t)-1)

/**
 * In place of a timeout: wait for ever. A lost peer and an abort still end the wait.
 */
#define SYMM_MEM_NO_TIMEOUT UINT64_MAX

/**
 * No device.
 */
#define SYMM_MEM_DEVICE_NONE 0

/**
 * The host.
 */
#define SYMM_MEM_DEVICE_CPU 1

/**
 * A CUDA GPU.
 */
#define SYMM_MEM_DEVICE_CUDA 2

/**
 * The colour of a rank that joins no group in `symm_mem_group_split`.
 */
#define SYMM_MEM_NO_COLOR -1

/**
 * An operation's kind: a send.
 */
#define SYMM_MEM_ISEND 1

/**
 * An operation's kind: a receive.
 */
#define SYMM_MEM_IRECV 2

/**
 * A peer is named by its rank in the group.
 */
#define SYMM_MEM_GROUP_RANK 1

/**
 * A peer is named by its rank in the world that the group descends from.
 */
#define SYMM_MEM_GLOBAL_RANK 2

/**
 * In place of a peer: receive from whichever rank sends with this tag first. Host only.
 */
#define SYMM_MEM_ANY_SOURCE -2147483647

/**
 * The version of this header, as major * 10000 + minor * 100 + patch.
 */
#define SYMM_MEM_VERSION 100

/**
 * The most ranks that a group can have. A later library may take more.
 */
#define SYMM_MEM_MAX_RANKS 256

/**
 * Log level: failures.
 */
#define SYMM_MEM_LOG_ERROR 1

/**
 * Log level: also things that were worked around.
 */
#define SYMM_MEM_LOG_WARN 2

/**
 * Log level: also choices that were made, and groups that failed.
 */
#define SYMM_MEM_LOG_INFO 3

/**
 * Log level: also the details of set-up.
 */
#define SYMM_MEM_LOG_DEBUG 4

/**
 * What every fallible function returns: `SYMM_MEM_OK` or a `SYMM_MEM_ERROR_*` code.
 */
typedef int32_t symm_mem_status_t;

/**
 * A device.
 */
typedef struct symm_mem_device_t {
  /**
   * A `SYMM_MEM_DEVICE_*` constant.
   */
  int32_t kind;
  /**
   * For CUDA, the device number, or -1 for the calling thread's current device.
   */
  int32_t index;
} symm_mem_device_t;

/**
 * The name of a future world. Copy it as plain bytes; it is not a string.
 */
typedef struct symm_mem_unique_id_t {
  /**
   * Opaque.
   */
  uint8_t bytes[128];
} symm_mem_unique_id_t;

/**
 * A key-value store of the program's own.
 *
 * Its functions return 0 for success, and bound their own waits. They are called only during the
 * init. Keys start with "symm_mem/", and values have 1 byte to 64 KiB. Keys of earlier worlds may
 * stay, but jobs that run at the same time must not see one another's.
 */
typedef struct symm_mem_store_t {
  /**
   * `sizeof` this struct.
   */
  size_t struct_size;
  /**
   * Passed to both functions.
   */
  void *context;
  /**
   * Sets or replaces a value. Once it returns, this rank's `get` sees the value.
   */
  int32_t (*set)(void *context, const char *key, const void *value, size_t bytes);
  /**
   * Copies up to `capacity` bytes of a value, and gives its length in `bytes`. For a missing
   * key it gives a length of 0, and does not wait.
   */
  int32_t (*get)(void *context, const char *key, void *value, size_t capacity, size_t *bytes);
} symm_mem_store_t;

/**
 * An all-gather of the program's own, such as a call of `MPI_Allgather`.
 *
 * It puts the `bytes` bytes of rank i's `input` at `output + i * bytes` on every rank, bounds its
 * own wait, and returns 0 for success. It is called once, during the init.
 */
typedef int32_t (*symm_mem_all_gather_fn_t)(void *context,
                                            const void *input,
                                            void *output,
                                            size_t bytes);

/**
 * Who allocates memory and moves data: a `SYMM_MEM_BACKEND_*` constant.
 */
typedef int32_t symm_mem_backend_t;

/**
 * Options of `symm_mem_init`.
 *
 * Set at most one of `init_method`, `unique_id`, `store` and `all_gather`.
 */
typedef struct symm_mem_init_options_t {
  /**
   * `sizeof` this struct.
   */
  size_t struct_size;
  /**
   * This rank. It is read only when `world_size` is set.
   */
  int32_t rank;
  /**
   * 0: rank and size come from the launcher; without one, the world has one rank.
   */
  int32_t world_size;
  /**
   * Where the ranks meet: "env://" (the default), "tcp://host:port" or "file:///path".
   */
  const char *init_method;
  /**
   * If set, the world binds to this device and connects now; else it connects at first use.
   */
  struct symm_mem_device_t device_id;
  /**
   * Bounds each wait. 0: the variable `SYMM_MEM_TIMEOUT_MS`, else ten minutes.
   */
  uint64_t timeout_ms;
  /**
   * The world's name in messages and for `symm_mem_group_by_name`. NULL: "world".
   */
  const char *name;
  /**
   * The ranks that give the same id, from `symm_mem_get_unique_id`, meet.
   */
  const struct symm_mem_unique_id_t *unique_id;
  /**
   * The ranks meet in this store, which is called on the calling thread.
   */
  const struct symm_mem_store_t *store;
  /**
   * The ranks meet through this function, which is called on the calling thread.
   */
  symm_mem_all_gather_fn_t all_gather;
  /**
   * Passed to `all_gather`.
   */
  void *all_gather_context;
  /**
   * The back end on its GPUs, and its children's. NONE: the process's, as the GPUs connect.
   */
  symm_mem_backend_t backend;
  /**
   * Never read.
   */
  uint8_t padding[4];
} symm_mem_init_options_t;

/**
 * The ranks that take part in collectives.
 */
typedef struct symm_mem_group symm_mem_group_t;

/**
 * Options of `symm_mem_new_group` and `symm_mem_group_split`.
 */
typedef struct symm_mem_group_options_t {
  /**
   * `sizeof` this struct.
   */
  size_t struct_size;
  /**
   * If set, the group binds to this device and connects now. NONE: the parent's.
   */
  struct symm_mem_device_t device_id;
  /**
   * Bounds each wait. 0: the parent's.
   */
  uint64_t timeout_ms;
  /**
   * Only the members call; otherwise every rank of the parent does.
   */
  bool members_only;
  /**
   * Never read.
   */
  uint8_t reserved[7];
  /**
   * The group's name. NULL: the parent's, followed by "/" and a number.
   */
  const char *name;
  /**
   * The back end on its GPUs. NONE: the parent's option, else the process's.
   */
  symm_mem_backend_t backend;
  /**
   * Never read.
   */
  uint8_t padding[4];
} symm_mem_group_options_t;

/**
 * How a collective moved its data: a `SYMM_MEM_ALGORITHM_*` constant.
 */
typedef int32_t symm_mem_algorithm_t;

/**
 * An element type: one of the constants from `SYMM_MEM_INT8` on. 0 to 11 are as in NCCL.
 */
typedef int32_t symm_mem_dtype_t;

/**
 * Options of `symm_mem_empty_strided`.
 */
typedef struct symm_mem_empty_options_t {
  /**
   * `sizeof` this struct.
   */
  size_t struct_size;
  /**
   * The group that `symm_mem_rendezvous` uses when it is given NULL. It need not exist yet.
   */
  const char *group_name;
  /**
   * If not 0, the memory and its rendezvous outlive `symm_mem_free`, and the next allocation with
   * this id on this device gets the same address. That one must have the same byte size.
   */
  uint64_t persistent_id;
  /**
   * The back end that allocates GPU memory. NONE: the process's.
   */
  symm_mem_backend_t backend;
  /**
   * Never read.
   */
  uint8_t padding[4];
} symm_mem_empty_options_t;

/**
 * Access to the buffers and signal pads that a group's ranks brought to a rendezvous.
 */
typedef struct symm_mem_handle symm_mem_handle_t;

/**
 * Where an operation runs.
 *
 * A `cudaStream_t` (NULL is CUDA's default stream) makes the call return once the work is
 * enqueued. `SYMM_MEM_ON_HOST` runs it on the CPU, and the call returns once it is done.
 */
typedef void *symm_mem_stream_t;

/**
 * A handle as a kernel's argument, for the functions of `symm_mem_device.cuh`. Its size is fixed.
 */
typedef struct symm_mem_peers_t {
  /**
   * The caller's rank in the handle's group.
   */
  int32_t rank;
  /**
   * The number of ranks.
   */
  int32_t size;
  /**
   * The start of each rank's buffer. The array is in GPU memory.
   */
  void *const *buffers;
  /**
   * Likewise each rank's signal pad.
   */
  uint32_t *const *signal_pads;
  /**
   * As from `symm_mem_get_multicast_ptr`.
   */
  void *multicast;
  /**
   * The size of each buffer.
   */
  size_t buffer_bytes;
  /**
   * The size of each signal pad.
   */
  size_t signal_pad_bytes;
  /**
   * For waits that are given no timeout. It starts out as the group's.
   */
  uint64_t timeout_ns;
  /**
   * Private: where waits learn of the group's failure, and report their own.
   */
  void *watch;
  /**
   * Zero, until a later version has a use for them.
   */
  uint64_t reserved[4];
} symm_mem_peers_t;

/**
 * A reduction operator: one of the constants from `SYMM_MEM_SUM` on, of which 0 to 4 are as in
 * NCCL, or one from `symm_mem_premul_sum_create`. One that the type lacks is unsupported.
 */
typedef int32_t symm_mem_reduce_op_t;

/**
 * Reads the shard of rank `source`, in work that it enqueues on `stream`, or at once if that is
 * `SYMM_MEM_ON_HOST`. The shard is valid for that work only.
 *
 * Any result but 0 fails the group with `SYMM_MEM_ERROR_ABORTED`. It must not throw, and a
 * collective call on the same group is refused.
 */
typedef symm_mem_status_t (*symm_mem_consumer_fn_t)(void *context,
                                                    int32_t source,
                                                    const void *shard,
                                                    symm_mem_stream_t stream);

/**
 * Writes all of this rank's part for rank `destination` to `shard`. The rules are a consumer's.
 */
typedef symm_mem_status_t (*symm_mem_producer_fn_t)(void *context,
                                                    int32_t destination,
                                                    void *shard,
                                                    symm_mem_stream_t stream);

/**
 * The right-hand side of a product C = A B, and its result. Matrices are row-major.
 */
typedef struct symm_mem_product_t {
  /**
   * `sizeof` this struct.
   */
  size_t struct_size;
  /**
   * B, of k rows and `n` columns.
   */
  const void *b;
  /**
   * C, of `n` columns. It is dense, and overlaps no other matrix of the call.
   */
  void *c;
  /**
   * The columns of B and C.
   */
  size_t n;
  /**
   * Whether `b` holds `n` rows of k instead, as the weights of a linear layer do.
   */
  bool b_transposed;
  /**
   * Elements from one row in `b` to the next. By default the rows follow one another.
   */
  size_t b_stride;
} symm_mem_product_t;

/**
 * One send or receive of a batch.
 */
typedef struct symm_mem_p2p_op_t {
  /**
   * `SYMM_MEM_ISEND` or `SYMM_MEM_IRECV`.
   */
  int32_t kind;
  /**
   * The other rank, which may be the caller's own.
   */
  int32_t peer;
  /**
   * `SYMM_MEM_GROUP_RANK` or `SYMM_MEM_GLOBAL_RANK`. There is no default.
   */
  int32_t peer_kind;
  /**
   * Any value. A send matches only a receive with the same.
   */
  int32_t tag;
  /**
   * Any memory of the stream's device.
   */
  void *data;
  /**
   * Elements. The send and its receive must have the same number, of the same type.
   */
  size_t count;
  /**
   * The type of the elements.
   */
  symm_mem_dtype_t dtype;
  /**
   * Zero.
   */
  uint32_t flags;
} symm_mem_p2p_op_t;

/**
 * A posted batch of sends and receives.
 */
typedef struct symm_mem_work symm_mem_work_t;

/**
 * Receives one log record. It may be called on any thread, and must not call symm_mem.
 */
typedef void (*symm_mem_log_fn_t)(void *context, int32_t level, const char *message);

/**
 * Success.
 */
#define SYMM_MEM_OK 0

/**
 * An argument is wrong, or a handle is released or foreign. Nothing happened.
 */
#define SYMM_MEM_ERROR_INVALID_ARGUMENT 1

/**
 * The pointer is in no allocation of `symm_mem_empty`. Nothing happened.
 */
#define SYMM_MEM_ERROR_NOT_SYMMETRIC 2

/**
 * The ranks disagree about an operation.
 */
#define SYMM_MEM_ERROR_MISMATCH 3

/**
 * A peer did not arrive in time.
 */
#define SYMM_MEM_ERROR_TIMEOUT 4

/**
 * A peer that is needed has died, exited or released the group.
 */
#define SYMM_MEM_ERROR_PEER_LOST 5

/**
 * A rank has aborted the group.
 */
#define SYMM_MEM_ERROR_ABORTED 6

/**
 * This hardware or back end cannot do it. Nothing happened.
 */
#define SYMM_MEM_ERROR_UNSUPPORTED 7

/**
 * A driver or library could not be loaded.
 */
#define SYMM_MEM_ERROR_UNAVAILABLE 8

/**
 * Host or GPU memory ran out.
 */
#define SYMM_MEM_ERROR_OUT_OF_MEMORY 9

/**
 * The operating system refused something.
 */
#define SYMM_MEM_ERROR_SYSTEM 10

/**
 * A vendor's library, such as the CUDA driver, failed.
 */
#define SYMM_MEM_ERROR_BACKEND 11

/**
 * A bug in symm_mem.
 */
#define SYMM_MEM_ERROR_INTERNAL 12

/**
 * `int8_t`.
 */
#define SYMM_MEM_INT8 0

/**
 * `uint8_t`.
 */
#define SYMM_MEM_UINT8 1

/**
 * `int32_t`.
 */
#define SYMM_MEM_INT32 2

/**
 * `uint32_t`.
 */
#define SYMM_MEM_UINT32 3

/**
 * `int64_t`.
 */
#define SYMM_MEM_INT64 4

/**
 * `uint64_t`.
 */
#define SYMM_MEM_UINT64 5

/**
 * IEEE 754 half precision.
 */
#define SYMM_MEM_FLOAT16 6

/**
 * `float`.
 */
#define SYMM_MEM_FLOAT32 7

/**
 * `double`.
 */
#define SYMM_MEM_FLOAT64 8

/**
 * The upper half of a `float`.
 */
#define SYMM_MEM_BFLOAT16 9

/**
 * 8 bits without infinities, as PyTorch's `float8_e4m3fn`. Results saturate at 448.
 */
#define SYMM_MEM_FLOAT8_E4M3 10

/**
 * 8 bits, as PyTorch's `float8_e5m2`. Results saturate at 57344, infinite ones too.
 */
#define SYMM_MEM_FLOAT8_E5M2 11

/**
 * One byte, true unless it is 0. A reduction gives 0 or 1: `SYMM_MEM_SUM` and `SYMM_MEM_MAX` are
 * OR, and `SYMM_MEM_PRODUCT` and `SYMM_MEM_MIN` are AND. It has no average or pre-multiplied sum.
 */
#define SYMM_MEM_BOOL 12

/**
 * `int16_t`.
 */
#define SYMM_MEM_INT16 13

/**
 * `uint16_t`.
 */
#define SYMM_MEM_UINT16 14

/**
 * Two `SYMM_MEM_FLOAT16`. The complex types have `SYMM_MEM_SUM`, `SYMM_MEM_AVG` and the
 * pre-multiplied sum, which work on each part as on the real type.
 */
#define SYMM_MEM_COMPLEX32 15

/**
 * Two `float`.
 */
#define SYMM_MEM_COMPLEX64 16

/**
 * Two `double`.
 */
#define SYMM_MEM_COMPLEX128 17

/**
 * The sum. Integers wrap.
 */
#define SYMM_MEM_SUM 0

/**
 * The product. Integers wrap.
 */
#define SYMM_MEM_PRODUCT 1

/**
 * The largest value. NaN propagates, and -0 is below +0.
 */
#define SYMM_MEM_MAX 2

/**
 * The smallest value. NaN propagates, and -0 is below +0.
 */
#define SYMM_MEM_MIN 3

/**
 * The sum, divided by the group's size. Integers wrap in the sum, and truncate in the division.
 */
#define SYMM_MEM_AVG 4

/**
 * Bitwise AND. The bitwise operators take integers and bool.
 */
#define SYMM_MEM_BAND 5

/**
 * Bitwise OR.
 */
#define SYMM_MEM_BOR 6

/**
 * Bitwise exclusive OR.
 */
#define SYMM_MEM_BXOR 7

/**
 * The group has run no collective yet.
 */
#define SYMM_MEM_ALGORITHM_NONE 0

/**
 * The data travels with the ready flag, and each rank combines all of it.
 */
#define SYMM_MEM_ALGORITHM_ONE_SHOT_INLINE 1

/**
 * As two-shot, with the data of both halves travelling with the ready flags. GPU only.
 */
#define SYMM_MEM_ALGORITHM_TWO_SHOT_INLINE 2

/**
 * Each rank reads all that it needs from its peers, between two barriers.
 */
#define SYMM_MEM_ALGORITHM_ONE_SHOT 3

/**
 * Each rank reduces one slice and gives the result to all.
 */
#define SYMM_MEM_ALGORITHM_TWO_SHOT 4

/**
 * Plain copies between barriers moved the data. A GPU has copy engines for them.
 */
#define SYMM_MEM_ALGORITHM_COPIES 5

/**
 * The GPUs' switch reduced or multiplied the data, in an order of its own.
 */
#define SYMM_MEM_ALGORITHM_MULTIMEM 6

/**
 * One of NCCL's collectives ran, and added in an order of its own.
 */
#define SYMM_MEM_ALGORITHM_NCCL 7

/**
 * NCCL's sends or NVSHMEM's puts moved the data, and any reduction was in rank order.
 */
#define SYMM_MEM_ALGORITHM_MESSAGES 8

/**
 * No choice, or no back end yet.
 */
#define SYMM_MEM_BACKEND_NONE 0

/**
 * CUDA where all ranks of a group have peer access, and NCCL otherwise. Memory is CUDA's, which
 * serves both.
 */
#define SYMM_MEM_BACKEND_AUTO 1

/**
 * Shared memory. It serves all host buffers, and is not a choice.
 */
#define SYMM_MEM_BACKEND_HOST 2

/**
 * symm_mem's own memory and kernels, for the GPUs of one host.
 */
#define SYMM_MEM_BACKEND_CUDA 3

/**
 * NCCL's memory, windows and collectives.
 */
#define SYMM_MEM_BACKEND_NCCL 4

/**
 * NVSHMEM's heap, with its put and get for ranks that have no pointer.
 */
#define SYMM_MEM_BACKEND_NVSHMEM 5

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Describes the calling thread's last failure: its cause, the ranks and values, and the remedy.
 *
 * The text is empty before the first failure, and valid until the thread's next one.
 */
const char *symm_mem_last_error(void);

/**
 * A static name for a status, such as "timeout". An unknown code gives "unknown status".
 */
const char *symm_mem_status_string(symm_mem_status_t status);

/**
 * Joins a world: the group of all ranks of a job. Collective and blocking.
 *
 * A process may hold several worlds, and several ranks of one. Release each with
 * `symm_mem_group_release`.
 */
symm_mem_status_t symm_mem_init(const struct symm_mem_init_options_t *options,
                                symm_mem_group_t **world);

/**
 * Makes a group of some ranks of `parent`. Collective over the parent, and blocking.
 *
 * `ranks[i]` becomes rank i. A rank that is not listed gets `SYMM_MEM_OK` and NULL. With
 * `members_only`, only the listed ranks call, and the parent may have failed.
 */
symm_mem_status_t symm_mem_new_group(symm_mem_group_t *parent,
                                     const int32_t *ranks,
                                     size_t count,
                                     const struct symm_mem_group_options_t *options,
                                     symm_mem_group_t **group);

/**
 * Makes one group for each `color`. Collective over the parent, and blocking.
 *
 * Members are ordered by `key`, then by their rank in the parent. `SYMM_MEM_NO_COLOR` gives NULL.
 * Any other negative colour is an invalid argument, and so is the option `members_only`.
 */
symm_mem_status_t symm_mem_group_split(symm_mem_group_t *parent,
                                       int32_t color,
                                       int32_t key,
                                       const struct symm_mem_group_options_t *options,
                                       symm_mem_group_t **group);

/**
 * Changes this rank's timeout for the group's later operations and children. Local.
 *
 * A `timeout_ms` of 0 is an invalid argument. Captured graphs keep the timeout of their capture.
 */
symm_mem_status_t symm_mem_group_set_timeout(symm_mem_group_t *group, uint64_t timeout_ms);

/**
 * Fails the group on all its ranks, and ends their waits, in kernels too. Local.
 */
symm_mem_status_t symm_mem_group_abort(symm_mem_group_t *group);

/**
 * Releases a group. Local, and does not wait, except up to a second for peers to take the last
 * messages of a world. NULL is allowed.
 *
 * Enqueued work still finishes, and the group's children and handles stay usable.
 */
symm_mem_status_t symm_mem_group_release(symm_mem_group_t *group);

/**
 * The caller's rank in the group.
 */
symm_mem_status_t symm_mem_group_rank(const symm_mem_group_t *group, int32_t *rank);

/**
 * The number of ranks in the group.
 */
symm_mem_status_t symm_mem_group_size(const symm_mem_group_t *group, int32_t *size);

/**
 * Whether the whole group has connected: at once with a `device_id`, else at its first collective
 * or rendezvous. If that was on the host, the group has yet to connect on its GPU.
 */
symm_mem_status_t symm_mem_group_is_initialized(const symm_mem_group_t *group, bool *initialized);

/**
 * Returns the group's sticky failure, or `SYMM_MEM_OK`.
 *
 * Failures of enqueued GPU work show here: check it after synchronising the stream.
 */
symm_mem_status_t symm_mem_group_status(const symm_mem_group_t *group);

/**
 * The group's name, which is valid until the group is released.
 */
symm_mem_status_t symm_mem_group_name(const symm_mem_group_t *group, const char **name);

/**
 * Finds the one group of this process that has `name`.
 *
 * The result is the pointer that the group was made with; it needs no release of its own.
 */
symm_mem_status_t symm_mem_group_by_name(const char *name, symm_mem_group_t **group);

/**
 * The device that the group is bound to by its own or an inherited `device_id`, or NONE.
 */
symm_mem_status_t symm_mem_group_device(const symm_mem_group_t *group,
                                        struct symm_mem_device_t *device);

/**
 * Whether the group's ranks are on several hosts. Such a group refuses host buffers.
 */
symm_mem_status_t symm_mem_group_spans_hosts(const symm_mem_group_t *group, bool *spans_hosts);

/**
 * The bytes that this rank holds for the group itself, in shared host memory and on its GPU: for
 * collectives, for each peer that it has transfers with, and as workspace. Either may be NULL.
 *
 * Buffers from `symm_mem_empty`, and what NCCL and NVSHMEM allocate, do not count.
 */
symm_mem_status_t symm_mem_group_memory_bytes(const symm_mem_group_t *group,
                                              size_t *host_bytes,
                                              size_t *gpu_bytes);

/**
 * How many calls have split groups from this one, members or not.
 *
 * A child is split from a parent that is bound to a device, unless it is `members_only`.
 */
symm_mem_status_t symm_mem_group_split_count(const symm_mem_group_t *group, size_t *count);

/**
 * Writes the global rank of each member to `global_ranks`, which has room for `capacity`.
 *
 * Global ranks are those of the world that the group descends from. A `capacity` below the group's
 * size is an invalid argument.
 */
symm_mem_status_t symm_mem_group_members(const symm_mem_group_t *group,
                                         int32_t *global_ranks,
                                         size_t capacity);

/**
 * The global rank of a group rank.
 */
symm_mem_status_t symm_mem_group_to_global_rank(const symm_mem_group_t *group,
                                                int32_t group_rank,
                                                int32_t *global_rank);

/**
 * The group rank of a global rank. One that is not a member is an invalid argument.
 */
symm_mem_status_t symm_mem_group_from_global_rank(const symm_mem_group_t *group,
                                                  int32_t global_rank,
                                                  int32_t *group_rank);

/**
 * The algorithm of the group's last collective, and whether peers used this rank's buffers
 * directly. `zero_copy` may be NULL.
 */
symm_mem_status_t symm_mem_group_last_algorithm(const symm_mem_group_t *group,
                                                symm_mem_algorithm_t *algorithm,
                                                bool *zero_copy);

/**
 * A static name for an algorithm, such as "two_shot". An unknown code gives "unknown".
 */
const char *symm_mem_algorithm_string(symm_mem_algorithm_t algorithm);

/**
 * Draws an id for `symm_mem_init_options_t.unique_id`. Local.
 *
 * Any process may draw it, and hands it to all ranks. It needs no release. Unlike NCCL's, it
 * serves only the machine on which it was drawn; elsewhere, init is `SYMM_MEM_ERROR_UNSUPPORTED`.
 */
symm_mem_status_t symm_mem_get_unique_id(struct symm_mem_unique_id_t *id);

/**
 * The bytes of signal pad that new allocations get. The default is 9216.
 */
size_t symm_mem_get_signal_pad_size(void);

/**
 * Sets the pad size of later allocations in this process, up to 1 GiB. 0 restores the default.
 *
 * A pad has `bytes / (4 * group size)` channels.
 */
symm_mem_status_t symm_mem_set_signal_pad_size(size_t bytes);

/**
 * Allocates symmetric memory for a contiguous tensor of up to 64 dimensions. Local.
 *
 * The content is unspecified. The address is aligned to at least 256 bytes, and is unique even
 * for 0 elements. The current pad size is recorded for all of this allocation's pads.
 */
symm_mem_status_t symm_mem_empty(const int64_t *shape,
                                 size_t ndim,
                                 symm_mem_dtype_t dtype,
                                 struct symm_mem_device_t device,
                                 void **data);

/**
 * As `symm_mem_empty`, for the whole span of a tensor with `strides`, which count elements.
 *
 * NULL strides mean a contiguous tensor.
 */
symm_mem_status_t symm_mem_empty_strided(const int64_t *shape,
                                         const int64_t *strides,
                                         size_t ndim,
                                         symm_mem_dtype_t dtype,
                                         struct symm_mem_device_t device,
                                         const struct symm_mem_empty_options_t *options,
                                         void **data);

/**
 * Frees an allocation, given its start. Local, and does not wait. NULL is allowed.
 *
 * The memory lives on while a handle, work that symm_mem has enqueued, or a peer needs it. A
 * captured graph, or the program's own GPU work, does not keep it alive.
 */
symm_mem_status_t symm_mem_free(void *data);

/**
 * Brings an allocation to a group, and gives a new handle, to be released once.
 *
 * Collective and blocking the first time for an allocation and a group; local from then until
 * either is released. `data` may point anywhere inside the allocation. A NULL `group` means the
 * one named at allocation. Unequal buffer or pad sizes give `SYMM_MEM_ERROR_MISMATCH` on every
 * rank, and leave the group usable.
 */
symm_mem_status_t symm_mem_rendezvous(void *data,
                                      symm_mem_group_t *group,
                                      symm_mem_handle_t **handle);

/**
 * Gives a new handle to the group's workspace, which has at least `min_bytes`.
 *
 * `stream` selects the workspace on the host or the one on the GPU. Collective and blocking when
 * the workspace has to grow, which is refused during graph capture; all ranks then give the same
 * `min_bytes`. Growing does not keep the content. Earlier handles keep the old one.
 * The low-contention, pipelined and matmul collectives overwrite it, and grow it as they need.
 */
symm_mem_status_t symm_mem_get_workspace(symm_mem_group_t *group,
                                         size_t min_bytes,
                                         symm_mem_stream_t stream,
                                         symm_mem_handle_t **handle);

/**
 * Releases a handle. Pointers to peers' memory that came from it may become invalid.
 * NULL is allowed.
 */
symm_mem_status_t symm_mem_handle_release(symm_mem_handle_t *handle);

/**
 * The caller's rank in the handle's group.
 */
symm_mem_status_t symm_mem_handle_rank(const symm_mem_handle_t *handle, int32_t *rank);

/**
 * The number of ranks in the handle's group.
 */
symm_mem_status_t symm_mem_handle_size(const symm_mem_handle_t *handle, int32_t *size);

/**
 * The device on which the handle's pointers are valid.
 */
symm_mem_status_t symm_mem_handle_device(const symm_mem_handle_t *handle,
                                         struct symm_mem_device_t *device);

/**
 * How many bytes into its allocation the pointer given to `symm_mem_rendezvous` was.
 */
symm_mem_status_t symm_mem_handle_offset(const symm_mem_handle_t *handle, size_t *bytes);

/**
 * The start and size of a rank's buffer. `bytes` may be NULL.
 *
 * NCCL and NVSHMEM may have no pointer to a rank. Then this, and the like for pads and views, give
 * `SYMM_MEM_ERROR_UNSUPPORTED`, and its entries in the arrays of pointers are NULL.
 */
symm_mem_status_t symm_mem_get_buffer(const symm_mem_handle_t *handle,
                                      int32_t rank,
                                      void **data,
                                      size_t *bytes);

/**
 * The start and size of a rank's signal pad, which is zero after rendezvous. `bytes` may be NULL.
 *
 * A signal from rank s on channel c is word `c * group size + s` of the destination's pad. To put
 * one, change the word from 0 to 1 with release order; to wait, from 1 to 0 with acquire order.
 * Collectives never touch the pad.
 */
symm_mem_status_t symm_mem_get_signal_pad(const symm_mem_handle_t *handle,
                                          int32_t rank,
                                          uint32_t **pad,
                                          size_t *bytes);

/**
 * The address of a contiguous tensor that starts `offset` elements into a rank's buffer.
 *
 * A tensor that does not fit is an invalid argument.
 */
symm_mem_status_t symm_mem_get_buffer_view(const symm_mem_handle_t *handle,
                                           int32_t rank,
                                           const int64_t *shape,
                                           size_t ndim,
                                           symm_mem_dtype_t dtype,
                                           size_t offset,
                                           void **data);

/**
 * As `symm_mem_get_buffer_view`, in a rank's signal pad.
 */
symm_mem_status_t symm_mem_get_signal_pad_view(const symm_mem_handle_t *handle,
                                               int32_t rank,
                                               const int64_t *shape,
                                               size_t ndim,
                                               symm_mem_dtype_t dtype,
                                               size_t offset,
                                               void **data);

/**
 * An array with the start of each rank's buffer, in the memory of the handle's device.
 */
symm_mem_status_t symm_mem_get_buffer_ptrs_dev(const symm_mem_handle_t *handle,
                                               void *const **buffers);

/**
 * An array with the start of each rank's signal pad, in the memory of the handle's device.
 */
symm_mem_status_t symm_mem_get_signal_pad_ptrs_dev(const symm_mem_handle_t *handle,
                                                   uint32_t *const **pads);

/**
 * The multicast address of the buffer's start, or NULL on all ranks if it has none.
 *
 * It is for the `multimem` instructions of PTX only. It does not include the handle's offset.
 */
symm_mem_status_t symm_mem_get_multicast_ptr(const symm_mem_handle_t *handle, void **data);

/**
 * `SYMM_MEM_OK` if the multimem operations can use the buffer. Otherwise it is
 * `SYMM_MEM_ERROR_UNSUPPORTED` on all ranks, and `symm_mem_last_error` gives the reason.
 */
symm_mem_status_t symm_mem_handle_multimem_status(const symm_mem_handle_t *handle);

/**
 * Signals every other rank on `channel`, and waits for a signal from each. Collective.
 *
 * Unlike other collectives, it is ordered only by its stream, and is not compared among the ranks:
 * one that makes another call, or uses another channel, causes a timeout and not a mismatch.
 *
 * On the host an expired barrier takes its signals back and can be repeated, unless a peer has
 * passed it already; then the group fails. On a GPU an expired barrier fails the group.
 */
symm_mem_status_t symm_mem_barrier(symm_mem_handle_t *handle,
                                   int32_t channel,
                                   uint64_t timeout_ms,
                                   symm_mem_stream_t stream);

/**
 * Signals `dst_rank` on `channel`, and so publishes this rank's earlier writes to it.
 *
 * A channel holds one signal for each pair of ranks, so this first waits until the last one was
 * consumed. An expired wait fails the group on a GPU, but not on the host.
 */
symm_mem_status_t symm_mem_put_signal(symm_mem_handle_t *handle,
                                      int32_t dst_rank,
                                      int32_t channel,
                                      uint64_t timeout_ms,
                                      symm_mem_stream_t stream);

/**
 * Waits for a signal from `src_rank` on `channel`, and consumes it.
 *
 * An expired wait fails the group on a GPU, but not on the host.
 */
symm_mem_status_t symm_mem_wait_signal(symm_mem_handle_t *handle,
                                       int32_t src_rank,
                                       int32_t channel,
                                       uint64_t timeout_ms,
                                       symm_mem_stream_t stream);

/**
 * Sets `count` 32-bit words to `value`, starting `offset` words after `data`. Local.
 *
 * `data` is aligned to 4 bytes and points into a symmetric buffer or signal pad of any rank.
 * Words beyond its end are an invalid argument.
 */
symm_mem_status_t symm_mem_memset32(void *data,
                                    size_t offset,
                                    uint32_t value,
                                    size_t count,
                                    symm_mem_stream_t stream);

/**
 * As `symm_mem_memset32` for one word, written after the stream's earlier writes are visible.
 *
 * On a GPU it takes no SM, so it can release a kernel that occupies them all.
 */
symm_mem_status_t symm_mem_stream_write_value32(void *data,
                                                size_t offset,
                                                uint32_t value,
                                                symm_mem_stream_t stream);

/**
 * Copies `bytes` from `source` into the buffer of `dst_rank`, `offset` bytes from its start.
 *
 * That rank takes no part, and may be the caller. It can rely on the data after a later signal or
 * barrier on the same stream. `source` is any memory of the handle's device, at any alignment. It
 * is either apart from the bytes that are written, or exactly those.
 */
symm_mem_status_t symm_mem_put(symm_mem_handle_t *handle,
                               int32_t dst_rank,
                               size_t offset,
                               const void *source,
                               size_t bytes,
                               symm_mem_stream_t stream);

/**
 * Copies `bytes` to `destination` from the buffer of `src_rank`, `offset` bytes from its start.
 *
 * The rules are those of `symm_mem_put`. Wait for a signal or barrier first, to know that the data
 * is there.
 */
symm_mem_status_t symm_mem_get(symm_mem_handle_t *handle,
                               int32_t src_rank,
                               size_t offset,
                               void *destination,
                               size_t bytes,
                               symm_mem_stream_t stream);

/**
 * `symm_mem_put` and then `symm_mem_put_signal`: whoever consumes the signal sees the data.
 *
 * Only the signal waits until the channel's last one was consumed. The data is written before
 * that, also if the wait expires. On a GPU a small message takes a single kernel.
 */
symm_mem_status_t symm_mem_put_with_signal(symm_mem_handle_t *handle,
                                           int32_t dst_rank,
                                           size_t offset,
                                           const void *source,
                                           size_t bytes,
                                           int32_t channel,
                                           uint64_t timeout_ms,
                                           symm_mem_stream_t stream);

/**
 * Describes a handle on GPU memory to the program's own kernels. Local.
 *
 * The result is valid until the handle is released, which must wait until those kernels have ended.
 */
symm_mem_status_t symm_mem_handle_peers(const symm_mem_handle_t *handle,
                                        struct symm_mem_peers_t *peers);

/**
 * Completes once all ranks of the group have come to it. Collective.
 */
symm_mem_status_t symm_mem_group_barrier(symm_mem_group_t *group, symm_mem_stream_t stream);

/**
 * Reduces `count` elements over all ranks, and gives each the result. Collective.
 *
 * The buffers may be any memory of the stream's device, at any alignment, and may be the same.
 * One that has joined this group by rendezvous is used without a copy; ranks may differ in that.
 * Elements are combined in rank order, narrower floats in f32 with one rounding at the end, so the
 * bits do not depend on the rank, the size, the algorithm or the device. The exception is a sum
 * that a group on NCCL hands to that library: see `SYMM_MEM_ALGORITHM_NCCL`.
 */
symm_mem_status_t symm_mem_all_reduce(const void *input,
                                      void *output,
                                      size_t count,
                                      symm_mem_dtype_t dtype,
                                      symm_mem_reduce_op_t op,
                                      symm_mem_group_t *group,
                                      symm_mem_stream_t stream);

/**
 * An all-reduce in which every rank reduces all the data. Collective.
 *
 * `input` is symmetric, at any offset, and is brought to a rendezvous if it has not joined the
 * group yet. `output` is any other memory.
 */
symm_mem_status_t symm_mem_one_shot_all_reduce(const void *input,
                                               void *output,
                                               size_t count,
                                               symm_mem_dtype_t dtype,
                                               symm_mem_reduce_op_t op,
                                               symm_mem_group_t *group,
                                               symm_mem_stream_t stream);

/**
 * Copies `local_input`, which is any memory, to the symmetric `buffer`, and then does
 * `symm_mem_one_shot_all_reduce` from there. Collective.
 */
symm_mem_status_t symm_mem_one_shot_all_reduce_copy(void *buffer,
                                                    const void *local_input,
                                                    void *output,
                                                    size_t count,
                                                    symm_mem_dtype_t dtype,
                                                    symm_mem_reduce_op_t op,
                                                    symm_mem_group_t *group,
                                                    symm_mem_stream_t stream);

/**
 * An all-reduce in place in which every rank reduces one slice. Collective.
 *
 * `data` is symmetric, at any offset, and is brought to a rendezvous if it has not joined the
 * group yet.
 */
symm_mem_status_t symm_mem_two_shot_all_reduce(void *data,
                                               size_t count,
                                               symm_mem_dtype_t dtype,
                                               symm_mem_reduce_op_t op,
                                               symm_mem_group_t *group,
                                               symm_mem_stream_t stream);

/**
 * Gives rank r the reduction of part r of all inputs. A part has `count` elements. Collective.
 *
 * It is in place if `output` is this rank's part of `input`. Buffers and bits are as for
 * `symm_mem_all_reduce`.
 */
symm_mem_status_t symm_mem_reduce_scatter(const void *input,
                                          void *output,
                                          size_t count,
                                          symm_mem_dtype_t dtype,
                                          symm_mem_reduce_op_t op,
                                          symm_mem_group_t *group,
                                          symm_mem_stream_t stream);

/**
 * Gives every rank the `count` elements of all ranks, in rank order. Collective.
 *
 * It is in place if `input` is this rank's part of `output`.
 */
symm_mem_status_t symm_mem_all_gather(const void *input,
                                      void *output,
                                      size_t count,
                                      symm_mem_dtype_t dtype,
                                      symm_mem_group_t *group,
                                      symm_mem_stream_t stream);

/**
 * Gives every rank the input of `root`, a group rank. Collective.
 *
 * Other ranks' `input` is not read, and may be NULL.
 */
symm_mem_status_t symm_mem_broadcast(const void *input,
                                     void *output,
                                     size_t count,
                                     symm_mem_dtype_t dtype,
                                     int32_t root,
                                     symm_mem_group_t *group,
                                     symm_mem_stream_t stream);

/**
 * Gives `root`, a group rank, the reduction of all inputs. Collective.
 *
 * Other ranks' `output` is not written, and may be NULL. Buffers and bits are as for
 * `symm_mem_all_reduce`.
 */
symm_mem_status_t symm_mem_reduce(const void *input,
                                  void *output,
                                  size_t count,
                                  symm_mem_dtype_t dtype,
                                  symm_mem_reduce_op_t op,
                                  int32_t root,
                                  symm_mem_group_t *group,
                                  symm_mem_stream_t stream);

/**
 * Gives `root`, a group rank, the `count` elements of all ranks, in rank order. Collective.
 *
 * Other ranks' `output` is not written, and may be NULL. It is in place if the root's `input` is
 * its part of `output`.
 */
symm_mem_status_t symm_mem_gather(const void *input,
                                  void *output,
                                  size_t count,
                                  symm_mem_dtype_t dtype,
                                  int32_t root,
                                  symm_mem_group_t *group,
                                  symm_mem_stream_t stream);

/**
 * Gives rank r part r of the input of `root`, a group rank. A part has `count` elements.
 * Collective.
 *
 * Other ranks' `input` is not read, and may be NULL. It is in place if the root's `output` is its
 * part of `input`.
 */
symm_mem_status_t symm_mem_scatter(const void *input,
                                   void *output,
                                   size_t count,
                                   symm_mem_dtype_t dtype,
                                   int32_t root,
                                   symm_mem_group_t *group,
                                   symm_mem_stream_t stream);

/**
 * Makes part r of rank s's input part s of rank r's output. A part has `count` elements.
 * Collective.
 *
 * It is in place if `output` is `input`, and then never zero-copy.
 */
symm_mem_status_t symm_mem_all_to_all(const void *input,
                                      void *output,
                                      size_t count,
                                      symm_mem_dtype_t dtype,
                                      symm_mem_group_t *group,
                                      symm_mem_stream_t stream);

/**
 * An all-to-all in which each pair of ranks has a count of its own. Collective.
 *
 * Rank r gets `send_counts[r]` elements from `send_offsets[r]` on, and `recv_counts[r]` elements
 * of rank r arrive from `recv_offsets[r]` on. The arrays are host memory with an entry for each
 * rank, and are read before the call returns. Without offsets (NULL), the parts follow one another.
 * Sent parts may overlap; a received part overlaps nothing. If any sender and receiver differ in
 * a count, all ranks get a mismatch.
 */
symm_mem_status_t symm_mem_all_to_all_v(const void *input,
                                        const size_t *send_counts,
                                        const size_t *send_offsets,
                                        void *output,
                                        const size_t *recv_counts,
                                        const size_t *recv_offsets,
                                        symm_mem_dtype_t dtype,
                                        symm_mem_group_t *group,
                                        symm_mem_stream_t stream);

/**
 * Makes an operator that multiplies this rank's input by `factor`, and then sums. Local.
 *
 * `factor` is one element of `dtype`, or of a complex type's real type. It is read at once, unless
 * `on_gpu` is set: then it is GPU memory, which is read in stream order whenever a collective runs,
 * in each launch of a graph too. Ranks may differ in their factors and in `on_gpu`.
 *
 * The operator serves `symm_mem_all_reduce`, `symm_mem_reduce` and `symm_mem_reduce_scatter` of
 * `dtype`. The bits are those of `SYMM_MEM_SUM` on the products, each of which is taken as by
 * `SYMM_MEM_PRODUCT`, and so is rounded to `dtype`. The input itself is not scaled.
 */
symm_mem_status_t symm_mem_premul_sum_create(const void *factor,
                                             symm_mem_dtype_t dtype,
                                             bool on_gpu,
                                             symm_mem_reduce_op_t *op);

/**
 * Releases an operator from `symm_mem_premul_sum_create`. Work that has been enqueued or captured
 * does not need it, but does need a factor that is on the GPU.
 */
symm_mem_status_t symm_mem_premul_sum_release(symm_mem_reduce_op_t op);

/**
 * Sums `input` over all ranks, adds `residual`, and normalises each row. Collective.
 *
 * `weight` has `columns` elements, and the others `rows` by `columns`, contiguous and row by row.
 * All are float32, float16 or bfloat16. On a GPU this is one kernel:
 *
 *     new_residual = all_reduce(input) + residual
 *     output = new_residual / sqrt(mean of the row's new_residual^2 + epsilon) * weight
 *
 * `new_residual` has the bits of `symm_mem_all_reduce` followed by an addition in `dtype`. `output`
 * is worked out from it in f32, and rounded once. The host and a GPU add the squares in different
 * orders, so they may differ in the last place of a 16-bit type, and by several ulps in float32.
 * A row's results do not depend on the other rows, or on their number.
 *
 * Each of the two results may be the same memory as `input` or as `residual`. Ranks must agree on
 * the shape and type, and may differ in `residual`, `weight` and `epsilon`.
 */
symm_mem_status_t symm_mem_all_reduce_rms_norm(const void *input,
                                               const void *residual,
                                               const void *weight,
                                               void *new_residual,
                                               void *output,
                                               size_t rows,
                                               size_t columns,
                                               float epsilon,
                                               symm_mem_dtype_t dtype,
                                               symm_mem_group_t *group,
                                               symm_mem_stream_t stream);

/**
 * As `symm_mem_all_gather`, but a GPU moves a large message by its copy engines. Collective.
 *
 * A symmetric input is read where it lies, and any other passes through the group's workspace.
 * Ranks may differ in that and in their offsets, though a kernel then has to move the data again.
 * The call blocks until all ranks have made it if the workspace has to grow, during capture too.
 */
symm_mem_status_t symm_mem_low_contention_all_gather(const void *input,
                                                     void *output,
                                                     size_t count,
                                                     symm_mem_dtype_t dtype,
                                                     symm_mem_group_t *group,
                                                     symm_mem_stream_t stream);

/**
 * As `symm_mem_reduce_scatter`, with the same bits, but a GPU moves a large message by its copy
 * engines, into the peers' workspaces. Collective.
 *
 * The call blocks until all ranks have made it if the workspace has to grow, during capture too.
 */
symm_mem_status_t symm_mem_low_contention_reduce_scatter(const void *input,
                                                         void *output,
                                                         size_t count,
                                                         symm_mem_dtype_t dtype,
                                                         symm_mem_reduce_op_t op,
                                                         symm_mem_group_t *group,
                                                         symm_mem_stream_t stream);

/**
 * An all-gather that calls `consumer` for each rank's `count` elements. Collective.
 *
 * The calls come from this thread before the function returns: this rank's shard first, then the
 * next rank's, and so on round the group. On a GPU the later shards arrive while the work on the
 * earlier ones runs. `output` is as for `symm_mem_all_gather`, or NULL on any rank.
 * The call blocks until all ranks have made it if the workspace has to grow, during capture too.
 */
symm_mem_status_t symm_mem_pipelined_all_gather(const void *input,
                                                void *output,
                                                size_t count,
                                                symm_mem_dtype_t dtype,
                                                symm_mem_consumer_fn_t consumer,
                                                void *context,
                                                symm_mem_group_t *group,
                                                symm_mem_stream_t stream);

/**
 * A reduce-scatter whose input `producer` makes, `count` elements for each rank. Collective.
 *
 * The calls come from this thread before the function returns: the next rank's part first, and so
 * on round the group to this rank's own. On a GPU the earlier parts travel while the work on the
 * later ones runs. The bits are those of `symm_mem_reduce_scatter`.
 * The call blocks until all ranks have made it if the workspace has to grow, during capture too.
 */
symm_mem_status_t symm_mem_pipelined_reduce_scatter(void *output,
                                                    size_t count,
                                                    symm_mem_dtype_t dtype,
                                                    symm_mem_reduce_op_t op,
                                                    symm_mem_producer_fn_t producer,
                                                    void *context,
                                                    symm_mem_group_t *group,
                                                    symm_mem_stream_t stream);

/**
 * Gathers the ranks' `a`, each of `m` rows and `k` columns, and multiplies all those rows by each
 * product's B. So each C has `m` rows for each rank. Collective.
 *
 * `gathered_a` is as the output of `symm_mem_all_gather`, or NULL on any rank. The ranks must agree
 * on `m`, `k` and the type, and may differ in their products. The type is float32, float16 or
 * bfloat16, sums are kept in float32, and matrices are aligned to their elements.
 * Large shards are pipelined as by `symm_mem_pipelined_all_gather`. A GPU's GEMM is that of cuBLAS.
 * Each rank needs a thread of its own for the first product of a shape. Where ranks share a GPU it
 * always does, since the call waits on the host for all ranks, during capture too.
 */
symm_mem_status_t symm_mem_all_gather_matmul(const void *a,
                                             void *gathered_a,
                                             size_t m,
                                             size_t k,
                                             const struct symm_mem_product_t *products,
                                             size_t product_count,
                                             symm_mem_dtype_t dtype,
                                             symm_mem_group_t *group,
                                             symm_mem_stream_t stream);

/**
 * Multiplies `a`, which has `m` rows of `k` columns for each rank, by the product's B, and gives
 * rank r the sum or average of all ranks' r-th `m` rows. So C has `m` rows. Collective.
 *
 * The ranks must agree on `m`, `n`, the type and the operator, and may differ in `k`. Types and
 * alignment are as for `symm_mem_all_gather_matmul`. Each rank's product is rounded to the type,
 * and then reduced as by `symm_mem_pipelined_reduce_scatter`.
 * It blocks as `symm_mem_all_gather_matmul` does.
 */
symm_mem_status_t symm_mem_matmul_reduce_scatter(const void *a,
                                                 size_t m,
                                                 size_t k,
                                                 const struct symm_mem_product_t *product,
                                                 symm_mem_dtype_t dtype,
                                                 symm_mem_reduce_op_t op,
                                                 symm_mem_group_t *group,
                                                 symm_mem_stream_t stream);

/**
 * `SYMM_MEM_OK` if the device and the settings allow multicast, for a choice ahead of a
 * rendezvous. Otherwise it is `SYMM_MEM_ERROR_UNSUPPORTED`, with the reason. Local.
 */
symm_mem_status_t symm_mem_device_multimem_status(struct symm_mem_device_t device);

/**
 * An all-reduce in place, in which the switch adds one slice for each rank. Collective.
 *
 * `data` is symmetric, at any offset, and is brought to a rendezvous if it has not joined the group
 * yet. If it has no multicast, all ranks get `SYMM_MEM_ERROR_UNSUPPORTED` and the group stays
 * usable. The switch does sums of float32, bfloat16 and float16, in an order of its own; all ranks
 * get the same bits. Other types and operators run as in `symm_mem_all_reduce`.
 *
 * The multimem operations have not run on hardware with multicast.
 */
symm_mem_status_t symm_mem_multimem_all_reduce(void *data,
                                               size_t count,
                                               symm_mem_dtype_t dtype,
                                               symm_mem_reduce_op_t op,
                                               symm_mem_group_t *group,
                                               symm_mem_stream_t stream);

/**
 * As `symm_mem_multimem_all_reduce`, but each rank has the switch add all the data, so the ranks'
 * bits may differ. `input` is the symmetric buffer, and `output` is any other memory. Collective.
 */
symm_mem_status_t symm_mem_multimem_one_shot_all_reduce(const void *input,
                                                        void *output,
                                                        size_t count,
                                                        symm_mem_dtype_t dtype,
                                                        symm_mem_reduce_op_t op,
                                                        symm_mem_group_t *group,
                                                        symm_mem_stream_t stream);

/**
 * As `symm_mem_multimem_one_shot_all_reduce`, for `root` alone. Collective.
 *
 * The root's `output` may be its `input`. That of other ranks is not used, and may be NULL.
 */
symm_mem_status_t symm_mem_multimem_reduce(const void *input,
                                           void *output,
                                           size_t count,
                                           symm_mem_dtype_t dtype,
                                           symm_mem_reduce_op_t op,
                                           int32_t root,
                                           symm_mem_group_t *group,
                                           symm_mem_stream_t stream);

/**
 * An all-gather of `count` elements from each rank, which the switch copies to all. Collective.
 *
 * `output` is the symmetric buffer, under the rules of `symm_mem_multimem_all_reduce`. `input` is
 * any other memory, or this rank's part of `output`.
 */
symm_mem_status_t symm_mem_multimem_all_gather(const void *input,
                                               void *output,
                                               size_t count,
                                               symm_mem_dtype_t dtype,
                                               symm_mem_group_t *group,
                                               symm_mem_stream_t stream);

/**
 * Posts sends and receives, and gives a work object, to be released once.
 *
 * It waits for no peer's call. On a GPU, a pair's first transfer may wait up to 250 ms for the
 * peer's background thread.
 *
 * The whole batch is checked before any of it is posted. It starts after `stream`'s earlier work,
 * and blocks neither that stream nor other batches; each operation progresses on its own. `ops` is
 * copied, and the buffers are the library's until the work is done. Only the two ranks of a
 * transfer take part, and a lazy group stays lazy. A batch has up to 65536 operations on the host,
 * and up to 512 on a GPU.
 *
 * On the host a send matches the oldest receive with its source and tag, as in MPI. On a GPU a
 * pair's sends arrive in posting order, and each matches by tag within the receiver's oldest open
 * batch from that peer. No such tag, or another count or type, fails the group with
 * `SYMM_MEM_ERROR_MISMATCH`. After a failure, a peer that has not noticed it yet may still write
 * to a symmetric buffer.
 *
 * On a GPU, a batch that outlasts the group's timeout fails the group. Batches that are open at
 * once need a hardware queue each (`CUDA_DEVICE_MAX_CONNECTIONS`). Under graph capture, wait for
 * the work before the capture ends; and wait for open work with a peer before launching a graph
 * that talks to that peer.
 */
symm_mem_status_t symm_mem_batch_isend_irecv(const struct symm_mem_p2p_op_t *ops,
                                             size_t count,
                                             symm_mem_group_t *group,
                                             symm_mem_stream_t stream,
                                             symm_mem_work_t **work);

/**
 * As `symm_mem_batch_isend_irecv`, for one send to the group rank `peer`.
 */
symm_mem_status_t symm_mem_isend(const void *data,
                                 size_t count,
                                 symm_mem_dtype_t dtype,
                                 int32_t peer,
                                 int32_t tag,
                                 symm_mem_group_t *group,
                                 symm_mem_stream_t stream,
                                 symm_mem_work_t **work);

/**
 * As `symm_mem_batch_isend_irecv`, for one receive from the group rank `peer`.
 */
symm_mem_status_t symm_mem_irecv(void *data,
                                 size_t count,
                                 symm_mem_dtype_t dtype,
                                 int32_t peer,
                                 int32_t tag,
                                 symm_mem_group_t *group,
                                 symm_mem_stream_t stream,
                                 symm_mem_work_t **work);

/**
 * `symm_mem_isend`, and a wait on the same stream. An expired wait fails the group.
 *
 * A send may wait for its receive, so two ranks that swap buffers use a batch.
 */
symm_mem_status_t symm_mem_send(const void *data,
                                size_t count,
                                symm_mem_dtype_t dtype,
                                int32_t peer,
                                int32_t tag,
                                symm_mem_group_t *group,
                                symm_mem_stream_t stream);

/**
 * `symm_mem_irecv`, and a wait on the same stream. An expired wait fails the group.
 *
 * `source`, which may be NULL, gets the sender's group rank.
 */
symm_mem_status_t symm_mem_recv(void *data,
                                size_t count,
                                symm_mem_dtype_t dtype,
                                int32_t peer,
                                int32_t tag,
                                symm_mem_group_t *group,
                                symm_mem_stream_t stream,
                                int32_t *source);

/**
 * Waits until all operations of the work are done.
 *
 * With `SYMM_MEM_ON_HOST` the caller blocks; after a timeout the work goes on, and can be waited
 * for again. A CUDA stream is made to wait instead, and `timeout_ms` is not used. Either way, work
 * on a GPU fails the group once it has waited for the group's timeout.
 */
symm_mem_status_t symm_mem_work_wait(symm_mem_work_t *work,
                                     uint64_t timeout_ms,
                                     symm_mem_stream_t stream);

/**
 * Whether all operations of the work are done. Never waits. Returns the failure if they failed.
 */
symm_mem_status_t symm_mem_work_test(symm_mem_work_t *work, bool *done);

/**
 * The group rank at the other end of operation `index`. For `SYMM_MEM_ANY_SOURCE`, wait first.
 */
symm_mem_status_t symm_mem_work_peer(const symm_mem_work_t *work,
                                     size_t index,
                                     int32_t *group_rank);

/**
 * Releases a work object. This neither waits for unfinished work nor cancels it.
 * NULL is allowed.
 */
symm_mem_status_t symm_mem_work_release(symm_mem_work_t *work);

/**
 * Describes an operation as PyTorch does a `P2POp`, with group ranks.
 *
 * As `snprintf` does, this writes at most `capacity` bytes, the last a NUL, to `text`, and gives
 * the length of the whole description. `length` may be NULL, and so may `text` if `capacity` is 0.
 */
symm_mem_status_t symm_mem_p2p_op_describe(const struct symm_mem_p2p_op_t *op,
                                           const symm_mem_group_t *group,
                                           char *text,
                                           size_t capacity,
                                           size_t *length);

/**
 * As `symm_mem_init`, for `count` ranks of one world at once. Entry i of `options` gives
 * `worlds[i]`. Collective and blocking.
 *
 * An entry whose `world_size` is 0, and each one if `options` is NULL, is rank i of a world of
 * `count`. If the entries are the whole world, they meet without a launcher, store or callback.
 * Otherwise each rank calls its callbacks from a thread of its own, at the same time.
 */
symm_mem_status_t symm_mem_init_all(const struct symm_mem_init_options_t *options,
                                    size_t count,
                                    symm_mem_group_t **worlds);

/**
 * As `symm_mem_new_group`, for `count` ranks of one parent at once. `parents[i]` and entry i of
 * `options`, unless that is NULL, give `groups[i]`. Collective and blocking.
 */
symm_mem_status_t symm_mem_new_group_all(symm_mem_group_t *const *parents,
                                         size_t count,
                                         const int32_t *ranks,
                                         size_t rank_count,
                                         const struct symm_mem_group_options_t *options,
                                         symm_mem_group_t **groups);

/**
 * As `symm_mem_rendezvous`, for `count` ranks of one group at once. `data[i]` and `groups[i]` give
 * `handles[i]`. Collective and blocking the first time.
 */
symm_mem_status_t symm_mem_rendezvous_all(void *const *data,
                                          symm_mem_group_t *const *groups,
                                          size_t count,
                                          symm_mem_handle_t **handles);

/**
 * As `symm_mem_get_workspace`, for `count` ranks of one group at once. `groups[i]` and `streams[i]`
 * give `handles[i]`. Collective and blocking when the workspace has to grow.
 *
 * A thread that drives several ranks calls this ahead of their low-contention, pipelined and matmul
 * collectives, which would otherwise block to grow the workspace. With W ranks, and shards of N
 * bytes rounded up to 256, an all-gather needs at most W * N and a reduce-scatter (2 * W - 1) * N.
 */
symm_mem_status_t symm_mem_get_workspace_all(symm_mem_group_t *const *groups,
                                             size_t count,
                                             size_t min_bytes,
                                             const symm_mem_stream_t *streams,
                                             symm_mem_handle_t **handles);

/**
 * Whether all GPU work that this rank has enqueued on the group is done, launches of graphs aside.
 * Never waits. Once it is done, this returns the group's failure, if there is one.
 *
 * Unlike `symm_mem_group_status`, it does not count the death of a rank that nothing waits for.
 */
symm_mem_status_t symm_mem_group_test(const symm_mem_group_t *group, bool *done);

/**
 * Waits until the GPU memory that was freed or released so far is back with the driver, as far as
 * no peer or handle keeps it. That takes until the work that was enqueued by then is done.
 * Local, and blocking.
 *
 * Call it before `cudaDeviceReset`, after which the process cannot use that GPU with symm_mem.
 * A `timeout_ms` of 0 means ten minutes.
 */
symm_mem_status_t symm_mem_await_releases(uint64_t timeout_ms);

/**
 * Sets the back end of later GPU allocations, and of groups that have yet to connect on a GPU,
 * unless their options name one. NONE leaves it to the variable `SYMM_MEM_BACKEND` again.
 *
 * It loads the back end's library. If that is `SYMM_MEM_ERROR_UNAVAILABLE`, nothing changes.
 */
symm_mem_status_t symm_mem_set_backend(symm_mem_backend_t backend);

/**
 * The back end from `symm_mem_set_backend`, else from the variable `SYMM_MEM_BACKEND`, else AUTO.
 */
symm_mem_status_t symm_mem_get_backend(symm_mem_backend_t *backend);

/**
 * The back end that the group runs on: CUDA, NCCL or NVSHMEM once it has used its GPU, else HOST
 * once it has connected, else NONE. Local.
 */
symm_mem_status_t symm_mem_group_backend(const symm_mem_group_t *group,
                                         symm_mem_backend_t *backend);

/**
 * A static name for a back end, such as "nccl". An unknown code gives "unknown".
 */
const char *symm_mem_backend_string(symm_mem_backend_t backend);

/**
 * The version of the loaded library, in the form of `SYMM_MEM_VERSION`.
 */
int32_t symm_mem_version(void);

/**
 * The version of the loaded library as static text, such as "0.1.0".
 */
const char *symm_mem_version_string(void);

/**
 * Sends log records up to `level`, a `SYMM_MEM_LOG_*` constant, to `callback`.
 *
 * NULL restores the default: records go to stderr, filtered by the variable `SYMM_MEM_LOG`.
 * This does not wait for calls of the earlier callback that are under way on other threads, the
 * library's among them, so keep its context valid.
 */
symm_mem_status_t symm_mem_set_log_callback(int32_t level,
                                            symm_mem_log_fn_t callback,
                                            void *context);

/**
 * Reads "cpu", "cuda" (the current GPU) or "cuda:1". Case and surrounding blanks do not matter.
 *
 * This does not check that the device exists.
 */
symm_mem_status_t symm_mem_parse_device(const char *name, struct symm_mem_device_t *device);

/**
 * The bytes in one element of `dtype`.
 */
symm_mem_status_t symm_mem_dtype_size(symm_mem_dtype_t dtype, size_t *bytes);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SYMM_MEM_H */
