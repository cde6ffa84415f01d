// Log-prob, entropy, clipped loss and KL of each row of logits, and their gradient in its place.
#include <vector>

#include "row_softmax.h"

namespace mage {
namespace {

// A loss and its derivative by the token's log-prob.
struct Term {
  double value, slope;
};

Term clipped_term(double log_ratio, double advantage, const LossSettings& settings) {
  const double ratio = std::exp(std::min(log_ratio, settings.log_ratio_limit));
  const double bounded = advantage >= 0 ? std::min(ratio, settings.clip_high)
                                        : std::clamp(ratio, settings.clip_low, settings.dual_clip);
  const double value = -advantage * bounded;
  const bool clipped = bounded < ratio || bounded > ratio;  // false for a NaN, which must spread
  return {value, clipped ? 0 * advantage : value};
}

Term kl_term(double ref_minus_logp, const LossSettings& settings) {
  const double d = std::min(ref_minus_logp, settings.log_ratio_limit);
  const double value = std::expm1(d) - d;
  return value > settings.kl_limit ? Term{settings.kl_limit, 0} : Term{value, -std::expm1(d)};
}

// dz/dlogit
Floats transform_slope(Floats z, LogitTransform transform) {
  return soft_cap_slope(z * transform.temperature, transform.softcap) *
         (transform.scale / transform.temperature);
}

// The part of the gradient that reaches every column: p * (entropy_coef * (log p + H) - total_slope).
void write_dense_gradient(float* row, int64_t count, LogitTransform transform, RowSoftmax softmax,
                          float total_slope, float entropy_coef) {
  const float log_sum = softmax.log_sum, entropy = softmax.entropy;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats z = load_up_to(row + i, count - i);
    const Floats logp = (z - softmax.max) - log_sum;
    const Floats p = exp(logp);
    const Floats gradient =
        p * (entropy_coef * (logp + entropy) - total_slope) * transform_slope(z, transform);
    store_up_to(row + i, p == 0.0f ? p : gradient, count - i);
  }
}

}  // namespace

void head_rows(Matrix logits, LogitTransform transform, const int64_t* entry_start,
               const int64_t* target, const float* advantage, const float* entropy_coef,
               const float* old_logp, const float* ref_logp, LossSettings settings, float* logp,
               float* entropy, float* kl, float* loss) {
#pragma omp parallel
  {
    std::vector<float> target_gradient;
#pragma omp for schedule(static)
    for (int64_t r = 0; r < logits.rows; ++r) {
      float* row = logits.row(r);
      const RowSoftmax softmax = row_softmax(row, logits.columns, transform);
      const int64_t first = entry_start[r], last = entry_start[r + 1];
      for (int64_t e = first; e < last; ++e) {
        logp[e] = softmax.logp(row[target[e]]);
        entropy[e] = softmax.entropy;
      }
      if (!advantage) continue;

      double total_slope = 0, total_entropy_coef = 0;
      target_gradient.clear();
      for (int64_t e = first; e < last; ++e) {
        const double own = logp[e];
        const Term policy = old_logp ? clipped_term(own - old_logp[e], advantage[e], settings)
                                     : Term{-advantage[e] * own, -advantage[e]};
        const Term divergence = ref_logp ? kl_term(ref_logp[e] - own, settings) : Term{0, 0};
        kl[e] = divergence.value;
        loss[e] = policy.value - entropy_coef[e] * softmax.entropy + settings.kl_coef * divergence.value;
        const double slope = policy.slope + settings.kl_coef * divergence.slope;
        total_slope += slope;
        total_entropy_coef += entropy_coef[e];
        target_gradient.push_back(slope * transform_slope(splat(row[target[e]]), transform)[0]);
      }
      write_dense_gradient(row, logits.columns, transform, softmax, total_slope, total_entropy_coef);
      for (int64_t e = first; e < last; ++e) row[target[e]] += target_gradient[e - first];
    }
  }
}

}  // namespace mage
