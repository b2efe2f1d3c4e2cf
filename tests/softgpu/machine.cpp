// Runs a grid: one fiber per thread, one block at a time, every memory access checked.
// A fiber runs until it ends, or reaches a barrier or a warp-wide instruction. The scheduler takes
// blocks, warps and lanes in a shuffled order, so that code which relies on an order fails.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "state.h"

constexpr u32 SHARED_WINDOW = 1 << 18, STACK_BYTES = (1 << 18) + 320;
alignas(1024) u8 sg_shared[SHARED_WINDOW];
std::map<u64, Allocation> allocations;
std::map<const KernelInfo*, KernelCounts> kernel_counts;
bool profiling;

namespace {

// Switching fibers. On x86-64 a few instructions do it, as swapcontext makes a system call.
#ifdef __x86_64__
struct Context {
  void* stack_pointer;
};
extern "C" void sg_switch(Context* from, Context* to);
asm(".text\nsg_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");
void prepare(Context& context, u8* stack, void (*entry)()) {
  void** top = (void**)(stack + STACK_BYTES) - 2;
  *top = (void*)entry;
  context.stack_pointer = top - 6;
}
#else
typedef ucontext_t Context;
void sg_switch(Context* from, Context* to) { swapcontext(from, to); }
void prepare(Context& context, u8* stack, void (*entry)()) {
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&context, entry, 0);
}
#endif

enum State { NEW, READY, AT_BARRIER, AT_WARP, DONE };
struct Fiber {
  Thread thread;
  Context context;
  u8* stack;
  State state;
  u32 index, mask, present, polls, loads;
  int line;
  u64 value;
  const u64* values;
};
// One access to a 4-byte word: by which thread, to which of its bytes (a bit for each), and when.
// An epoch is the time between two barriers of a block; a warp epoch is the time between two
// warp-wide instructions.
struct Touch {
  u32 epoch, warp_epoch;
  int line;
  u16 thread;
  u8 bytes;
  bool atomic;
};
// The accesses to a word of global memory that a later one could race with. Two readers are kept,
// so that a thread which reads and then writes the word cannot hide another thread's read.
struct History {
  Touch write, first_read, last_read;
};
constexpr u32 PAGE_WORDS = 256;
// One lane's access while profiling. `turn` counts the lane's earlier visits to this PTX line, and
// `unit` is the number of a 32-byte sector of global memory, or of a word of shared memory.
struct Request {
  int line;
  u32 turn;
  Space space;
  u64 unit;
  bool atomic;
};

Fiber fibers[1024], *current;
Context scheduler;
const Kernel* kernel;
KernelCounts* counts;
u8 *params, *stacks;
std::vector<u8*> free_stacks;
u32 param_size, shared_end, votes, last_votes;
bool faulted, watching_global;
u32 epoch, block_epoch, grid_epoch, warp_epochs[32], syncwarp_epochs[32];
// The values that lanes exchange: by warp, by the first lane of the group, and by lane.
u64 snapshots[32][32][32];
Touch writes[SHARED_WINDOW / 4], reads[SHARED_WINDOW / 4];  // the last, for each shared word
// This grid's histories. Pages are reused uncleared, as touches before `grid_epoch` never count.
std::unordered_map<u64, History*> pages;
std::vector<History*> page_pool;
struct {
  u64 page;
  History* words;
} recent_pages[1024];
// The bounds of the allocation that each PTX line (modulo 256) accessed last.
struct {
  u64 start, end;
} cached_bounds[256];
std::unordered_map<u64, u64> atomics_by_sector;
u64 longest, longest_loads;  // of any one thread of this grid
std::vector<Request> requests;
std::unordered_map<u64, u32> turns;
std::mt19937 order(setting("SOFTGPU_SEED", 0));

void pause_as(State state, int line) {
  current->state = state;
  current->line = line;
  sg_switch(&current->context, &scheduler);
}

