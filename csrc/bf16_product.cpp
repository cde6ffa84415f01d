// Matrix products whose right side is held in bf16. Sums and results are fp32.
//
// One layout of the right side, [panel, pair, column], serves AMX, AVX-512's dot products of pairs, and the
// processors that have neither. The first two round the left side too; the others widen the right instead.
#include "bf16_pairs.h"
#include "matmul.h"

#if defined(MAGE_BF16) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef MAGE_BF16
#include <cpuid.h>
#endif

namespace mage {
namespace {

constexpr int64_t kCachedPairs = 3 << 16;      // these stay in L2
constexpr int64_t kRows = 2048, kColumns = 4096, kDepth = 768;  // of the parts that are packed at once
constexpr int64_t kLinePairs = 16;

using Sums = float[kStrip][kPanel];

// With a step for each pair of the depth.
Ahead ahead_of(const Pair* panel, int64_t pairs) { return Ahead(panel, pairs * kPanel * sizeof(Pair), pairs); }

template <int Rows>
void widen_block(Matrix left, const Pair* panel, float (*sums)[kPanel]) {
  const Ahead ahead = ahead_of(panel, pairs_in(left.columns));
  Floats totals[Rows][2] = {};
  const auto add = [&](int64_t k, auto widened) {
    const Pair* pairs = panel + k / 2 * kPanel;
    const Floats first = (Floats)widened(load<Bits>(pairs)), second = (Floats)widened(load<Bits>(pairs + kLanes));
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      totals[i][0] += left.row(i)[k] * first;
      totals[i][1] += left.row(i)[k] * second;
    }
  };
  const auto earlier = [](Bits pairs) { return pairs << 16; };
  for (int64_t k = 0; k + 1 < left.columns; k += 2) {
    ahead.fetch(k / 2);
    add(k, earlier);
    add(k + 1, [](Bits pairs) { return pairs & 0xffff0000u; });
  }
  if (left.columns % 2) add(left.columns - 1, earlier);
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) store(sums[i], totals[i][0]), store(sums[i] + kLanes, totals[i][1]);
}

// Within a team of threads. `multiply(row, rows, panel, sums)` takes a strip and a panel.
template <class Multiply>
void multiply_panels(const Pair* packed, int64_t depth, Matrix out, bool accumulate, Multiply multiply) {
  const int64_t pairs = pairs_in(depth), panels = ceil_div(out.columns, kPanel), strips = ceil_div(out.rows, kStrip);
  // One side stays in L2 while the other streams past: all the strips if they fit, or else a block of panels.
  const bool strips_fit = 2 * strips * kStrip * pairs <= kCachedPairs || strips == 1;
  const int64_t block = strips_fit ? panels : ceil_div(panels, ceil_div(panels * kPanel * pairs, kCachedPairs));
  alignas(64) Sums sums;
  for (int64_t start = 0; start < panels; start += block) {
    const int64_t count = std::min(block, panels - start);
#pragma omp for schedule(static) nowait
    for (int64_t task = 0; task < strips * count; ++task) {
      const int64_t row = kStrip * (strips_fit ? task % strips : task / count);
      const int64_t first = kPanel * (start + (strips_fit ? task / strips : task % count));
      const int64_t rows = std::min(kStrip, out.rows - row), width = std::min<int64_t>(kPanel, out.columns - first);
      for (int64_t i = 0; i < rows; ++i)
        for (int64_t j = 0; j < width; j += kLinePairs) __builtin_prefetch(out.row(row + i) + first + j, 1, 2);
      multiply(row, rows, packed + first * pairs, sums);
      for (int64_t i = 0; i < rows; ++i)
        for (int64_t j = 0; j < width; j += kLanes) {
          float* target = out.row(row + i) + first + j;
          const Floats sum = load(sums[i] + j);
          store_up_to(target, accumulate ? sum + load_up_to(target, width - j) : sum, width - j);
        }
    }
  }
}

void multiply_widened(Matrix left, const Pair* packed, Matrix out, bool accumulate) {
#pragma omp parallel
  multiply_panels(packed, left.columns, out, accumulate, [&](int64_t row, int64_t rows, const Pair* panel, Sums sums) {
    in_even_blocks(rows, [&](int64_t first, auto count) {
      widen_block<count>({left.row(row + first), left.stride, count, left.columns}, panel, sums + first);
    });
  });
}

