// Causal attention of each sequence's newest tokens over its pages of the cache.
#include "attention_tile.h"

namespace mage {
namespace {

// One new token has too few queries to fill a tile's lanes, so here the lanes run along `dim`.
class Decoder {
 public:
  Decoder(Heads query, Heads key, Heads value, Scoring scoring)
      : query_(query), key_(key), value_(value), scoring_(scoring), group_(query.heads / key.heads) {}

  bool fits() const { return key_.dim % kLanes == 0 && value_.dim % kPanel == 0; }

  void attend(int64_t token, int64_t key_head, const int32_t* pages, int64_t count, Heads out) {
    const int64_t pitch = round_up(count, kLanes), first_head = key_head * group_;
    scores_.resize(group_ * pitch);
    for (int64_t k = 0; k < count; k += kKeysAtOnce)
      score_keys(token, key_head, pages + k, std::min(kKeysAtOnce, count - k), &scores_[k], pitch);
    for (int64_t g = 0; g < group_; ++g) {
      softmax(&scores_[g * pitch], count);
      std::fill_n(out.at(token, first_head + g), value_.dim, 0.0f);
    }
    values_.resize(kKeyBlock * value_.dim);
    for (int64_t start = 0; start < count; start += kKeyBlock) {
      const int64_t block = std::min(kKeyBlock, count - start);
      for (int64_t k = 0; k < block; ++k) {
        const float* row = value_.at(pages[start + k], key_head);
        for (int64_t d = 0; d < value_.dim; d += kLanes) store(&values_[k * value_.dim + d], load(row + d));
      }
      matmul(group_, value_.dim, block, {&scores_[start], pitch, 1}, values_.data(), value_.dim,
             out.at(token, first_head), out.head_stride, true);
    }
  }

 private:
  static constexpr int64_t kKeysAtOnce = 4;  // independent sums, to hide the multiply's latency

  void score_keys(int64_t token, int64_t key_head, const int32_t* pages, int64_t count, float* scores,
                  int64_t pitch) const {
    const float* keys[kKeysAtOnce];
    for (int64_t k = 0; k < kKeysAtOnce; ++k) keys[k] = key_.at(pages[std::min(k, count - 1)], key_head);
    for (int64_t g = 0; g < group_; ++g) {
      const float* q = query_.at(token, key_head * group_ + g);
      Floats sums[kKeysAtOnce] = {};
      for (int64_t d = 0; d < key_.dim; d += kLanes)
        for (int64_t k = 0; k < kKeysAtOnce; ++k) sums[k] += load(q + d) * load(keys[k] + d);
      for (int64_t k = 0; k < kKeysAtOnce; ++k) scores[g * pitch + k] = sum_lanes(sums[k]);
    }
  }

  void softmax(float* scores, int64_t count) const {
    const Scoring scoring = scoring_;
    for (int64_t k = 0; k < count; k += kLanes)
      store(scores + k, soft_cap(load(scores + k) * scoring.scale, scoring.softcap));
    std::fill(scores + count, scores + round_up(count, kLanes), kMasked);
    Floats largest = splat(kMasked), sum = {};
    for (int64_t k = 0; k < count; k += kLanes) largest = max(largest, load(scores + k));
    const float shift = max_lane(largest);
    for (int64_t k = 0; k < count; k += kLanes) {
      const Floats weight = exp(load(scores + k) - shift);
      store(scores + k, weight);
      sum += weight;
    }
    const float share = 1 / sum_lanes(sum);
    for (int64_t k = 0; k < count; k += kLanes) store(scores + k, load(scores + k) * share);
  }

  const Heads query_, key_, value_;
  const Scoring scoring_;
  const int64_t group_;
  std::vector<float> scores_, values_;
};

struct Task {
  int64_t sequence, first_lane, last_lane;
};

}  // namespace

void paged_attention(Heads query, Heads key_pages, Heads value_pages, int64_t sequences,
                     const int32_t* query_start, const int64_t* page_start, const int32_t* pages,
                     Scoring scoring, Heads out) {
  const int64_t group = query.heads / key_pages.heads;
  std::vector<Task> tasks;
  for (int64_t s = 0; s < sequences; ++s) {
    const int64_t end = query_start[s + 1] * group;
    for (int64_t lane = query_start[s] * group; lane < end; lane += kTileLanes)
      tasks.push_back({s, lane, std::min(lane + kTileLanes, end)});
  }
  const int64_t per_head = tasks.size();
#pragma omp parallel
  {
    AttentionTile tile(query, key_pages, value_pages, scoring);
    Decoder decoder(query, key_pages, value_pages, scoring);
    // Heads outermost: neighbouring sequences share a prefix, whose pages then stay in cache.
#pragma omp for schedule(dynamic)
    for (int64_t number = 0; number < key_pages.heads * per_head; ++number) {
      const int64_t key_head = number / per_head;
      const Task task = tasks[number % per_head];
      const int32_t* own_pages = pages + page_start[task.sequence];
      const int64_t length = page_start[task.sequence + 1] - page_start[task.sequence];
      const int64_t to_position = length - query_start[task.sequence + 1];
      const int64_t first_token = task.first_lane / group;
      const int32_t end = (task.last_lane - 1) / group + to_position + 1;
      const int32_t begin =
          scoring.window > 0 ? std::max<int64_t>(0, first_token + to_position + 1 - scoring.window) : 0;

      const bool one_whole_token = task.first_lane % group == 0 && task.last_lane - task.first_lane == group;
      if (one_whole_token && decoder.fits()) {
        decoder.attend(first_token, key_head, own_pages + begin, end - begin, out);
        continue;
      }
      tile.select(key_head, task.first_lane, task.last_lane, [&](int64_t token) {
        return QueryPlace{int32_t(token + to_position), int32_t(token + to_position)};
      });
      for (int32_t k = begin; k < end; ++k) tile.visible.push_back({own_pages[k], k, INT32_MAX, k});
      tile.forward(out, nullptr);
    }
  }
}

}  // namespace mage
