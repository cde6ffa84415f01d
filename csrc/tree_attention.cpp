// Attention over a token tree laid out depth-first: query q sees key k when k <= q < subtree_end[k].
#include "attention_tile.h"

namespace mage {
namespace {

struct Tree {
  int64_t tokens, group, window;
  const int32_t *depth, *subtree_end, *parent;

  int64_t tiles() const { return ceil_div(tokens * group, kTileLanes); }

  // A key before the tile that any of its queries sees is an ancestor of the tile's first query.
  void select(AttentionTile& tile, int64_t key_head, int64_t number) const {
    const int64_t first = number * kTileLanes, last = std::min(first + kTileLanes, tokens * group);
    tile.select(key_head, first, last, [&](int64_t token) { return QueryPlace{int32_t(token), depth[token]}; });
    const int32_t first_token = first / group, last_token = (last - 1) / group;
    const int32_t shallowest = *std::min_element(depth + first_token, depth + last_token + 1);
    for (int32_t k = last_token; k >= 0; k = k > first_token ? k - 1 : parent[k]) {
      if (window > 0 && shallowest - depth[k] >= window) break;
      tile.visible.push_back({k, k, subtree_end[k], depth[k]});
    }
  }
};

// Recomputes each block's probabilities from the saved log-sum-exp.
class GradientTile : public AttentionTile {
 public:
  GradientTile(Heads query, Pool key, Pool value, Scoring scoring, Arithmetic how)
      : AttentionTile(query, key, value, scoring, how),
        pitch_(round_up(std::max(key.dim, value.dim), kPanel)),
        grad_outs_(value.dim * kTileLanes), grad_scores_(key_block_ * kTileLanes),
        query_rows_(kTileLanes * pitch_), grad_out_rows_(kTileLanes * pitch_), product_(key_block_ * pitch_) {}

  void backward(Heads out, const float* log_sum_exp, Heads grad_out, Heads grad_query, Heads grad_key,
                Heads grad_value) {
    float normaliser[kTileLanes], expected[kTileLanes] = {};  // expected = out . grad_out
    for (int64_t i = 0; i < width_; ++i) {
      const float *q = query_.at(token_[i], head_[i]), *o = out.at(token_[i], head_[i]);
      const float* g = grad_out.at(token_[i], head_[i]);
      normaliser[i] = log_sum_exp[token_[i] * query_.heads + head_[i]];
      for (int64_t d = 0; d < key_.dim; ++d) query_rows_[i * pitch_ + d] = q[d] * scoring_.scale;
      for (int64_t d = 0; d < value_.dim; ++d) expected[i] += o[d] * g[d];
      std::copy_n(g, value_.dim, &grad_out_rows_[i * pitch_]);
    }
    gather_transposed(grad_out, 1, grad_outs_.data());
    std::fill(totals_.begin(), totals_.end(), 0.0f);

    const float softcap = scoring_.softcap;
    float *scores = scores_.data(), *grad_scores = grad_scores_.data();
    for (size_t start = 0; start < visible.size(); start += key_block_) {
      const int64_t count = score_block(start);
      multiply(count, width_, value_.dim, {values_.data(), value_.dim, 1}, grad_outs_.data(), kTileLanes,
             grad_scores_.data(), kTileLanes);
      for (int64_t k = 0; k < count; ++k) {
        for (int64_t i = 0; i < width_; i += kLanes) {
          float *score = scores + k * kTileLanes + i, *grad_score = grad_scores + k * kTileLanes + i;
          const Floats capped = load(score);
          const Floats p = exp(capped - load(normaliser + i));
          const Floats gradient = p * (load(grad_score) - load(expected + i)) * soft_cap_slope(capped, softcap);
          store(score, p);
          store(grad_score, p == 0.0f ? p : gradient);
        }
      }
      add_to_keys(start, count, scores_.data(), grad_out_rows_.data(), grad_value);
      add_to_keys(start, count, grad_scores_.data(), query_rows_.data(), grad_key);
      multiply(key_.dim, width_, count, {keys_.data(), 1, key_.dim}, grad_scores_.data(), kTileLanes,
             totals_.data(), kTileLanes, true);
    }
    for (int64_t i = 0; i < lanes_; ++i) write_total(i, scoring_.scale, grad_query);
  }

 private:
  // target[key] += weights[key, lane] rows[lane], over the real lanes only.
  void add_to_keys(size_t start, int64_t count, const float* weights, const float* rows, Heads target) {
    multiply(count, round_up(target.dim, kPanel), lanes_, {weights, kTileLanes, 1}, rows, pitch_,
           product_.data(), pitch_);
    for (int64_t k = 0; k < count; ++k) {
      float* row = target.at(visible[start + k].row, key_head_);
      const float* later = target.at(visible[std::min(start + k + kGatherAhead, visible.size() - 1)].row, key_head_);
      const float* sums = &product_[k * pitch_];
      for (int64_t d = 0; d < target.dim; d += kLanes) {
        __builtin_prefetch(later + d, 1);
        store_up_to(row + d, load_up_to(row + d, target.dim - d) + load(sums + d), target.dim - d);
      }
    }
  }

  const int64_t pitch_;
  Aligned<float> grad_outs_;                   // [dim, lane]
  Aligned<float> grad_scores_;                 // [key, lane]
  Aligned<float> query_rows_, grad_out_rows_;  // [lane, pitch]
  Aligned<float> product_;                     // [key, pitch]
};

Heads from_token(Heads tensor, int64_t token) {
  tensor.data = tensor.at(token, 0);
  return tensor;
}

}  // namespace

void tree_attention_forward(Heads query, Pool key, Pool value, Arithmetic how, int64_t tokens,
                            const int32_t* depth, const int32_t* subtree_end, const int32_t* parent,
                            Scoring scoring, Heads out, float* log_sum_exp) {
  const Tree tree{tokens, query.heads / key.heads, scoring.window, depth, subtree_end, parent};
  const int64_t tiles = tree.tiles();
#pragma omp parallel
  {
    AttentionTile tile(query, key, value, scoring, how);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < key.heads * tiles; ++task) {
      tree.select(tile, task / tiles, task % tiles);
      tile.forward(out, log_sum_exp);
    }
  }
}

void tree_attention_backward(Heads query, Pool key, Pool value, Arithmetic how, int64_t tokens,
                             const int32_t* depth, const int32_t* subtree_end, const int32_t* parent,
                             Scoring scoring, Heads out, const float* log_sum_exp, Heads grad_out,
                             int64_t splits, Heads grad_query, Heads grad_key, Heads grad_value) {
  const Tree tree{tokens, query.heads / key.heads, scoring.window, depth, subtree_end, parent};
#pragma omp parallel
  {
    GradientTile tile(query, key, value, scoring, how);
    // Each task adds to key gradients of its own, in a fixed order: no atomics, and the same bits every run.
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < key.heads * splits; ++task) {
      const int64_t split = task % splits;
      for (int64_t number = split; number < tree.tiles(); number += splits) {
        tree.select(tile, task / splits, number);
        tile.backward(out, log_sum_exp, grad_out, grad_query, from_token(grad_key, split * tokens),
                      from_token(grad_value, split * tokens));
      }
    }
  }
}

}  // namespace mage
