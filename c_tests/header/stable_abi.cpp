// Programs that are already compiled depend on these values, layouts and signatures.
#include <symm_mem.h>

#include <cstddef>
#include <initializer_list>
#include <type_traits>

#define SAME_TYPE(actual, ...) static_assert(std::is_same_v<actual, __VA_ARGS__>)
#define FIELD(owner, name, offset, ...)           \
  static_assert(offsetof(owner, name) == offset); \
  SAME_TYPE(decltype(owner::name), __VA_ARGS__)
#define TAKES(function, ...) SAME_TYPE(decltype(function), int32_t(__VA_ARGS__))

namespace {

constexpr bool count_from_zero(std::initializer_list<int> constants) {
  int expected = 0;
  for (int constant : constants) {
    if (constant != expected++) return false;
  }
  return true;
}

static_assert(
    count_from_zero({SYMM_MEM_OK, SYMM_MEM_ERROR_INVALID_ARGUMENT, SYMM_MEM_ERROR_NOT_SYMMETRIC,
                     SYMM_MEM_ERROR_MISMATCH, SYMM_MEM_ERROR_TIMEOUT, SYMM_MEM_ERROR_PEER_LOST,
                     SYMM_MEM_ERROR_ABORTED, SYMM_MEM_ERROR_UNSUPPORTED, SYMM_MEM_ERROR_UNAVAILABLE,
                     SYMM_MEM_ERROR_OUT_OF_MEMORY, SYMM_MEM_ERROR_SYSTEM, SYMM_MEM_ERROR_BACKEND,
                     SYMM_MEM_ERROR_INTERNAL}));
static_assert(count_from_zero({SYMM_MEM_INT8, SYMM_MEM_UINT8, SYMM_MEM_INT32, SYMM_MEM_UINT32,
                               SYMM_MEM_INT64, SYMM_MEM_UINT64, SYMM_MEM_FLOAT16, SYMM_MEM_FLOAT32,
                               SYMM_MEM_FLOAT64, SYMM_MEM_BFLOAT16, SYMM_MEM_FLOAT8_E4M3,
                               SYMM_MEM_FLOAT8_E5M2, SYMM_MEM_BOOL, SYMM_MEM_INT16, SYMM_MEM_UINT16,
                               SYMM_MEM_COMPLEX32, SYMM_MEM_COMPLEX64, SYMM_MEM_COMPLEX128}));
static_assert(count_from_zero({SYMM_MEM_SUM, SYMM_MEM_PRODUCT, SYMM_MEM_MAX, SYMM_MEM_MIN,
                               SYMM_MEM_AVG, SYMM_MEM_BAND, SYMM_MEM_BOR, SYMM_MEM_BXOR}));
static_assert(count_from_zero({SYMM_MEM_DEVICE_NONE, SYMM_MEM_DEVICE_CPU, SYMM_MEM_DEVICE_CUDA}));
static_assert(SYMM_MEM_NO_TIMEOUT == UINT64_MAX);
static_assert(SYMM_MEM_ISEND == 1 && SYMM_MEM_IRECV == 2);
static_assert(SYMM_MEM_GROUP_RANK == 1 && SYMM_MEM_GLOBAL_RANK == 2);

SAME_TYPE(symm_mem_status_t, int32_t);
SAME_TYPE(symm_mem_dtype_t, int32_t);
SAME_TYPE(symm_mem_reduce_op_t, int32_t);
SAME_TYPE(symm_mem_stream_t, void*);
SAME_TYPE(decltype(SYMM_MEM_ON_HOST), void*);
SAME_TYPE(symm_mem_group_t, struct symm_mem_group);
SAME_TYPE(symm_mem_handle_t, struct symm_mem_handle);
SAME_TYPE(symm_mem_work_t, struct symm_mem_work);

static_assert(sizeof(symm_mem_device_t) == 8);
FIELD(symm_mem_device_t, kind, 0, int32_t);
FIELD(symm_mem_device_t, index, 4, int32_t);

FIELD(symm_mem_init_options_t, struct_size, 0, size_t);
FIELD(symm_mem_init_options_t, rank, 8, int32_t);
FIELD(symm_mem_init_options_t, world_size, 12, int32_t);
FIELD(symm_mem_init_options_t, init_method, 16, const char*);
FIELD(symm_mem_init_options_t, device_id, 24, symm_mem_device_t);
FIELD(symm_mem_init_options_t, timeout_ms, 32, uint64_t);

FIELD(symm_mem_group_options_t, struct_size, 0, size_t);
FIELD(symm_mem_group_options_t, device_id, 8, symm_mem_device_t);
FIELD(symm_mem_group_options_t, timeout_ms, 16, uint64_t);
FIELD(symm_mem_group_options_t, members_only, 24, bool);
FIELD(symm_mem_group_options_t, reserved, 25, uint8_t[7]);

// Programs pass arrays of these, so the size is fixed too.
static_assert(sizeof(symm_mem_p2p_op_t) == 40);
FIELD(symm_mem_p2p_op_t, kind, 0, int32_t);
FIELD(symm_mem_p2p_op_t, peer, 4, int32_t);
FIELD(symm_mem_p2p_op_t, peer_kind, 8, int32_t);
FIELD(symm_mem_p2p_op_t, tag, 12, int32_t);
FIELD(symm_mem_p2p_op_t, data, 16, void*);
FIELD(symm_mem_p2p_op_t, count, 24, size_t);
FIELD(symm_mem_p2p_op_t, dtype, 32, int32_t);
FIELD(symm_mem_p2p_op_t, flags, 36, uint32_t);

// Kernels take this by value. device.cu checks its fields.
static_assert(sizeof(symm_mem_peers_t) == 96);

// No padding: an older program would leave it unset where a newer library expects a field.
static_assert(std::has_unique_object_representations_v<symm_mem_init_options_t>);
static_assert(std::has_unique_object_representations_v<symm_mem_group_options_t>);

using Group = symm_mem_group_t;
using Handle = symm_mem_handle_t;
using Work = symm_mem_work_t;
using Stream = void*;

SAME_TYPE(decltype(symm_mem_last_error), const char*());
TAKES(symm_mem_init, const symm_mem_init_options_t*, Group**);
TAKES(symm_mem_new_group, Group*, const int32_t*, size_t, const symm_mem_group_options_t*, Group**);
TAKES(symm_mem_group_rank, const Group*, int32_t*);
TAKES(symm_mem_group_size, const Group*, int32_t*);
TAKES(symm_mem_group_is_initialized, const Group*, bool*);
TAKES(symm_mem_group_status, const Group*);
TAKES(symm_mem_group_barrier, Group*, Stream);
TAKES(symm_mem_group_abort, Group*);
TAKES(symm_mem_group_release, Group*);

SAME_TYPE(decltype(symm_mem_get_signal_pad_size), size_t());
TAKES(symm_mem_set_signal_pad_size, size_t);
TAKES(symm_mem_empty, const int64_t*, size_t, int32_t, symm_mem_device_t, void**);
TAKES(symm_mem_free, void*);
TAKES(symm_mem_rendezvous, void*, Group*, Handle**);
TAKES(symm_mem_handle_release, Handle*);
TAKES(symm_mem_get_buffer, const Handle*, int32_t, void**, size_t*);
TAKES(symm_mem_get_signal_pad, const Handle*, int32_t, uint32_t**, size_t*);
TAKES(symm_mem_barrier, Handle*, int32_t, uint64_t, Stream);
TAKES(symm_mem_put_signal, Handle*, int32_t, int32_t, uint64_t, Stream);
TAKES(symm_mem_wait_signal, Handle*, int32_t, int32_t, uint64_t, Stream);
TAKES(symm_mem_put, Handle*, int32_t, size_t, const void*, size_t, Stream);
TAKES(symm_mem_get, Handle*, int32_t, size_t, void*, size_t, Stream);
TAKES(symm_mem_put_with_signal, Handle*, int32_t, size_t, const void*, size_t, int32_t, uint64_t,
      Stream);
TAKES(symm_mem_handle_peers, const Handle*, symm_mem_peers_t*);

TAKES(symm_mem_premul_sum_create, const void*, int32_t, bool, int32_t*);
TAKES(symm_mem_premul_sum_release, int32_t);
TAKES(symm_mem_all_reduce, const void*, void*, size_t, int32_t, int32_t, Group*, Stream);
TAKES(symm_mem_reduce_scatter, const void*, void*, size_t, int32_t, int32_t, Group*, Stream);
TAKES(symm_mem_all_gather, const void*, void*, size_t, int32_t, Group*, Stream);
TAKES(symm_mem_broadcast, const void*, void*, size_t, int32_t, int32_t, Group*, Stream);

TAKES(symm_mem_batch_isend_irecv, const symm_mem_p2p_op_t*, size_t, Group*, Stream, Work**);
TAKES(symm_mem_work_wait, Work*, uint64_t, Stream);
TAKES(symm_mem_work_release, Work*);

}  // namespace

// The baseline leaves this out, since it may grow.
static_assert(SYMM_MEM_MAX_RANKS >= 256);
