#pragma once

namespace mage {

// Combines one value from each thread, in a fixed order, and gives the result to them all.
template <int Threads, class Value, class Combine>
__device__ Value block_reduce(Value own, Combine combine) {
  __shared__ Value values[Threads];
  values[threadIdx.x] = own;
  __syncthreads();
  for (unsigned half = Threads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
    __syncthreads();
  }
  const Value result = values[0];
  __syncthreads();  // the next call overwrites it
  return result;
}

}  // namespace mage
