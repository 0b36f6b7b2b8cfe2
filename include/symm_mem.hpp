// symm_mem for C++17, in this header alone. symm_mem.h has the rules of each call. What differs:
//
// - A member's name lacks the object's prefix and any get_. Group::check_status() stands for
//   symm_mem_group_status().
// - A failure throws symm_mem::Error.
// - Group, Buffer, Handle, Work and PremulSum can be moved, and release what they hold.
// - A buffer argument is a Span, or anything with data() and size(). It gives the type and the
//   count, and one of the wrong size is refused. Pass the same one twice to work in place.
// - Offsets count elements, and the stream defaults to the host. For GPU memory, always pass one:
//   unless that memory is symmetric, the mistake is not detected, and the CPU accesses it.
//
// For a C function that has no counterpart here, use get() and check().
#ifndef SYMM_MEM_HPP
#define SYMM_MEM_HPP

#if __cplusplus < 201703L
#error "symm_mem.hpp needs C++17; pass -std=c++17, or use symm_mem.h"
#endif

#include <chrono>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "symm_mem.h"

// CUDA's types, so that they are deduced without its headers being needed here.
// NOLINTBEGIN(bugprone-reserved-identifier)
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
// NOLINTEND(bugprone-reserved-identifier)

namespace symm_mem {

// Errors

class Error : public std::runtime_error {
 public:
  Error(symm_mem_status_t status, const std::string& message)
      : std::runtime_error(symm_mem_status_string(status) + (": " + message)), status_(status) {}

  // A SYMM_MEM_ERROR_* code.
  symm_mem_status_t status() const noexcept { return status_; }

 private:
  symm_mem_status_t status_;
};

inline void check(symm_mem_status_t status) {
  if (status != SYMM_MEM_OK) throw Error(status, symm_mem_last_error());
}

// Element types

// Bits alone, for programs that have no such types.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Float8E4M3 {
  std::uint8_t bits;
};
struct Float8E5M2 {
  std::uint8_t bits;
};

namespace detail {

template <class T, class... Candidates>
constexpr bool is_one_of = (std::is_same_v<T, Candidates> || ...);

template <class T>
constexpr symm_mem_dtype_t built_in_dtype() {
  if constexpr (is_one_of<T, bool>) {
    return SYMM_MEM_BOOL;
  } else if constexpr (is_one_of<T, std::byte>) {
    return SYMM_MEM_UINT8;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
    constexpr bool is_signed = std::is_signed_v<T>;
    return sizeof(T) == 1   ? (is_signed ? SYMM_MEM_INT8 : SYMM_MEM_UINT8)
           : sizeof(T) == 2 ? (is_signed ? SYMM_MEM_INT16 : SYMM_MEM_UINT16)
           : sizeof(T) == 4 ? (is_signed ? SYMM_MEM_INT32 : SYMM_MEM_UINT32)
                            : (is_signed ? SYMM_MEM_INT64 : SYMM_MEM_UINT64);
  } else if constexpr (is_one_of<T, float, double>) {
    return sizeof(T) == 4 ? SYMM_MEM_FLOAT32 : SYMM_MEM_FLOAT64;
  } else if constexpr (is_one_of<T, std::complex<float>, std::complex<double>>) {
    return sizeof(T) == 8 ? SYMM_MEM_COMPLEX64 : SYMM_MEM_COMPLEX128;
  } else if constexpr (is_one_of<T, Float16, __half>) {
    return SYMM_MEM_FLOAT16;
  } else if constexpr (is_one_of<T, BFloat16, __nv_bfloat16>) {
    return SYMM_MEM_BFLOAT16;
  } else if constexpr (is_one_of<T, Float8E4M3, __nv_fp8_e4m3>) {
    return SYMM_MEM_FLOAT8_E4M3;
  } else {
    static_assert(is_one_of<T, Float8E5M2, __nv_fp8_e5m2>,
                  "symm_mem has no such element type; specialise symm_mem::dtype_of for it");
    return SYMM_MEM_FLOAT8_E5M2;
  }
}

}  // namespace detail

