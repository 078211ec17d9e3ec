// The widest vectors that the processor has, through the extension that GCC and Clang share.

#pragma once

#include <array>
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
constexpr int kRegisters = kLanes == 16 ? 32 : 16;

using Index = int64_t;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Four = float __attribute__((vector_size(16)));
using FourRows = std::array<const float*, 4>;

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

// Four floats that lie `step` apart.
inline Four load_apart(const float* from, Index step) {
  return Four{from[0], from[step], from[2 * step], from[3 * step]};
}

inline void store_apart(float* to, Index step, Four x) {
  for (int i = 0; i < 4; ++i) to[i * step] = x[i];
}

inline Floats splat(float x) { return x - Floats{}; }

inline Bits count_from(uint32_t start) {
  Bits x{};
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = lane;
  return start + x;
}

constexpr auto plus = [](auto x, auto y) { return x + y; };
constexpr auto larger = [](auto x, auto y) { return x > y ? x : y; };  // If either is NaN, it is y.

template <typename Combine>
float reduce(Floats x, Combine combine) {
  auto four = [&](int lane) { return combine(combine(x[lane], x[lane + 1]), combine(x[lane + 2], x[lane + 3])); };
  float result = four(0);
#pragma GCC unroll 4
  for (int lane = 4; lane < kLanes; lane += 4) result = combine(result, four(lane));
  return result;
}

inline float sum(Floats x) { return reduce(x, plus); }

// Four sums at once, in fewer steps than `sum` takes for them.
inline Four sum_each(Floats a, Floats b, Floats c, Floats d) {
  auto fold = [](Floats x) {
    Four folded{x[0], x[1], x[2], x[3]};
#pragma GCC unroll 4
    for (int lane = 4; lane < kLanes; lane += 4) folded += Four{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
    return folded;
  };
  auto add_pairs = [](Four x, Four y) { return Four{x[0], x[2], y[0], y[2]} + Four{x[1], x[3], y[1], y[3]}; };
  return add_pairs(add_pairs(fold(a), fold(b)), add_pairs(fold(c), fold(d)));
}

// x . rows_i, for each i.
inline Four dots(const float* x, FourRows rows, Index size) {
  Floats sums[4] = {};
  Index j = 0;
  for (; j + kLanes <= size; j += kLanes)
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] += load(x + j) * load(rows[i] + j);
  Four totals = sum_each(sums[0], sums[1], sums[2], sums[3]);
  for (; j < size; ++j) totals += x[j] * Four{rows[0][j], rows[1][j], rows[2][j], rows[3][j]};
  return totals;
}

// to += sum_i weights_i rows_i
inline void add_multiples(Four weights, FourRows rows, float* to, Index size) {
  Index j = 0;
  for (; j + kLanes <= size; j += kLanes) {
    Floats total = load(to + j);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) total += weights[i] * load(rows[i] + j);
    store(to + j, total);
  }
  for (; j < size; ++j)
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to[j] += weights[i] * rows[i][j];
}

// Four floats of each of four rows, from `column` on.
inline void transpose_4x4(FourRows rows, Index column, float* to, Index to_step) {
  auto row = [&](int i) { return load<Four>(rows[i] + column); };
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
