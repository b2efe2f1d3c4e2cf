// The part of CUDA's driver API that CuPy, Numba-CUDA and dask-cuda call, and its streams.
// Streams are lazy: queued work runs only when the host waits for it, so a missing wait shows.
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <fstream>
#include <memory>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "state.h"

#define API extern "C" CUresult

std::recursive_mutex big_lock;
HostCounts host_counts;
// A piece of queued work. It returns false while it is waiting, and is then called again.
typedef std::function<bool()> Step;

// A non-blocking stream has a queue of its own, and all others share the default stream's.
// `awaited` asks the background thread of `run_soon` to advance it.
struct Queue {
  std::deque<Step> steps;
  bool running = false, awaited = false;
};
struct CUgraph_st {
  std::vector<Step> steps;
  CUstream origin;
  CUstreamCaptureMode mode;
  bool invalid = false, awaited = false;
};
// `after`: the steps of the graph being captured that this stream, or event, is ordered after.
struct CUstream_st {
  Queue* queue;
  unsigned flags;
  int priority;
  CUgraph capture = nullptr;
  std::set<size_t> after;
};
// The point of a queue, or of a graph being captured, at which an event was last recorded.
struct Mark {
  Queue* queue;
  bool reached = false;
  double milliseconds;
  CUgraph capture;
  std::set<size_t> after;
};
struct CUevent_st {
  std::shared_ptr<Mark> mark;
};
struct CUmod_st {
  ModuleInfo info;
  std::map<std::string, Kernel> kernels;
};

long setting(const char* name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}
int physical_device() { return setting("CUDA_VISIBLE_DEVICES", 0); }

namespace {

constexpr int DEFAULT_SHARED = 48 << 10, MOST_SHARED = 227 << 10;
Queue default_queue;
CUstream_st default_stream{&default_queue};
std::vector<Queue*> queues{&default_queue};
std::set<CUstream> capturing;
CUresult pending_error;
u64 bytes_in_use;
const CUcontext THE_CONTEXT = (CUcontext)&default_stream;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode thread_mode;

u64 total_memory() { return setting("SOFTGPU_MEMORY_MB", 8192) << 20; }
// The handles 0, 1 (legacy) and 2 (per thread) all mean the default stream.
CUstream resolve(CUstream stream) { return (u64)stream <= 2 ? &default_stream : stream; }

CUresult refuse(CUresult code, const std::string& why) {
  fprintf(stderr, "softgpu: %s\n", why.c_str());
  return code;
}

// Runs steps until one must wait, none is left, or `enough` holds. Returns false if one must wait.
bool advance(Queue& queue, const std::function<bool()>& enough = [] { return false; }) {
  if (queue.running) return false;
  queue.running = true;
  while (!enough() && !queue.steps.empty() && queue.steps.front()()) queue.steps.pop_front();
  queue.running = false;
  return queue.steps.empty() || enough();
}

bool advance_all() {
  bool idle = true;
  for (Queue* queue : queues) idle &= advance(*queue);
  return idle;
}

// Runs the mark's queue as far as the mark, and returns whether it got there.
bool reach(Mark& mark) {
  if (!mark.reached) advance(*mark.queue, [&] { return mark.reached; });
  return mark.reached;
}

// Drops the lock between polls, so that another thread can abort a stuck collective.
CUresult wait_until(const std::function<bool()>& done) {
  host_counts.syncs++;
  for (;; usleep(50)) {
    LOCK;
    if (done()) return std::exchange(pending_error, CUDA_SUCCESS);
  }
}

// Refuses a call that would wait for a stream under capture, and spoils that capture as CUDA does.
// A null stream stands for the whole device.
CUresult check_not_capturing(CUstream stream) {
  LOCK;
  for (CUstream other : capturing)
    if (!stream || other == stream ||
        (stream == &default_stream && other->queue == &default_queue)) {
      other->capture->invalid = true;
      return refuse(stream == &default_stream ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
                                              : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "a wait, or use of the default stream, during graph capture");
    }
  return CUDA_SUCCESS;
}

CUresult check_may_allocate() {
  LOCK;
  for (CUstream stream : capturing)
    if (stream->capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
        thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      stream->capture->invalid = true;
      return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                    "memory allocated or freed during a graph capture in global mode");
    }
  return CUDA_SUCCESS;
}