// Specialise it for a type of your own, with an element type of the same size.
template <class T>
inline constexpr symm_mem_dtype_t dtype_of = detail::built_in_dtype<T>();

namespace detail {

template <class T, class... Known>
inline constexpr bool is_sized_like_one_of =
    ((dtype_of<T> == dtype_of<Known> && sizeof(T) == sizeof(Known)) || ...);

// Counts go to the library as they are, so another size would overrun a buffer or leave part out.
template <class T>
constexpr symm_mem_dtype_t checked_dtype() {
  static_assert(
      is_sized_like_one_of<T, bool, std::int8_t, std::uint8_t, std::int16_t, std::uint16_t,
                           std::int32_t, std::uint32_t, std::int64_t, std::uint64_t, float, double,
                           std::complex<float>, std::complex<double>, Float16, BFloat16, Float8E4M3,
                           Float8E5M2> ||
          (dtype_of<T> == SYMM_MEM_COMPLEX32 && sizeof(T) == 4),
      "symm_mem::dtype_of names an element type of another size; choose one of sizeof(T) bytes");
  return dtype_of<T>;
}

}  // namespace detail

// Spans

// Elements that follow one another, on the host or a GPU. It owns nothing.
template <class T>
class Span {
 public:
  constexpr Span() noexcept = default;
  constexpr Span(T* data, std::size_t size) noexcept : data_(data), size_(size) {}
  // Else {0, 2}, meant as two elements, would pass for a null pointer and a size.
  Span(int, std::size_t) = delete;

  template <class Range,
            class U = std::remove_pointer_t<decltype(std::data(std::declval<Range&>()))>,
            class = std::enable_if_t<std::is_same_v<U, T> || std::is_same_v<const U, T>>>
  constexpr Span(Range&& range) : Span(std::data(range), std::size(range)) {}

  constexpr T* data() const noexcept { return data_; }
  constexpr std::size_t size() const noexcept { return size_; }
  constexpr bool empty() const noexcept { return size_ == 0; }
  constexpr T* begin() const noexcept { return data_; }
  constexpr T* end() const noexcept { return data_ + size_; }
  constexpr T& operator[](std::size_t index) const { return data_[index]; }

  Span subspan(std::size_t offset, std::size_t count) const {
    if (offset > size_ || count > size_ - offset) {
      throw Error(SYMM_MEM_ERROR_INVALID_ARGUMENT,
                  std::to_string(count) + " elements from " + std::to_string(offset) +
                      " on do not fit in a span of " + std::to_string(size_));
    }
    return {data_ + offset, count};
  }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
};

template <class Range>
Span(Range&& range) -> Span<std::remove_pointer_t<decltype(std::data(range))>>;

// Values

// A cudaStream_t, or on_host.
using Stream = symm_mem_stream_t;
inline const Stream on_host = SYMM_MEM_ON_HOST;

using Device = symm_mem_device_t;
inline constexpr Device cpu = {SYMM_MEM_DEVICE_CPU, 0};
// By default, the calling thread's current one.
constexpr Device gpu(int index = -1) { return {SYMM_MEM_DEVICE_CUDA, index}; }

// Zero is the group's.
using Timeout = std::chrono::milliseconds;
inline constexpr Timeout no_timeout = Timeout::max();

enum class ReduceOp : symm_mem_reduce_op_t {
  sum = SYMM_MEM_SUM,
  product = SYMM_MEM_PRODUCT,
  max = SYMM_MEM_MAX,
  min = SYMM_MEM_MIN,
  avg = SYMM_MEM_AVG,
  band = SYMM_MEM_BAND,
  bor = SYMM_MEM_BOR,
  bxor = SYMM_MEM_BXOR,
};

// The C struct, with every field at its default.
template <class Fields>
struct Options : Fields {
  Options() : Fields() { this->struct_size = sizeof(Fields); }
};
using InitOptions = Options<symm_mem_init_options_t>;
using GroupOptions = Options<symm_mem_group_options_t>;
using EmptyOptions = Options<symm_mem_empty_options_t>;

