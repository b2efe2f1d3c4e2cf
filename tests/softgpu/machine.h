// What a translated kernel sees of the emulated GPU: its thread, memory, barriers and arithmetic.
// The C++ that ptx2cpp.py writes includes only this file. machine.cpp defines the `sg_` functions.
#pragma once
#include <fenv.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8;
typedef int8_t s8;
typedef uint16_t u16;
typedef int16_t s16;
typedef uint32_t u32;
typedef int32_t s32;
typedef uint64_t u64;
typedef int64_t s64;
#ifdef __aarch64__
typedef __fp16 f16;
#else
typedef _Float16 f16;
#endif
typedef float f32;
typedef double f64;
typedef unsigned __int128 u128;
typedef __int128 s128;

struct Dim {
  u32 x, y, z;
};
// What one CUDA thread can read about itself. The first fields are named as PTX names them.
struct Thread {
  Dim tid, ntid, ctaid, nctaid;
  u32 lane, warp, dynamic_shared, dynamic_offset;
  u64 instructions;
};

// What a translated module tells the driver. Its lists end with an entry whose name is null.
struct KernelInfo {
  const char* name;
  void (*entry)(Thread*, u8* params);
  int param_count;
  const int *param_offsets, *param_sizes;
  int param_bytes, static_shared, registers, local_bytes, max_threads, static_shared_end;
};
struct VariableInfo {
  const char* name;
  void* address;
  u64 bytes;
};
struct ModuleInfo {
  const char* ptx_path;
  const KernelInfo* kernels;
  const VariableInfo* variables;
};

enum Space { GENERIC, GLOBAL, SHARED, LOCAL };
enum Access { LOAD, STORE, ATOMIC, VOLATILE };
// The address of the first byte of shared memory. An access below it is a fault.
constexpr u32 SHARED_START = 1024;
constexpr u64 SYNCWARP = 0xBA55BA55BA55BA55;  // the value that __syncwarp gives `sg_warp`

extern "C" {
extern u8 sg_shared[];
// Checks bounds, alignment and races, and returns the host address. `line` is the PTX line.
u8* sg_memory(Space, Access, u64 address, u32 bytes, int line, const void* stored = nullptr);
u32 sg_barrier(bool vote, int line);  // returns how many threads voted true
// Waits for the lanes of `mask`, and returns each lane's `value`. `present` is set to the lanes
// that took part. A mask of 0 joins whichever lanes are waiting at the same line.
const u64* sg_warp(u32 mask, u64 value, u32* present, int line);
Space sg_space(u64 generic_address);
void sg_yield();  // lets the block's other threads run
void sg_fence();  // a grid that orders its own accesses is no longer watched for global races
[[noreturn]] void sg_exit();
[[noreturn]] void sg_fault(int line, const char* format, ...);
int sg_printf(const char* format, const u8* arguments);
}

#define INLINE static inline __attribute__((always_inline))

// Every register is 64 bits wide: `as` reads one as a type, `bits` widens a value into one.
template <class T>
INLINE T as(u64 r) {
  T v;
  memcpy(&v, &r, sizeof v);
  return v;
}
template <class T>
INLINE u64 bits(T v) {
  return (u64)v;
}
INLINE u64 bits(f16 v) {
  u16 r;
  memcpy(&r, &v, 2);
  return r;
}
INLINE u64 bits(f32 v) {
  u32 r;
  memcpy(&r, &v, 4);
  return r;
}
INLINE u64 bits(f64 v) {
  u64 r;
  memcpy(&r, &v, 8);
  return r;
}
template <class T>
INLINE T peek(const u8* p) {
  T v;
  memcpy(&v, p, sizeof v);
  return v;
}
template <class T>
INLINE void poke(u8* p, T v) {
  memcpy(p, &v, sizeof v);
}

INLINE f32 ftz(f32 v) { return fabsf(v) < 0x1p-126f ? copysignf(0, v) : v; }
// A GPU gives every float32 NaN the same bits.
INLINE f32 canonical(f32 v) { return v != v ? as<f32>(0x7FFFFFFF) : v; }
template <class T>
INLINE T saturate(T v) {
  return v > 0 ? (v < 1 ? v : 1) : 0;
}
// Hides a value from the compiler, which could otherwise move its arithmetic across `fesetround`.
template <class T>
INLINE T unfolded(T v) {
  volatile T held = v;
  return held;
}
#define ROUNDED(mode, T, e)   \
  ({                          \
    fesetround(mode);         \
    T v_ = unfolded<T>(e);    \
    fesetround(FE_TONEAREST); \
    v_;                       \
  })

