#include "gpu_libraries.h"

#include <dlfcn.h>
#include <stdio.h>

#include "method.h"
#include "watchdog.h"

enum { MESSAGE_BYTES = 2048 };

gpu_libraries_t libraries;

/* Passes on the result of dlopen or dlsym, unless that has failed. */
static void* loaded(void* result, const char* remedy) {
  if (result != NULL) return result;
  char message[MESSAGE_BYTES];
  (void)snprintf(message, sizeof message, "%s; %s", dlerror(), remedy);
  peer_fail(message);
}

#define RESOLVE(result, name, ...) libraries.name = loaded(dlsym(library, #name), remedy);

void load_nccl(const char* path) {
  const char* remedy = "give the path of a libnccl.so.2, of release 2.14 or later";
  loaded(dlopen(path, RTLD_NOW | RTLD_GLOBAL), remedy);
  /* As in a program that is linked to it, a preloaded library's functions come first. */
  void* library = RTLD_DEFAULT;
  NCCL_FUNCTIONS(RESOLVE)
  libraries.ncclAlltoAll = dlsym(library, "ncclAlltoAll");
}

void load_nccl_windows(void) {
  const char* remedy = "windows need NCCL 2.27 or later";
  void* library = RTLD_DEFAULT;
  NCCL_WINDOW_FUNCTIONS(RESOLVE)
}

void load_cuda_driver(void) {
  const char* remedy = "`symm-mem doctor` says what the CUDA driver needs";
  void* library = loaded(dlopen("libcuda.so.1", RTLD_NOW), remedy);
  CUDA_FUNCTIONS(RESOLVE)
}

void check_cuda(const char* function, int code) {
  watchdog_checkpoint();
  if (code == 0) return;
  const char* name = NULL;
  if (libraries.cuGetErrorName(code, &name) != 0) name = "an unknown error";
  char message[MESSAGE_BYTES];
  (void)snprintf(message, sizeof message, "%s failed with %s (%d)", function, name, code);
  peer_fail(message);
}

void check_nccl(const char* function, int code) {
  watchdog_checkpoint();
  if (code == 0) return;
  char message[MESSAGE_BYTES];
  (void)snprintf(message, sizeof message, "%s failed: %s (%s); NCCL_DEBUG=INFO shows more",
                 function, libraries.ncclGetErrorString(code), libraries.ncclGetLastError(NULL));
  peer_fail(message);
}
