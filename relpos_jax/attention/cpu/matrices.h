// Matrices and their product.
//
// A BLAS would lay out the right-hand matrix anew in each product. Attention uses the same one for every
// strip of queries, so here it is laid out once, as `Panels`.

#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "vectors.h"

namespace relpos {

// A product is made in blocks of kBlockRows x kBlockPanels panels, which fill three quarters of the vector registers.
constexpr int kBlockRows = 6, kBlockPanels = kRegisters / 16, kPanel = 2 * kLanes;

// So much of a product's right side, each way, stays in the cache while the rows of its left side go by.
constexpr Index kChunk = 128;

constexpr Index kLine = 16;  // The floats in a line of the cache.

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index padded(Index size) { return ceil_div(size, kPanel) * kPanel; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  Range in_whole_panels() const { return {begin / kPanel * kPanel, padded(end)}; }

  // The part that lies in `other`, counted from the start of that.
  Range within(Range other) const {
    return {std::max(begin, other.begin) - other.begin, std::min(end, other.end) - other.begin};
  }
};

// A view of memory that something else owns.
struct Matrix {
  float* data;
  Index rows, columns, row_step, column_step = 1;

  float& operator()(Index i, Index j) const { return data[i * row_step + j * column_step]; }
  float* operator[](Index i) const { return data + i * row_step; }
  Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
  Matrix slice(Range of_rows) const { return {(*this)[of_rows.begin], of_rows.size(), columns, row_step, column_step}; }
  Matrix slice_columns(Range range) const { return transposed().slice(range).transposed(); }
};

inline Matrix zeroed(Matrix x) {
  for (Index i = 0; i < x.rows; ++i) std::fill_n(x[i], x.columns, 0.f);
  return x;
}

// Copies as much of `from` as `to` has room for.
inline Matrix copy(Matrix from, Matrix to, float scale = 1) {
  for (Index i = 0; i < std::min(from.rows, to.rows); ++i)
    for (Index j = 0; j < std::min(from.columns, to.columns); ++j) to[i][j] = scale * from[i][j];
  return to;
}

// The rows of a matrix that may be a ring, as in operands.py. A row that is not `real` is null, and stands for zeros.
struct Rows {
  Rows(Matrix x = {}) : slots(x), rows(x.rows), columns(x.columns) {}
  Rows(Matrix ring, Index oldest, Index count, const bool* real)
      : slots(ring), rows(count), columns(ring.columns), oldest(oldest), real(real) {}

  const float* operator[](Index i) const {
    if (i >= rows || (real && !real[i])) return nullptr;
    return slots[oldest + i < slots.rows ? oldest + i : oldest + i - slots.rows];
  }

  // Row i, for a loop over them all. The processor does not foresee a walk that skips the other heads' rows.
  const float* walk(Index i) const {
    constexpr Index kAhead = 32;
    if (const float* later = (*this)[i + kAhead])
      for (Index j = 0; j < columns; j += kLine) __builtin_prefetch(later + j);
    return (*this)[i];
  }

  // The same for four rows from i on, with `zeros` in place of null.
  FourRows walk_four(Index i, const float* zeros) const {
    return {walk(i) ?: zeros, walk(i + 1) ?: zeros, walk(i + 2) ?: zeros, walk(i + 3) ?: zeros};
  }

  // Row i of each quarter of `range`, likewise. Memory serves four walks at once faster than one.
  FourRows of_quarters(Range range, Index i, const float* zeros) const {
    auto row = [&](int quarter) { return (*this)[range.begin + quarter * (range.size() / 4) + i] ?: zeros; };
    return {row(0), row(1), row(2), row(3)};
  }

  Matrix slots;
  Index rows, columns, oldest = 0;
  const bool* real = nullptr;
};

// Memory for a matrix of any shape. Only `zeros` clears it.
class Scratch {
 public:
  // Aligned by hand. Before version 2.38, glibc does not reuse what an aligned `new` frees, and its heap grows.
  float* floats(Index size) {
    if (size > size_) {
      size = std::max(size, 2 * size_);
      data_.reset(new float[size + kLine]);
      size_ = size;  // Only now, because `new` may throw, and the next head uses this again.
    }
    return data_.get() + -(reinterpret_cast<uintptr_t>(data_.get()) / sizeof(float)) % kLine;
  }

  Matrix matrix(Index rows, Index columns) {
    Index step = padded(columns) | (columns > 128 ? kPanel : 0);  // Rows a power of two apart evict each other.
    return {floats(rows * step), rows, columns, step};
  }

  float* zeros(Index size) { return zeroed(matrix(1, size))[0]; }