CUresult allocate(void** out, size_t bytes, Allocation::Kind kind) {
  LOCK;
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  if (CUresult error = check_may_allocate()) return error;
  if (kind == Allocation::DEVICE && bytes > total_memory() - bytes_in_use)
    return CUDA_ERROR_OUT_OF_MEMORY;
  if (posix_memalign(out, 512, bytes + 512)) return CUDA_ERROR_OUT_OF_MEMORY;
  memset(*out, 0xCD, std::min<size_t>(bytes, 64 << 20));  // so that relying on zeros shows
  allocations[(u64)*out] = {kind, (u64)*out, bytes};
  if (kind == Allocation::DEVICE)
    host_counts.peak_bytes = std::max(host_counts.peak_bytes, bytes_in_use += bytes);
  return CUDA_SUCCESS;
}

CUresult release(u64 address) {
  if (!address) return CUDA_SUCCESS;
  if (CUresult error = check_may_allocate()) return error;
  CUresult result = wait_until(advance_all);
  LOCK;
  auto found = allocations.find(address);
  if (found == allocations.end()) return CUDA_ERROR_INVALID_VALUE;
  if (found->second.kind == Allocation::DEVICE) bytes_in_use -= found->second.bytes;
  allocations.erase(found);
  forget_cached_allocations();
  free((void*)address);
  pending_error = result;
  return CUDA_SUCCESS;
}

bool on_device(const Allocation* a) { return a && a->kind != Allocation::PINNED; }

// The path of the shared library for this PTX, which is translated if it is not in the cache.
std::string built_module(const std::string& ptx) {
  std::string stem =
      std::string(getenv("SOFTGPU_BUILD")) + "/" + std::to_string(std::hash<std::string>()(ptx));
  if (access((stem + ".so").c_str(), F_OK)) {
    std::string scratch = stem + "." + std::to_string(getpid());
    std::ofstream(scratch) << ptx;
    rename(scratch.c_str(), (stem + ".ptx").c_str());
    system(("\"$SOFTGPU_PYTHON\" -BES \"$SOFTGPU_HOME/ptx2cpp.py\" '" + stem + ".ptx' '" + stem +
            ".so'")
               .c_str());
  }
  return stem + ".so";
}

// Libraries look up far more functions than they call. Each name that the emulator lacks gets one
// of 1,024 stubs, which prints that name if it is ever called.
const char* missing_names[1024];
[[gnu::noipa]] CUresult lacking(int i) {
  return refuse(CUDA_ERROR_NOT_SUPPORTED, std::string("the emulator lacks ") + missing_names[i]);
}
template <int I>
CUresult missing() {
  return lacking(I);
}
template <int... I>
void* missing_stub(int i, std::integer_sequence<int, I...>) {
  static void* stubs[] = {(void*)missing<I>...};
  return stubs[i];
}

}  // namespace

void report_fault() { pending_error = CUDA_ERROR_ILLEGAL_ADDRESS; }

int enqueue(void* handle, Step step) {
  LOCK;
  CUstream stream = resolve((CUstream)handle);
  if (CUgraph graph = stream->capture) {
    stream->after.insert(graph->steps.size());
    graph->steps.push_back(std::move(step));
    return 0;
  }
  if (CUresult error = check_not_capturing(stream)) return error;
  stream->queue->steps.push_back(std::move(step));
  if (stream->queue->steps.size() > 4096) advance(*stream->queue);
  return 0;
}

void run_soon(void* handle) {
  LOCK;
  CUstream stream = resolve((CUstream)handle);
  (stream->capture ? stream->capture->awaited : stream->queue->awaited) = true;
  static bool started, stopped;
  if (std::exchange(started, true)) return;
  atexit([] {
    LOCK;
    stopped = true;
  });
  std::thread([] {
    for (;;) {
      usleep(250000);
      LOCK;
      if (stopped) return;
      for (Queue* queue : queues) queue->awaited = queue->awaited && !advance(*queue);
    }
  }).detach();
}

// The emulator's function of that name, or one that says which name is lacking.
extern "C" void* sg_function(const char* name) {
  LOCK;
  static void* self = dlopen("libcuda.so.1", RTLD_LAZY);
  for (const char* version : {"", "_v2", "_v3"})
    if (void* found = dlsym(self, (name + std::string(version)).c_str())) return found;
  static std::map<std::string, int> slots;
  auto slot = slots.emplace(name, std::min<int>(slots.size(), 1023)).first;
  missing_names[slot->second] = slot->first.c_str();
  return missing_stub(slot->second, std::make_integer_sequence<int, 1024>());
}

// Starts or stops counting, for site/softgpu.py.
extern "C" void sg_profile(bool on) {
  LOCK;
  profiling = on;
  if (on) {
    kernel_counts.clear();
    host_counts = {};
    host_counts.peak_bytes = bytes_in_use;
  }
}

