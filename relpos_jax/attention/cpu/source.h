// Vectors that queries read: k, v, or a table.

#pragma once

#include <utility>

#include "matrices.h"

namespace relpos {

// Each layout is made when it is first needed, and serves on while the next head reads the same vectors.
// A call with one query would read a layout only once, so it reads the vectors where they are.
class Source {
 public:
  void reset(const Rows& x, bool has_one_query) {
    if (x.slots.data != x_.slots.data) has_columns_ = has_rows_ = false;
    x_ = x, in_place_ = has_one_query, has_gradient_ = false;
  }

  bool present() const { return x_.rows > 0; }

  // to_ij = queries_i . x_j, for j in `range`.
  void match(Matrix queries, Range range, Matrix to) {
    if (in_place_) return match_one(queries[0], range, to[0]);
    if (!has_columns_) columns_.pack_transposed(x_), has_columns_ = true;
    multiply(queries, columns_, 0, range.begin, to, false);
  }

  // to_i += sum_j weights_ij x_j
  void mix(Matrix weights, Range range, Matrix to) {
    if (in_place_) return mix_one(weights[0], range, to[0]);
    if (!has_rows_) rows_.pack(x_), has_rows_ = true;
    multiply(weights, rows_, range.begin, 0, to, true);
  }

  // gradient_j += sum_i weights_ij queries_i
  void credit(Matrix weights, Range range, const Panels& queries) {
    multiply(weights.transposed(), queries, 0, 0, gradient().slice(range), true);
  }

  void write_gradient(Matrix to) {
    copy(gradient(), to);
    for (Index j = 0; j < to.rows; ++j)
      if (!x_[j]) zeroed(to.slice({j, j + 1}));
  }

 private:
  // Four rows at a time, which divides a range of whole panels. One at a time, the loop is slower than the memory.
  void match_one(const float* query, Range range, float* to) {
    const float* zeros = zeros_.zeros(x_.columns);
    Index quarter = range.size() / 4;
    for (Index i = 0; i < quarter; ++i)
      store_apart(to + i, quarter, dots(query, x_.of_quarters(range, i, zeros), x_.columns));
  }

  // kChunk rows at a time, as `multiply` adds up, so that a long sum loses no more.
  void mix_one(const float* weights, Range range, float* to) {
    const float* zeros = zeros_.zeros(x_.columns);
    Index quarter = range.size() / 4;
    for (Index chunk = 0; chunk < quarter; chunk += kChunk / 4) {
      float* sums = sums_.zeros(x_.columns);
      for (Index i = chunk; i < std::min(chunk + kChunk / 4, quarter); ++i)
        add_multiples(load_apart(weights + i, quarter), x_.of_quarters(range, i, zeros), sums, x_.columns);
      for (Index c = 0; c < x_.columns; ++c) to[c] += sums[c];
    }
  }

  Matrix gradient() {
    Matrix gradient = gradient_.matrix(padded(x_.rows), padded(x_.columns));
    return std::exchange(has_gradient_, true) ? gradient : zeroed(gradient);
  }

  Rows x_;
  Panels columns_, rows_;
  Scratch gradient_, sums_, zeros_;
  bool in_place_ = false, has_columns_ = false, has_rows_ = false, has_gradient_ = false;
};

}  // namespace relpos
