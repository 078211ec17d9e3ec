// The formula for one head of one example, and its gradients.
//
// It is the reference, a strip of queries at a time, over only the keys that the strip sees and only the table
// rows that those need. The forward pass takes those keys a span at a time, so that the scores stay in the cache.
// The backward pass holds whole rows of scores, so it needs nothing saved.

#pragma once

#include <vector>

#include "matrices.h"
#include "rows.h"
#include "source.h"

namespace relpos {

// One head's share of the arrays that have gradients. An absent table has no rows, and the bias has one column.
// The others are as `_Inputs` in backend.py has them.
struct Arrays {
  Matrix q, k, v, bias, keys, values, queries, key_bias, query_bias, scores;
};

// One head's share of the rest, as in masks.py, operands.py, terms.py and dropout.py.
struct Setting {
  const int32_t *first, *last;
  const bool* key_mask;
  const uint32_t* seeds;
  Index key_length, oldest, seed_step, first_offset;
  double scale, dropout_rate;
  uint32_t dropout_step;
};

// Of a head's queries, every `count`th block from the `index`th. No strip spans two blocks.
struct Share {
  static constexpr Index kBlock = 192;
  Index index, count;

  bool has(Index query) const { return query / kBlock % count == index; }
};

// One thread's workspace. It serves one head after another.
class Head {
 public:
  void forward(const Arrays& x, const Setting& setting, Share share, Matrix out, Matrix sums) {
    for (start(x, setting, share); next_strip();) {
      Matrix q = scaled_queries(), mixed = zeroed(mixed_.matrix(q.rows, padded(out.columns)));
      softmaxes_.assign(q.rows, {});
      // Spans end at fixed keys, so that the sums round alike however many far keys are skipped.
      for (Index key = all_seen_.begin; key < all_seen_.end; key = span_.end) {
        look_at({key, std::min((key / kSpan + 1) * kSpan, all_seen_.end)});
        Matrix weights = scores(q);
        for (Index i = 0; i < q.rows; ++i) {
          float shrink = weigh(i, weights[i], softmaxes_[i]);
          // The total divides the last span's weights, not the result. So one span rounds as a plain softmax does,
          // and training on up to kSpan keys repeats the losses of earlier releases.
          if (span_.end == all_seen_.end) shrink *= softmaxes_[i].normalize(weights[i], weights.columns);
          scale(mixed[i], mixed.columns, shrink);
        }
        drop(weights);
        mix(weights, by_offset(weights, values_), values_, mixed);
      }
      for (Index i = 0, t = queries_.begin; i < q.rows; ++i, ++t)
        sums[t][0] = softmaxes_[i].peak, sums[t][1] = softmaxes_[i].total;
      copy(mixed, out.slice(queries_));
    }
  }

  void backward(const Arrays& x, const Setting& setting, Share share, Matrix d_out, Matrix d_total, const Arrays& d) {
    std::fill_n(d.bias.data, d.bias.rows, 0.f);
    zeroed(d.query_bias), zeroed(d.scores);
    Matrix d_key_bias = zeroed(d_key_bias_.matrix(d.key_bias.rows, padded(setting.key_length)));
    Matrix d_queries = zeroed(d_queries_.matrix(d.queries.rows, padded(d.queries.columns)));
    for (start(x, setting, share); next_strip();) {
      Matrix q = scaled_queries(), g = copy(d_out.slice(queries_), g_.matrix(q.rows, d_out.columns));
      look_at(all_seen_);
      Matrix weights = scores(q), d_s = match(g, values_, d_scores_);
      drop(d_s);
      for (Index i = 0; i < q.rows; ++i) {
        Softmax softmax;
        weigh(i, weights[i], softmax);
        softmax.normalize(weights[i], weights.columns);
        softmax_backward(weights[i], d_s[i], d_s.columns, softmax.total * d_total[queries_.begin + i][0]);
        if (d.bias.rows) skew(i).collect(d_s[i], d.bias[band_.begin]);
        if (d.key_bias.rows)
          d.query_bias[0][queries_.begin + i] = -add_and_total(d_s[i], d_key_bias[0] + span_.begin, d_s.columns);
      }
      drop(weights);
      credit(weights, by_offset(weights, values_), g, values_);
      Matrix d_s_by_offset = by_offset(d_s, keys_), d_q = zeroed(mixed_.matrix(q.rows, padded(q.columns)));
      if (d.scores.rows) {
        copy(d_s, in_sight(d.scores));
      } else {
        credit(d_s, d_s_by_offset, q, keys_);
        mix(d_s, d_s_by_offset, keys_, d_q);
      }
      copy(d_q, d.q.slice(queries_), setting.scale);
      if (d.queries.rows) credit_query_table(d_s, d_queries);
    }
    keys_.content.write_gradient(d.k), keys_.table.write_gradient(d.keys);
    values_.content.write_gradient(d.v), values_.table.write_gradient(d.values);
    copy(d_queries, d.queries), copy(d_key_bias, d.key_bias);
  }

