// The register-blocked matrix product behind attention and the packed linear layer.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace mage {

// 6 x 2 accumulators, two vectors of B and one of A fill AVX2's 16 registers.
constexpr int kBlockRows = 6;
constexpr int kPanel = 2 * kLanes;

// Memory to fetch while multiplying: `step` bytes of it for each step of the depth.
struct Ahead {
  uintptr_t address;
  int64_t step;
};

// C[Rows, kPanel] (+)= A[Rows, depth] B[depth, kPanel]
template <int Rows, bool Fetch>
inline void multiply_block(Strided a, const float* b, int64_t b_stride, int64_t depth, float* c,
                           int64_t c_stride, bool accumulate, Ahead ahead) {
  Floats left[Rows] = {}, right[Rows] = {};
  if (Fetch)  // the hardware does not follow a walk down C's columns
    for (int i = 0; i < Rows; ++i) __builtin_prefetch(c + i * c_stride, 1);
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    if (Fetch) __builtin_prefetch(reinterpret_cast<const void*>(ahead.address + k * ahead.step), 0, 2);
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
// With Fetch, B is one packed panel, and the blocks of rows share the fetching of the panel after it.
template <bool Fetch = false>
inline void matmul(int64_t rows, int64_t columns, int64_t depth, Strided a, const float* b,
                   int64_t b_stride, float* c, int64_t c_stride, bool accumulate = false) {
  static constexpr decltype(&multiply_block<1, Fetch>) kBlocks[kBlockRows] = {
      multiply_block<1, Fetch>, multiply_block<2, Fetch>, multiply_block<3, Fetch>,
      multiply_block<4, Fetch>, multiply_block<5, Fetch>, multiply_block<6, Fetch>};
  const int64_t blocks = ceil_div(rows, kBlockRows);
  Ahead ahead{};
  if (Fetch) ahead = {uintptr_t(b + depth * kPanel), ceil_div(kPanel * sizeof(float), blocks)};
  for (int64_t column = 0; column < columns; column += kPanel) {
    for (int64_t row = 0, left = blocks; left > 0; --left) {
      // Even blocks: under 4 rows there are too few accumulators to hide the multiply's latency.
      const int64_t count = ceil_div(rows - row, left);
      kBlocks[count - 1](a.from(row, 0), b + column, b_stride, depth,
                         c + row * c_stride + column, c_stride, accumulate, ahead);
      row += count;
      ahead.address += depth * ahead.step;
    }
  }
}

}  // namespace mage
