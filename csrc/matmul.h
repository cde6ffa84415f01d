// The register-blocked matrix product behind attention and the packed linear layer.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "simd.h"

namespace mage {

// 6 x 2 accumulators, two vectors of B and one of A fill AVX2's 16 registers. AVX-512 has more, and
// with 8 rows a group of trials decodes in one pass over each panel.
constexpr int kBlockRows = kLanes == 16 ? 8 : 6;
constexpr int kPanel = 2 * kLanes;

// The next panel, which is fetched while this one is multiplied. It is read at eight places at once: a core
// fetches from memory nearly twice as fast that way, since its own prefetcher then follows each of them.
class Ahead {
 public:
  static constexpr int64_t kStreams = 8, kLine = 64;

  Ahead() = default;
  // All of it is fetched in `steps` steps.
  Ahead(const void* panel, int64_t bytes, int64_t steps)
      : address_(uintptr_t(panel) + bytes), apart_(bytes / kStreams), stride_(ceil_div(bytes, steps)) {}

  void fetch(uint64_t step) const {
    const uintptr_t place = address_ + step % kStreams * apart_ + step / kStreams * stride_;
    __builtin_prefetch(reinterpret_cast<const void*>(place), 0, 2);
    if (stride_ > kLine) __builtin_prefetch(reinterpret_cast<const void*>(place + kLine), 0, 2);
  }

  Ahead after(int64_t steps) const {
    Ahead rest = *this;
    rest.address_ += steps / kStreams * stride_;
    return rest;
  }

 private:
  uintptr_t address_ = 0;
  int64_t apart_ = 0, stride_ = 0;  // a step takes two lines at most
};

// C[Rows, kPanel] (+)= A[Rows, depth] B[depth, kPanel]
template <int Rows, bool Fetch>
__attribute__((noinline)) void multiply_block(Strided a, const float* b, int64_t b_stride, int64_t depth, float* c,
                           int64_t c_stride, bool accumulate, Ahead ahead) {
  Floats left[Rows] = {}, right[Rows] = {};
  if (Fetch)  // the hardware does not follow a walk down C's columns
    for (int i = 0; i < Rows; ++i) __builtin_prefetch(c + i * c_stride, 1);
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    if (Fetch) ahead.fetch(k);
    const Floats b_left = load(b + k * b_stride), b_right = load(b + k * b_stride + kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float element = a.data[i * a.row_stride + k * a.column_stride];
      left[i] += element * b_left;
      right[i] += element * b_right;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    float* row = c + i * c_stride;
    store(row, accumulate ? left[i] + load(row) : left[i]);
    store(row + kLanes, accumulate ? right[i] + load(row + kLanes) : right[i]);
  }
}

// Calls `visit` with `count` as a constant.
template <int Most = kBlockRows, class Visit>
inline void with_constant(int64_t count, Visit visit) {
  if (count == Most) return visit(std::integral_constant<int, Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, visit);
}

// Calls visit(first row, count). Under 4 rows there are too few accumulators to hide the multiply's latency.
template <class Visit>
inline void in_even_blocks(int64_t rows, Visit visit) {
  for (int64_t row = 0, left = ceil_div(rows, kBlockRows); left > 0; --left) {
    const int64_t count = ceil_div(rows - row, left);
    with_constant(count, [&](auto constant) { visit(row, constant); });
    row += count;
  }
}

// C[rows, columns] (+)= A[rows, depth] B[depth, columns], where columns is a multiple of kPanel.
// With Fetch, B is one packed panel, and the blocks of rows share the fetching of the panel after it.
template <bool Fetch = false>
inline void matmul(int64_t rows, int64_t columns, int64_t depth, Strided a, const float* b,
                   int64_t b_stride, float* c, int64_t c_stride, bool accumulate = false) {
  Ahead ahead;
  if (Fetch) ahead = Ahead(b, depth * kPanel * sizeof(float), depth * ceil_div(rows, kBlockRows));
  for (int64_t column = 0; column < columns; column += kPanel)
    in_even_blocks(rows, [&](int64_t row, auto count) {
      multiply_block<count, Fetch>(a.from(row, 0), b + column, b_stride, depth, c + row * c_stride + column, c_stride,
                                   accumulate, ahead);
      ahead = ahead.after(depth);
    });
}

}  // namespace mage