// The counts as text: a line for the host, then one for each kernel.
extern "C" const char* sg_counts() {
  LOCK;
  static std::string text;
  auto row = [](const char* name, const u64* values, int count) {
    text += name;
    for (int i = 0; i < count; i++) text += " " + std::to_string(values[i]);
  };
  text.clear();
  row("host", (u64*)&host_counts, sizeof host_counts / 8);
  for (auto& [info, counts] : kernel_counts) {
    u64 resources[] = {(u64)info->registers, (u64)info->local_bytes};
    text += "\n";
    row(info->name, (u64*)&counts, sizeof counts / 8);
    row("", resources, 2);
  }
  return text.c_str();
}

// Devices and contexts

API cuGetProcAddress(const char* name, void** out, int, cuuint64_t,
                     CUdriverProcAddressQueryResult* status) {
  *out = sg_function(name);
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}
API cuInit(unsigned) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && (!*visible || *visible == '-') ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
API cuGetErrorName(CUresult code, const char** out) {
  switch (code) {
#define ERROR_NAME(name) \
  case name: *out = #name; return CUDA_SUCCESS;
    ERROR_NAME(CUDA_ERROR_INVALID_VALUE)
    ERROR_NAME(CUDA_ERROR_OUT_OF_MEMORY)
    ERROR_NAME(CUDA_ERROR_NO_DEVICE)
    ERROR_NAME(CUDA_ERROR_INVALID_DEVICE)
    ERROR_NAME(CUDA_ERROR_INVALID_PTX)
    ERROR_NAME(CUDA_ERROR_NOT_FOUND)
    ERROR_NAME(CUDA_ERROR_NOT_READY)
    ERROR_NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
    ERROR_NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
    ERROR_NAME(CUDA_ERROR_NOT_SUPPORTED)
    ERROR_NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
    ERROR_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
    ERROR_NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    ERROR_NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
    ERROR_NAME(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)
    ERROR_NAME(CUDA_ERROR_ILLEGAL_STATE)
    ERROR_NAME(CUDA_ERROR_CAPTURED_EVENT)
    ERROR_NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
    ERROR_NAME(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
    ERROR_NAME(CUDA_ERROR_INVALID_HANDLE)
    ERROR_NAME(CUDA_ERROR_FILE_NOT_FOUND)
    ERROR_NAME(CUDA_SUCCESS)
    default: *out = "CUDA_ERROR_UNKNOWN"; return CUDA_SUCCESS;
  }
}
API cuGetErrorString(CUresult code, const char** out) { return cuGetErrorName(code, out); }
API cuGetExportTable(const void** out, const CUuuid*) {
  *out = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}
API cuDriverGetVersion(int* out) {
  *out = 13000;
  return CUDA_SUCCESS;
}
API cuDeviceGetCount(int* out) {
  *out = !cuInit(0);
  return cuInit(0);
}
API cuDeviceGet(CUdevice* out, int ordinal) {
  *out = 0;
  return ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}
API cuDeviceGetName(char* out, int size, CUdevice) {
  snprintf(out, size, "softgpu emulator");
  return CUDA_SUCCESS;
}
API cuDeviceGetUuid(CUuuid* out, CUdevice) {
  *out = {};
  out->bytes[15] = physical_device();
  return CUDA_SUCCESS;
}
API cuDeviceGetPCIBusId(char* out, int size, CUdevice) {
  snprintf(out, size, "0000:%02x:00.0", physical_device());
  return CUDA_SUCCESS;
}
API cuDeviceTotalMem(size_t* out, CUdevice) {
  *out = total_memory();
  return CUDA_SUCCESS;
}
API cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
#define ATTRIBUTE_IS(name, value) \
  case CU_DEVICE_ATTRIBUTE_##name: *out = value; return CUDA_SUCCESS;
    ATTRIBUTE_IS(COMPUTE_CAPABILITY_MAJOR, 9)
    ATTRIBUTE_IS(MULTIPROCESSOR_COUNT, setting("SOFTGPU_SMS", 4))
    ATTRIBUTE_IS(WARP_SIZE, 32)
    ATTRIBUTE_IS(MAX_THREADS_PER_BLOCK, 1024)
    ATTRIBUTE_IS(MAX_BLOCK_DIM_X, 1024)
    ATTRIBUTE_IS(MAX_BLOCK_DIM_Y, 1024)
    ATTRIBUTE_IS(MAX_BLOCK_DIM_Z, 64)
    ATTRIBUTE_IS(MAX_GRID_DIM_X, INT32_MAX)
    ATTRIBUTE_IS(MAX_GRID_DIM_Y, 65535)
    ATTRIBUTE_IS(MAX_GRID_DIM_Z, 65535)
    ATTRIBUTE_IS(MAX_PITCH, INT32_MAX)
    ATTRIBUTE_IS(MAX_SHARED_MEMORY_PER_BLOCK, DEFAULT_SHARED)
    ATTRIBUTE_IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, MOST_SHARED)
    ATTRIBUTE_IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10)
    ATTRIBUTE_IS(RESERVED_SHARED_MEMORY_PER_BLOCK, 1024)
    ATTRIBUTE_IS(MAX_REGISTERS_PER_BLOCK, 65536)
    ATTRIBUTE_IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536)
    ATTRIBUTE_IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048)
    ATTRIBUTE_IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32)
    ATTRIBUTE_IS(L2_CACHE_SIZE, 50 << 20)
    ATTRIBUTE_IS(TOTAL_CONSTANT_MEMORY, 65536)
    ATTRIBUTE_IS(UNIFIED_ADDRESSING, 1)
    ATTRIBUTE_IS(CAN_MAP_HOST_MEMORY, 1)
    ATTRIBUTE_IS(MANAGED_MEMORY, 1)
    ATTRIBUTE_IS(PCI_BUS_ID, physical_device())
    ATTRIBUTE_IS(CLOCK_RATE, 1980000)
    ATTRIBUTE_IS(SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO, 2)
    default: *out = 0; return CUDA_SUCCESS;
  }
}
API cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice) {
  *out = THE_CONTEXT;
  return CUDA_SUCCESS;
}
API cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
API cuDevicePrimaryCtxReset(CUdevice) { return CUDA_SUCCESS; }
API cuCtxGetCurrent(CUcontext* out) {
  *out = contexts.empty() ? nullptr : contexts.back();
  return CUDA_SUCCESS;
}
API cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}
API cuCtxPopCurrent(CUcontext* out) {
  if (out) cuCtxGetCurrent(out);
  if (!contexts.empty()) contexts.pop_back();
  return CUDA_SUCCESS;
}
API cuCtxSetCurrent(CUcontext context) {
  cuCtxPopCurrent(nullptr);
  return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}
