// The exponential race of mage_kernels/sampling.py: the token with the least wait / probability wins.
#include "row_softmax.h"
#include "token_draw.h"

namespace mage {
namespace {

// A wait is -log(1 - u) >= u, so most columns are ruled out without taking a logarithm.
bool may_hold_winner(const float* z, int64_t first, int64_t last, float row_max, uint64_t key,
                     double best_time) {
  Bits lane_index;
  for (int lane = 0; lane < kLanes; ++lane) lane_index[lane] = lane;
  const float bound = std::min(best_time * 1.001 / kPerDraw, 1e37);  // the margin covers rounding
  Ints found = {};
  for (int64_t i = first; i < last; i += kLanes) {
    const Floats u = __builtin_convertvector((Ints)draw<Bits>(lane_index + uint32_t(i), key), Floats);
    found |= u < exp(load_up_to(z + i, last - i) - row_max) * bound;
  }
  return sum_lanes(__builtin_convertvector(found, Floats)) != 0;
}

}  // namespace

void sample_rows(Matrix logits, LogitTransform transform, const int64_t* keys,
                 const int64_t* column_ids, int64_t* token, float* logp) {
  constexpr int64_t kRun = 64;
#pragma omp parallel for schedule(static)
  for (int64_t r = 0; r < logits.rows; ++r) {
    float* z = logits.row(r);
    const RowSoftmax softmax = row_softmax(z, logits.columns, transform);
    const uint64_t key = keys[r];
    double best_time = std::numeric_limits<double>::infinity();
    int64_t best = 0;
    for (int64_t first = 0; first < logits.columns; first += kRun) {
      const int64_t last = std::min(logits.columns, first + kRun);
      if (!column_ids && !may_hold_winner(z, first, last, softmax.max, key, best_time)) continue;
      for (int64_t i = first; i < last; ++i) {
        const double u = (draw<uint32_t>(column_ids ? column_ids[i] : i, key) + 0.5) * kPerDraw;
        const double time = -std::log1p(-u) * std::exp(double(softmax.max) - z[i]);
        if (time < best_time) best_time = time, best = i;
      }
    }
    token[r] = column_ids ? column_ids[best] : best;
    logp[r] = softmax.logp(z[best]);
  }
}

}  // namespace mage
