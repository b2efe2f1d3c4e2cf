// What the executor (machine.cpp) shares with the APIs (driver.cpp, runtime.cpp and nccl.cpp):
// the allocations, the counts, and the one lock that guards them.
#pragma once
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "machine.h"

// Device memory is host memory, so a device address is also a host address. A VARIABLE is a
// global or constant variable of a module.
struct Allocation {
  enum Kind { DEVICE, PINNED, MANAGED, VARIABLE } kind;
  u64 start, bytes;
};
// What a CUfunction or a CUkernel points to.
struct Kernel {
  const KernelInfo* info;
  const char* ptx_path;
  int max_dynamic_shared;
};
// site/softgpu.py names the fields of these two structs in the same order.
struct KernelCounts {
  u64 launches, threads, instructions, sectors, global_atomics, shared_accesses, shared_wavefronts,
      longest, longest_loads, hottest;
};
struct HostCounts {
  u64 launches, graph_launches, syncs, bytes_to_device, bytes_to_host, collectives, peak_bytes;
};

// Holds the emulator's lock until the end of the scope.
#define LOCK std::lock_guard<std::recursive_mutex> held(big_lock)
extern std::recursive_mutex big_lock;
extern std::map<u64, Allocation> allocations;  // by start address
extern std::map<const KernelInfo*, KernelCounts> kernel_counts;
extern HostCounts host_counts;
extern bool profiling;

// The integer in the environment variable `name`, if it is set.
long setting(const char* name, long otherwise);
// Which of the machine's emulated GPUs this process sees: the first of CUDA_VISIBLE_DEVICES.
int physical_device();
// The allocation that holds all of these bytes, or null.
const Allocation* allocation_at(u64 address, u64 bytes = 1);
// The executor caches the bounds of allocations, so call this whenever one is removed.
void forget_cached_allocations();
// Runs a whole grid. Returns false after printing a fault.
bool run_grid(const Kernel&, Dim grid, Dim block, u32 dynamic_shared, u8* params, u32 param_bytes);
// Queues work on a stream. `step` returns false while it is waiting, and is then called again.
int enqueue(void* stream, std::function<bool()> step);
// Makes a background thread run the stream within a quarter of a second, even if the host never
// waits for it. This is for work that someone else awaits: a collective, or a host callback.
void run_soon(void* stream);
// Makes the host's next wait return an error.
void report_fault();