API cuCtxGetDevice(CUdevice* out) {
  *out = 0;
  return CUDA_SUCCESS;
}
API cuCtxSynchronize() {
  if (CUresult error = check_not_capturing(nullptr)) return error;
  return wait_until(advance_all);
}

// Streams, events and graphs

API cuStreamCreate(CUstream* out, unsigned flags) {
  LOCK;
  *out = new CUstream_st{
      flags & CU_STREAM_NON_BLOCKING ? queues.emplace_back(new Queue) : &default_queue, flags};
  return CUDA_SUCCESS;
}
API cuStreamCreateWithPriority(CUstream* out, unsigned flags, int priority) {
  cuStreamCreate(out, flags);
  (*out)->priority = std::clamp(priority, -5, 0);
  return CUDA_SUCCESS;
}
API cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}
API cuStreamDestroy(CUstream stream) {
  LOCK;
  if (CUgraph graph = resolve(stream)->capture; graph && graph->origin == stream)
    cuStreamEndCapture(stream, &graph);
  return CUDA_SUCCESS;
}
API cuStreamGetCtx(CUstream, CUcontext* out) {
  *out = THE_CONTEXT;
  return CUDA_SUCCESS;
}
API cuStreamGetDevice(CUstream, CUdevice* out) {
  *out = 0;
  return CUDA_SUCCESS;
}
API cuStreamGetFlags(CUstream stream, unsigned* out) {
  *out = resolve(stream)->flags;
  return CUDA_SUCCESS;
}
API cuStreamGetPriority(CUstream stream, int* out) {
  *out = resolve(stream)->priority;
  return CUDA_SUCCESS;
}
API cuStreamSynchronize(CUstream stream) {
  if (CUresult error = check_not_capturing(resolve(stream))) return error;
  return wait_until([&] { return advance(*resolve(stream)->queue); });
}
API cuStreamQuery(CUstream stream) {
  LOCK;
  if (CUresult error = check_not_capturing(resolve(stream))) return error;
  bool had_work = !resolve(stream)->queue->steps.empty(),
       is_done = advance(*resolve(stream)->queue);
  host_counts.syncs += had_work && is_done;  // a poll that sees the work end counts as a wait
  return is_done ? std::exchange(pending_error, CUDA_SUCCESS) : CUDA_ERROR_NOT_READY;
}
// A callback runs on its own thread, so that it can wait for the GIL without holding the emulator's
// lock.
static CUresult call_back(CUstream stream, std::function<void()> function) {
  enum { IDLE, CALLED, RETURNED };
  auto state = std::make_shared<std::atomic<int>>(IDLE);
  CUresult result = (CUresult)enqueue(stream, [=] {
    if (*state == IDLE) {
      *state = CALLED;
      std::thread([=] {
        function();
        *state = RETURNED;
      }).detach();
    }
    if (*state != RETURNED) return false;
    *state = IDLE;  // a graph runs this step again at each launch
    return true;
  });
  run_soon(stream);
  return result;
}
API cuLaunchHostFunc(CUstream stream, CUhostFn f, void* data) {
  return call_back(stream, [=] { f(data); });
}
API cuStreamAddCallback(CUstream stream, CUstreamCallback f, void* data, unsigned) {
  return call_back(stream, [=] { f(stream, CUDA_SUCCESS, data); });
}
API cuEventCreate(CUevent* out, unsigned) {
  *out = new CUevent_st;
  return CUDA_SUCCESS;
}
API cuEventDestroy(CUevent event) {
  LOCK;
  delete event;
  return CUDA_SUCCESS;
}
API cuEventRecord(CUevent event, CUstream stream) {
  LOCK;
  auto mark = event->mark = std::make_shared<Mark>(
      Mark{resolve(stream)->queue, false, 0, resolve(stream)->capture, resolve(stream)->after});
  if (mark->capture) return CUDA_SUCCESS;
  return (CUresult)enqueue(stream, [mark] {
    mark->milliseconds = std::chrono::duration<double, std::milli>(
                             std::chrono::steady_clock::now().time_since_epoch())
                             .count();
    return mark->reached = true;
  });
}
API cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned) {
  return cuEventRecord(event, stream);
}
API cuEventQuery(CUevent event) {
  LOCK;
  if (event->mark && event->mark->capture)
    return refuse(CUDA_ERROR_CAPTURED_EVENT, "a query of an event recorded during graph capture");
  host_counts.syncs += event->mark && !event->mark->reached && reach(*event->mark);
  return !event->mark || reach(*event->mark) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}