// C = A B, where each rank's part of A has m rows of k columns, and B has k rows of n.
struct Matmul {
  std::size_t m, k, n;
  // Whether B is stored as n rows of k instead, as the weights of a linear layer are.
  bool b_transposed = false;
};

namespace detail {

template <class Range>
using Element =
    std::remove_cv_t<std::remove_pointer_t<decltype(std::data(std::declval<Range&>()))>>;

template <class First, class... Others>
constexpr symm_mem_dtype_t common_dtype() {
  static_assert((std::is_same_v<Element<First>, Element<Others>> && ...),
                "the buffers of one call must have the same element type");
  return checked_dtype<Element<First>>();
}

// A temporary that owns its elements would be gone before a transfer is done. A view shows by its
// elements, which do not become const when it does.
template <class Range>
constexpr void require_lasting() {
  using Plain = std::remove_cv_t<std::remove_reference_t<Range>>;
  constexpr bool is_view = std::is_same_v<decltype(std::data(std::declval<Plain&>())),
                                          decltype(std::data(std::declval<const Plain&>()))>;
  static_assert(std::is_lvalue_reference_v<Range> || is_view,
                "a transfer outlives the call, so its buffer cannot be a temporary container");
}

template <class Range>
void expect_size(const char* name, const Range& range, std::size_t size) {
  if (std::size(range) == size) return;
  throw Error(SYMM_MEM_ERROR_INVALID_ARGUMENT,
              std::string("`") + name + "` has " + std::to_string(std::size(range)) +
                  " elements, but this call needs " + std::to_string(size));
}

// A product that would wrap around is one that no buffer matches.
inline std::size_t times(std::size_t left, std::size_t right) {
  return right != 0 && left > SIZE_MAX / right ? SIZE_MAX : left * right;
}

inline std::uint64_t in_ms(Timeout timeout) {
  if (timeout.count() < 0) {
    throw Error(SYMM_MEM_ERROR_INVALID_ARGUMENT,
                "the timeout is negative; for none, use no_timeout");
  }
  return timeout == no_timeout ? SYMM_MEM_NO_TIMEOUT : static_cast<std::uint64_t>(timeout.count());
}

inline symm_mem_reduce_op_t code(ReduceOp op) { return static_cast<symm_mem_reduce_op_t>(op); }

// Calls a function whose last argument is its result.
template <class Result, class Function, class... Arguments>
Result ask(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

// A release fails only for what is gone already, as in a forked child.
struct Release {
  void operator()(symm_mem_group_t* group) const noexcept { symm_mem_group_release(group); }
  void operator()(symm_mem_handle_t* handle) const noexcept { symm_mem_handle_release(handle); }
  void operator()(void* allocation) const noexcept { symm_mem_free(allocation); }
};

// Carries an exception around the library, through which none may pass.
template <class T, class Function>
struct ShardCallback {
  Function& function;
  std::size_t count;
  std::exception_ptr exception;

  using Address = std::conditional_t<std::is_const_v<T>, const void*, void*>;
  static symm_mem_status_t call(void* context, std::int32_t rank, Address shard, Stream stream) {
    auto& self = *static_cast<ShardCallback*>(context);
    try {
      self.function(rank, Span<T>(static_cast<T*>(shard), self.count), stream);
      return SYMM_MEM_OK;
    } catch (...) {
      self.exception = std::current_exception();
      return SYMM_MEM_ERROR_ABORTED;
    }
  }

  void finish(symm_mem_status_t status) const {
    if (exception) std::rethrow_exception(exception);
    check(status);
  }
};

}  // namespace detail

// Symmetric memory

// An allocation. Its content starts out unspecified.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::size_t count, Device device = cpu, const EmptyOptions& options = {})
      : size_(count) {
    const std::int64_t shape[] = {static_cast<std::int64_t>(count)};
    data_.reset(detail::ask<void*>(symm_mem_empty_strided, shape, nullptr, 1u,
                                   detail::checked_dtype<T>(), device, &options));
  }

