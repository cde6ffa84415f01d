// Matrix products whose right side is laid out as panels. For decoding that is done once: a library GEMM
// packs the weights again at every call, which at those batch sizes costs as much as the product.
#include "kernels.h"
#include "matmul.h"

namespace mage {
namespace {

constexpr int64_t kRows = 72;  // these inputs stay in L2 while the panels stream past
constexpr int64_t kDepth = 768, kColumns = 1536;  // of the part of a product's right side that is packed at once

// `inputs` starts at `row`.
void multiply_panel(Strided inputs, int64_t depth, const float* packed, Matrix out, bool accumulate, int64_t row,
                    int64_t first) {
  const int64_t rows = std::min(kRows, out.rows - row), width = out.columns - first;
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

// Keeps the source's order, so that the copy reads whole cache lines.
Strided compact(Strided source, int64_t rows, int64_t depth, float* copy) {
  if (source.row_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) std::copy_n(source.from(0, k).data, rows, copy + k * kRows);
    return {copy, 1, kRows};
  }
  for (int64_t i = 0; i < rows; ++i)
    for (int64_t k = 0; k < depth; ++k) copy[i * depth + k] = *source.from(i, k).data;
  return {copy, depth, 1};
}

void multiply_strided(Strided left, int64_t depth, const float* packed, Matrix out, bool accumulate) {
#pragma omp parallel
  {
    float* copy = scratch<float, 0>(kRows * depth);
    Strided inputs{};
    int64_t copied_row = -1;
#pragma omp for collapse(2) schedule(static)
    for (int64_t row = 0; row < out.rows; row += kRows)
      for (int64_t first = 0; first < out.columns; first += kPanel) {
        if (row != copied_row) inputs = compact(left.from(row, 0), std::min(kRows, out.rows - row), depth, copy);
        copied_row = row;
        multiply_panel(inputs, depth, packed, out, accumulate, row, first);
      }
  }
}

template <class Number>
void pack_floats(Source weight, int64_t outputs, int64_t inputs, float* packed) {
  const Number* numbers = static_cast<const Number*>(weight.data);
#pragma omp parallel for schedule(static)
  for (int64_t first = 0; first < outputs; first += kPanel) {
    float* panel = packed + first * inputs;
    const int64_t width = std::min<int64_t>(kPanel, outputs - first);
    for (int64_t k = 0; k < inputs; ++k)
      for (int64_t j = 0; j < kPanel; ++j)
        panel[k * kPanel + j] = j < width ? widened(numbers[(first + j) * weight.row_stride + k * weight.column_stride]) : 0;
  }
}

}  // namespace

void pack_weight(Source weight, int64_t inputs, PackedWeight packed) {
  if (packed.how != kFp32)
    return pack_pairs(weight, packed.outputs, inputs, static_cast<uint32_t*>(packed.panels), packed.how);
  const auto pack = weight.is_bf16 ? pack_floats<Bf16> : pack_floats<float>;
  pack(weight, packed.outputs, inputs, static_cast<float*>(packed.panels));
}

void packed_linear(Matrix input, PackedWeight weight, Matrix out, bool accumulate) {
  if (weight.how != kFp32)
    return multiply_pairs(input, static_cast<const uint32_t*>(weight.panels), out, accumulate, weight.how);
  const float* packed = static_cast<const float*>(weight.panels);
#pragma omp parallel for collapse(2) schedule(static)
  for (int64_t row = 0; row < input.rows; row += kRows)
    for (int64_t first = 0; first < out.columns; first += kPanel)
      multiply_panel({input.row(row), input.stride, 1}, input.columns, packed, out, accumulate, row, first);
}

void product(Strided left, Source right, int64_t depth, Matrix out, bool accumulate) {
  const int64_t step = ceil_div(depth, ceil_div(depth, kDepth));
  float* packed = scratch<float, 1>(step * (std::min(out.columns, kColumns) + kPanel));
  for (int64_t first = 0; first < out.columns; first += kColumns) {
    const Matrix part{out.data + first, out.stride, out.rows, std::min(kColumns, out.columns - first)};
    for (int64_t k = 0; k < depth; k += step) {
      const int64_t deep = std::min(step, depth - k);
      pack_weight(right.from(k, first).transposed(), deep, {packed, part.columns, kFp32});
      multiply_strided(left.from(0, k), deep, packed, part, accumulate || k > 0);
    }
  }
}

}  // namespace mage