API cuEventSynchronize(CUevent event) {
  if (event->mark && event->mark->capture)
    return refuse(CUDA_ERROR_CAPTURED_EVENT, "a wait on an event recorded during graph capture");
  return wait_until([&] { return !event->mark || reach(*event->mark); });
}
API cuEventElapsedTime(float* out, CUevent start, CUevent end) {
  if (!start->mark || !end->mark || !start->mark->reached || !end->mark->reached)
    return CUDA_ERROR_NOT_READY;
  *out = end->mark->milliseconds - start->mark->milliseconds;
  return CUDA_SUCCESS;
}
API cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  LOCK;
  auto mark = event->mark;
  if (!mark) return CUDA_SUCCESS;
  if (!mark->capture) return (CUresult)enqueue(stream, [mark] { return reach(*mark); });
  if (!capturing.count(mark->capture->origin) || mark->capture->origin->capture != mark->capture)
    return refuse(CUDA_ERROR_INVALID_VALUE,
                  "a wait on an event recorded during a graph capture that has ended");
  stream = resolve(stream);
  stream->capture = mark->capture;
  capturing.insert(stream);
  stream->after.insert(mark->after.begin(), mark->after.end());
  return CUDA_SUCCESS;
}
API cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  LOCK;
  if (resolve(stream) == &default_stream)
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot be captured");
  if (stream->capture)
    return refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is already being captured");
  stream->capture = new CUgraph_st{{}, stream, mode};
  capturing.insert(stream);
  return CUDA_SUCCESS;
}
API cuStreamEndCapture(CUstream stream, CUgraph* out) {
  LOCK;
  CUgraph graph = resolve(stream)->capture;
  *out = nullptr;
  if (!graph) return CUDA_ERROR_ILLEGAL_STATE;
  if (stream != graph->origin) {
    graph->invalid = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  }
  bool joined = stream->after.size() == graph->steps.size();
  std::erase_if(capturing, [&](CUstream s) {
    if (s->capture != graph) return false;
    s->capture = nullptr;
    s->after.clear();
    return true;
  });
  if (graph->invalid) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (!joined)
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
                  "a stream forked during graph capture was never joined");
  *out = graph;
  return CUDA_SUCCESS;
}
API cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                           CUgraph* out, const CUgraphNode**, const CUgraphEdgeData**,
                           size_t* dependencies) {
  LOCK;
  for (CUstream other : capturing)
    if (resolve(stream) == &default_stream && other->queue == &default_queue)
      return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  CUgraph graph = resolve(stream)->capture;
  *status = CUstreamCaptureStatus(graph ? 1 + graph->invalid : 0);
  if (id) *id = (u64)graph;
  if (out) *out = graph;
  if (dependencies) *dependencies = 0;
  return CUDA_SUCCESS;
}
API cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* out) {
  return cuStreamGetCaptureInfo(stream, out, 0, 0, 0, 0, 0);
}
API cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}
API cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long) {
  *out = (CUgraphExec) new CUgraph_st(*graph);
  return CUDA_SUCCESS;
}
API cuGraphInstantiateWithParams(CUgraphExec* out, CUgraph graph,
                                 CUDA_GRAPH_INSTANTIATE_PARAMS* params) {
  params->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
  return cuGraphInstantiateWithFlags(out, graph, 0);
}
API cuGraphDestroy(CUgraph graph) {
  LOCK;
  graph->steps.clear();
  return CUDA_SUCCESS;
}
API cuGraphExecDestroy(CUgraphExec graph) { return cuGraphDestroy((CUgraph)graph); }
// A graph keeps its user objects for ever.
API cuUserObjectCreate(CUuserObject* out, void* object, CUhostFn, unsigned, unsigned) {
  *out = (CUuserObject)object;
  return CUDA_SUCCESS;
}
API cuUserObjectRelease(CUuserObject, unsigned) { return CUDA_SUCCESS; }
API cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned, unsigned) { return CUDA_SUCCESS; }
API cuGraphReleaseUserObject(CUgraph, CUuserObject, unsigned) { return CUDA_SUCCESS; }
API cuGraphUpload(CUgraphExec, CUstream) { return CUDA_SUCCESS; }
API cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  LOCK;
  host_counts.graph_launches++;
  if (((CUgraph)graph)->awaited) run_soon(stream);
  for (const Step& step : ((CUgraph)graph)->steps)
    if (int error = enqueue(stream, step)) return (CUresult)error;
  return CUDA_SUCCESS;
}

