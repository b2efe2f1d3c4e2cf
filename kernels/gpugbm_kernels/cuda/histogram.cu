// Builds histograms on a GPU: the sums of a node's gradients and hessians in each bin. layout.py
// explains the arrays. histogram.py launches the kernels, and defines WIDTH (the byte columns in a
// group), THREADS (in a thread block), SHARES_BYTES (whether any byte has several features), the
// constants that come from layout.py and fixed_point.py, and `State`, which is layout.STATE.
//
// add_bytes, add_fine and add_entries all take:
//
//   order       RowBuffers.order, flattened
//   gradients   [output, row]: gradient and hessian; or RowBuffers.unit_pairs, if `counts_rows`
//   spans       [build + 1]: the rows of build b start at order[spans[b].first], and
//               spans[b].before counts the rows of all earlier builds; see cuda/growth.py
//   state       TreeBuffers.state, which is read here so that one CUDA graph serves every tree
//   histograms  [build, bin, 2], zeroed: the only array that they write, always with atomic adds. To
//               count rows, it starts at the first build's second half
//
// They divide the rows of all builds evenly among their threads, so the GPU is as busy on a
// thousand uneven nodes as on the root. Sums are signed, but CUDA's 64-bit atomicAdd is unsigned;
// the bits are the same.

typedef long long int64;
typedef unsigned long long uint64;
struct Span { int64 first, before; };
struct Column { int64 offset; int size, bits, first, n_features; };  // layout.COLUMN
struct FineColumn { int64 offset; int size, feature; };  // layout.FINE_COLUMN
struct Band { int64 offset, size, first_column, stop_column; };  // bands.BAND

// A thread block sums into a table in shared memory, int [bin, 2, bank]. A bin's gradient and
// hessian for one bank are a *cell*, and bank k belongs to column k % WIDTH of the group.
constexpr int BANKS = 32;
constexpr int COPIES = BANKS / WIDTH;  // of each column
constexpr int WARPS = THREADS / BANKS;
constexpr int BIN_WORDS = 2 * BANKS;  // the words of one bin
constexpr int TABLE = BYTE_BINS * BIN_WORDS;
constexpr int WORDS = WIDTH > 4 ? 2 : 1;  // a lane loads this many 4-byte words of a row at once
struct __align__(4 * WORDS) Load { unsigned words[WORDS]; };
struct __align__(WIDTH < 16 ? WIDTH : 16) Row { unsigned words[WIDTH / 4]; };  // of one group
constexpr int AHEAD = 4;  // rows whose loads a thread has in flight, to hide their latency
// A cell below SPILL cannot overflow while it takes in TILE more values that are not outliers.
constexpr int SPILL = 1 << 30;
constexpr int TILE = SPILL >> USUAL_BITS;

// What a launch sums: each row's pair, times the scales, in so many digits.
struct Addends { const float2* pairs; float2 scales; int n_digits; };

__device__ __forceinline__ Addends addends_of(
    const float2* gradients, const State* state, int64 n_rows, bool counts_rows) {
  if (counts_rows) return {gradients, make_float2(1.f, 1.f), 1};
  const float2 scales = make_float2(state->gradient_scale, state->hessian_scale);
  return {gradients + state->output * n_rows, scales, (int)state->n_digits};
}

// A row's values times the scales, still unrounded. A positive hessian becomes at least 1.
__device__ __forceinline__ float2 scaled(float2 pair, float2 scales) {
  float hessian = pair.y * scales.y;
  return make_float2(pair.x * scales.x, pair.y > 0.f ? fmaxf(hessian, 1.f) : hessian);
}

// 2 ** (USUAL_BITS * place), for a place of either sign.
__device__ __forceinline__ float place_value(int place) {
  return __int_as_float((127 + USUAL_BITS * place) << 23);
}