// The helpers below follow PTX where C++ is undefined or differs: NaN, overflow, division by zero
// and long shifts.
template <class T>
INLINE T lowest() {
  return (T)-1 < 0 ? (T)(1ull << (8 * sizeof(T) - 1)) : 0;
}
template <class T>
INLINE T highest() {
  return (T)~lowest<T>();
}
template <class T, class F>
INLINE T float_to_int(F v) {
  if (v != v) return sizeof(T) == 8 || sizeof(F) == 8 ? (T)(1ull << (8 * sizeof(T) - 1)) : 0;
  return (f64)v <= (f64)lowest<T>()    ? lowest<T>()
         : (f64)v >= (f64)highest<T>() ? highest<T>()
                                       : (T)v;
}
template <class T>
INLINE T clamp_int(s128 v) {
  return v < lowest<T>() ? lowest<T>() : v > highest<T>() ? highest<T>() : (T)v;
}
template <class T>
INLINE T int_div(T a, T b) {
  return !b ? (T)-1 : (T)-1 < 0 && b == (T)-1 ? (T) - (u64)a : a / b;
}
template <class T>
INLINE T int_rem(T a, T b) {
  return !b ? (T)-1 : (T)-1 < 0 && b == (T)-1 ? 0 : a % b;
}
template <class T>
INLINE T mul_hi(T a, T b) {
  return (T)(((u128)(s128)a * (u128)(s128)b) >> (8 * sizeof(T)));
}
template <class T>
INLINE T shift_left(T a, u32 n) {
  return n >= 8 * sizeof(T) ? 0 : (T)((u64)a << n);
}
template <class T>
INLINE T shift_right(T a, u32 n) {
  return n >= 8 * sizeof(T) ? (a < 0 ? -1 : 0) : a >> n;
}
template <class T>
INLINE T float_min(T a, T b) {
  return a != a ? b : b != b || a < b || (a == b && signbit((f64)a)) ? a : b;
}
template <class T>
INLINE T float_max(T a, T b) {
  return a != a ? b : b != b || a > b || (a == b && signbit((f64)b)) ? a : b;
}

template <class T>
static T field_extract(T a, u32 start, u32 length) {
  const u32 top = 8 * sizeof(T) - 1;
  start &= 255, length &= 255;
  u32 last = start + length - 1;
  u64 sign = (T)-1 < 0 && length ? (u64)a >> (last < top ? last : top) & 1 : 0, out = 0;
  for (u32 i = 0; i <= top; i++)
    out |= (i < length && start + i <= top ? (u64)a >> (start + i) & 1 : sign) << i;
  return (T)out;
}
template <class T>
static T field_insert(T a, T b, u32 start, u32 length) {
  start &= 255, length &= 255;
  for (u32 i = 0; i < length && start + i < 8 * sizeof(T); i++)
    b = (b & ~((T)1 << (start + i))) | ((a >> i & 1) << (start + i));
  return b;
}
template <class T>
static T reverse_bits(T a) {
  T out = 0;
  for (u32 i = 0; i < 8 * sizeof(T); i++) out = out << 1 | (a >> i & 1);
  return out;
}
template <class T>
static u32 highest_bit(T a, bool as_shift) {
  u64 v = a < 0 ? ~(u64)a : (u64)a;
  if (!v) return ~0u;
  u32 at = 63 - __builtin_clzll(v);
  return as_shift ? 8 * sizeof(T) - 1 - at : at;
}
INLINE u32 nth_set_bit(u32 mask, u32 at, s32 n) {
  if (!n) return mask >> at & 1 ? at : ~0u;
  for (int step = n > 0 ? 1 : -1; at < 32; at += step)
    if (mask >> at & 1 && !(n -= step)) return at;
  return ~0u;
}
INLINE u32 permute(u32 a, u32 b, u32 selector) {
  u64 source = (u64)b << 32 | a;
  u32 out = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    u32 byte = source >> 8 * (selector & 7) & 255;
    out |= (selector & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * i;
  }
  return out;
}
INLINE u32 lop3(u32 a, u32 b, u32 c, u32 table) {
  u32 out = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) out |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return out;
}

enum Shuffle { UP, DOWN, BFLY, IDX };
// `b` and `c` are the operands of PTX's shfl. A lane that took no part gives the filler 0xCD.
INLINE u32 shuffle(Thread* t, Shuffle mode, u32 value, u32 b, u32 c, u32 mask, u64* in_range,
                   int line) {
  u32 present;
  const u64* values = sg_warp(mask, value, &present, line);
  int lane = t->lane, by = b & 31, segment = c >> 8 & 31;
  int last = (lane & segment) | (c & 31 & ~segment);
  int from = mode == UP     ? lane - by
             : mode == DOWN ? lane + by
             : mode == BFLY ? lane ^ by
                            : (lane & segment) | (by & ~segment);
  *in_range = mode == UP ? from >= last : from <= last;
  if (!*in_range) from = lane;
  return present >> from & 1 ? values[from] : 0xCDCDCDCD;
}
// The lanes of `mask` whose value equals `wanted`.
INLINE u32 lanes_with(u32 mask, u64 value, u64 wanted, u32* present, int line) {
  const u64* values = sg_warp(mask, value, present, line);
  u32 out = 0;
  for (int i = 0; i < 32; i++) out |= (u32)((*present >> i & 1) && values[i] == wanted) << i;
  return out;
}
template <class T, class Op>
INLINE T warp_reduce(u32 mask, T value, Op op, int line) {
  u32 present;
  const u64* values = sg_warp(mask, bits(value), &present, line);
  T out = as<T>(values[__builtin_ctz(present)]);
  for (present &= present - 1; present; present &= present - 1)
    out = op(out, as<T>(values[__builtin_ctz(present)]));
  return out;
}