// Memory

API cuMemAlloc(CUdeviceptr* out, size_t bytes) {
  return allocate((void**)out, bytes, Allocation::DEVICE);
}
API cuMemAllocManaged(CUdeviceptr* out, size_t bytes, unsigned) {
  return allocate((void**)out, bytes, Allocation::MANAGED);
}
API cuMemHostAlloc(void** out, size_t bytes, unsigned) {
  return allocate(out, bytes, Allocation::PINNED);
}
API cuMemAllocHost(void** out, size_t bytes) { return allocate(out, bytes, Allocation::PINNED); }
API cuMemHostRegister(void* address, size_t bytes, unsigned) {
  LOCK;
  if (allocation_at((u64)address)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  allocations[(u64)address] = {Allocation::PINNED, (u64)address, bytes};
  return CUDA_SUCCESS;
}
API cuMemHostUnregister(void* address) {
  CUresult result = wait_until(advance_all);
  LOCK;
  forget_cached_allocations();
  return allocations.erase((u64)address) ? result : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}
API cuMemFree(CUdeviceptr address) { return release(address); }
API cuMemFreeHost(void* address) { return release((u64)address); }
API cuMemHostGetDevicePointer(CUdeviceptr* out, void* address, unsigned) {
  *out = (u64)address;
  return CUDA_SUCCESS;
}
API cuMemGetInfo(size_t* free, size_t* total) {
  *total = total_memory();
  *free = *total - bytes_in_use;
  return CUDA_SUCCESS;
}
API cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  LOCK;
  const Allocation* found = allocation_at(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  if (start) *start = found->start;
  if (bytes) *bytes = found->bytes;
  return CUDA_SUCCESS;
}
API cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  LOCK;
  const Allocation* found = allocation_at(address);
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext*)out = THE_CONTEXT; return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *(int*)out = on_device(found) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_HOST_POINTER: *(u64*)out = address; return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int*)out = 0; return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      *(int*)out = found->kind == Allocation::MANAGED;
      return CUDA_SUCCESS;
    default:
      return refuse(CUDA_ERROR_NOT_SUPPORTED,
                    "the emulator lacks pointer attribute " + std::to_string(attribute));
  }
}
// As on hardware: pageable sources are read at the call (or at a graph's launch), pageable targets
// are written before it returns.
API cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (!bytes) return CUDA_SUCCESS;
  bool pageable_target;
  {
    LOCK;
    const Allocation *target = allocation_at(to), *source = allocation_at(from);
    if ((target && !allocation_at(to, bytes)) || (source && !allocation_at(from, bytes)))
      return refuse(CUDA_ERROR_INVALID_VALUE, "a copy runs past the end of its allocation");
    if (on_device(target) != on_device(source))
      (on_device(target) ? host_counts.bytes_to_device : host_counts.bytes_to_host) += bytes;
    pageable_target = !target;
    auto staged = source || resolve(stream)->capture
                      ? nullptr
                      : std::make_shared<std::string>((char*)from, bytes);
    auto copy = [=] {
      memmove((void*)to, staged ? staged->data() : (char*)from, bytes);
      return true;
    };
    if (int error = enqueue(stream, std::move(copy))) return (CUresult)error;
  }
  return pageable_target ? cuStreamSynchronize(stream) : CUDA_SUCCESS;
}
API cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  CUresult error = cuMemcpyAsync(to, from, bytes, nullptr);
  return error || default_queue.steps.empty() ? error : cuStreamSynchronize(nullptr);
}
API cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return cuMemcpy(to, (u64)from, bytes);
}
API cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return cuMemcpy((u64)to, from, bytes);
}
API cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return cuMemcpyAsync(to, from, bytes, nullptr);
}
API cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream s) {
  return cuMemcpyAsync(to, (u64)from, bytes, s);
}
API cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream s) {
  return cuMemcpyAsync((u64)to, from, bytes, s);
}
API cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream s) {
  return cuMemcpyAsync(to, from, bytes, s);
}
template <class T>
static CUresult fill(CUdeviceptr to, T value, size_t count, CUstream stream) {
  LOCK;
  if (count && !allocation_at(to, count * sizeof(T)))
    return refuse(CUDA_ERROR_INVALID_VALUE, "a memset outside device memory");
  return (CUresult)enqueue(stream, [=] {
    std::fill_n((T*)to, count, value);
    return true;
  });
}
API cuMemsetD8Async(CUdeviceptr to, u8 value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}
API cuMemsetD32Async(CUdeviceptr to, u32 value, size_t count, CUstream stream) {
  return fill(to, value, count, stream);
}
API cuMemsetD8(CUdeviceptr to, u8 value, size_t count) {
  bool pinned = [&] {
    LOCK;
    return count && !on_device(allocation_at(to));
  }();
  CUresult error = fill(to, value, count, nullptr);
  return error || !pinned ? error : cuStreamSynchronize(nullptr);
}

