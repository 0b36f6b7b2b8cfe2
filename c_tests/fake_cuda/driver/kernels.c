// NVRTC, modules and launches. A program's code is its source, and a kernel is its name.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fake_cuda/driver/driver.h"

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return SUCCESS;
}

int nvrtcCreateProgram(char** program, const char* source) {
  *program = strdup(source);
  return SUCCESS;
}

REPLACEABLE int nvrtcCompileProgram(void) {
  fake.compilations++;
  return SUCCESS;
}

int nvrtcDestroyProgram(char** program) {
  free(*program);
  return SUCCESS;
}

// The library's sizes start out as 0.
int nvrtcGetProgramLogSize(void) { return SUCCESS; }
int nvrtcGetProgramLog(void) { return SUCCESS; }

int nvrtcGetCUBINSize(const char* program, size_t* bytes) {
  *bytes = strlen(program) + 1;
  return SUCCESS;
}

int nvrtcGetCUBIN(const char* program, char* code) {
  memcpy(code, program, strlen(program) + 1);
  return SUCCESS;
}

int cuModuleLoadData(char** module, const char* code) {
  MAY_FAIL();
  *module = strdup(code);
  return SUCCESS;
}

REPLACEABLE int cuModuleGetFunction(char** kernel, const char* module, const char* name) {
  MAY_FAIL();
  REQUIRE(module != NULL);
  *kernel = strdup(name);
  return SUCCESS;
}

typedef struct {
  size_t bytes;
  int fraction_bits, bias;
} format_t;

// These two know only zero and the positive normal numbers.
static double decode(format_t format, uint32_t bits) {
  const uint32_t one = 1u << format.fraction_bits;
  const int exponent = (int)(bits / one) - format.bias - format.fraction_bits;
  return bits == 0 ? 0 : ldexp(one + bits % one, exponent);
}

static uint32_t encode(format_t format, double value) {
  if (value == 0) return 0;
  const int exponent = ilogb(value);
  const double significand = ldexp(value, format.fraction_bits - exponent);
  // Hardware may round in any way, so the test data must not need it.
  REQUIRE(significand == floor(significand));
  return ((uint32_t)(exponent + format.bias - 1) << format.fraction_bits) + (uint32_t)significand;
}

static void sum_and_store(format_t format, const char* from, const char* to) {
  double sum = 0;
  char* replica;
  for (int member = fake.adds_wrongly && format.bytes == 2; (replica = fake_replica(from, member));
       member++) {
    uint32_t bits = 0;
    memcpy(&bits, replica, format.bytes);
    sum += decode(format, bits);
  }
  const uint32_t bits = encode(format, sum);
  for (int member = 0; fake_replica(to, member + fake.stores_wrongly); member++) {
    memcpy(fake_replica(to, member), &bits, format.bytes);
  }
}

// Does what multimem_self_test of kernels/multimem.cu does.
static void run_self_test(size_t threads, size_t rank, const char* multicast) {
  const format_t formats[] = {{4, 23, 127}, {2, 7, 127}, {2, 10, 15}};
  const size_t part = 16 * threads, row = 3 * part;
  for (size_t offset = 0; offset < row; offset += formats[offset / part].bytes) {
    sum_and_store(formats[offset / part], multicast + offset,
                  multicast + (1 + rank) * row + offset);
  }
  fake.self_tests++;
}

REPLACEABLE int cuLaunchKernel(const char* kernel, unsigned blocks, unsigned grid_y,
                               unsigned grid_z, unsigned threads, unsigned block_y,
                               unsigned block_z, unsigned shared_bytes, void* stream,
                               void** parameters) {
  enum { RANK_IN_GROUP_ARGUMENTS = 2 };
  (void)shared_bytes, (void)stream;
  MAY_FAIL();
  REQUIRE(blocks > 0 && threads > 0 && grid_y * grid_z * block_z == 1);
  REQUIRE((block_y > 1) == (strcmp(kernel, "crewed_transfers") == 0));
  fake.last_kernel = kernel;
  fake.last_blocks = blocks;
  fake.last_crews = block_y;
  fake.last_threads = threads;
  if (strcmp(kernel, "multimem_self_test") == 0) {
    run_self_test(threads, ((size_t*)parameters[0])[RANK_IN_GROUP_ARGUMENTS],
                  *(char**)parameters[1]);
  }
  return SUCCESS;
}

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const struct {
    int id, padding, value[16];
  }* attributes;
  unsigned attribute_count;
} launch_configuration_t;

int cuLaunchKernelEx(const launch_configuration_t* it, const char* kernel, void** parameters) {
  enum { CLUSTER_SCHEDULING_POLICY = 5, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
  enum { LOAD_BALANCING = 2 };
  for (unsigned i = 0; i < it->attribute_count; i++) {
    const int id = it->attributes[i].id, value = it->attributes[i].value[0];
    if (id == PROGRAMMATIC_STREAM_SERIALIZATION) fake.early_launches += value;
    if (id == CLUSTER_SCHEDULING_POLICY) fake.load_balanced_launches += value == LOAD_BALANCING;
  }
  return cuLaunchKernel(kernel, it->grid[0], it->grid[1], it->grid[2], it->block[0], it->block[1],
                        it->block[2], it->shared_bytes, it->stream, parameters);
}
