// bf16 numbers in pairs along a product's depth, as the instructions for them read both sides.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace mage {

using Pair = uint32_t;  // the earlier number is the low half

// A tile of AMX: 16 lines (rows of the left side, or columns of the right) of 16 pairs.
constexpr int64_t kTileLines = 16, kTilePairs = 16, kTileDepth = 2 * kTilePairs;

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
inline void transpose(__m512i (&lines)[16]) {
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
inline void pack_tile(Source source, int64_t lines, int64_t depth, Pair* target, int64_t target_stride) {
  __m512i tile[16];
  const bool is_by_line = source.column_stride == 1;
  for (int64_t i = 0; i < 16; ++i) {
    const auto half = [&](int64_t k) {
      const __m512i numbers = load_as_bf16(source.from(0, k), k < depth ? std::min(lines, kTileLines) : 0);
      __m256i first;
      std::memcpy(&first, &numbers, sizeof first);
      return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, first);
    };
    tile[i] = is_by_line ? load_as_bf16(source.from(i, 0), i < lines ? depth : 0)
                         : (__m512i)(half(2 * i) | half(2 * i + 1) << 16);
  }
  if (is_by_line != ByLine) transpose(tile);
  for (int64_t i = 0; i < 16; ++i) _mm512_storeu_si512(target + i * target_stride, tile[i]);
}

// Shares the tiles of source[lines, depth] among a team's threads, in the order of its memory.
template <class Visit>
inline void for_each_tile(Source source, int64_t lines, int64_t depth, Visit visit) {
  const int64_t down = ceil_div(lines, kTileLines), along = ceil_div(depth, kTileDepth);
#pragma omp for schedule(static)
  for (int64_t i = 0; i < down * along; ++i) {
    if (source.column_stride == 1) visit(i / along * kTileLines, i % along * kTileDepth);
    else visit(i % down * kTileLines, i / down * kTileDepth);
  }
}

#endif

}  // namespace mage