// Modules and launches

API cuModuleLoadData(CUmodule* out, const void* image) {
  if (!strstr((const char*)image, ".target"))
    return refuse(CUDA_ERROR_INVALID_PTX, "only PTX can be emulated, not a cubin");
  void* library = dlopen(built_module((const char*)image).c_str(), RTLD_NOW);
  if (!library) return refuse(CUDA_ERROR_INVALID_PTX, dlerror());
  LOCK;
  CUmodule module = *out = new CUmod_st{((ModuleInfo (*)())dlsym(library, "sg_module"))()};
  for (const KernelInfo* k = module->info.kernels; k->name; k++)
    module->kernels[k->name] = {k, module->info.ptx_path, DEFAULT_SHARED - k->static_shared};
  for (const VariableInfo* v = module->info.variables; v->name; v++)
    allocations[(u64)v->address] = {Allocation::VARIABLE, (u64)v->address, v->bytes};
  return CUDA_SUCCESS;
}
API cuModuleLoad(CUmodule* out, const char* path) {
  std::string image;
  return std::getline(std::ifstream(path), image, '\0') ? cuModuleLoadData(out, image.c_str())
                                                        : CUDA_ERROR_FILE_NOT_FOUND;
}
API cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
API cuModuleGetFunction(CUfunction* out, CUmodule module, const char* name) {
  if (!module->kernels.count(name)) return CUDA_ERROR_NOT_FOUND;
  *out = (CUfunction)&module->kernels[name];
  return CUDA_SUCCESS;
}
API cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule module, const char* name) {
  for (const VariableInfo* v = module->info.variables; v->name; v++)
    if (!strcmp(v->name, name)) {
      if (address) *address = (u64)v->address;
      if (bytes) *bytes = v->bytes;
      return CUDA_SUCCESS;
    }
  return CUDA_ERROR_NOT_FOUND;
}
API cuLibraryLoadData(CUlibrary* out, const void* image, CUjit_option*, void**, unsigned,
                      CUlibraryOption*, void**, unsigned) {
  return cuModuleLoadData((CUmodule*)out, image);
}
API cuLibraryUnload(CUlibrary) { return CUDA_SUCCESS; }
API cuLibraryGetKernel(CUkernel* out, CUlibrary library, const char* name) {
  return cuModuleGetFunction((CUfunction*)out, (CUmodule)library, name);
}
API cuLibraryGetGlobal(CUdeviceptr* address, size_t* bytes, CUlibrary library, const char* name) {
  return cuModuleGetGlobal(address, bytes, (CUmodule)library, name);
}
API cuKernelGetFunction(CUfunction* out, CUkernel kernel) {
  *out = (CUfunction)kernel;
  return CUDA_SUCCESS;
}