// The digit of `value` at `place`, unrounded. Digits are signed, and once rounded they add up to
// the rounded value. In base 100, 2,768.4 would be 28 * 100 - 32. Every operation here is exact.
__device__ __forceinline__ float digit_of(float value, int place, bool is_highest) {
  const float shifted = __fmul_rn(value, place_value(-place));
  const float higher = is_highest ? 0.f : rintf(__fmul_rn(shifted, place_value(-1)));
  return fmaf(higher, -place_value(1), shifted);
}

// What the pass for `place` sums of a row. One that needs over `n_digits` is an outlier in pass 0.
__device__ __forceinline__ float2 digits_of(float2 value, int place, int n_digits) {
  if (fmaxf(fabsf(value.x), fabsf(value.y)) > place_value(n_digits))
    return place == 0 ? value : make_float2(0.f, 0.f);
  const bool is_highest = place == n_digits - 1;
  return make_float2(digit_of(value.x, place, is_highest), digit_of(value.y, place, is_highest));
}

// Adds to one bin of a histogram in global memory.
__device__ __forceinline__ void add_wide(uint64* bin, int64 gradient, int64 hessian) {
  if (gradient) atomicAdd(bin, (uint64)gradient);
  if (hessian) atomicAdd(bin + 1, (uint64)hessian);
}

// Adds to the histogram's bin for each feature that a byte holds.
__device__ __forceinline__ void add_fields(
    uint64* histogram, const Column& column, int byte, int64 gradient, int64 hessian) {
  const int bits = SHARES_BYTES ? column.bits : BYTE_BITS, n_values = 1 << bits;
#pragma unroll 1
  for (int first = 0; first < column.size; first += n_values, byte >>= bits)
    add_wide(histogram + 2 * (column.offset + first + (byte & (n_values - 1))), gradient, hessian);
}

// Adds to the cell at a shared-memory address; its hessian is BANKS words (128 bytes) further on.
// Unlike atomicAdd, `red` returns nothing that the thread would have to wait for.
__device__ __forceinline__ void add_narrow(unsigned cell, int gradient, int hessian) {
  asm volatile("red.shared.add.s32 [%0], %1;" :: "r"(cell), "r"(gradient) : "memory");
  asm volatile("red.shared.add.s32 [%0+128], %1;" :: "r"(cell), "r"(hessian) : "memory");
}

// The build that has this row, counting the rows of all builds from end to end.
__device__ __forceinline__ int build_at(const Span* spans, int n_builds, int64 row) {
  int low = 0, high = n_builds;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    if (spans[middle].before <= row) low = middle; else high = middle;
  }
  return low;
}

// The work of add_bytes and add_fine is the rows of all builds, once for each of several passes. A
// thread block takes a consecutive share of it, from `at` to `end`, at least `min_rows` long.
struct Share { int64 at, end; unsigned total; };  // No row is in two builds, so `total` fits.
struct Piece { int pass, build, n_rows; const unsigned* rows; };

__device__ __forceinline__ Share share_of(
    const Span* spans, const State* state, int n_passes, int min_rows) {
  const unsigned total = spans[state->n_builds].before;
  const int64 work = (int64)total * n_passes;
  const int64 length = max((int64)min_rows, (work + gridDim.x - 1) / gridDim.x);
  return {blockIdx.x * length, min((blockIdx.x + 1) * length, work), total};
}

// Takes as much from the start of a share as lies in one pass and one build.
__device__ __forceinline__ Piece take_piece(
    Share& share, const unsigned* order, const Span* spans, const State* state) {
  const int pass = share.at / share.total;
  const int build = build_at(spans, state->n_builds, share.at % share.total);
  const int64 skipped = share.at % share.total - spans[build].before;
  const int n = min(share.end - share.at, spans[build + 1].before - spans[build].before - skipped);
  share.at += n;
  return {pass, build, n, order + spans[build].first + skipped};
}