void fiber_main() {
  kernel->info->entry(&current->thread, params);
  sg_exit();
}

void print_fault(const Fiber& fiber, int line, const char* message) {
  const Thread& t = fiber.thread;
  fprintf(stderr,
          "softgpu: %s\n  kernel %.100s\n  block (%u,%u,%u) thread (%u,%u,%u)\n  at %s:%d\n",
          message, kernel->info->name, t.ctaid.x, t.ctaid.y, t.ctaid.z, t.tid.x, t.tid.y, t.tid.z,
          kernel->ptx_path, line);
  faulted = true;
}

// Whether another thread of this block touched the same bytes with nothing to order the two.
inline bool unordered_with(const Touch& other, u8 bytes, bool atomic,
                           const u32* ordering = warp_epochs) {
  return other.epoch == epoch && other.thread != current->index && (other.bytes & bytes) &&
         !(atomic && other.atomic) &&
         !(other.thread / 32 == current->thread.warp &&
           other.warp_epoch != ordering[other.thread / 32]);
}

void check_shared_races(Access access, u32 offset, u32 size, int line, const void* stored) {
  bool atomic = access >= ATOMIC, writing = access == ATOMIC || stored;
  bool changes = writing && !(stored && !memcmp(stored, sg_shared + offset, size));
  u8 bytes = size < 4 ? ((1 << size) - 1) << offset % 4 : 15;
  for (u32 word = offset / 4; word <= (offset + size - 1) / 4; word++) {
    const Touch* other = (!writing || changes) && unordered_with(writes[word], bytes, atomic)
                             ? &writes[word]
                         : changes && unordered_with(reads[word], bytes, atomic) ? &reads[word]
                                                                                 : nullptr;
    if (other)
      sg_fault(
          line,
          "race on shared byte %u: thread %u touched it at PTX line %d, with no barrier between",
          offset - SHARED_START, other->thread, other->line);
    (writing ? writes : reads)[word] = {
        epoch, warp_epochs[current->thread.warp], line, (u16)current->index, bytes, atomic};
  }
}

inline History& history_of(u64 word) {
  u64 page = word / PAGE_WORDS;
  auto& recent = recent_pages[(page ^ page >> 10) % 1024];
  if (recent.page != page) {
    auto [found, is_new] = pages.try_emplace(page);
    if (is_new && pages.size() > page_pool.size()) page_pool.push_back(new History[PAGE_WORDS]());
    if (is_new) found->second = page_pool[pages.size() - 1];
    recent = {page, found->second};
  }
  return recent.words[word % PAGE_WORDS];
}

// Nothing orders the blocks of a grid; within one, barriers do. Within a warp, any warp-wide
// instruction shows that earlier loads are done, but only __syncwarp publishes stores.
inline bool clashes_with(const Touch& other, u8 bytes, bool atomic,
                         const u32* ordering = warp_epochs) {
  if (other.epoch >= block_epoch) return unordered_with(other, bytes, atomic, ordering);
  return other.epoch >= grid_epoch && (other.bytes & bytes) && !(atomic && other.atomic);
}

void check_global_races(Access access, u64 address, u32 size, int line, const void* stored) {
  bool atomic = access >= ATOMIC, writing = access == ATOMIC || stored;
  bool changes = writing && !(stored && !memcmp(stored, (u8*)address, size));
  u8 bytes = size < 4 ? ((1 << size) - 1) << address % 4 : 15;
  u32 warp_epoch = (writing ? syncwarp_epochs : warp_epochs)[current->thread.warp];
  Touch mine = {epoch, warp_epoch, line, (u16)current->index, bytes, atomic};
  for (u64 word = address / 4; word <= (address + size - 1) / 4; word++) {
    History& past = history_of(word);
    const Touch* other =
        (!writing || changes) && clashes_with(past.write, bytes, atomic, syncwarp_epochs)
            ? &past.write
        : changes && clashes_with(past.first_read, bytes, atomic) ? &past.first_read
        : changes && clashes_with(past.last_read, bytes, atomic)  ? &past.last_read
                                                                  : nullptr;
    if (other)
      sg_fault(line,
               "race on global memory at %#lx: thread %u of %s block %s it at PTX line %d, with no "
               "barrier between",
               4 * word, other->thread, other->epoch < block_epoch ? "another" : "this",
               other == &past.write ? "wrote" : "read", other->line);
    if (!writing)
      (clashes_with(past.first_read, 15, false) ? past.last_read : past.first_read) = mine;
    else if (changes || past.write.epoch >= grid_epoch)
      past.write = mine;
  }
}