// The largest block that fits 65,536 registers, with a thread's registers rounded up to a multiple
// of 8, and the warps rounded down to a multiple of 4.
static int most_threads(const KernelInfo& k) {
  return std::min(k.max_threads, 65536 / ((k.registers + 7) / 8 * 8 * 32) / 4 * 4 * 32);
}

API cuFuncGetAttribute(int* out, CUfunction_attribute attribute, CUfunction function) {
  const Kernel& kernel = *(Kernel*)function;
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *out = most_threads(*kernel.info);
      return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      *out = kernel.info->static_shared;
      return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *out = kernel.info->local_bytes; return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *out = kernel.info->registers; return CUDA_SUCCESS;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      *out = kernel.max_dynamic_shared;
      return CUDA_SUCCESS;
    default: *out = 0; return CUDA_SUCCESS;
  }
}
API cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  Kernel& kernel = *(Kernel*)function;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value + kernel.info->static_shared > MOST_SHARED)
    return refuse(CUDA_ERROR_INVALID_VALUE, "more shared memory than an SM has");
  kernel.max_dynamic_shared = value;
  return CUDA_SUCCESS;
}
API cuKernelGetAttribute(int* out, CUfunction_attribute attribute, CUkernel kernel, CUdevice) {
  return cuFuncGetAttribute(out, attribute, (CUfunction)kernel);
}
API cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice) {
  return cuFuncSetAttribute((CUfunction)kernel, attribute, value);
}
API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* out, CUfunction function, int threads,
                                                size_t shared) {
  const KernelInfo& k = *((Kernel*)function)->info;
  threads = (threads + 31) / 32 * 32;
  *out = std::min(std::min(32, 2048 / threads),
                  std::min<int>(65536 / ((k.registers + 7) / 8 * 8 * threads),
                                (228 << 10) / (k.static_shared + shared + 1024)));
  return CUDA_SUCCESS;
}
API cuOccupancyMaxPotentialBlockSize(int* grid, int* block, CUfunction function, CUoccupancyB2DSize,
                                     size_t, int limit) {
  *block = std::min(most_threads(*((Kernel*)function)->info), limit ? limit : 1024);
  *grid = 2 * setting("SOFTGPU_SMS", 4);
  return CUDA_SUCCESS;
}
API cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                   unsigned by, unsigned bz, unsigned shared, CUstream stream, void** arguments,
                   void**) {
  LOCK;
  const Kernel* kernel = (Kernel*)function;
  const KernelInfo& k = *kernel->info;
  u64 threads = (u64)bx * by * bz;
  if (!gx || !gy || !gz || gx > INT32_MAX || gy > 65535 || gz > 65535 || !threads ||
      threads > k.max_threads || bz > 64)
    return refuse(CUDA_ERROR_INVALID_VALUE,
                  std::string("an empty or oversized grid or block for ") + k.name);
  if (threads > most_threads(k))
    return refuse(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, std::to_string(threads) + " threads of " +
                                                          std::to_string(k.registers) +
                                                          " registers do not fit one SM");
  if (shared > kernel->max_dynamic_shared)
    return refuse(
        CUDA_ERROR_INVALID_VALUE,
        std::to_string(shared) + " bytes of dynamic shared memory: raise the kernel's limit first");
  auto params = std::make_shared<std::vector<u128>>(k.param_bytes / 16 + 1);
  for (int i = 0; i < k.param_count; i++)
    memcpy((u8*)params->data() + k.param_offsets[i], arguments[i], k.param_sizes[i]);
  host_counts.launches += !resolve(stream)->capture;
  return (CUresult)enqueue(stream, [=] {
    if (!pending_error && !run_grid(*kernel, {gx, gy, gz}, {bx, by, bz}, shared,
                                    (u8*)params->data(), kernel->info->param_bytes))
      report_fault();
    return true;
  });
}
API cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}
