// A stand-in for CUDA's and HIP's drivers, which runs the GPU kernels' own source on the host.
//
// Each thread of a block is a fiber. A warp runs for as long as it can before the next one starts,
// in an order that changes from block to block, so a missing barrier gives a wrong answer. Warps
// have 32 lanes behind CUDA's functions and 64 behind HIP's.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

namespace {

enum class Wait { nothing, eight, warp, block, finished };

struct Fiber {
  jmp_buf context;
  Wait wait;
  int shuffles;
  double offered[2];  // in turns, as a lane may offer again before its neighbour has read
  char stack[(1 << 16) + 192];  // or every fiber's top would fall into one set of the cache
};

struct Index {
  unsigned x;
} threadIdx, blockIdx, gridDim;
int warpSize;

constexpr unsigned kMostThreads = 256;
Fiber fibers[kMostThreads];
jmp_buf scheduler;

// swapcontext makes a system call, and would take most of a kernel's time.
__attribute__((noinline)) void switch_to(jmp_buf next, jmp_buf current) {
  if (!_setjmp(current)) _longjmp(next, 1);
}

void wait_for(Wait wait) {
  fibers[threadIdx.x].wait = wait;
  switch_to(scheduler, fibers[threadIdx.x].context);
}

void __syncthreads() { wait_for(Wait::block); }

double __shfl_down_sync(unsigned, double value, int lanes) {
  Fiber& own = fibers[threadIdx.x];
  const int turn = own.shuffles++ % 2;
  own.offered[turn] = value;
  wait_for(Wait::warp);
  const bool is_in_warp = int(threadIdx.x) % warpSize + lanes < warpSize;
  return is_in_warp ? fibers[threadIdx.x + lanes].offered[turn] : value;
}

// The mask must name the caller's own eight lanes, which are all that it waits for.
unsigned __shfl_xor_sync(unsigned mask, unsigned value, int lanes) {
  Fiber& own = fibers[threadIdx.x];
  const int turn = own.shuffles++ % 2;
  own.offered[turn] = value;
  wait_for(mask == 0xffu << threadIdx.x % 32 / 8 * 8 && lanes < 8 ? Wait::eight : Wait::nothing);
  return unsigned(fibers[threadIdx.x ^ lanes].offered[turn]);
}

}  // namespace

#include "gpu/kernels.cu"

namespace {

enum Status { kSuccess, kInvalidValue, kInvalidImage, kWrongDevice, kNotFound, kDiverged };
const char* const kMessages[] = {"no error",           "invalid value",    "invalid image",
                                 "not on the device",  "no such function", "threads diverged"};

struct Function {
  const char* name;
  void (*call)(void** parameters);
};

#define STANDIN_ENTRY(name, Arguments)                                          \
  {"mylib_" #name, [](void** parameters) {                                      \
     Arguments arguments;                                                       \
     memcpy(&arguments, parameters[0], sizeof arguments);                       \
     mylib_##name(arguments, *static_cast<const mylib::int64*>(parameters[1])); \
   }},
Function functions[] = {MYLIB_KERNELS(STANDIN_ENTRY)};

const Function* running;
void** running_parameters;

void run_thread() {
  for (;;) {
    wait_for(Wait::finished);
    running->call(running_parameters);
  }
}

// Leaves the current thread's fiber on its own stack, ready for a kernel.
__attribute__((noinline)) void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibers[threadIdx.x].stack, 0, sizeof fibers[0].stack};
  makecontext(&context, run_thread, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// What eight lanes wait for once they can go no further alone; `nothing` if they disagree.
Wait run_eight(unsigned first) {
  do {
    for (threadIdx.x = first; threadIdx.x < first + 8; ++threadIdx.x) {
      switch_to(fibers[threadIdx.x].context, scheduler);
      if (fibers[threadIdx.x].wait != fibers[first].wait) return Wait::nothing;
    }
  } while (fibers[first].wait == Wait::eight);
  return fibers[first].wait;
}

// The same for a warp.
Wait run_warp(unsigned first) {
  do {
    for (unsigned lane = first; lane < first + warpSize; lane += 8) {
      const Wait wait = run_eight(lane);
      if (wait != fibers[first].wait || wait == Wait::nothing) return Wait::nothing;
    }
  } while (fibers[first].wait == Wait::warp);
  return fibers[first].wait;
}

Status run_block(unsigned threads, bool backwards) {
  for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
    if (fibers[threadIdx.x].wait != Wait::finished) start_fiber();
    fibers[threadIdx.x].shuffles = 0;
  }
  for (;;) {
    Wait agreed = Wait::nothing;
    for (unsigned first = 0; first < threads; first += warpSize) {
      const Wait wait = run_warp(backwards ? threads - warpSize - first : first);
      if (wait == Wait::nothing || (first > 0 && wait != agreed)) return kDiverged;
      agreed = wait;
    }
    if (agreed == Wait::finished) return kSuccess;
  }
}

