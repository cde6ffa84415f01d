// Causal attention of each sequence's newest tokens over its pages of the cache.
#include "attention_tile.h"
#include "token_attention.h"

namespace mage {
namespace {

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
    TokenAttention decoder(query, key_pages, value_pages, scoring);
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
