// The softmax of one row of logits. The head and the sampler share it, so their log-probs agree.
#pragma once

#include <cmath>

#include "kernels.h"
#include "simd.h"

namespace mage {

struct RowSoftmax {
  float max;
  double log_sum;  // of exp(z - max), so never below 0
  double entropy;
  double logp(float z) const { return (double(z) - max) - log_sum; }
};

// Replaces the row's logits by z.
inline RowSoftmax row_softmax(float* row, int64_t count, LogitTransform transform) {
  const float coldness = 1 / transform.temperature;
  Floats largest = splat(kMasked);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats logit = load_up_to(row + i, count - i);
    const Floats z =
        logit == kMasked ? logit : soft_cap(logit * transform.scale, transform.softcap) * coldness;
    store_up_to(row + i, z, count - i);
    largest = max(largest, z);
  }
  const float row_max = max_lane(largest);

  // Short float sums feed a double: beside the 1 of the largest logit, a float would lose the tail.
  constexpr int64_t kRun = 16 * kLanes;
  double sum = 0, weighted_sum = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    Floats run = {}, weighted_run = {};
    for (int64_t i = start; i < std::min(count, start + kRun); i += kLanes) {
      const Floats shifted = load_up_to(row + i, count - i) - row_max;
      const Floats weight = exp(shifted);
      run += weight;
      weighted_run += weight == 0.0f ? weight : weight * shifted;
    }
    sum += sum_lanes(run);
    weighted_sum += sum_lanes(weighted_run);
  }
  const double log_sum = std::log(sum);
  return {row_max, log_sum, log_sum - weighted_sum / sum};
}

}  // namespace mage