// A warp's n-th visits to one instruction count as one request, which is exact for convergent code.
void record(Space space, Access access, u64 address, u32 size, int line) {
  u32 turn = turns[(u64)line << 5 | current->thread.lane]++, unit = space == SHARED ? 4 : 32;
  for (u64 u = address / unit; u <= (address + size - 1) / unit; u++)
    requests.push_back({line, turn, space, u, access == ATOMIC});
  if (space == GLOBAL && access == ATOMIC) {
    counts->global_atomics++;
    atomics_by_sector[address / 32]++;
  }
  current->loads += space == GLOBAL && access == LOAD;
}

// Adds the recorded accesses of one warp to the counts of sectors and of bank passes.
void count_requests() {
  auto key = [](const Request& r) { return std::tie(r.line, r.turn, r.unit); };
  std::sort(requests.begin(), requests.end(), [&](auto& a, auto& b) { return key(a) < key(b); });
  for (size_t i = 0, j; i < requests.size(); i = j) {
    u32 banks[32] = {}, distinct = 0;
    for (j = i; j < requests.size() && requests[j].line == requests[i].line &&
                requests[j].turn == requests[i].turn;
         j++) {
      bool fresh = j == i || requests[j].unit != requests[j - 1].unit;
      distinct += fresh;
      banks[requests[j].unit % 32] += fresh || requests[j].atomic;
    }
    if (requests[i].space == GLOBAL) {
      counts->sectors += distinct;
    } else {
      counts->shared_accesses++;
      counts->shared_wavefronts += *std::max_element(banks, banks + 32);
    }
  }
  requests.clear();
  turns.clear();
}

// Wakes every group of lanes whose members have all reached their warp-wide instruction.
bool release_groups(Fiber* lanes, u32 size) {
  bool released = false;
  for (u32 first = 0; first < size; first++) {
    if (lanes[first].state != AT_WARP) continue;
    u32 mask = lanes[first].mask, group = 0, missing = 0;
    for (u32 i = 0; i < size; i++) {
      bool here = lanes[i].state == AT_WARP && lanes[i].mask == mask &&
                  (mask || lanes[i].line == lanes[first].line);
      group |= (u32)here << i;
      missing |= (u32)(!here && lanes[i].state != DONE) << i;
    }
    if (missing & mask) continue;
    u64* snapshot = snapshots[lanes->thread.warp][first];
    for (u32 i = 0; i < size; i++)
      if (group >> i & 1) {
        snapshot[i] = lanes[i].value;
        lanes[i].values = snapshot;
        lanes[i].present = group;
        lanes[i].state = READY;
      }
    warp_epochs[lanes->thread.warp]++;
    syncwarp_epochs[lanes->thread.warp] += lanes[first].value == SYNCWARP;
    released = true;
  }
  return released;
}