 private:
  static constexpr Index kSpan = 512;  // In keys, and a whole number of panels.

  // content_j + table[offset]: the key that a query meets, or the value.
  struct Side {
    Source content, table;
  };

  void start(const Arrays& x, const Setting& setting, Share share) {
    x_ = x, setting_ = setting, share_ = share, queries_ = {0, 0};
    Index keys = setting.key_length;
    bool has_one_query = x.q.rows == 1;
    keys_.content.reset({x.k, setting.oldest, keys, setting.key_mask}, has_one_query && !x.queries.rows);
    values_.content.reset({x.v, setting.oldest, keys, setting.key_mask}, has_one_query);
    keys_.table.reset(x.keys, has_one_query), values_.table.reset(x.values, has_one_query);
    table_size_ = std::max({x.bias.rows, x.keys.rows, x.values.rows, x.queries.rows, Index{1}});
    const bool *mask = setting.key_mask, *end = mask + keys;
    first_real_key_ = std::find(mask, end, true) - mask;
    bool has_gaps = std::find(mask + first_real_key_, end, false) != end;
    admitted_ = has_gaps ? key_mask_.zeros(padded(keys)) : nullptr;
    if (has_gaps) std::copy(mask, end, admitted_);
    x_.key_bias = copy(x.key_bias, zeroed(key_bias_.matrix(x.key_bias.rows, padded(keys))));
  }

  // Moves on to the next queries, and finds the keys that they see.
  bool next_strip() {
    Index begin = queries_.end;
    while (!share_.has(begin)) begin += Share::kBlock;
    if (begin >= x_.q.rows) return false;
    queries_.begin = begin;
    if (begin % Share::kBlock == 0) {
      // A taller strip reuses more of what it loads, which counts once the keys have outgrown the cache.
      // It also computes more scores that are masked.
      height_ = setting_.key_length <= 128 ? 24 : seen(0).size() <= 4096 ? 48 : Share::kBlock;
    }
    queries_.end = std::min(begin + height_, x_.q.rows);
    Range any{setting_.key_length - 1, 0};
    for (Index i = 0; i < queries_.size(); ++i)
      if (Range row = seen(i); row.size() > 0) any = {std::min(any.begin, row.begin), std::max(any.end, row.end)};
    all_seen_ = Range{any.begin, std::max(any.end, any.begin + 1)}.in_whole_panels();
    return true;
  }

  // Moves on to these keys, and finds the band of table rows between them and the queries.
  void look_at(Range keys) { span_ = keys, band_ = band_of(keys).in_whole_panels(); }

  Range band_of(Range keys) const {
    auto clip = [&](Index row) { return std::clamp<Index>(row, 0, table_size_ - 1); };
    return {clip(table_row(queries_.size() - 1, keys.begin)), clip(table_row(0, keys.end - 1)) + 1};
  }

  // From here on, i counts the strip's queries.
  Range seen(Index i) const {
    Index t = queries_.begin + i;
    Index begin = std::max<Index>(setting_.first[t], first_real_key_);
    return {begin, std::min(Index{setting_.last[t]} + 1, setting_.key_length)};
  }

  Index table_row(Index i, Index key) const {
    return key - (setting_.key_length - x_.q.rows + queries_.begin + i) - setting_.first_offset;
  }

  Skew skew(Index i) const {
    return {span_.size(), std::min(band_.end, table_size_) - band_.begin, table_row(i, span_.begin) - band_.begin};
  }

  Matrix scaled_queries() {
    return copy(x_.q.slice(queries_), q_.matrix(queries_.size(), x_.q.columns), setting_.scale);
  }

  // Adds the biases to a query's row of products, masks it, and returns what `softmax.weigh` does.
  float weigh(Index i, float* row, Softmax& softmax) const {
    if (x_.bias.rows) skew(i).spread(x_.bias[band_.begin], row);
    if (x_.key_bias.rows)
      add_key_bias(row, span_, x_.key_bias[0], x_.query_bias[0][queries_.begin + i], x_.key_bias[1]);
    if (admitted_) hide(row, span_.size(), admitted_ + span_.begin);
    return softmax.weigh(row, span_.size(), seen(i).within(span_));
  }