// The part of `flush` for lanes whose column has several features. Such a column has far more cells
// than bins. So when all cells must move (`threshold` is 1), a warp first sums the cells of one
// bin, and makes one atomic add for them. With two fields of 4 bits, for example, the column's bin
// 18 is value 2 of the upper field, and sums the cells of the bytes 0x20 to 0x2F.
__device__ __forceinline__ void flush_fields(
    int* table, const Column& column, uint64* histogram, int threshold, int64 unit) {
  const int lane = threadIdx.x % BANKS, warp = threadIdx.x / BANKS, bits = column.bits;
  const bool has_fields = bits < BYTE_BITS, moves_all = threshold == 1;
  for (int bin = warp; has_fields && moves_all && bin < column.size; bin += WARPS) {
    const int shift = (bin >> bits) * bits, field = (bin & ((1 << bits) - 1)) << shift;
    int64 gradient = 0, hessian = 0;
#pragma unroll 2  // any further, and add_bytes would spill registers
    for (int others = 0; others < BYTE_BINS >> bits; others++) {
      // Spread the bits of `others` around the field, to get each byte that has this value in it.
      const int below = others & ((1 << shift) - 1);
      const int* cell = table + ((others - below) << bits | field | below) * BIN_WORDS + lane;
      gradient += cell[0];
      hessian += cell[BANKS];
    }
    add_wide(histogram + 2 * (column.offset + bin), gradient * unit, hessian * unit);
  }
  __syncthreads();
  for (int byte = warp; has_fields && byte < BYTE_BINS; byte += WARPS) {
    int* cell = table + byte * BIN_WORDS + lane;
    if (max(abs(cell[0]), abs(cell[BANKS])) < threshold) continue;
    if (!moves_all) add_fields(histogram, column, byte, cell[0] * unit, cell[BANKS] * unit);
    cell[0] = cell[BANKS] = 0;
  }
}

// Moves to the histogram, times `unit`, every bin that has a cell with a sum of magnitude
// `threshold` or more, and zeroes its cells. All threads of the thread block must call it. A warp
// takes COPIES bins at a time, and each lane adds up the copies of one column, from its own bank
// on. Neighbouring lanes then swap one value, so that each atomic instruction adds a bin's gradient
// and hessian together, which lie in one memory sector:
//
//                  even lane           odd lane
//   first add      even's gradient     even's hessian
//   second add     odd's gradient      odd's hessian
__device__ __forceinline__ void flush(
    int* table, const Column* columns, uint64* histogram, int threshold, int64 unit) {
  const int lane = threadIdx.x % BANKS, side = lane % 2;
  const Column& column = columns[lane % WIDTH];
  const int size = SHARES_BYTES && column.bits < BYTE_BITS ? 0 : column.size;
  uint64* even = histogram + 2 * columns[(lane - side) % WIDTH].offset + side;
  uint64* odd = histogram + 2 * columns[(lane - side + 1) % WIDTH].offset + side;
  __syncthreads();
  if (SHARES_BYTES) flush_fields(table, column, histogram, threshold, unit);
  if (SHARES_BYTES && COPIES > 1) __syncthreads();  // Another warp may read the cells just zeroed.
  for (int bin = threadIdx.x / WIDTH; bin < BYTE_BINS; bin += THREADS / WIDTH) {
    int* cells = table + bin * BIN_WORDS;
    int64 gradient = 0, hessian = 0;
    int largest = 0;
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++) {
      const int* cell = cells + (lane ^ copy * WIDTH);
      gradient += cell[0];
      hessian += cell[BANKS];
      largest = max(largest, max(abs(cell[0]), abs(cell[BANKS])));
    }
    const bool moves = bin < size && largest >= threshold;
    if (!__any_sync(~0u, moves)) continue;
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++)
      if (moves) cells[lane ^ copy * WIDTH] = cells[(lane ^ copy * WIDTH) + BANKS] = 0;
    const int64 kept = moves ? (side ? hessian : gradient) : 0;
    const int64 traded = __shfl_xor_sync(~0u, moves ? (side ? gradient : hessian) : 0, 1);
    if (const uint64 sum = side ? traded : kept) atomicAdd(even + 2 * bin, sum * unit);
    if (const uint64 sum = side ? kept : traded) atomicAdd(odd + 2 * bin, sum * unit);
  }
  __syncthreads();
}

