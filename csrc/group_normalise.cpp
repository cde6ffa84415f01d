// Each value minus its group's mean, optionally over the group's sample deviation.
#include <cmath>
#include <vector>

#include "kernels.h"

namespace mage {

void group_normalise(const double* values, const int64_t* group, int64_t count, int64_t groups,
                     bool divide_by_std, double epsilon, double* out) {
  // Values count from their group's first, so equal values give exactly 0. The sums are taken in
  // order by one thread, so that results do not depend on the number of threads.
  std::vector<double> origin(groups), mean(groups), size(groups), spread(groups);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t g = group[i];
    if (size[g]++ == 0) origin[g] = values[i];
    mean[g] += values[i] - origin[g];
  }
  for (int64_t g = 0; g < groups; ++g) mean[g] /= size[g] > 0 ? size[g] : 1;

  const bool worth_threads = count > 16384;
#pragma omp parallel for simd if (parallel : worth_threads)
  for (int64_t i = 0; i < count; ++i) out[i] = (values[i] - origin[group[i]]) - mean[group[i]];
  if (!divide_by_std) return;

  for (int64_t i = 0; i < count; ++i) spread[group[i]] += out[i] * out[i];
  for (int64_t g = 0; g < groups; ++g)
    spread[g] = std::sqrt(spread[g] / (size[g] > 1 ? size[g] - 1 : 1)) + epsilon;
#pragma omp parallel for simd if (parallel : worth_threads)
  for (int64_t i = 0; i < count; ++i) out[i] /= spread[group[i]];
}

}  // namespace mage
