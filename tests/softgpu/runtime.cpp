// CUDA's runtime API and NVML, as far as CuPy and dask-cuda call them, over driver.cpp.
// CuPy links NVIDIA's runtime statically, so site/sitecustomize.py patches it to jump here.
#include <cuda.h>
#include <driver_types.h>
#include <stdio.h>

#include "state.h"

#define API extern "C" int

static int attribute(CUdevice_attribute which) {
  int value;
  cuDeviceGetAttribute(&value, which, 0);
  return value;
}

// The runtime makes the primary context current on first use.
static int with_context(int result = 0) {
  CUcontext context;
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxSetCurrent(context);
  return result;
}

// Devices and errors

extern "C" const char* cudaGetErrorName(int code) {
  if (code == cudaErrorMemoryAllocation) return "cudaErrorMemoryAllocation";
  static thread_local std::string camel;
  const char* name;
  cuGetErrorName((CUresult)code, &name);
  for (camel = "cuda", name += 4; *name; name++) camel += *name == '_' ? *++name : tolower(*name);
  return camel.c_str();
}
extern "C" const char* cudaGetErrorString(int code) { return cudaGetErrorName(code); }
API cudaGetLastError() { return 0; }
API cudaDriverGetVersion(int* out) { return cuDriverGetVersion(out); }
API cudaRuntimeGetVersion(int* out) { return cuDriverGetVersion(out); }
API cudaGetDeviceCount(int* out) { return cuDeviceGetCount(out); }
API cudaGetDevice(int* out) {
  *out = 0;
  return cuInit(0);
}
API cudaSetDevice(int device) { return with_context(cuDeviceGet(&device, device)); }
API cudaDeviceGetAttribute(int* out, CUdevice_attribute which, int) {
  return cuDeviceGetAttribute(out, which, 0);
}
API cudaDeviceGetPCIBusId(char* out, int size, int) { return cuDeviceGetPCIBusId(out, size, 0); }
API cudaDeviceSynchronize() { return cuCtxSynchronize(); }
API cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  cuDeviceGetName(p->name, sizeof p->name, 0);
  cuDeviceGetUuid(&p->uuid, 0);
  cuDeviceTotalMem(&p->totalGlobalMem, 0);
#define COPY_ATTRIBUTE(field, name) p->field = attribute(CU_DEVICE_ATTRIBUTE_##name);
  COPY_ATTRIBUTE(major, COMPUTE_CAPABILITY_MAJOR)
  COPY_ATTRIBUTE(multiProcessorCount, MULTIPROCESSOR_COUNT)
  COPY_ATTRIBUTE(warpSize, WARP_SIZE)
  COPY_ATTRIBUTE(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK)
  COPY_ATTRIBUTE(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK)
  COPY_ATTRIBUTE(sharedMemPerBlockOptin, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
  COPY_ATTRIBUTE(l2CacheSize, L2_CACHE_SIZE)
  COPY_ATTRIBUTE(sharedMemPerMultiprocessor, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)
  COPY_ATTRIBUTE(regsPerBlock, MAX_REGISTERS_PER_BLOCK)
  COPY_ATTRIBUTE(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR)
  COPY_ATTRIBUTE(pciBusID, PCI_BUS_ID)
  COPY_ATTRIBUTE(maxGridSize[0], MAX_GRID_DIM_X)
  COPY_ATTRIBUTE(maxGridSize[1], MAX_GRID_DIM_Y)
  COPY_ATTRIBUTE(maxGridSize[2], MAX_GRID_DIM_Z)
  return 0;
}

// Memory

API cudaMalloc(CUdeviceptr* out, size_t bytes) {
  *out = 0;
  return with_context(bytes ? cuMemAlloc(out, bytes) : 0);
}
API cudaMallocManaged(CUdeviceptr* out, size_t bytes, unsigned flags) {
  return with_context(cuMemAllocManaged(out, bytes, flags));
}
API cudaHostAlloc(void** out, size_t bytes, unsigned flags) {
  return with_context(cuMemHostAlloc(out, bytes, flags));
}
API cudaHostRegister(void* address, size_t bytes, unsigned flags) {
  return with_context(cuMemHostRegister(address, bytes, flags));
}
API cudaHostUnregister(void* address) { return cuMemHostUnregister(address); }
API cudaFree(CUdeviceptr address) { return with_context(cuMemFree(address)); }
API cudaFreeHost(void* address) { return cuMemFreeHost(address); }
API cudaMemGetInfo(size_t* free, size_t* total) { return with_context(cuMemGetInfo(free, total)); }
API cudaMemcpy(u64 to, u64 from, size_t bytes, int) { return cuMemcpy(to, from, bytes); }
API cudaMemcpyAsync(u64 to, u64 from, size_t bytes, int, CUstream stream) {
  return cuMemcpyAsync(to, from, bytes, stream);
}
API cudaMemcpy2DAsync(u64 to, size_t to_pitch, u64 from, size_t from_pitch, size_t width,
                      size_t rows, int, CUstream stream) {
  if (width > to_pitch || width > from_pitch) return cudaErrorInvalidPitchValue;
  for (size_t row = 0; row < rows; row++)
    if (int error = cuMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, stream))
      return error;
  return 0;
}
API cudaMemcpy2D(u64 to, size_t to_pitch, u64 from, size_t from_pitch, size_t width, size_t rows,
                 int kind) {
  int error = cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, width, rows, kind, nullptr);
  return error ? error : cuStreamSynchronize(nullptr);
}
API cudaMemset(u64 to, int value, size_t bytes) { return cuMemsetD8(to, value, bytes); }
API cudaMemsetAsync(u64 to, int value, size_t bytes, CUstream stream) {
  return cuMemsetD8Async(to, value, bytes, stream);
}
API cudaPointerGetAttributes(cudaPointerAttributes* out, void* address) {
  LOCK;
  const Allocation* found = allocation_at((u64)address);
  out->type = !found                               ? cudaMemoryTypeUnregistered
              : found->kind == Allocation::PINNED  ? cudaMemoryTypeHost
              : found->kind == Allocation::MANAGED ? cudaMemoryTypeManaged
                                                   : cudaMemoryTypeDevice;
  out->device = found ? 0 : -2;
  out->devicePointer = found ? address : nullptr;
  out->hostPointer = out->type == cudaMemoryTypeDevice ? nullptr : address;
  return 0;
}

