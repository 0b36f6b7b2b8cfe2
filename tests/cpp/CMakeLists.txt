# The tests of symm_mem.hpp. scripts/test-packages runs them on an installed package.
cmake_minimum_required(VERSION 3.20)
project(symm_mem_cpp_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
# A system header's warnings would be hidden.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
find_package(symm_mem REQUIRED)
enable_testing()

add_executable(api api.cpp)
target_link_libraries(api PRIVATE symm_mem::symm_mem)
target_compile_options(api PRIVATE -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)
add_test(NAME api COMMAND symm_mem::command run -n 3 $<TARGET_FILE:api>)

add_library(misuse OBJECT EXCLUDE_FROM_ALL misuse.cpp)
target_link_libraries(misuse PRIVATE symm_mem::symm_mem)
add_test(NAME misuse COMMAND sh -c [[
  "$0" --build . --target misuse >misuse.log 2>&1
  for message; do grep -q "static.assert.*$message" misuse.log || { cat misuse.log; exit 1; }; done
  grep -q "error: .*deleted.*barrier" misuse.log || { cat misuse.log; exit 1; }
]] "${CMAKE_COMMAND}" "same element type" "no such element type" "temporary container"
   "cannot be const" "of another size")
