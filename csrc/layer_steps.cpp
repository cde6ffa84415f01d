// The steps of a layer between its matrix products, each in one pass, for inference.
#include <cmath>

#include "kernels.h"
#include "simd.h"

namespace mage {
namespace {

constexpr int64_t kWorthThreads = 8192;  // elements

}  // namespace

void rms_norm(Heads input, int64_t tokens, const float* weight, float epsilon, Heads out) {
#pragma omp parallel for collapse(2) if (tokens * input.heads * input.dim > kWorthThreads)
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t head = 0; head < input.heads; ++head) {
      const float* x = input.at(token, head);
      Floats squares = {};
      int64_t d = 0;
      for (; d + kLanes <= input.dim; d += kLanes) squares += load(x + d) * load(x + d);
      float sum = sum_lanes(squares);
      for (; d < input.dim; ++d) sum += x[d] * x[d];
      const float factor = 1 / std::sqrt(sum / input.dim + epsilon);
      float* y = out.at(token, head);
      for (d = 0; d < input.dim; ++d) y[d] = x[d] * factor * weight[d];
    }
  }
}

void rotate(Heads heads, Matrix cos, Matrix sin) {
  const int64_t half = heads.dim / 2;
#pragma omp parallel for if (cos.rows * heads.heads * heads.dim > kWorthThreads)
  for (int64_t token = 0; token < cos.rows; ++token) {
    const float *c = cos.row(token), *s = sin.row(token);
    for (int64_t head = 0; head < heads.heads; ++head) {
      float* x = heads.at(token, head);
#pragma omp simd
      for (int64_t d = 0; d < half; ++d) {
        const float first = x[d], second = x[d + half];
        x[d] = first * c[d] - second * s[d];
        x[d + half] = second * c[d + half] + first * s[d + half];
      }
    }
  }
}

void gate_silu(Matrix gate, Matrix up) {
#pragma omp parallel for if (gate.rows * gate.columns > kWorthThreads)
  for (int64_t r = 0; r < gate.rows; ++r) {
    for (int64_t i = 0; i < gate.columns; i += kLanes) {
      const int64_t left = gate.columns - i;
      const Floats x = load_up_to(gate.row(r) + i, left), e = exp(x > 0.0f ? -x : x);
      const Floats sigmoid = (x > 0.0f ? splat(1.0f) : e) / (1.0f + e);
      store_up_to(gate.row(r) + i, x * sigmoid * load_up_to(up.row(r) + i, left), left);
    }
  }
}

}  // namespace mage