// Streams, graphs and events

API cudaStreamCreate(CUstream* out) { return with_context(cuStreamCreate(out, 0)); }
API cudaStreamCreateWithFlags(CUstream* out, unsigned flags) {
  return with_context(cuStreamCreate(out, flags));
}
API cudaStreamCreateWithPriority(CUstream* out, unsigned flags, int priority) {
  return with_context(cuStreamCreateWithPriority(out, flags, priority));
}
API cudaStreamDestroy(CUstream stream) { return cuStreamDestroy(stream); }
API cudaStreamGetFlags(CUstream stream, unsigned* out) { return cuStreamGetFlags(stream, out); }
API cudaStreamGetPriority(CUstream stream, int* out) { return cuStreamGetPriority(stream, out); }
API cudaStreamSynchronize(CUstream stream) { return cuStreamSynchronize(stream); }
API cudaStreamQuery(CUstream stream) { return cuStreamQuery(stream); }
API cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return cuStreamWaitEvent(stream, event, flags);
}
API cudaLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return cuLaunchHostFunc(stream, function, data);
}
API cudaStreamAddCallback(CUstream stream, CUstreamCallback function, void* data) {
  return cuStreamAddCallback(stream, function, data, 0);
}
API cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return cuStreamBeginCapture(stream, mode);
}
API cudaStreamEndCapture(CUstream stream, CUgraph* out) { return cuStreamEndCapture(stream, out); }
API cudaStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* out) {
  return cuStreamIsCapturing(stream, out);
}
API cudaGraphInstantiate(CUgraphExec* out, CUgraph graph) {
  return cuGraphInstantiateWithFlags(out, graph, 0);
}
API cudaGraphLaunch(CUgraphExec graph, CUstream stream) { return cuGraphLaunch(graph, stream); }
API cudaGraphUpload(CUgraphExec, CUstream) { return 0; }
API cudaGraphDestroy(CUgraph graph) { return cuGraphDestroy(graph); }
API cudaGraphExecDestroy(CUgraphExec graph) { return cuGraphExecDestroy(graph); }
API cudaEventCreate(CUevent* out) { return cuEventCreate(out, 0); }
API cudaEventCreateWithFlags(CUevent* out, unsigned flags) { return cuEventCreate(out, flags); }
API cudaEventDestroy(CUevent event) { return cuEventDestroy(event); }
API cudaEventRecord(CUevent event, CUstream stream) { return cuEventRecord(event, stream); }
API cudaEventQuery(CUevent event) { return cuEventQuery(event); }
API cudaEventSynchronize(CUevent event) { return cuEventSynchronize(event); }
API cudaEventElapsedTime(float* out, CUevent start, CUevent end) {
  return cuEventElapsedTime(out, start, end);
}

// NVML, through which dask-cuda finds the GPUs. A handle is the device's index plus one.

constexpr int NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3;
extern "C" const char* nvmlErrorString(int) { return "not emulated"; }
API nvmlInitWithFlags(unsigned) { return 0; }
API nvmlInit_v2() { return 0; }
API nvmlShutdown() { return 0; }
API nvmlSystemGetDriverVersion(char* out, unsigned size) {
  snprintf(out, size, "580.0");
  return 0;
}
API nvmlDeviceGetCount_v2(unsigned* out) {
  *out = setting("SOFTGPU_DEVICES", 2);
  return 0;
}
API nvmlDeviceGetHandleByIndex_v2(unsigned index, u64* out) {
  *out = index + 1;
  return index < setting("SOFTGPU_DEVICES", 2) ? 0 : NVML_INVALID_ARGUMENT;
}
API nvmlDeviceGetIndex(u64 device, unsigned* out) {
  *out = device - 1;
  return 0;
}
API nvmlDeviceGetName(u64, char* out, unsigned size) { return cuDeviceGetName(out, size, 0); }
API nvmlDeviceGetUUID(u64 device, char* out, unsigned size) {
  snprintf(out, size, "GPU-00000000-0000-0000-0000-%012lx", device - 1);
  return 0;
}
API nvmlDeviceGetMemoryInfo(u64, size_t* out) {
  cuMemGetInfo(out + 1, out);
  out[2] = out[0] - out[1];
  return 0;
}
API nvmlDeviceGetUtilizationRates(u64, unsigned* out) {
  out[0] = out[1] = 0;
  return 0;
}
API nvmlDeviceGetCpuAffinity(u64, unsigned words, u64* out) {
  memset(out, 0xFF, 8 * words);
  return 0;
}
API nvmlDeviceGetMigMode(u64, unsigned*, unsigned*) { return NVML_NOT_SUPPORTED; }
API nvmlDeviceIsMigDeviceHandle(u64, unsigned* out) {
  *out = 0;
  return 0;
}
API nvmlDeviceGetComputeRunningProcesses_v2(u64, unsigned* count, void*) {
  *count = 0;
  return 0;
}
API nvmlDeviceGetComputeRunningProcesses_v3(u64, unsigned* count, void*) {
  *count = 0;
  return 0;
}