  T* data() noexcept { return static_cast<T*>(data_.get()); }
  const T* data() const noexcept { return static_cast<const T*>(data_.get()); }
  std::size_t size() const noexcept { return data_ ? size_ : 0; }
  T* begin() noexcept { return data(); }
  T* end() noexcept { return data() + size(); }
  const T* begin() const noexcept { return data(); }
  const T* end() const noexcept { return data() + size(); }
  T& operator[](std::size_t index) { return data()[index]; }
  const T& operator[](std::size_t index) const { return data()[index]; }

 private:
  std::unique_ptr<void, detail::Release> data_;
  std::size_t size_ = 0;
};

// All ranks' buffers and signal pads, from Group::rendezvous.
template <class T>
class Handle {
 public:
  Handle() = default;
  // Takes over the release.
  explicit Handle(symm_mem_handle_t* handle) noexcept : handle_(handle) {}

  symm_mem_handle_t* get() const noexcept { return handle_.get(); }
  explicit operator bool() const noexcept { return get() != nullptr; }

  int rank() const { return detail::ask<std::int32_t>(symm_mem_handle_rank, get()); }
  int size() const { return detail::ask<std::int32_t>(symm_mem_handle_size, get()); }
  Device device() const { return detail::ask<Device>(symm_mem_handle_device, get()); }
  // The argument for kernels that use symm_mem_device.cuh.
  symm_mem_peers_t peers() const {
    return detail::ask<symm_mem_peers_t>(symm_mem_handle_peers, get());
  }

  Span<T> buffer(int rank) const {
    void* data = nullptr;
    const auto bytes = detail::ask<std::size_t>(symm_mem_get_buffer, get(), rank, &data);
    return {static_cast<T*>(data), bytes / sizeof(T)};
  }

  Span<std::uint32_t> signal_pad(int rank) const {
    std::uint32_t* pad = nullptr;
    const auto bytes = detail::ask<std::size_t>(symm_mem_get_signal_pad, get(), rank, &pad);
    return {pad, bytes / sizeof *pad};
  }

  void barrier(int channel = 0, Timeout timeout = {}, Stream stream = on_host) const {
    check(symm_mem_barrier(get(), channel, detail::in_ms(timeout), stream));
  }

  void put_signal(int dst_rank, int channel = 0, Timeout timeout = {},
                  Stream stream = on_host) const {
    check(symm_mem_put_signal(get(), dst_rank, channel, detail::in_ms(timeout), stream));
  }

  void wait_signal(int src_rank, int channel = 0, Timeout timeout = {},
                   Stream stream = on_host) const {
    check(symm_mem_wait_signal(get(), src_rank, channel, detail::in_ms(timeout), stream));
  }

  void put(int dst_rank, std::size_t offset, Span<const T> source, Stream stream = on_host) const {
    check(
        symm_mem_put(get(), dst_rank, bytes(offset), source.data(), bytes(source.size()), stream));
  }

  void get(int src_rank, std::size_t offset, Span<T> destination, Stream stream = on_host) const {
    check(symm_mem_get(get(), src_rank, bytes(offset), destination.data(),
                       bytes(destination.size()), stream));
  }

  void put_with_signal(int dst_rank, std::size_t offset, Span<const T> source, int channel = 0,
                       Timeout timeout = {}, Stream stream = on_host) const {
    check(symm_mem_put_with_signal(get(), dst_rank, bytes(offset), source.data(),
                                   bytes(source.size()), channel, detail::in_ms(timeout), stream));
  }

 private:
  static std::size_t bytes(std::size_t count) { return detail::times(count, sizeof(T)); }

  std::unique_ptr<symm_mem_handle_t, detail::Release> handle_;
};

// Pre-multiplied sums