// Runs a warp's lanes until each has ended, yielded, or must wait for other warps.
void run_warp(Fiber* lanes, u32 size) {
  do {
    u32 flip = order() % 32;
    for (u32 i = 0; i < 32 && !faulted; i++) {
      if ((i ^ flip) >= size) continue;
      current = lanes + (i ^ flip);
      if (current->state == NEW) {
        current->stack = free_stacks.back();
        free_stacks.pop_back();
        prepare(current->context, current->stack, fiber_main);
      } else if (current->state != READY) {
        continue;
      }
      sg_switch(&scheduler, &current->context);
      if (current->state != DONE) continue;
      free_stacks.push_back(current->stack);
      counts->instructions += current->thread.instructions;
      longest = std::max(longest, current->thread.instructions);
      longest_loads = std::max<u64>(longest_loads, current->loads);
    }
  } while (!faulted && release_groups(lanes, size));
  if (profiling) count_requests();
}

void run_block(u32 threads) {
  memset(sg_shared + SHARED_START, 0xCD, shared_end - SHARED_START);
  std::vector<u32> warps((threads + 31) / 32);
  std::iota(warps.begin(), warps.end(), 0);
  block_epoch = ++epoch;
  votes = 0;
  while (!faulted) {
    std::shuffle(warps.begin(), warps.end(), order);
    for (u32 warp : warps) run_warp(fibers + 32 * warp, std::min(32u, threads - 32 * warp));
    u32 in_state[DONE + 1] = {};
    for (u32 i = 0; i < threads; i++) in_state[fibers[i].state]++;
    if (faulted || in_state[DONE] == threads) return;
    if (in_state[READY]) continue;
    for (u32 i = 0; i < threads; i++) {
      if (fibers[i].state == AT_WARP)
        return print_fault(
            fibers[i], fibers[i].line,
            "deadlock: a lane named in this warp instruction's mask never reaches it");
      if (fibers[i].state == AT_BARRIER) fibers[i].state = READY;
    }
    epoch++;
    last_votes = votes;
    votes = 0;
  }
}

Dim unflatten(u64 i, Dim extent) {
  return {u32(i % extent.x), u32(i / extent.x % extent.y), u32(i / extent.x / extent.y)};
}

}  // namespace

const Allocation* allocation_at(u64 address, u64 bytes) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const Allocation& found = std::prev(after)->second;
  return address - found.start < found.bytes && bytes <= found.start + found.bytes - address
             ? &found
             : nullptr;
}

void forget_cached_allocations() { memset(cached_bounds, 0, sizeof cached_bounds); }

Space sg_space(u64 address) {
  if (address - (u64)current->stack < STACK_BYTES || address - (u64)params < param_size)
    return LOCAL;
  return address - (u64)sg_shared < SHARED_WINDOW ? SHARED : GLOBAL;
}

u8* sg_memory(Space space, Access access, u64 address, u32 bytes, int line, const void* stored) {
  if (address & (std::bit_ceil(bytes) - 1))
    sg_fault(line, "misaligned %u-byte access at %#lx", bytes, address);
  if (space == GENERIC) {
    if ((space = sg_space(address)) == LOCAL) return (u8*)address;
    if (space == SHARED) address -= (u64)sg_shared;
  }
  // A thread that spins on a flag lets the rest of its block run.
  if (access >= ATOMIC && ++current->polls % 65536 == 0) sg_yield();
  if (space == SHARED) {
    address = (u32)address;
    if (address < SHARED_START || address + bytes > shared_end)
      sg_fault(line, "shared access at byte %ld of %u", (long)address - SHARED_START,
               shared_end - SHARED_START);
    check_shared_races(access, address, bytes, line, stored);
  } else if (auto& range = cached_bounds[line % 256];
             address < range.start || address > range.end - bytes || !range.end) {
    const Allocation* found = allocation_at(address, bytes);
    if (!found)
      sg_fault(line, "%u-byte %s at %#lx is outside device memory", bytes,
               access == LOAD ? "read" : "write", address);
    if (found->bytes >= 16) range = {found->start, found->start + found->bytes};
  }
  if (space == GLOBAL && watching_global) check_global_races(access, address, bytes, line, stored);
  if (profiling) record(space, access, address, bytes, line);
  return space == SHARED ? sg_shared + address : (u8*)address;
}