// Sums the byte columns. `bins` is BinnedMatrix.by_row, and `columns` is BinnedMatrix.columns.
//
// It adds to 32-bit cells in shared memory, where an atomic add is a single instruction. Outliers
// go straight to the 64-bit sums, at some thirty times the cost. So if they would be many, values
// are cut into `state->n_digits` digits, which are summed separately. So there is a pass for each
// digit of each group, and a thread block flushes its table after each piece.
//
// A lane loads eight bytes of a row (four if WIDTH is 4), and adds to one column in each *turn*.
// The lanes of a warp take their bytes in different orders, byte `turn ^ twist` in each turn, so
// that no two ever use the same bank at once, whatever the data. With WIDTH = 32, four lanes share
// a row:
//
//   lane             0  1  2  3 |  4  5  6  7 | ... | 28 29 30 31
//   twist                 0     |       1     | ... |       7
//   bank in turn 0   0  8 16 24 |  1  9 17 25 | ... |  7 15 23 31
//   bank in turn 1   1  9 17 25 |  0  8 16 24 | ... |  6 14 22 30
//
// A narrower group has COPIES of each column, which meet again in `flush`.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) add_bytes(
    const Load* __restrict__ bins, const Column* __restrict__ columns,
    const unsigned* __restrict__ order, const float2* __restrict__ gradients,
    const Span* __restrict__ spans, const State* __restrict__ state, uint64* histograms,
    int64 n_rows, int64 n_bins, bool counts_rows, int n_groups, int min_rows) {
  extern __shared__ int table[];
  constexpr int BYTES = 4 * WORDS, LANES = WIDTH / BYTES, ROWS_AT_ONCE = THREADS / LANES;
  const auto [pairs, scales, n_digits] = addends_of(gradients, state, n_rows, counts_rows);
  Share share = share_of(spans, state, n_groups * n_digits, min_rows);
  if (share.at >= share.end) return;

  for (int cell = threadIdx.x; cell < TABLE; cell += THREADS) table[cell] = 0;
  __syncthreads();
  const int lane = threadIdx.x % BANKS, part = lane % LANES, twist = lane / (BANKS / BYTES);
  // A cell is at the byte offset bin * 256 + bank * 4, so one __byte_perm puts it together: byte 0
  // from `banks`, byte 1 from the loaded word, and zeros above. In turn 1, lane 1 has bank 9 and
  // takes byte 1. Its selector is 0x5514, and the word 0x0A0B0C0D gives 0x0C24 = 12 * 256 + 9 * 4.
  const unsigned base = __cvta_generic_to_shared(table);
  unsigned banks[BYTES], selectors[4];
#pragma unroll
  for (int turn = 0; turn < BYTES; turn++) {
    banks[turn] = (lane * BYTES % BANKS + (turn ^ twist)) * 4;
    selectors[turn % 4] = 0x5504 | (turn ^ twist) % 4 << 4;
  }

  while (share.at < share.end) {
    const Piece piece = take_piece(share, order, spans, state);
    const int group = piece.pass / n_digits, place = piece.pass % n_digits;
    const unsigned* rows = piece.rows;
    const Load* loads = bins + group * n_rows * LANES + part;
    const Column* group_columns = columns + group * WIDTH;
    uint64* histogram = histograms + 2 * piece.build * n_bins;

    for (int left = piece.n_rows; left > 0; left -= TILE, rows += TILE) {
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
        for (int k = 0; k < AHEAD; k++) pair[k] = scaled(pair[k], scales);
        if (n_digits > 1) {
#pragma unroll
          for (int k = 0; k < AHEAD; k++) pair[k] = digits_of(pair[k], place, n_digits);
        }
#pragma unroll
        for (int k = 0; k < AHEAD; k++) {
          if (first + k * ROWS_AT_ONCE >= size) break;
          const float2 value = pair[k];
          if (fmaxf(fabsf(value.x), fabsf(value.y)) <= 1 << USUAL_BITS) {
            const int gradient = __float2int_rn(value.x), hessian = __float2int_rn(value.y);
#pragma unroll
            for (int turn = 0; turn < BYTES; turn++) {
              const unsigned word =
                  (turn ^ twist) & 4 ? load[k].words[WORDS - 1] : load[k].words[0];
              add_narrow(base + __byte_perm(word, banks[turn], selectors[turn % 4]),
                         gradient, hessian);
            }
          } else {
            outliers |= 1 << k;
          }
        }
        // Outliers are loaded again here, as adding them above would take too many registers.
        for (; outliers; outliers &= outliers - 1) {
          const unsigned row = rows[first + (__ffs(outliers) - 1) * ROWS_AT_ONCE];
          const float2 value = scaled(pairs[row], scales);
          const unsigned char* bytes = (const unsigned char*)(loads + (uint64)row * LANES);
#pragma unroll 1
          for (int byte = 0; byte < BYTES; byte++)
            add_fields(histogram, group_columns[BYTES * part + byte], bytes[byte],
                       __float2ll_rn(value.x), __float2ll_rn(value.y));
        }
      }
      // Between tiles, only cells that could overflow are moved; after the last tile, all are.
      // Padding columns are never flushed, but they come after all others, so no real column
      // inherits their cells.
      flush(table, group_columns, histogram, left > TILE ? SPILL : 1, 1ll << USUAL_BITS * place);
    }
  }
}

