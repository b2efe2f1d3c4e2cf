// NCCL between processes on one machine, through files. It keeps NCCL's pitfalls on purpose:
// - A collective returns at once and blocks its stream, and a dead peer hangs the rest until abort.
// - On a non-blocking communicator, a collective joins its stream only when the host polls for it.
// - Abort and destroy do not return while a graph that captured the communicator exists.
#include <cuda.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "state.h"

#define API extern "C" int

enum { SUCCESS, CUDA_ERROR, INTERNAL_ERROR = 3, INVALID_ARGUMENT, INVALID_USAGE, IN_PROGRESS = 7 };
enum { SUM, PRODUCT, MAX, MIN };
struct UniqueId {
  char stem[128];
};
struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};
typedef std::vector<std::string> Parts;  // one message from each rank

// Each rank has two files, and writes them in alternate rounds, so that it never overwrites a
// message that a slower rank has yet to read. A file starts with the 8-byte stamp of its round.
// The files are unlinked once every rank has them open.
struct Communicator {
  std::string stem;
  int size, rank;
  bool blocking;
  int status = IN_PROGRESS;
  bool aborted = false, posted = false;
  u64 round = 0;
  std::vector<int> files;
  std::vector<std::function<int()>> unqueued;
  std::shared_ptr<int> held_by_graphs = std::make_shared<int>();

  std::string path(int file) { return stem + "." + std::to_string(file); }
  void remove_names() {
    for (int i = 0; i < 2 * size; i++) unlink(path(i).c_str());
  }

  // Posts this rank's message once, and returns everyone's when all are there.
  bool exchange(const std::function<std::string()>& message, Parts& parts) {
    auto file = [&](int from) { return files[2 * from + round % 2]; };
    u64 stamp = round + 1;
    if (!std::exchange(posted, true)) {
      std::string text = message();
      pwrite(file(rank), text.data(), text.size(), 8);
      ftruncate(file(rank), 8 + text.size());
      pwrite(file(rank), &stamp, 8, 0);
    }
    for (int from = 0; from < size; from++)
      if (u64 seen = 0; pread(file(from), &seen, 8, 0) != 8 || seen != stamp) return false;
    for (int from = 0; from < size; from++) {
      std::string& part = parts.emplace_back(lseek(file(from), 0, SEEK_END) - 8, 0);
      pread(file(from), part.data(), part.size(), 8);
    }
    round++;
    posted = false;
    return true;
  }

