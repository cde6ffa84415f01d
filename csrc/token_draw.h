// The random bits of one (key, token), which the CPU and the GPU must agree on. See mage_kernels/sampling.py.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define MAGE_ANYWHERE __host__ __device__
#else
#define MAGE_ANYWHERE
#endif

namespace mage {

constexpr double kPerDraw = 1.0 / (1u << 31);

template <class Word>
MAGE_ANYWHERE Word scramble(Word x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// 31 random bits for a token, or for a vector of tokens.
template <class Word>
MAGE_ANYWHERE Word draw(Word token, uint64_t key) {
  return scramble<Word>(scramble<Word>(token ^ uint32_t(key)) + uint32_t(key >> 32)) >> 1;
}

}  // namespace mage