// Adds to a 32-bit cell in shared memory. If the cell wraps around, or the value does not fit it,
// the difference goes to the 64-bit `sum` that the cell stands for.
__device__ __forceinline__ void add_with_carry(int* cell, uint64* sum, int64 value) {
  if (!value) return;
  const int old = atomicAdd(cell, (int)value);
  const int64 carry = value + old - (int)((unsigned)old + (unsigned)value);
  if (carry) atomicAdd(sum, (uint64)carry);
}

// Sums the fine columns: `fine` and `columns` are those of BinnedMatrix, and `is_needed` that of
// column_sample.py. There is a pass for each band, whose bins fill the table as int [2, bin]. With
// so many bins, lanes seldom meet in one, and there is no room to give each a bank of its own.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) add_fine(
    const unsigned short* __restrict__ fine, const FineColumn* __restrict__ columns,
    const Band* __restrict__ bands, const bool* __restrict__ is_needed,
    const unsigned* __restrict__ order, const float2* __restrict__ gradients,
    const Span* __restrict__ spans, const State* __restrict__ state, uint64* histograms,
    int64 n_rows, int64 n_bins, bool counts_rows, int n_bands, int min_rows, int n_columns) {
  extern __shared__ int table[];
  const auto [pairs, scales, n_digits] = addends_of(gradients, state, n_rows, counts_rows);
  Share share = share_of(spans, state, n_bands, min_rows);
  if (share.at >= share.end) return;
  for (int cell = threadIdx.x; cell < TABLE; cell += THREADS) table[cell] = 0;
  while (share.at < share.end) {
    const Piece piece = take_piece(share, order, spans, state);
    const Band band = bands[piece.pass];
    uint64* sums = histograms + 2 * (piece.build * n_bins + band.offset);
    // A power of two of neighbouring threads share a row, so that its cells are read together.
    const int lane_bits = min(5, 31 - __clz((int)(band.stop_column - band.first_column)));
    const int lanes = 1 << lane_bits;
    __syncthreads();
    for (int64 i = threadIdx.x >> lane_bits; i < piece.n_rows; i += THREADS >> lane_bits) {
      const unsigned row = piece.rows[i];
      const float2 value = scaled(pairs[row], scales);
      for (int column = band.first_column + (threadIdx.x & lanes - 1); column < band.stop_column;
           column += lanes) {
        const FineColumn record = columns[column];
        const int64 bin = record.offset - band.offset + fine[(int64)row * n_columns + column];
        if (!is_needed[record.feature] || bin < 0 || bin >= band.size) continue;
        add_with_carry(table + bin, sums + 2 * bin, __float2ll_rn(value.x));
        add_with_carry(table + TABLE / 2 + bin, sums + 2 * bin + 1, __float2ll_rn(value.y));
      }
    }
    __syncthreads();
    for (int word = threadIdx.x; word < 2 * band.size; word += THREADS) {
      int& cell = table[word % 2 * (TABLE / 2) + word / 2];
      if (cell) atomicAdd(sums + word, (uint64)(int64)cell);
      cell = 0;
    }
  }
}