  void drop(Matrix weights) const {
    for (Index i = 0; setting_.dropout_rate > 0 && i < weights.rows; ++i)
      relpos::drop(weights[i], span_, setting_.seeds[(queries_.begin + i) * setting_.seed_step], setting_.dropout_rate,
                   setting_.dropout_step);
  }

  // x_i . (content_j + table[offset]): the scores, and the gradient of the weights.
  Matrix match(Matrix x, Side& side, Scratch& scratch) {
    Matrix pairs = scratch.matrix(x.rows, span_.size());
    side.content.match(x, span_, pairs);
    if (side.table.present()) {
      Matrix products = by_offset_.matrix(x.rows, band_.size());
      side.table.match(x, band_, products);
      for (Index i = 0; i < x.rows; ++i) skew(i).spread(products[i], pairs[i]);
    }
    return pairs;
  }

  // Of a matrix with an entry for every pair, those of the strip and the span.
  Matrix in_sight(Matrix pairs) const {
    Index keys = std::min(span_.end, pairs.columns) - span_.begin;
    return {pairs[queries_.begin] + span_.begin, queries_.size(), keys, pairs.row_step};
  }

  // The table of queries meets a panel of keys at a time, since so few keys need only a short band of its rows.
  Matrix scores(Matrix q) {
    if (x_.scores.rows) return copy(in_sight(x_.scores), scores_.matrix(q.rows, span_.size()));
    Matrix pairs = match(q, keys_, scores_);
    for (Index key = span_.begin; x_.queries.rows && key < span_.end; key += kPanel) {
      Range panel{key, key + kPanel}, band = band_of(panel);
      Matrix products = by_offset_.matrix(band.size(), kPanel);
      keys_.content.match(x_.queries.slice(band), panel, products);
      for_each_pair(pairs, panel, products, [](float& pair, float product) { pair += product; });
    }
    return pairs;
  }

  // The gradients of that term, for the table and for the keys.
  void credit_query_table(Matrix d_s, Matrix d_queries) {
    for (Index key = span_.begin; key < span_.end; key += kPanel) {
      Range panel{key, key + kPanel}, band = band_of(panel);
      Matrix d_products = zeroed(by_offset_.matrix(band.size(), kPanel));
      for_each_pair(d_s, panel, d_products, [](float pair, float& product) { product += pair; });
      keys_.content.mix(d_products, panel, d_queries.slice(band));
      panels_.pack(x_.queries.slice(band));
      keys_.content.credit(d_products, panel, panels_);
    }
  }

  // Visits each pair of a query and a key of the panel, with the entry of `by_row` for its table row and that key.
  template <typename Visit>
  void for_each_pair(Matrix pairs, Range panel, Matrix by_row, Visit visit) const {
    for (Index i = 0, first_row = band_of(panel).begin; i < pairs.rows; ++i) {
      float* row = pairs[i] + panel.begin - span_.begin;
      for (Index j = 0, shift = table_row(i, panel.begin) - first_row; j < kPanel; ++j)
        visit(row[j], by_row[std::clamp<Index>(shift + j, 0, by_row.rows - 1)][j]);
    }
  }

  // The weights summed for each row of the side's table, if it has one.
  Matrix by_offset(Matrix weights, const Side& side) {
    Matrix sums = zeroed(by_offset_.matrix(side.table.present() ? weights.rows : 0, band_.size()));
    for (Index i = 0; i < sums.rows; ++i) skew(i).collect(weights[i], sums[i]);
    return sums;
  }

  // to_i += sum_j w_ij (content_j + table[offset]): the output, and the gradient of the queries.
  void mix(Matrix by_key, Matrix by_offset, Side& side, Matrix to) {
    side.content.mix(by_key, span_, to);
    if (side.table.present()) side.table.mix(by_offset, band_, to);
  }

  // sum_i w_ij x_i for each key and for each offset: the gradients of the content and of the table.
  void credit(Matrix by_key, Matrix by_offset, Matrix x, Side& side) {
    panels_.pack(x);
    side.content.credit(by_key, span_, panels_);
    if (side.table.present()) side.table.credit(by_offset, band_, panels_);
  }

  Arrays x_;
  Setting setting_;
  Share share_;
  Side keys_, values_;
  Index table_size_, first_real_key_, height_;
  float* admitted_;  // Null if every key from the first real one on is real.
  Range queries_, all_seen_, span_, band_;
  std::vector<Softmax> softmaxes_;
  Scratch key_mask_, key_bias_, d_key_bias_, d_queries_, q_, g_, scores_, d_scores_, by_offset_, mixed_;
  Panels panels_;
};

}  // namespace relpos
