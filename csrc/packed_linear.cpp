// A linear layer on weights laid out once as panels. A library GEMM packs them again at every call,
// which at decoding's batch sizes costs as much as the product.
#include "kernels.h"
#include "matmul.h"

namespace mage {
namespace {

constexpr int64_t kRows = 12 * kBlockRows;  // these inputs stay in L2 while the panels stream past

void multiply_panel(Matrix input, const float* packed, Matrix out, bool accumulate, int64_t row, int64_t first) {
  const int64_t rows = std::min(kRows, input.rows - row), width = out.columns - first, depth = input.columns;
  const Strided inputs{input.row(row), input.stride, 1};
  const float* panel = packed + first * depth;
  if (width >= kPanel)
    return matmul<true>(rows, kPanel, depth, inputs, panel, kPanel, out.row(row) + first, out.stride, accumulate);
  float ragged[kRows * kPanel];
  matmul(rows, kPanel, depth, inputs, panel, kPanel, ragged, kPanel);
  for (int64_t i = 0; i < rows; ++i) {
    float* target = out.row(row + i) + first;
    for (int64_t j = 0; j < width; ++j) target[j] = ragged[i * kPanel + j] + (accumulate ? target[j] : 0);
  }
}

}  // namespace

void pack_weight(const float* weight, int64_t output_stride, int64_t input_stride, int64_t outputs,
                 int64_t inputs, float* packed) {
#pragma omp parallel for schedule(static)
  for (int64_t first = 0; first < outputs; first += kPanel) {
    float* panel = packed + first * inputs;
    const int64_t width = std::min<int64_t>(kPanel, outputs - first);
    for (int64_t k = 0; k < inputs; ++k)
      for (int64_t j = 0; j < kPanel; ++j)
        panel[k * kPanel + j] = j < width ? weight[(first + j) * output_stride + k * input_stride] : 0;
  }
}

void packed_linear(Matrix input, const float* packed, Matrix out, bool accumulate) {
#pragma omp parallel for collapse(2) schedule(static)
  for (int64_t row = 0; row < input.rows; row += kRows)
    for (int64_t first = 0; first < out.columns; first += kPanel)
      multiply_panel(input, packed, out, accumulate, row, first);
}

}  // namespace mage