// Pass it in place of a ReduceOp.
class PremulSum {
 public:
  // `T` is the data's type.
  template <class T>
  explicit PremulSum(T factor) : PremulSum(&factor, detail::checked_dtype<T>(), false) {
    static_assert(!detail::is_one_of<T, std::complex<float>, std::complex<double>>,
                  "a factor is real; for complex data, pass it with the data's dtype");
  }
  PremulSum(const void* factor, symm_mem_dtype_t dtype, bool on_gpu)
      : op_(detail::ask<symm_mem_reduce_op_t>(symm_mem_premul_sum_create, factor, dtype, on_gpu)) {}
  PremulSum(PremulSum&& other) noexcept : op_(std::exchange(other.op_, kNone)) {}
  PremulSum& operator=(PremulSum other) noexcept {
    std::swap(op_, other.op_);
    return *this;
  }
  ~PremulSum() {
    if (op_ != kNone) symm_mem_premul_sum_release(op_);
  }

  operator ReduceOp() const noexcept { return static_cast<ReduceOp>(op_); }

 private:
  static constexpr symm_mem_reduce_op_t kNone = -1;
  symm_mem_reduce_op_t op_;
};

// Point to point

// One entry of a batch. Its peer is a group rank.
using P2pOp = symm_mem_p2p_op_t;

template <class Input>
P2pOp isend_op(Input&& data, int peer, int tag = 0) {
  detail::require_lasting<Input>();
  void* address = const_cast<detail::Element<Input>*>(std::data(data));
  const symm_mem_dtype_t dtype = detail::common_dtype<Input>();
  return {SYMM_MEM_ISEND, peer, SYMM_MEM_GROUP_RANK, tag, address, std::size(data), dtype, 0};
}

template <class Output>
P2pOp irecv_op(Output&& data, int peer, int tag = 0) {
  static_assert(!std::is_const_v<std::remove_pointer_t<decltype(std::data(data))>>,
                "a receive writes to its buffer, which cannot be const");
  P2pOp op = isend_op(std::forward<Output>(data), peer, tag);
  op.kind = SYMM_MEM_IRECV;
  return op;
}

// A posted batch. Its buffers may be about to go with it, so the destructor waits for unfinished
// work on the host. If that wait expires, or an exception is under way, it aborts the group.
// Once the Group is gone it can only wait, until the timeout fails the group. Work on a GPU goes
// on, as in C.
class [[nodiscard]] Work {
 public:
  Work() = default;
  Work(Work&& other) noexcept { swap(other); }
  Work& operator=(Work other) noexcept {
    swap(other);
    return *this;
  }
  ~Work() {
    if (!work_) return;
    if (host_group_) settle();
    symm_mem_work_release(work_);
  }

  symm_mem_work_t* get() const noexcept { return work_; }

  void wait(Timeout timeout = {}, Stream stream = on_host) const {
    check(symm_mem_work_wait(work_, detail::in_ms(timeout), stream));
  }
  bool test() const { return detail::ask<bool>(symm_mem_work_test, work_); }
  int peer(std::size_t index = 0) const {
    return detail::ask<std::int32_t>(symm_mem_work_peer, work_, index);
  }

 private:
  friend class Group;
  Work(symm_mem_work_t* work, symm_mem_group_t* host_group) noexcept
      : work_(work), host_group_(host_group), exceptions_(std::uncaught_exceptions()) {}

  void swap(Work& other) noexcept {
    std::swap(work_, other.work_);
    std::swap(host_group_, other.host_group_);
    std::swap(exceptions_, other.exceptions_);
  }

  void settle() const noexcept {
    bool done = false;
    if (symm_mem_work_test(work_, &done) != SYMM_MEM_OK || done) return;
    const bool is_unwinding = std::uncaught_exceptions() > exceptions_;
    if (is_unwinding || symm_mem_work_wait(work_, 0, on_host) == SYMM_MEM_ERROR_TIMEOUT) {
      symm_mem_group_abort(host_group_);
      symm_mem_work_wait(work_, 0, on_host);
    }
  }

  symm_mem_work_t* work_ = nullptr;
  // Null for work on a GPU.
  symm_mem_group_t* host_group_ = nullptr;
  int exceptions_ = 0;
};

// Groups