#ifdef MAGE_BF16

constexpr int64_t kTile = kTileLines * kTilePairs;

template <bool Streamed>
void dot_pairs(const Pair* strip, const Pair* panel, int64_t pairs, Matrix sums, bool accumulate) {
  const Ahead ahead = ahead_of(panel, pairs);
  in_even_blocks(sums.rows, [&](int64_t first, auto count) {
    constexpr int kCount = decltype(count)::value;
    __m512 totals[kCount][2] = {};
    for (int64_t tile = 0; tile < pairs; tile += kTilePairs) {
      const Pair* left = strip + tile * kStrip + first * kTilePairs;
#pragma GCC unroll 2
      for (int64_t p = tile; p < tile + kTilePairs; ++p, ++left) {
        if (Streamed) ahead.fetch(p);
        const Bits right[2] = {load<Bits>(panel + p * kPanel), load<Bits>(panel + p * kPanel + kLanes)};
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) {
          const __m512bh pair = (__m512bh)_mm512_set1_epi32(left[i * kTilePairs]);
          totals[i][0] = _mm512_dpbf16_ps(totals[i][0], pair, (__m512bh)right[0]);
          totals[i][1] = _mm512_dpbf16_ps(totals[i][1], pair, (__m512bh)right[1]);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kCount; ++i) {
      float* target = sums.row(first + i / 2) + i % 2 * kLanes;
      store(target, accumulate ? totals[i / 2][i % 2] + load(target) : totals[i / 2][i % 2]);
    }
  });
}

// Tiles 0 to 3 are sums, 4 and 5 the left side, and 6 and 7 the right.
template <bool BothHalves>
void dot_tiles(const Pair* strip, const Pair* panel, int64_t pairs, bool is_streamed, Matrix sums, bool accumulate) {
  constexpr int64_t kLeftBytes = kTilePairs * sizeof(Pair), kRightBytes = kPanel * sizeof(Pair);
  const Ahead ahead = is_streamed ? ahead_of(panel, pairs) : Ahead();
  float *upper = sums.data, *lower = sums.row(kTileLines);
  const int64_t sum_bytes = sums.stride * sizeof(float);
  asm volatile("" ::: "memory");  // the compiler does not know what a tile's load reads
  if (accumulate) {
    _tile_loadd(0, upper, sum_bytes);
    _tile_loadd(1, upper + kLanes, sum_bytes);
    if (BothHalves) _tile_loadd(2, lower, sum_bytes);
    if (BothHalves) _tile_loadd(3, lower + kLanes, sum_bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t p = 0; p < pairs; p += kTilePairs, strip += 2 * kTile, panel += 2 * kTile) {
#pragma GCC unroll 16
    for (int i = 0; i < kTilePairs; ++i)
      if (is_streamed) ahead.fetch(p + i);
    _tile_loadd(4, strip, kLeftBytes);
    _tile_stream_loadd(6, panel, kRightBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, panel + kLanes, kRightBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (!BothHalves) continue;
    _tile_loadd(5, strip + kTile, kLeftBytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, upper, sum_bytes);
  _tile_stored(1, upper + kLanes, sum_bytes);
  if (!BothHalves) return;
  _tile_stored(2, lower, sum_bytes);
  _tile_stored(3, lower + kLanes, sum_bytes);
}

// One strip by one panel. If the panels are streamed from memory, the next one is fetched meanwhile.
void dot(Arithmetic how, const Pair* strip, const Pair* panel, int64_t pairs, bool is_streamed, Matrix sums,
         bool accumulate) {
  if (how != kAmx) return (is_streamed ? dot_pairs<true> : dot_pairs<false>)(strip, panel, pairs, sums, accumulate);
  (sums.rows > kTileLines ? dot_tiles<true> : dot_tiles<false>)(strip, panel, pairs, is_streamed, sums, accumulate);
}

void multiply_rounded(Source left, int64_t depth, const Pair* packed, Matrix out, bool accumulate, Arithmetic how) {
  const int64_t pairs = pairs_in(depth);
  Pair* strips = scratch<Pair, 0>(round_up(out.rows, kStrip) * pairs);
#pragma omp parallel
  {
    pack_left<true>(left, out.rows, depth, strips);
    const Bf16Unit unit(how);
    multiply_panels(packed, depth, out, accumulate, [&](int64_t row, int64_t rows, const Pair* panel, Sums sums) {
      dot(how, strips + row * pairs, panel, pairs, row == 0, {sums[0], kPanel, rows, kPanel}, false);
    });
  }
}

void pack_rounded(Source weight, int64_t outputs, int64_t inputs, Pair* packed) {
#pragma omp parallel
  pack_right<true>(weight, outputs, inputs, packed);
}

#endif

}  // namespace

Arithmetic best_bf16_arithmetic() {
#ifdef MAGE_BF16
  unsigned a = 0, b = 0, c = 0, d = 0;
  if (!__get_cpuid_count(7, 1, &a, &b, &c, &d) || !(a >> 5 & 1)) return kWidened;
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux lends the tiles only when asked
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  if (d >> 22 & 1 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return kAmx;
#endif
  return kAvx512Bf16;
#else
  return kWidened;
#endif
}

void pack_pairs(Source weight, int64_t outputs, int64_t inputs, uint32_t* packed, [[maybe_unused]] Arithmetic how) {
#ifdef MAGE_BF16
  if (how != kWidened) return pack_rounded(weight, outputs, inputs, packed);
#endif
#pragma omp parallel for schedule(static)
  for (int64_t first = 0; first < outputs; first += kPanel) {
    const auto number = [&](int64_t output, int64_t k) -> Pair {
      return output < outputs && k < inputs ? *static_cast<const Bf16*>(weight.from(output, k).data) : 0;
    };
    Pair* panel = packed + first * pairs_in(inputs);
    for (int64_t p = 0; p < pairs_in(inputs); ++p)
      for (int64_t j = 0; j < kPanel; ++j)
        panel[p * kPanel + j] = number(first + j, 2 * p) | number(first + j, 2 * p + 1) << 16;
  }
}

void multiply_pairs(Matrix input, const uint32_t* packed, Matrix out, bool accumulate, [[maybe_unused]] Arithmetic how) {
#ifdef MAGE_BF16
  if (how != kWidened)
    return multiply_rounded({input.data, input.stride, 1, false}, input.columns, packed, out, accumulate, how);
#endif
  multiply_widened(input, packed, out, accumulate);
}

#ifdef MAGE_BF16
Bf16Unit::Bf16Unit(Arithmetic how) : how(how) {
  alignas(64) static constexpr struct {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  if (how == kAmx) asm volatile("ldtilecfg %0" ::"m"(kShapes));  // GCC 12's intrinsic says that it reads only 8 bytes
}

Bf16Unit::~Bf16Unit() {
  if (how == kAmx) _tile_release();
}

void Bf16Unit::multiply(Source left, Source right, int64_t depth, Matrix out, bool accumulate) const {
  const int64_t pairs = pairs_in(depth), left_pairs = round_up(out.rows, kStrip) * pairs;
  Pair *strips = scratch<Pair, 0>(left_pairs + out.columns * pairs), *panels = strips + left_pairs;
  pack_left<false>(left, out.rows, depth, strips);
  pack_right<false>(right.transposed(), out.columns, depth, panels);
  for (int64_t row = 0; row < out.rows; row += kStrip)
    for (int64_t first = 0; first < out.columns; first += kPanel) {
      const Matrix sums{out.row(row) + first, out.stride, std::min(kStrip, out.rows - row), kPanel};
      dot(how, strips + row * pairs, panels + first * pairs, pairs, false, sums, accumulate);
    }
}

void rounded_product(Source left, Source right, int64_t depth, Matrix out, bool accumulate, Arithmetic how) {
  const int64_t step = round_up(ceil_div(depth, ceil_div(depth, kDepth)), kTileDepth);
  Pair* packed = scratch<Pair, 1>(round_up(std::min(out.columns, kColumns), kPanel) * pairs_in(step));
  for (int64_t first = 0; first < out.columns; first += kColumns)
    for (int64_t k = 0; k < depth; k += step) {
      const int64_t columns = std::min(kColumns, out.columns - first), deep = std::min(step, depth - k);
      pack_rounded(right.from(k, first).transposed(), columns, deep, packed);
      for (int64_t row = 0; row < out.rows; row += kRows) {
        const Matrix part{out.row(row) + first, out.stride, std::min(kRows, out.rows - row), columns};
        multiply_rounded(left.from(row, k), deep, packed, part, accumulate || k > 0, how);
      }
    }
}
#endif

}  // namespace mage
