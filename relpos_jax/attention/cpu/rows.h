// What is done to one query's row of scores. A row's `size` is a whole number of vectors.

#pragma once

#include <limits>

#include "matrices.h"

namespace relpos {

// The skew. Key j of a row uses entry clip(j + shift) of a table, so the row falls into three runs:
// before the table, within it, and after it.
struct Skew {
  Index size, table_size, shift;

  Range within() const { return {std::clamp<Index>(-shift, 0, size), std::clamp<Index>(table_size - shift, 0, size)}; }

  // Adds to each key its entry of the table.
  void spread(const float* __restrict table, float* __restrict row) const {
    auto [begin, end] = within();
    for (Index j = 0; j < begin; ++j) row[j] += table[0];
    for (Index j = begin; j < end; ++j) row[j] += table[j + shift];
    for (Index j = end; j < size; ++j) row[j] += table[table_size - 1];
  }

  // The transpose: adds to each entry of the table its keys.
  void collect(const float* __restrict row, float* __restrict table) const {
    auto [begin, end] = within();
    table[0] += total(row, {0, begin});
    for (Index j = begin; j < end; ++j) table[j + shift] += row[j];
    table[table_size - 1] += total(row, {end, size});
  }

  static float total(const float* row, Range run) {
    Floats sums{};
    for (; run.size() >= kLanes; run.begin += kLanes) sums += load(row + run.begin);
    float rest = 0;
    for (Index j = run.begin; j < run.end; ++j) rest += row[j];
    return sum(sums) + rest;
  }
};

// Adds the term of key_bias.py to the row for `keys`.
inline void add_key_bias(float* row, Range keys, const float* key, float query, const float* rest) {
  for (Index j = keys.begin; j < keys.end; j += kLanes, row += kLanes)
    store(row, load(row) + ((load(key + j) - query) + load(rest + j)));
}

// Adds the row to `to`, and returns its total.
inline float add_and_total(const float* row, float* to, Index size) {
  Floats sums{};
  for (Index j = 0; j < size; j += kLanes) sums += load(row + j), store(to + j, load(to + j) + load(row + j));
  return sum(sums);
}

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// Hides the keys at which `admitted` is 0.
inline void hide(float* row, Index size, const float* admitted) {
  for (Index j = 0; j < size; j += kLanes) store(row + j, load(admitted + j) != 0 ? load(row + j) : splat(kHidden));
}

inline void scale(float* row, Index size, float factor) {
  for (Index j = 0; j < size; j += kLanes) store(row + j, load(row + j) * factor);
}

// One query's softmax, which may take its scores in several spans. The peak and the total are as in parts.py.
struct Softmax {
  float peak = std::numeric_limits<float>::lowest(), total = 0;

  // Turns the scores in `seen` into e^(score - peak), and the others into 0.
  // It returns the factor by which the weights that it gave before shrink, now that the peak may have risen.
  float weigh(float* row, Index size, Range seen) {
    if (seen.size() <= 0) seen = {0, 0};
    auto [begin, end] = seen.in_whole_panels();
    std::fill(row, row + begin, 0.f);
    std::fill(row + begin, row + seen.begin, kHidden);
    std::fill(row + seen.end, row + end, kHidden);
    std::fill(row + end, row + size, 0.f);

    Floats left = splat(peak), right = left, totals{};  // Two, so that neither waits for the other.
    for (Index j = begin; j < end; j += kPanel)
      left = larger(load(row + j), left), right = larger(load(row + j + kLanes), right);
    float new_peak = reduce(larger(left, right), larger), shrink = exp(splat(peak - new_peak))[0];
    for (Index j = begin; j < end; j += kLanes) {
      Floats weights = exp(load(row + j) - new_peak);
      store(row + j, weights);
      totals += weights;
    }
    peak = new_peak, total = shrink * total + sum(totals);
    return shrink;
  }

  // Divides weights by the total, and returns the factor.
  float normalize(float* row, Index size) const {
    float share = total == 0 ? 0 : 1 / total;
    scale(row, size, share);
    return share;
  }
};

// Turns `d` from the gradient of the softmax's weights into that of its scores.
// `d_log_total` is the gradient of the logarithm of the total.
inline void softmax_backward(const float* weights, float* d, Index size, float d_log_total) {
  Floats sums{};
  for (Index j = 0; j < size; j += kLanes) sums += load(weights + j) * load(d + j);
  float mean = sum(sums) - d_log_total;
  for (Index j = 0; j < size; j += kLanes) store(d + j, load(weights + j) * (load(d + j) - mean));
}

// Multiplies the row for `keys` by `multiplier` of dropout.py.
inline void drop(float* row, Range keys, uint32_t seed, double rate, uint32_t step) {
  uint32_t threshold = rate * 0x1p32;
  float gain = 1 / (1 - rate);
  for (Index j = 0; j < keys.size(); j += kLanes) {
    Bits x = seed + count_from(keys.begin + j) * step;
    x = (x ^ (x >> 16)) * 0x85EBCA6B;
    x = (x ^ (x >> 13)) * 0xC2B2AE35;
    store(row + j, load(row + j) * ((x ^ (x >> 16)) >= threshold ? splat(gain) : Floats{}));
  }
}

}  // namespace relpos