class Group {
 public:
  // No group, as a rank gets that is not a member.
  Group() = default;
  // Takes over the release.
  explicit Group(symm_mem_group_t* group) noexcept : group_(group) {}

  symm_mem_group_t* get() const noexcept { return group_.get(); }
  explicit operator bool() const noexcept { return get() != nullptr; }

  int rank() const { return detail::ask<std::int32_t>(symm_mem_group_rank, get()); }
  int size() const { return detail::ask<std::int32_t>(symm_mem_group_size, get()); }
  std::string name() const { return detail::ask<const char*>(symm_mem_group_name, get()); }
  bool is_initialized() const { return detail::ask<bool>(symm_mem_group_is_initialized, get()); }
  int to_global_rank(int group_rank) const {
    return detail::ask<std::int32_t>(symm_mem_group_to_global_rank, get(), group_rank);
  }
  int from_global_rank(int global_rank) const {
    return detail::ask<std::int32_t>(symm_mem_group_from_global_rank, get(), global_rank);
  }

  // Throws the group's failure, if it has one. Call it after synchronising a stream.
  void check_status() const { check(symm_mem_group_status(get())); }
  void set_timeout(Timeout timeout) const {
    check(symm_mem_group_set_timeout(get(), detail::in_ms(timeout)));
  }
  void abort() const { check(symm_mem_group_abort(get())); }

  Group new_group(const std::vector<std::int32_t>& ranks, const GroupOptions& options = {}) const {
    return Group(detail::ask<symm_mem_group_t*>(symm_mem_new_group, get(), ranks.data(),
                                                ranks.size(), &options));
  }

  Group split(int color, int key = 0, const GroupOptions& options = {}) const {
    return Group(detail::ask<symm_mem_group_t*>(symm_mem_group_split, get(), color, key, &options));
  }

  template <class T>
  Handle<T> rendezvous(Buffer<T>& buffer) const {
    // To the C function, NULL would mean the group that was named at allocation.
    if (!*this) check_status();
    return Handle<T>(detail::ask<symm_mem_handle_t*>(symm_mem_rendezvous, buffer.data(), get()));
  }

  Handle<std::byte> workspace(std::size_t min_bytes, Stream stream = on_host) const {
    return Handle<std::byte>(
        detail::ask<symm_mem_handle_t*>(symm_mem_get_workspace, get(), min_bytes, stream));
  }

  // Collectives. A buffer that only the root uses may have any size on the other ranks.

  void barrier(Stream stream = on_host) const { check(symm_mem_group_barrier(get(), stream)); }
  // Only a handle's barrier has channels, and a 0 would pass for CUDA's default stream.
  void barrier(int channel) const = delete;

  template <class Input, class Output>
  void all_reduce(const Input& input, Output&& output, ReduceOp op = ReduceOp::sum,
                  Stream stream = on_host) const {
    check(run(symm_mem_all_reduce, input, 1, output, 1, stream, detail::code(op)));
  }

  template <class Input, class Output>
  void reduce_scatter(const Input& input, Output&& output, ReduceOp op = ReduceOp::sum,
                      Stream stream = on_host) const {
    check(run(symm_mem_reduce_scatter, input, ranks(), output, 1, stream, detail::code(op)));
  }

  template <class Input, class Output>
  void all_gather(const Input& input, Output&& output, Stream stream = on_host) const {
    check(run(symm_mem_all_gather, input, 1, output, ranks(), stream));
  }

  template <class Input, class Output>
  void all_to_all(const Input& input, Output&& output, Stream stream = on_host) const {
    check(run(symm_mem_all_to_all, input, ranks(), output, ranks(), stream));
  }

  template <class Input, class Output>
  void broadcast(const Input& input, Output&& output, int root, Stream stream = on_host) const {
    check(run(symm_mem_broadcast, input, on(root, 1), output, 1, stream, root));
  }

  template <class Input, class Output>
  void reduce(const Input& input, Output&& output, ReduceOp op, int root,
              Stream stream = on_host) const {
    check(run(symm_mem_reduce, input, 1, output, on(root, 1), stream, detail::code(op), root));
  }

