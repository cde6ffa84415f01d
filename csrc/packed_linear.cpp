// A linear layer on weights laid out once as panels. A library GEMM packs them again at every call,
// which at decoding's batch sizes costs as much as the product.
#include "kernels.h"
#include "matmul.h"

namespace mage {

void pack_weight(Matrix weight, float* packed) {
#pragma omp parallel for schedule(static)
  for (int64_t first = 0; first < weight.rows; first += kPanel) {
    float* panel = packed + first * weight.columns;
    const int64_t width = std::min<int64_t>(kPanel, weight.rows - first);
    for (int64_t k = 0; k < weight.columns; ++k)
      for (int64_t j = 0; j < kPanel; ++j) panel[k * kPanel + j] = j < width ? weight.row(first + j)[k] : 0;
  }
}

void packed_linear(Matrix input, const float* packed, Matrix out, bool accumulate) {
  constexpr int64_t kRows = 12 * kBlockRows;  // these inputs stay in L2 while the panels stream past
  const int64_t depth = input.columns;
#pragma omp parallel for collapse(2) schedule(static)
  for (int64_t row = 0; row < input.rows; row += kRows) {
    for (int64_t first = 0; first < out.columns; first += kPanel) {
      const int64_t rows = std::min(kRows, input.rows - row), width = out.columns - first;
      const Strided inputs{input.row(row), input.stride, 1};
      const float* panel = packed + first * depth;
      if (width >= kPanel) {
        matmul<true>(rows, kPanel, depth, inputs, panel, kPanel, out.row(row) + first, out.stride, accumulate);
        continue;
      }
      float ragged[kRows * kPanel];
      matmul(rows, kPanel, depth, inputs, panel, kPanel, ragged, kPanel);
      for (int64_t i = 0; i < rows; ++i) {
        float* target = out.row(row + i) + first;
        for (int64_t j = 0; j < width; ++j) target[j] = ragged[i * kPanel + j] + (accumulate ? target[j] : 0);
      }
    }
  }
}

}  // namespace mage
