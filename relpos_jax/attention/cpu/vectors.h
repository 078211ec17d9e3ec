// The widest vectors that the processor has, through the extension that GCC and Clang share.

#pragma once

#include <cstdint>
#include <cstring>

namespace relpos {

#if defined(RELPOS_LANES)  // Lets a test try a width that its processor lacks.
constexpr int kLanes = RELPOS_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Index = int64_t;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

template <typename Vector = Floats>
Vector load(const float* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <typename Vector>
void store(float* to, Vector x) {
  std::memcpy(to, &x, sizeof x);
}

inline Floats splat(float x) { return x - Floats{}; }

inline Bits count_from(uint32_t start) {
  Bits x{};
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = lane;
  return start + x;
}

inline float sum(Floats x) {
  float total = 0;
#pragma GCC unroll 4
  for (int lane = 0; lane < kLanes; lane += 4) total += (x[lane] + x[lane + 1]) + (x[lane + 2] + x[lane + 3]);
  return total;
}

inline float max(Floats x) {
  float most = x[0];
#pragma GCC unroll 16
  for (int lane = 1; lane < kLanes; ++lane) most = x[lane] > most ? x[lane] : most;
  return most;
}

inline void transpose_4x4(const float* from, Index from_step, float* to, Index to_step) {
  using Four = float __attribute__((vector_size(16)));
  auto row = [&](int i) { return load<Four>(from + i * from_step); };
  auto low = [](Four x, Four y) { return Four{x[0], y[0], x[1], y[1]}; };
  auto high = [](Four x, Four y) { return Four{x[2], y[2], x[3], y[3]}; };
  Four a = low(row(0), row(2)), b = low(row(1), row(3)), c = high(row(0), row(2)), d = high(row(1), row(3));
  auto put = [&](int i, Four column) { store(to + i * to_step, column); };
  put(0, low(a, b)), put(1, high(a, b)), put(2, low(c, d)), put(3, high(c, d));
}

// e^x for x <= 0, as 2^n e^r with n whole and |r| <= ln(2) / 2. What would be subnormal is 0, and NaN stays.
inline Floats exp(Floats x) {
  constexpr float kRound = 0x1.8p23f + 127;  // Adding this leaves n + 127, a float's exponent, in the low bits.
  constexpr float kLn2 = 0x1.63p-1f, kLn2Rest = -2.12194440e-4f;  // Few bits in the first, so n times it is exact.
  Floats rounded = x * 1.44269504f + kRound, n = rounded - kRound, r = x - n * kLn2 - n * kLn2Rest;
  Floats rest =
      (1.f / 2 + r * (1.f / 6)) + r * r * ((1.f / 24 + r * (1.f / 120)) + r * r * (1.f / 720 + r * (1.f / 5040)));
  Floats series = 1 + (r + r * r * rest);
  return x < -87.f ? Floats{} : series * Floats(Bits(rounded) << 23);
}

}  // namespace relpos