int pushed_device = -1;

}  // namespace

extern "C" {

// For the tests to look at.
int standin_current_device = 0;
void* standin_last_stream;
unsigned standin_last_blocks;
int64_t standin_launches;
// A bit for each device that may be current in a call. The kernels' tests use device 1.
uint64_t standin_devices = 1 << 1;

static bool is_on_device() { return standin_devices >> standin_current_device & 1; }

static int load_module(void** module, const char* image) {
  if (!is_on_device()) return kWrongDevice;
  *module = functions;
  return strcmp(image, "host") == 0 ? kSuccess : kInvalidImage;
}

static int get_function(void** found, void* module, const char* name) {
  if (module != functions) return kInvalidValue;
  for (Function& function : functions) {
    if (strcmp(function.name, name) == 0) return *found = &function, kSuccess;
  }
  return kNotFound;
}

#define STANDIN_LAUNCH(name, lanes)                                                          \
  int name(void* function, unsigned blocks, unsigned grid_y, unsigned grid_z,                \
           unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,      \
           void* stream, void** parameters, void** extra) {                                  \
    if (grid_y * grid_z * block_y * block_z != 1 || shared_bytes || extra) return kInvalidValue; \
    warpSize = lanes;                                                                        \
    return launch(function, blocks, threads, stream, parameters);                            \
  }

static int launch(void* function, unsigned blocks, unsigned threads, void* stream,
                  void** parameters) {
  static bool backwards;
  if (!is_on_device()) return kWrongDevice;
  if (blocks == 0 || threads > kMostThreads || threads % warpSize != 0) return kInvalidValue;
  ++standin_launches;
  standin_last_stream = stream;
  standin_last_blocks = gridDim.x = blocks;
  running = static_cast<const Function*>(function);
  running_parameters = parameters;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    if (const Status status = run_block(threads, backwards = !backwards)) return status;
  }
  return kSuccess;
}

int cuInit(unsigned flags) { return flags == 0 ? kSuccess : kInvalidValue; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, kSuccess; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  return *context = (intptr_t(1) << 40) + device, kSuccess;
}
int cuCtxPushCurrent_v2(intptr_t context) {
  if (context >> 40 != 1 || pushed_device != -1) return kInvalidValue;
  pushed_device = standin_current_device;
  return standin_current_device = int(context & 0xff), kSuccess;
}
int cuCtxPopCurrent_v2(intptr_t*) {
  standin_current_device = pushed_device;
  return pushed_device = -1, kSuccess;
}
int cuModuleLoadData(void** module, const char* image) { return load_module(module, image); }
int cuModuleGetFunction(void** found, void* module, const char* name) {
  return get_function(found, module, name);
}
int cuGetErrorString(int status, const char** text) { return *text = kMessages[status], kSuccess; }
STANDIN_LAUNCH(cuLaunchKernel, 32)

int hipGetDevice(int* device) { return *device = standin_current_device, kSuccess; }
int hipSetDevice(int device) { return standin_current_device = device, kSuccess; }
int hipModuleLoadData(void** module, const char* image) { return load_module(module, image); }
int hipModuleGetFunction(void** found, void* module, const char* name) {
  return get_function(found, module, name);
}
int hipGetLastError() { return kSuccess; }
const char* hipGetErrorString(int status) { return kMessages[status]; }
STANDIN_LAUNCH(hipModuleLaunchKernel, 64)
}