 private:
  std::unique_ptr<float[]> data_;
  Index size_ = 0;
};

// A matrix cut into panels of kPanel columns, each contiguous, and padded with zeros both ways.
class Panels {
 public:
  void pack(const Rows& x) {
    reserve(x.rows, x.columns);
    const float* zeros = zeros_.zeros(x.columns);
    for (Index i = 0; i < x.rows; ++i) {
      const float* row = x.walk(i) ?: zeros;
      Index j = 0;
      for (; j + kLanes <= x.columns; j += kLanes) store(at(i, j), load(row + j));
      for (; j < x.columns; ++j) *at(i, j) = row[j];
    }
  }

  void pack_transposed(const Rows& x) {
    reserve(x.columns, x.rows);
    const float* zeros = zeros_.zeros(x.columns);
    for (Index i = 0; i < x.rows; i += 4) {
      FourRows rows = x.walk_four(i, zeros);
      float* to = at(0, i);
      Index j = 0;
      for (; j + 4 <= x.columns; j += 4) transpose_4x4(rows, j, to + j * kPanel, kPanel);
      for (; j < x.columns; ++j)
        for (Index c = 0; c < 4; ++c) to[j * kPanel + c] = rows[c][j];
    }
  }

  float* at(size_t i, size_t j) const { return data_ + (j / kPanel * rows_ + i) * kPanel + j % kPanel; }
  Index panel_step() const { return rows_ * kPanel; }

 private:
  void reserve(Index rows, Index columns) {
    rows_ = padded(rows);
    data_ = scratch_.floats(rows_ * padded(columns));
    for (Index j = 0; j < columns; j += kPanel) std::fill(at(j + kPanel > columns ? 0 : rows, j), at(rows_, j), 0.f);
  }

  Scratch scratch_, zeros_;
  float* data_ = nullptr;
  Index rows_ = 0;
};

// As much of c as fits in kRows x kPanels panels. `b` is the first of the panels, which are `b_step` apart.
template <int kRows, int kPanels>
inline void multiply_block(Matrix a, const float* b, Index b_step, Matrix c, bool add) {
  if constexpr (kRows > 1)
    if (c.rows < kRows) return multiply_block<kRows - 1, kPanels>(a, b, b_step, c, add);
  if constexpr (kPanels > 1)
    if (c.columns <= kPanel) return multiply_block<kRows, 1>(a, b, b_step, c, add);
  Floats sums[kRows][2 * kPanels] = {};
  for (Index k = 0; k < a.columns; ++k, b += kPanel)
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < 2 * kPanels; ++j) sums[i][j] += a(i, k) * load(b + j / 2 * b_step + j % 2 * kLanes);
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < 2 * kPanels; ++j) {
      float* to = c[i] + j * kLanes;
      store(to, add ? load(to) + sums[i][j] : sums[i][j]);
    }
}

// c = a b, or c += a b, for the part of b that starts at (b_row, b_column). It writes whole panels of c.
[[gnu::noinline]] inline void multiply(Matrix a, const Panels& b, Index b_row, Index b_column, Matrix c, bool add) {
  for (Index k = 0, depth; k < a.columns; k += depth) {
    depth = std::min(kChunk - (b_row + k) % kChunk, a.columns - k);  // A sum's chunks end at fixed rows of b.
    for (Index chunk = 0; chunk < c.columns; chunk += kChunk)
      for (Index i = 0; i < a.rows; i += kBlockRows) {
        Matrix left{&a(i, k), a.rows - i, depth, a.row_step, a.column_step};
        for (Index j = chunk; j < std::min(chunk + kChunk, c.columns); j += kBlockPanels * kPanel) {
          Matrix to{c[i] + j, left.rows, c.columns - j, c.row_step};
          const float* right = b.at(b_row + k, b_column + j);
          multiply_block<kBlockRows, kBlockPanels>(left, right, b.panel_step(), to, add || k > 0);
        }
      }
  }
}

// c = a b, for a tile of c. The rows of c are contiguous. In a and in b, either the rows or the columns are.
class TileProduct {
 public:
  void operator()(Matrix a, Matrix b, Matrix c) {
    Matrix sums = c.columns % kPanel ? sums_.matrix(c.rows, c.columns) : c;
    for (Index k = 0; k < a.columns; k += kChunk) {
      Range depth{k, std::min(k + kChunk, a.columns)};
      Matrix left = a.slice_columns(depth), right = b.slice(depth);
      if (left.column_step != 1)  // Columns that lie a power of two apart would evict each other.
        left = copy(left.transposed(), left_.matrix(left.columns, left.rows)).transposed();
      right.column_step == 1 ? right_.pack(right) : right_.pack_transposed(right.transposed());
      multiply(left, right_, 0, 0, sums, k > 0);
    }
    if (sums.data != c.data) copy(sums, c);
  }

 private:
  Scratch left_, sums_;
  Panels right_;
};

}  // namespace relpos