// Sums the features that are stored as entries: `starts` and `entries` are those of BinnedMatrix.
// They have too many bins for shared memory, and so few rows in each bin that atomic adds to global
// memory seldom collide. `lanes` neighbouring threads share one row's entries.
extern "C" __global__ void add_entries(
    const int64* __restrict__ starts, const unsigned* __restrict__ entries,
    const unsigned* __restrict__ order, const float2* __restrict__ gradients,
    const Span* __restrict__ spans, const State* __restrict__ state, uint64* histograms,
    int64 n_rows, int64 n_bins, bool counts_rows, int lanes) {
  const int n_builds = state->n_builds;
  const auto [pairs, scales, n_digits] = addends_of(gradients, state, n_rows, counts_rows);
  const int64 thread = (int64)blockIdx.x * blockDim.x + threadIdx.x;
  const int64 total = spans[n_builds].before, stride = (int64)gridDim.x * blockDim.x / lanes;
  for (int64 at = thread / lanes; at < total; at += stride) {
    const int build = build_at(spans, n_builds, at);
    const unsigned row = order[spans[build].first + at - spans[build].before];
    const float2 value = scaled(pairs[row], scales);
    for (int64 entry = starts[row] + thread % lanes; entry < starts[row + 1]; entry += lanes)
      add_wide(histograms + 2 * (build * n_bins + entries[entry]),
               __float2ll_rn(value.x), __float2ll_rn(value.y));
  }
}

// Zeroes the histograms of this step's builds. A memset in a CUDA graph would have a fixed length,
// and so clear a whole batch even in a step that has nothing to build.
extern "C" __global__ void clear_builds(
    const State* __restrict__ state, uint4* __restrict__ histograms, int64 n_bins) {
  const int64 stop = state->n_builds * n_bins, stride = (int64)gridDim.x * blockDim.x;
  for (int64 bin = (int64)blockIdx.x * blockDim.x + threadIdx.x; bin < stop; bin += stride)
    histograms[bin] = make_uint4(0, 0, 0, 0);
}

// Copies the byte columns `sources` from `by_column` into groups, as in BinnedMatrix.by_row, for
// the root's rows: those of the first span. A thread takes one row. See column_sample.py.
extern "C" __global__ void gather_columns(
    const unsigned char* __restrict__ by_column, const int* __restrict__ sources,
    const unsigned* __restrict__ order, const Span* __restrict__ spans,
    const State* __restrict__ state, Row* __restrict__ by_row, int64 n_rows, int n_groups) {
  const int64 stop = spans[state->n_builds].before, stride = (int64)gridDim.x * blockDim.x;
  for (int group = 0; group < n_groups; group++, sources += WIDTH, by_row += n_rows) {
    const unsigned char* column[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; i++) column[i] = by_column + sources[i] * n_rows;
    for (int64 at = (int64)blockIdx.x * blockDim.x + threadIdx.x; at < stop; at += stride) {
      const unsigned row = order[at];
      Row bytes = {};
#pragma unroll
      for (int i = 0; i < WIDTH; i++) bytes.words[i / 4] |= (unsigned)column[i][row] << i % 4 * 8;
      by_row[row] = bytes;
    }
  }
}
