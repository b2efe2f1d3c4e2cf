// Counts the exponents of a tree's gradients, from which fixed_point.py chooses its scales.
// exponents.py launches the kernel, and defines the constants and `State`.

typedef long long int64;
typedef unsigned long long uint64;

// Adds to `exponents`, [2, N_EXPONENTS], how many gradients and hessians have each exponent.
// Each thread block counts in shared memory first. Most lanes of a warp see the same exponent, and
// their atomic adds would collide, so one lane counts for all that agree with it.
extern "C" __global__ void count_exponents(
    const uint2* __restrict__ gradients, const State* __restrict__ state, uint64* exponents,
    int64 n_rows) {
  __shared__ int counts[2 * N_EXPONENTS];
  for (int at = threadIdx.x; at < 2 * N_EXPONENTS; at += blockDim.x) counts[at] = 0;
  __syncthreads();
  const uint2* pairs = gradients + state->output * n_rows;
  const int lane = threadIdx.x % WARP_SIZE;
  const int64 stride = (int64)gridDim.x * blockDim.x;
  // A warp loops for as long as its lane 0 has a row, as all lanes must take part in the ballot.
  for (int64 row = (int64)blockIdx.x * blockDim.x + threadIdx.x; row - lane < n_rows;
       row += stride) {
    const unsigned active = __ballot_sync(~0u, row < n_rows);
    if (row >= n_rows) continue;
    const uint2 bits = pairs[row];
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int exponent = (side ? bits.y : bits.x) >> 23 & 0xFF;
      const unsigned alike = __match_any_sync(active, exponent);
      if (lane == __ffs(alike) - 1)
        atomicAdd(counts + side * N_EXPONENTS + exponent, __popc(alike));
    }
  }
  __syncthreads();
  for (int at = threadIdx.x; at < 2 * N_EXPONENTS; at += blockDim.x)
    if (counts[at]) atomicAdd(exponents + at, (uint64)counts[at]);
}
