// Sums of gradients and hessians by bin. histogram.py defines the constants in capitals.
//
// A step's rows are described by `spans`: build b's are order[spans[b].first ...], and
// spans[b].before counts those of all earlier builds. Blocks take equal shares of that total, so
// the grid is as busy on a thousand uneven nodes as on the root.

typedef long long int64;
typedef unsigned long long uint64;
struct Span { int64 first, before; };
struct Column { int64 offset; int size, bits, first, n_features; };  // layout.COLUMN

constexpr int BANKS = 32;
constexpr int WARPS = THREADS / BANKS;
constexpr int LINE = 2 * BANKS;  // words for one bin: a gradient in each bank, then a hessian
constexpr int TABLE = BYTE_BINS * LINE;
constexpr int WORDS = WIDTH > 4 ? 2 : 1;  // of four bins, that a lane loads at once
struct __align__(4 * WORDS) Load { unsigned words[WORDS]; };
constexpr int AHEAD = 4;  // rows whose loads a thread has in flight
// A cell below SPILL cannot overflow while it takes in TILE more values of the usual size.
constexpr int SPILL = 1 << 30;
constexpr int TILE = SPILL >> USUAL_BITS;

// In fixed point once rounded. A positive hessian never becomes zero.
__device__ __forceinline__ float2 scaled(float2 pair, float2 scales) {
  float hessian = pair.y * scales.y;
  return make_float2(pair.x * scales.x, pair.y > 0.f ? fmaxf(hessian, 1.f) : hessian);
}

__device__ __forceinline__ void add_wide(uint64* bin, int64 gradient, int64 hessian) {
  if (gradient) atomicAdd(bin, (uint64)gradient);
  if (hessian) atomicAdd(bin + 1, (uint64)hessian);
}

// To the bin of each feature that the byte holds.
__device__ __forceinline__ void add_fields(
    uint64* histogram, const Column& column, int byte, int64 gradient, int64 hessian) {
  const int bits = SHARES_BYTES ? column.bits : BYTE_BITS, n_values = 1 << bits;
#pragma unroll 1
  for (int first = 0; first < column.size; first += n_values, byte >>= bits)
    add_wide(histogram + 2 * (column.offset + first + (byte & (n_values - 1))), gradient, hessian);
}

// Both adds from one shared-memory address. Unlike atomicAdd, they return nothing to wait for.
__device__ __forceinline__ void add_narrow(unsigned cell, int gradient, int hessian) {
  asm volatile("red.shared.add.s32 [%0], %1;" :: "r"(cell), "r"(gradient) : "memory");
  asm volatile("red.shared.add.s32 [%0+128], %1;" :: "r"(cell), "r"(hessian) : "memory");
}

// The last build that starts at or before this row of the step.
__device__ __forceinline__ int build_at(const Span* spans, int n_builds, int64 row) {
  int low = 0, high = n_builds;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (spans[middle].before <= row) low = middle; else high = middle;
  }
  return low;
}

// As `flush`, for a lane whose byte several features share. Its cells far outnumber their bins, so
// when all must move (`least` is 1), each warp first sums those of one bin.
__device__ __forceinline__ void flush_fields(
    int* table, const Column& column, uint64* histogram, int least) {
  const int lane = threadIdx.x % BANKS, warp = threadIdx.x / BANKS, bits = column.bits;
  const bool has_fields = bits < BYTE_BITS, moves_all = least == 1;
  for (int bin = warp; has_fields && moves_all && bin < column.size; bin += WARPS) {
    const int shift = (bin >> bits) * bits, field = (bin & ((1 << bits) - 1)) << shift;
    int64 gradient = 0, hessian = 0;
    for (int others = 0; others < BYTE_BINS >> bits; others++) {
      const int below = others & ((1 << shift) - 1);
      const int* cell = table + ((others - below) << bits | field | below) * LINE + lane;
      gradient += cell[0];
      hessian += cell[BANKS];
    }
    add_wide(histogram + 2 * (column.offset + bin), gradient, hessian);
  }
  __syncthreads();
  for (int byte = warp; has_fields && byte < BYTE_BINS; byte += WARPS) {
    int* cell = table + byte * LINE + lane;
    if (max(abs(cell[0]), abs(cell[BANKS])) < least) continue;
    if (!moves_all) add_fields(histogram, column, byte, cell[0], cell[BANKS]);
    cell[0] = cell[BANKS] = 0;
  }
}

