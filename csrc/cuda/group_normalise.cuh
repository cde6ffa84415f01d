// One block centres one group, whose rows are order[group_start[g]] up to order[group_start[g + 1]].
#pragma once

#include <cmath>
#include <cstdint>

#include "block_reduce.cuh"

namespace mage {

constexpr int kGroupThreads = 32;  // most groups have a few dozen rows

__global__ void group_normalise_kernel(const double* values, const int64_t* order,
                                       const int64_t* group_start, bool divide_by_std, double epsilon,
                                       double* out) {
  const int64_t first = group_start[blockIdx.x], size = group_start[blockIdx.x + 1] - first;
  if (size == 0) return;
  const int64_t* rows = order + first;
  const auto add = [](double a, double b) { return a + b; };

  const double origin = values[rows[0]];  // counted from here, equal values give exactly 0
  double sum = 0;
  for (int64_t i = threadIdx.x; i < size; i += kGroupThreads) sum += values[rows[i]] - origin;
  const double mean = block_reduce<kGroupThreads>(sum, add) / size;

  double divisor = 1;
  if (divide_by_std) {
    double squares = 0;
    for (int64_t i = threadIdx.x; i < size; i += kGroupThreads) {
      const double centred = (values[rows[i]] - origin) - mean;
      squares += centred * centred;
    }
    divisor = sqrt(block_reduce<kGroupThreads>(squares, add) / (size > 1 ? size - 1 : 1)) + epsilon;
  }
  for (int64_t i = threadIdx.x; i < size; i += kGroupThreads)
    out[rows[i]] = ((values[rows[i]] - origin) - mean) / divisor;
}

}  // namespace mage