  template <class Input, class Output>
  void gather(const Input& input, Output&& output, int root, Stream stream = on_host) const {
    check(run(symm_mem_gather, input, 1, output, on(root, ranks()), stream, root));
  }

  template <class Input, class Output>
  void scatter(const Input& input, Output&& output, int root, Stream stream = on_host) const {
    check(run(symm_mem_scatter, input, on(root, ranks()), output, 1, stream, root));
  }

  // The parts follow one another, and fill both buffers.
  template <class Input, class Output>
  void all_to_all_v(const Input& input, Span<const std::size_t> send_counts, Output&& output,
                    Span<const std::size_t> recv_counts, Stream stream = on_host) const {
    detail::expect_size("input", input, total("send_counts", send_counts));
    detail::expect_size("output", output, total("recv_counts", recv_counts));
    check(symm_mem_all_to_all_v(std::data(input), send_counts.data(), nullptr, std::data(output),
                                recv_counts.data(), nullptr, detail::common_dtype<Input, Output>(),
                                get(), stream));
  }

  // A row has as many elements as `weight`.
  template <class Input, class Residual, class Weight, class NewResidual, class Output>
  void all_reduce_rms_norm(const Input& input, const Residual& residual, const Weight& weight,
                           NewResidual&& new_residual, Output&& output, float epsilon,
                           Stream stream = on_host) const {
    const std::size_t columns = std::size(weight), rows = columns ? std::size(input) / columns : 0;
    detail::expect_size("input", input, rows * columns);
    detail::expect_size("residual", residual, rows * columns);
    detail::expect_size("new_residual", new_residual, rows * columns);
    detail::expect_size("output", output, rows * columns);
    check(symm_mem_all_reduce_rms_norm(
        std::data(input), std::data(residual), std::data(weight), std::data(new_residual),
        std::data(output), rows, columns, epsilon,
        detail::common_dtype<Input, Residual, Weight, NewResidual, Output>(), get(), stream));
  }

  // Calls `consumer(int source, Span<const T> shard, Stream)`. `output` may be empty. An exception
  // from the consumer fails the group, and is thrown on.
  template <class Input, class Output, class Consumer>
  void pipelined_all_gather(const Input& input, Output&& output, Consumer&& consumer,
                            Stream stream = on_host) const {
    using Callback = detail::ShardCallback<const detail::Element<Input>, Consumer>;
    Callback callback{consumer, std::size(input), nullptr};
    callback.finish(run(symm_mem_pipelined_all_gather, input, 1, output,
                        std::size(output) ? ranks() : 0, stream, &Callback::call, &callback));
  }

  // Likewise calls `producer(int destination, Span<T> shard, Stream)`.
  template <class Output, class Producer>
  void pipelined_reduce_scatter(Output&& output, ReduceOp op, Producer&& producer,
                                Stream stream = on_host) const {
    using Callback = detail::ShardCallback<detail::Element<Output>, Producer>;
    Callback callback{producer, std::size(output), nullptr};
    callback.finish(symm_mem_pipelined_reduce_scatter(
        std::data(output), std::size(output), detail::common_dtype<Output>(), detail::code(op),
        &Callback::call, &callback, get(), stream));
  }

  // `a` is this rank's part, and `c` has the rows of all ranks.
  template <class A, class B, class C>
  void all_gather_matmul(const A& a, const B& b, C&& c, Matmul shape,
                         Stream stream = on_host) const {
    const symm_mem_product_t product = product_of(a, 1, b, c, ranks(), shape);
    check(symm_mem_all_gather_matmul(std::data(a), nullptr, shape.m, shape.k, &product, 1,
                                     detail::common_dtype<A, B, C>(), get(), stream));
  }

  // `a` has the rows of all ranks, and `c` is this rank's part.
  template <class A, class B, class C>
  void matmul_reduce_scatter(const A& a, const B& b, C&& c, Matmul shape,
                             ReduceOp op = ReduceOp::sum, Stream stream = on_host) const {
    const symm_mem_product_t product = product_of(a, ranks(), b, c, 1, shape);
    check(symm_mem_matmul_reduce_scatter(std::data(a), shape.m, shape.k, &product,
                                         detail::common_dtype<A, B, C>(), detail::code(op), get(),
                                         stream));
  }

