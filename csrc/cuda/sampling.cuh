// One block reads a row of logits once, for both its softmax and the race of mage_kernels/sampling.py.
#pragma once

#include <cfloat>
#include <cmath>

#include "../kernels.h"
#include "../token_draw.h"
#include "block_reduce.cuh"

namespace mage {

// What is known of some of a row's columns.
struct Race {
  float max, sum;         // of z, and of exp(z - max)
  float score, winner_z;  // the best z - log(wait), and the z behind it
  int64_t winner;
};

__device__ inline Race merge(Race a, Race b) {
  const bool b_wins = b.score > a.score || (b.score == a.score && b.winner < a.winner);
  Race both = b_wins ? b : a;
  both.max = fmaxf(a.max, b.max);
  both.sum = a.sum * expf(a.max - both.max) + b.sum * expf(b.max - both.max);  // keeps a NaN
  return both;
}

template <int Threads, class Float>
__global__ void __launch_bounds__(Threads)
    sample_kernel(const Float* logits, int64_t stride, int64_t columns, LogitTransform transform,
                  const int64_t* keys, const int64_t* column_ids, const bool* allowed, int64_t* tokens,
                  float* logps) {
  const int64_t row = blockIdx.x;
  const uint64_t key = keys[row];
  Race race{-FLT_MAX, 0, -INFINITY, -INFINITY, 0};
  for (int64_t column = threadIdx.x; column < columns; column += Threads) {
    float z = float(logits[row * stride + column]);
    if (z == -INFINITY || (allowed && !allowed[row * columns + column])) continue;
    z *= transform.scale;
    if (transform.softcap > 0) z = transform.softcap * tanhf(z / transform.softcap);
    z /= transform.temperature;
    const uint32_t bits = draw<uint32_t>(column_ids ? column_ids[column] : column, key);
    // Rounded up to 1, u would make the wait endless, and this column no better than a masked one.
    const float u = fminf((float(bits) + 0.5f) * float(kPerDraw), 1 - FLT_EPSILON / 2);
    race = merge(race, Race{z, 1, z - logf(-log1pf(-u)), z, column});
  }
  race = block_reduce<Threads>(race, [](Race a, Race b) { return merge(a, b); });
  if (threadIdx.x == 0) {
    tokens[row] = column_ids ? column_ids[race.winner] : race.winner;
    logps[row] = (race.winner_z - race.max) - logf(race.sum);
  }
}

}  // namespace mage
