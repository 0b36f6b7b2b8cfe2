// Each call must fail to compile, with the message that CMakeLists.txt looks for.

#include <array>
#include <symm_mem.hpp>

struct Point {
  float x, y, z;
};
template <>
inline constexpr symm_mem_dtype_t symm_mem::dtype_of<Point> = SYMM_MEM_FLOAT32;

void misuse(const symm_mem::Group& group, std::vector<float>& floats, const int (&constant)[1],
            std::vector<std::string>& strings) {
  group.all_reduce(constant, floats);
  group.send(strings, 0);
  group.isend(std::array{1}, 0).wait();
  group.irecv(constant, 0).wait();
  group.barrier(0);
  const symm_mem::Buffer<Point> points(1);
}
