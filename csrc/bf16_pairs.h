// bf16 numbers in pairs along a product's depth, as the instructions for them read both sides.
#pragma once

#include "kernels.h"
#include "matmul.h"

namespace mage {

using Pair = uint32_t;  // the earlier number is the low half

// A tile of AMX: 16 lines (rows of the left side, or columns of the right) of 16 pairs.
constexpr int64_t kTileLines = 16, kTilePairs = 16, kTileDepth = 2 * kTilePairs;
constexpr int64_t kStrip = 2 * kTileLines;  // rows of the left side that pass over the panels together

constexpr int64_t pairs_in(int64_t depth) { return round_up(depth, kTileDepth) / 2; }

#ifdef MAGE_BF16

// Up to 32 neighbouring numbers, rounded if they are fp32, and then zeros.
inline __m512i load_as_bf16(Source source, int64_t count) {
  const uint32_t present = count >= 32 ? ~0u : (1u << std::max<int64_t>(count, 0)) - 1;
  if (source.is_bf16) return _mm512_maskz_loadu_epi16(present, source.data);
  const float* wide = static_cast<const float*>(source.data);
  return (__m512i)_mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(present >> 16, wide + 16),
                                      _mm512_maskz_loadu_ps(present, wide));
}

// Four perfect shuffles.
__attribute__((always_inline)) inline void transpose(__m512i (&lines)[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m512i mixed[16];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      mixed[2 * i] = _mm512_permutex2var_epi32(lines[i], low, lines[i + 8]);
      mixed[2 * i + 1] = _mm512_permutex2var_epi32(lines[i], high, lines[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) lines[i] = mixed[i];
  }
}

// One tile from source[lines, depth], which has a stride of 1: as [line, pair], or else as [pair, line].
template <bool ByLine>
__attribute__((always_inline)) inline void pack_tile(Source source, int64_t lines, int64_t depth, Pair* target, int64_t target_stride) {
  __m512i tile[16];
  const bool is_by_line = source.column_stride == 1;
  if (!source.is_bf16 && lines >= kTileLines && depth >= kTileDepth) {  // nearly all are
    const __m512i interleaved = (__m512i)(Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000);
    const float* first = static_cast<const float*>(source.data);
    const int64_t apart = is_by_line ? 16 : source.column_stride, step = is_by_line ? source.row_stride : 2 * apart;
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i, first += step) {
      tile[i] = (__m512i)_mm512_cvtne2ps_pbh(load(first + apart), load(first));
      if (!is_by_line) tile[i] = _mm512_permutexvar_epi16(interleaved, tile[i]);
    }
  } else {
    const auto widely_spaced = [&](int64_t k) {
      const __m512i numbers = load_as_bf16(source.from(0, k), k < depth ? std::min(lines, kTileLines) : 0);
      return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(&numbers));
    };
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i)
      tile[i] = is_by_line ? load_as_bf16(source.from(i, 0), i < lines ? depth : 0)
                           : (__m512i)(widely_spaced(2 * i) | widely_spaced(2 * i + 1) << 16);
  }
  if (is_by_line != ByLine) transpose(tile);
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) _mm512_storeu_si512(target + i * target_stride, tile[i]);
}

// The tiles of source[lines, depth], in the order of its memory. A team's threads may share them.
template <bool Shared, class Visit>
inline void for_each_tile(Source source, int64_t lines, int64_t depth, Visit visit) {
  const int64_t down = ceil_div(lines, kTileLines), along = ceil_div(depth, kTileDepth);
  if constexpr (Shared) {
#pragma omp for schedule(static)
    for (int64_t i = 0; i < down * along; ++i) {
      if (source.column_stride == 1) visit(i / along * kTileLines, i % along * kTileDepth);
      else visit(i % down * kTileLines, i / down * kTileDepth);
    }
  } else {
    for (int64_t line = 0; line < lines; line += kTileLines)
      for (int64_t k = 0; k < depth; k += kTileDepth) visit(line, k);
  }
}

// Into [strip, tile along the depth, row, pair].
template <bool Shared>
inline void pack_left(Source left, int64_t rows, int64_t depth, Pair* strips) {
  for_each_tile<Shared>(left, rows, depth, [&](int64_t row, int64_t k) {
    Pair* tile = strips + row / kStrip * kStrip * pairs_in(depth) + k / 2 * kStrip + row % kStrip * kTilePairs;
    pack_tile<true>(left.from(row, k), rows - row, depth - k, tile, kTilePairs);
  });
}

// From [outputs, depth] into [panel, pair, column].
template <bool Shared>
inline void pack_right(Source weight, int64_t outputs, int64_t depth, Pair* panels) {
  for_each_tile<Shared>(weight, round_up(outputs, kPanel), depth, [&](int64_t output, int64_t k) {
    Pair* tile = panels + output / kPanel * kPanel * pairs_in(depth) + k / 2 * kPanel + output % kPanel;
    pack_tile<false>(weight.from(output, k), outputs - output, depth - k, tile, kPanel);
  });
}

#endif

}  // namespace mage