// Moves to the histogram the bins that have a sum of at least `least` in size. Each lane reads its
// own bank. Neighbours then trade, so that they add a gradient and its hessian to one sector.
__device__ __forceinline__ void flush(
    int* table, const Column* columns, uint64* histogram, int least) {
  const int lane = threadIdx.x % BANKS, side = lane % 2;
  const Column& column = columns[lane % WIDTH];
  const int size = SHARES_BYTES && column.bits < BYTE_BITS ? 0 : column.size;
  uint64* even = histogram + 2 * columns[(lane - side) % WIDTH].offset + side;
  uint64* odd = histogram + 2 * columns[(lane - side + 1) % WIDTH].offset + side;
  __syncthreads();
  if (SHARES_BYTES) flush_fields(table, column, histogram, least);
  for (int bin = threadIdx.x / BANKS; bin < BYTE_BINS; bin += WARPS) {
    int* cell = table + bin * LINE + lane;
    const int gradient = cell[0], hessian = cell[BANKS];
    const bool moves = bin < size && max(abs(gradient), abs(hessian)) >= least;
    if (!__any_sync(~0u, moves)) continue;
    if (moves) cell[0] = cell[BANKS] = 0;
    const int kept = moves ? (side ? hessian : gradient) : 0;
    const int traded = __shfl_xor_sync(~0u, moves ? (side ? gradient : hessian) : 0, 1);
    if (const int sum = side ? traded : kept) atomicAdd(even + 2 * bin, (uint64)(int64)sum);
    if (const int sum = side ? kept : traded) atomicAdd(odd + 2 * bin, (uint64)(int64)sum);
  }
  __syncthreads();
}

// Byte columns. A lane loads eight bins of a row at once, and adds to 32-bit cells in shared
// memory, where that is a single instruction. Bank k holds column k % WIDTH, and the lanes of a
// warp take their bytes in different orders, so that no two meet in a bank, whatever the data:
//
//   lane         0  1  2  3 |  4  5  6  7 | ... | 28 29 30 31
//   first bank   0  8 16 24 |  1  9 17 25 | ... |  7 15 23 31
//   second bank  1  9 17 25 |  0  8 16 24 | ... |  6 14 22 30
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) add_bytes(
    const Load* __restrict__ bins, const Column* __restrict__ columns,
    const unsigned* __restrict__ order, const float2* __restrict__ gradients,
    const Span* __restrict__ spans, const int64* __restrict__ output,
    const float2* __restrict__ scale_pair, uint64* histograms,
    int64 n_rows, int64 n_bins, int n_groups, int n_builds, int least_rows) {
  extern __shared__ int table[];
  constexpr int BYTES = 4 * WORDS, LANES = WIDTH / BYTES, ROWS_AT_ONCE = THREADS / LANES;
  const int64 total = spans[n_builds].before;
  const int64 share = max((int64)least_rows, (total * n_groups + gridDim.x - 1) / gridDim.x);
  int64 at = blockIdx.x * share;
  const int64 end = min(at + share, total * n_groups);
  if (at >= end) return;

  for (int cell = threadIdx.x; cell < TABLE; cell += THREADS) table[cell] = 0;
  __syncthreads();
  const float2* pairs = gradients + *output * n_rows;
  const float2 scales = *scale_pair;
  const int lane = threadIdx.x % BANKS, piece = lane % LANES, twist = lane / (BANKS / BYTES);
  // A cell's byte offset is bin * 256 + bank * 4, which one byte permutation puts together.
  const unsigned base = __cvta_generic_to_shared(table);
  unsigned banks[BYTES], picks[4];
#pragma unroll
  for (int turn = 0; turn < BYTES; turn++) {
    banks[turn] = (lane * BYTES % BANKS + (turn ^ twist)) * 4;
    picks[turn % 4] = 0x5504 | (turn ^ twist) % 4 << 4;
  }

  while (at < end) {
    const int group = at / total, build = build_at(spans, n_builds, at % total);
    const int64 skipped = at % total - spans[build].before;
    const int n = min(end - at, spans[build + 1].before - spans[build].before - skipped);
    const unsigned* rows = order + spans[build].first + skipped;
    const Load* loads = bins + group * n_rows * LANES + piece;
    const Column* group_columns = columns + group * WIDTH;
    uint64* histogram = histograms + 2 * build * n_bins;

    for (int left = n; left > 0; left -= TILE, rows += TILE) {
      const int size = min(left, TILE);
      for (int first = threadIdx.x / LANES; first < size; first += AHEAD * ROWS_AT_ONCE) {
        float2 pair[AHEAD];
        Load load[AHEAD];
        unsigned outliers = 0;
#pragma unroll
        for (int k = 0; k < AHEAD; k++) {
          unsigned row = rows[min(first + k * ROWS_AT_ONCE, size - 1)];
          pair[k] = pairs[row];
          load[k] = loads[(uint64)row * LANES];
        }
#pragma unroll
        for (int k = 0; k < AHEAD; k++) {
          if (first + k * ROWS_AT_ONCE >= size) break;
          const float2 value = scaled(pair[k], scales);
          if (fmaxf(fabsf(value.x), fabsf(value.y)) <= 1 << USUAL_BITS) {
            const int gradient = __float2int_rn(value.x), hessian = __float2int_rn(value.y);
#pragma unroll
            for (int turn = 0; turn < BYTES; turn++) {
              const unsigned word = (turn ^ twist) & 4 ? load[k].words[WORDS - 1] : load[k].words[0];
              add_narrow(base + __byte_perm(word, banks[turn], picks[turn % 4]), gradient, hessian);
            }
          } else {
            outliers |= 1 << k;
          }
        }
        // Loaded anew, as there are no registers to add them beside the rows in flight.
        for (; outliers; outliers &= outliers - 1) {
          const unsigned row = rows[first + (__ffs(outliers) - 1) * ROWS_AT_ONCE];
          const float2 value = scaled(pairs[row], scales);
          const unsigned char* bytes = (const unsigned char*)(loads + (uint64)row * LANES);
#pragma unroll 1
          for (int byte = 0; byte < BYTES; byte++)
            add_fields(histogram, group_columns[BYTES * piece + byte], bytes[byte],
                       __float2ll_rn(value.x), __float2ll_rn(value.y));
        }
      }
      // Padding is never flushed. It is only in the last group, so no real column inherits it.
      flush(table, group_columns, histogram, left > TILE ? SPILL : 1);
    }
    at += n;
  }
}