  // Point to point

  template <class Input>
  void send(const Input& data, int peer, int tag = 0, Stream stream = on_host) const {
    check(symm_mem_send(std::data(data), std::size(data), detail::common_dtype<Input>(), peer, tag,
                        get(), stream));
  }

  // Gives the sender's rank.
  template <class Output>
  int recv(Output&& data, int peer, int tag = 0, Stream stream = on_host) const {
    return detail::ask<std::int32_t>(symm_mem_recv, std::data(data), std::size(data),
                                     detail::common_dtype<Output>(), peer, tag, get(), stream);
  }

  template <class Input>
  Work isend(Input&& data, int peer, int tag = 0, Stream stream = on_host) const {
    return batch_isend_irecv({isend_op(std::forward<Input>(data), peer, tag)}, stream);
  }

  template <class Output>
  Work irecv(Output&& data, int peer, int tag = 0, Stream stream = on_host) const {
    return batch_isend_irecv({irecv_op(std::forward<Output>(data), peer, tag)}, stream);
  }

  Work batch_isend_irecv(Span<const P2pOp> ops, Stream stream = on_host) const {
    return {detail::ask<symm_mem_work_t*>(symm_mem_batch_isend_irecv, ops.data(), ops.size(), get(),
                                          stream),
            stream == on_host ? get() : nullptr};
  }

  Work batch_isend_irecv(std::initializer_list<P2pOp> ops, Stream stream = on_host) const {
    return batch_isend_irecv(Span<const P2pOp>(ops.begin(), ops.size()), stream);
  }

 private:
  std::size_t ranks() const { return static_cast<std::size_t>(size()); }
  std::size_t on(int root, std::size_t parts) const { return rank() == root ? parts : 0; }

  // Each buffer holds so many parts of one size. One of 0 parts is not used on this rank.
  template <class Function, class Input, class Output, class... Others>
  symm_mem_status_t run(Function function, const Input& input, std::size_t input_parts,
                        Output& output, std::size_t output_parts, Stream stream,
                        Others... others) const {
    const std::size_t count =
        input_parts == 1 || output_parts == 0 ? std::size(input) : std::size(output) / output_parts;
    if (output_parts) detail::expect_size("output", output, detail::times(count, output_parts));
    if (input_parts) detail::expect_size("input", input, detail::times(count, input_parts));
    return function(input_parts ? std::data(input) : nullptr,
                    output_parts ? std::data(output) : nullptr, count,
                    detail::common_dtype<Input, Output>(), others..., get(), stream);
  }

  std::size_t total(const char* name, Span<const std::size_t> counts) const {
    detail::expect_size(name, counts, ranks());
    std::size_t sum = 0;
    for (const std::size_t count : counts) sum = count > SIZE_MAX - sum ? SIZE_MAX : sum + count;
    return sum;
  }

  template <class A, class B, class C>
  static symm_mem_product_t product_of(const A& a, std::size_t a_parts, const B& b, C& c,
                                       std::size_t c_parts, Matmul shape) {
    using detail::times;
    detail::expect_size("a", a, times(times(a_parts, shape.m), shape.k));
    detail::expect_size("b", b, times(shape.k, shape.n));
    detail::expect_size("c", c, times(times(c_parts, shape.m), shape.n));
    Options<symm_mem_product_t> product;
    product.b = std::data(b);
    product.c = std::data(c);
    product.n = shape.n;
    product.b_transposed = shape.b_transposed;
    return product;
  }

  std::unique_ptr<symm_mem_group_t, detail::Release> group_;
};

// Joins a world.
inline Group init(const InitOptions& options = {}) {
  return Group(detail::ask<symm_mem_group_t*>(symm_mem_init, &options));
}

}  // namespace symm_mem

#endif  // SYMM_MEM_HPP