  // Advances initialisation, in which ranks tell each other their GPUs, and returns the status.
  int join() {
    LOCK;
    Parts devices;
    if (round || aborted) return status;
    while (files.size() < 2 * size)
      files.push_back(open(path(files.size()).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    if (!exchange([] { return std::to_string(physical_device()); }, devices)) return status;
    remove_names();
    for (int i = 0; i < size; i++)
      for (int j = 0; j < i; j++)
        if (devices[i] == devices[j] && !setting("NCCL_MULTI_RANK_GPU_ENABLE", 0))
          return status = INVALID_USAGE;
    return status = SUCCESS;
  }
};

static thread_local int group_depth, group_result;
static const int SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8};  // in bytes, by ncclDataType_t

template <class T>
static void fold(T* into, const T* from, size_t count, int op) {
  for (size_t i = 0; i < count; i++)
    into[i] = op == SUM       ? into[i] + from[i]
              : op == PRODUCT ? into[i] * from[i]
              : op == MAX     ? std::max(into[i], from[i])
                              : std::min(into[i], from[i]);
}

static std::string reduce(Parts& parts, size_t count, int type, int op) {
  for (size_t i = 1; i < parts.size(); i++) {
    switch (type) {
#define FOLD_AS(code, T) \
  case code: fold((T*)parts[0].data(), (T*)parts[i].data(), count, op); break;
      FOLD_AS(0, s8)
      FOLD_AS(1, u8)
      FOLD_AS(2, s32)
      FOLD_AS(3, u32)
      FOLD_AS(4, s64)
      FOLD_AS(5, u64)
      FOLD_AS(6, f16)
      FOLD_AS(7, f32)
      FOLD_AS(8, f64)
    }
  }
  return parts[0];
}

// Queues an exchange of `sent` bytes from each rank, whose result `combine` makes from all their
// messages. `call` describes the call and heads each message, so that ranks that disagree show.
static int collective(Communicator* comm, void* stream, std::string call, const void* send,
                      size_t sent, void* receive, size_t received,
                      std::function<std::string(Parts&)> combine) {
  LOCK;
  if (comm->status != SUCCESS || comm->aborted) return INVALID_USAGE;
  if (!group_depth && !comm->unqueued.empty()) {
    fprintf(
        stderr,
        "softgpu: NCCL %s was called before ncclCommGetAsyncError reported the last call done\n",
        call.c_str());
    return INVALID_ARGUMENT;
  }
  if ((sent && !allocation_at((u64)send, sent)) ||
      (received && !allocation_at((u64)receive, received))) {
    fprintf(stderr, "softgpu: NCCL %s was given a buffer outside device memory\n", call.c_str());
    return INVALID_ARGUMENT;
  }
  call.resize(64, ' ');
  auto step = [=] {
    Parts parts;
    if (comm->aborted) {  // NCCL's kernels stop waiting, and store whatever their buffers hold.
      memset(receive, 0x4D, received);
      return true;
    }
    if (!comm->exchange([&] { return call + std::string((char*)send, sent); }, parts)) return false;
    host_counts.collectives++;
    for (std::string& part : parts) {
      if (part.compare(0, 64, call)) {
        fprintf(stderr,
                "softgpu: ranks disagree on a collective (hardware would hang):\n  %s\n  %.64s\n",
                call.c_str(), part.c_str());
        report_fault();
        return true;
      }
      part.erase(0, 64);
    }
    memcpy(receive, combine(parts).data(), received);
    return true;
  };
  auto queue = [=] {
    CUstreamCaptureStatus captured;
    cuStreamIsCapturing((CUstream)stream, &captured);
    run_soon(stream);
    return enqueue(stream,
                   [step, hold = captured ? comm->held_by_graphs : nullptr] { return step(); })
               ? CUDA_ERROR
               : SUCCESS;
  };
  if (comm->blocking) return queue();
  comm->unqueued.push_back(queue);
  if (!group_depth) return IN_PROGRESS;
  group_result = IN_PROGRESS;
  return SUCCESS;
}

static std::string describe(const char* name, size_t count, int type, int extra) {
  return std::string(name) + " count=" + std::to_string(count) + " type=" + std::to_string(type) +
         " op/root=" + std::to_string(extra);
}

extern "C" const char* ncclGetErrorString(int code) {
  return code == INVALID_USAGE      ? "invalid usage"
         : code == INVALID_ARGUMENT ? "invalid argument"
                                    : "error";
}
extern "C" const char* ncclGetLastError(Communicator*) { return ""; }
API ncclGetVersion(int* out) {
  *out = 23203;
  return SUCCESS;
}
API ncclGetUniqueId(UniqueId* out) {
  *out = {};
  snprintf(out->stem, sizeof out->stem, "%s/softgpu-nccl-%d-%x", P_tmpdir, getpid(),
           std::random_device()());
  return SUCCESS;
}
API ncclCommInitRankConfig(Communicator** out, int size, UniqueId id, int rank, Config* config) {
  Communicator* comm = *out =
      new Communicator{id.stem, size, rank, !config || config->blocking != 0};
  if (!comm->blocking) {
    comm->join();
    return IN_PROGRESS;
  }
  while (comm->join() == IN_PROGRESS) usleep(1000);
  return comm->status;
}
API ncclCommInitRank(Communicator** out, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(out, size, id, rank, nullptr);
}
API ncclCommInitRankScalable(Communicator** out, int size, int rank, int, UniqueId* ids,
                             Config* config) {
  return ncclCommInitRankConfig(out, size, *ids, rank, config);
}
API ncclCommGetAsyncError(Communicator* comm, int* out) {
  LOCK;
  for (auto& queue : std::exchange(comm->unqueued, {}))
    if (int error = queue()) comm->status = error;
  *out = comm->join();
  return SUCCESS;
}
API ncclCommAbort(Communicator* comm) {
  if (!comm) return SUCCESS;
  {
    LOCK;
    comm->aborted = true;
    comm->remove_names();
    for (int file : std::exchange(comm->files, {})) close(file);
  }
  for (int waited = 0; comm->held_by_graphs.use_count() > 1; waited++) {
    if (waited == 500)
      fprintf(stderr,
              "softgpu: NCCL is waiting for the graphs that captured this communicator to be "
              "destroyed\n");
    cuCtxSynchronize();
    usleep(10000);
  }
  return SUCCESS;
}
API ncclCommFinalize(Communicator*) { return SUCCESS; }
API ncclCommDestroy(Communicator* comm) {
  if (comm && !comm->aborted) cuCtxSynchronize();
  return ncclCommAbort(comm);
}
API ncclCommCount(Communicator* comm, int* out) {
  *out = comm->size;
  return SUCCESS;
}
API ncclCommUserRank(Communicator* comm, int* out) {
  *out = comm->rank;
  return SUCCESS;
}
API ncclCommCuDevice(Communicator*, int* out) {
  *out = 0;
  return SUCCESS;
}
API ncclGroupStart() {
  group_depth++;
  return SUCCESS;
}
API ncclGroupEnd() {
  return !group_depth    ? INVALID_USAGE
         : --group_depth ? SUCCESS
                         : std::exchange(group_result, SUCCESS);
}

API ncclAllReduce(const void* send, void* receive, size_t count, int type, int op,
                  Communicator* comm, void* stream) {
  if (type > 8 || op > MIN) return INVALID_ARGUMENT;
  size_t bytes = count * SIZES[type];
  return collective(comm, stream, describe("allreduce", count, type, op), send, bytes, receive,
                    bytes, [=](Parts& parts) { return reduce(parts, count, type, op); });
}
API ncclReduceScatter(const void* send, void* receive, size_t count, int type, int op,
                      Communicator* comm, void* stream) {
  if (type > 8 || op > MIN) return INVALID_ARGUMENT;
  size_t bytes = count * SIZES[type];
  return collective(comm, stream, describe("reducescatter", count, type, op), send,
                    bytes * comm->size, receive, bytes, [=](Parts& parts) {
                      return reduce(parts, count * comm->size, type, op).substr(bytes * comm->rank);
                    });
}
API ncclAllGather(const void* send, void* receive, size_t count, int type, Communicator* comm,
                  void* stream) {
  size_t bytes = count * SIZES[type];
  return collective(comm, stream, describe("allgather", count, type, 0), send, bytes, receive,
                    bytes * comm->size, [](Parts& parts) {
                      std::string all;
                      for (const std::string& part : parts) all += part;
                      return all;
                    });
}
API ncclBroadcast(const void* send, void* receive, size_t count, int type, int root,
                  Communicator* comm, void* stream) {
  size_t bytes = count * SIZES[type];
  return collective(comm, stream, describe("broadcast", count, type, root), send,
                    comm->rank == root ? bytes : 0, receive, bytes,
                    [=](Parts& parts) { return parts[root]; });
}
API ncclBcast(void* buffer, size_t count, int type, int root, Communicator* comm, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

#define LACKING(name)                                           \
  API name() {                                                  \
    fprintf(stderr, "softgpu: the emulator lacks " #name "\n"); \
    return INTERNAL_ERROR;                                      \
  }
LACKING(ncclCommInitAll)
LACKING(ncclCommSplit)
LACKING(ncclReduce)
LACKING(ncclSend)
LACKING(ncclRecv)