// Entries: too many bins for shared memory, and too few rows in each to collide. `lanes` threads
// share a row.
extern "C" __global__ void add_entries(
    const int64* __restrict__ starts, const unsigned* __restrict__ entries,
    const unsigned* __restrict__ order, const float2* __restrict__ gradients,
    const Span* __restrict__ spans, const int64* __restrict__ output,
    const float2* __restrict__ scale_pair, uint64* histograms,
    int64 n_rows, int64 n_bins, int n_builds, int lanes) {
  const int64 thread = (int64)blockIdx.x * blockDim.x + threadIdx.x;
  const int64 total = spans[n_builds].before, stride = (int64)gridDim.x * blockDim.x / lanes;
  for (int64 at = thread / lanes; at < total; at += stride) {
    const int build = build_at(spans, n_builds, at);
    const unsigned row = order[spans[build].first + at - spans[build].before];
    const float2 value = scaled(gradients[*output * n_rows + row], *scale_pair);
    for (int64 entry = starts[row] + thread % lanes; entry < starts[row + 1]; entry += lanes)
      add_wide(histograms + 2 * (build * n_bins + entries[entry]),
               __float2ll_rn(value.x), __float2ll_rn(value.y));
  }
}

// Most lanes of a warp see the same exponent, so one of them counts for all that agree with it.
extern "C" __global__ void count_exponents(
    const uint2* __restrict__ gradients, const int64* __restrict__ output, uint64* exponents,
    int64 n_rows) {
  __shared__ int counts[2 * N_EXPONENTS];
  for (int at = threadIdx.x; at < 2 * N_EXPONENTS; at += blockDim.x) counts[at] = 0;
  __syncthreads();
  const uint2* pairs = gradients + *output * n_rows;
  const int lane = threadIdx.x % BANKS;
  const int64 stride = (int64)gridDim.x * blockDim.x;
  for (int64 row = (int64)blockIdx.x * blockDim.x + threadIdx.x; row - lane < n_rows; row += stride) {
    const unsigned active = __ballot_sync(~0u, row < n_rows);
    if (row >= n_rows) continue;
    const uint2 bits = pairs[row];
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int exponent = (side ? bits.y : bits.x) >> 23 & 0xFF;
      const unsigned alike = __match_any_sync(active, exponent);
      if (lane == __ffs(alike) - 1) atomicAdd(counts + side * N_EXPONENTS + exponent, __popc(alike));
    }
  }
  __syncthreads();
  for (int at = threadIdx.x; at < 2 * N_EXPONENTS; at += blockDim.x)
    if (counts[at]) atomicAdd(exponents + at, (uint64)counts[at]);
}
