// The register-blocked matrix product behind attention and the packed linear layer.
#pragma once

#include "simd.h"

namespace mage {

// 6 x 2 accumulators, two vectors of B and one of A fill AVX2's 16 registers.
constexpr int kBlockRows = 6;
constexpr int kPanel = 2 * kLanes;

// Read one element at a time, so a transpose costs nothing.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;
};

// C[Rows, kPanel] (+)= A[Rows, depth] B[depth, kPanel]
template <int Rows>
inline void multiply_block(Strided a, const float* b, int64_t b_stride, int64_t depth, float* c,
                           int64_t c_stride, bool accumulate) {
  Floats left[Rows] = {}, right[Rows] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    const Floats b_left = load(b + k * b_stride), b_right = load(b + k * b_stride + kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const float element = a.data[i * a.row_stride + k * a.column_stride];
      left[i] += element * b_left;
      right[i] += element * b_right;
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    float* row = c + i * c_stride;
    store(row, accumulate ? left[i] + load(row) : left[i]);
    store(row + kLanes, accumulate ? right[i] + load(row + kLanes) : right[i]);
  }
}

// C[rows, columns] (+)= A[rows, depth] B[depth, columns], where columns is a multiple of kPanel.
inline void matmul(int64_t rows, int64_t columns, int64_t depth, Strided a, const float* b,
                   int64_t b_stride, float* c, int64_t c_stride, bool accumulate = false) {
  static constexpr decltype(&multiply_block<1>) kBlocks[kBlockRows] = {
      multiply_block<1>, multiply_block<2>, multiply_block<3>,
      multiply_block<4>, multiply_block<5>, multiply_block<6>};
  for (int64_t column = 0; column < columns; column += kPanel) {
    for (int64_t row = 0; row < rows;) {
      // Even blocks: under 4 rows there are too few accumulators to hide the multiply's latency.
      const int64_t count = ceil_div(rows - row, ceil_div(rows - row, kBlockRows));
      kBlocks[count - 1]({a.data + row * a.row_stride, a.row_stride, a.column_stride}, b + column,
                         b_stride, depth, c + row * c_stride + column, c_stride, accumulate);
      row += count;
    }
  }
}

}  // namespace mage