u32 sg_barrier(bool vote, int line) {
  votes += vote;
  pause_as(AT_BARRIER, line);
  return last_votes;
}

const u64* sg_warp(u32 mask, u64 value, u32* present, int line) {
  if (mask && !(mask >> current->thread.lane & 1))
    sg_fault(line, "this lane is not in its own mask %#x", mask);
  current->mask = mask;
  current->value = value;
  pause_as(AT_WARP, line);
  *present = current->present;
  return current->values;
}

void sg_fence() { watching_global = false; }

void sg_yield() { pause_as(READY, 0); }

void sg_exit() {
  pause_as(DONE, 0);
  abort();
}

void sg_fault(int line, const char* format, ...) {
  char message[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  print_fault(*current, line, message);
  sg_exit();
}

int sg_printf(const char* format, const u8* arguments) {
  for (size_t at = 0; *format; format++) {
    if (*format != '%' || *++format == '%') {
      putchar(*format);
      continue;
    }
    std::string spec = "%" + std::string(format, strcspn(format, "diuxXcspfeEgG") + 1);
    format += spec.size() - 2;
    size_t size = strchr("spfeEgG", *format) || spec.find('l') != spec.npos ? 8 : 4;
    at = (at + size - 1) / size * size;
    if (strchr("feEgG", *format))
      printf(spec.c_str(), peek<f64>(arguments + at));
    else
      printf(spec.c_str(), size == 8 ? peek<u64>(arguments + at) : peek<u32>(arguments + at));
    at += size;
  }
  return fflush(stdout);
}

bool run_grid(const Kernel& to_run, Dim grid, Dim block, u32 dynamic_shared, u8* arguments,
              u32 argument_bytes) {
  if (!stacks)
    stacks = (u8*)mmap(nullptr, 1024ul * STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  free_stacks.clear();
  for (u64 i = 0; i < 1024; i++) free_stacks.push_back(stacks + i * STACK_BYTES);
  kernel = &to_run;
  params = arguments;
  param_size = argument_bytes;
  faulted = false;
  static const bool watches_global = setting("SOFTGPU_GLOBAL_RACES", 1);
  watching_global = watches_global;
  grid_epoch = epoch + 1;
  pages.clear();
  memset(recent_pages, 0, sizeof recent_pages);
  atomics_by_sector = {};
  longest = longest_loads = 0;
  u32 dynamic_offset = (to_run.info->static_shared_end + 15) / 16 * 16;
  shared_end = SHARED_START +
               (dynamic_shared ? dynamic_offset + dynamic_shared : to_run.info->static_shared_end);
  if (shared_end > SHARED_WINDOW) {
    fprintf(stderr, "softgpu: the module's shared variables outgrow the emulator\n");
    return false;
  }
  u32 threads = block.x * block.y * block.z;
  std::vector<u32> blocks((u64)grid.x * grid.y * grid.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), order);
  counts = &kernel_counts[to_run.info];
  counts->launches++;
  counts->threads += blocks.size() * threads;
  for (u32 i = 0; i < threads; i++) {
    fibers[i].thread = {unflatten(i, block), block,         {}, grid, i % 32, i / 32,
                        dynamic_shared,      dynamic_offset};
    fibers[i].index = i;
  }
  for (u32 index : blocks) {
    Dim position = unflatten(index, grid);
    for (u32 i = 0; i < threads; i++) {
      fibers[i].thread.ctaid = position;
      fibers[i].thread.instructions = fibers[i].polls = fibers[i].loads = 0;
      fibers[i].state = NEW;
    }
    run_block(threads);
    if (faulted) return false;
  }
  u64 hottest = 0;
  for (auto [sector, atomics] : atomics_by_sector) hottest = std::max(hottest, atomics);
  counts->longest += longest;
  counts->longest_loads += longest_loads;
  counts->hottest += hottest;
  return true;
}
