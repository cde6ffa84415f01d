// Causal attention of each sequence's newest tokens over its pages of the cache.
#include "attention_tile.h"
#include "token_attention.h"

namespace mage {
namespace {

constexpr int64_t kWorthSharing = 64;  // keys

struct Sequences {
  int64_t count;
  const int32_t* query_start;
  const int64_t* page_start;
  const int32_t* all_pages;

  const int32_t* pages(int64_t s) const { return all_pages + page_start[s]; }
  int64_t length(int64_t s) const { return page_start[s + 1] - page_start[s]; }
  bool decodes(int64_t s) const { return query_start[s + 1] - query_start[s] == 1; }
};

// Lanes of one sequence's prompt, or of neighbouring sequences that decode after `shared` common keys.
struct Task {
  int64_t sequence, first_lane, last_lane, shared;
};

// Neighbours join while they fit a tile and cost the others less than half of their common prefix.
Task decoding_task(Sequences sequences, int64_t first, int64_t group, bool may_share) {
  int64_t end = first + 1, shared = sequences.length(first) - 1;  // each keeps at least one key of its own
  for (; may_share && end < sequences.count && sequences.decodes(end); ++end) {
    const int32_t* pages = sequences.pages(first);
    const int64_t limit = std::min(shared, sequences.length(end) - 1);
    const int64_t common = std::mismatch(pages, pages + limit, sequences.pages(end)).first - pages;
    const bool fits = (end + 1 - first) * group <= kTileLanes / 2;  // half, to leave tasks for every thread
    if (!fits || common < kWorthSharing || (end > first + 1 && 2 * common < shared)) break;
    shared = common;
  }
  const bool fills_lanes = end > first + 1 && 3 * (end - first) * group >= 2 * kPanel;
  if (!fills_lanes) end = first + 1, shared = 0;
  return {first, sequences.query_start[first] * group, sequences.query_start[end] * group, shared};
}

}  // namespace

void paged_attention(Heads query, Heads key_pages, Heads value_pages, int64_t count,
                     const int32_t* query_start, const int64_t* page_start, const int32_t* pages,
                     Scoring scoring, Heads out) {
  const Sequences sequences{count, query_start, page_start, pages};
  const int64_t group = query.heads / key_pages.heads;
  const bool by_token = TokenAttention::fits(key_pages, value_pages);
  std::vector<Task> tasks;
  for (int64_t s = 0; s < count;) {
    if (by_token && sequences.decodes(s)) {
      tasks.push_back(decoding_task(sequences, s, group, scoring.window == 0));
      s += (tasks.back().last_lane - tasks.back().first_lane) / group;
      continue;
    }
    const int64_t end = query_start[s + 1] * group;
    for (int64_t lane = query_start[s] * group; lane < end; lane += kTileLanes)
      tasks.push_back({s, lane, std::min(lane + kTileLanes, end), 0});
    ++s;
  }
  const int64_t per_head = tasks.size();
  std::vector<float> shared_sums(query_start[count] * query.heads);
#pragma omp parallel
  {
    AttentionTile tile(query, key_pages, value_pages, scoring);
    TokenAttention single(query, key_pages, value_pages, scoring);
    const auto oldest_seen = [&](int64_t position) {
      return scoring.window > 0 ? std::max<int64_t>(0, position + 1 - scoring.window) : 0;
    };
    const auto attend_in_tile = [&](Task task, int64_t key_head, int64_t to_position, int32_t end, float* sums) {
      tile.select(key_head, task.first_lane, task.last_lane, [&](int64_t token) {
        return QueryPlace{int32_t(token + to_position), int32_t(token + to_position)};
      });
      const int32_t* own_pages = sequences.pages(task.sequence);
      for (int32_t k = oldest_seen(task.first_lane / group + to_position); k < end; ++k)
        tile.visible.push_back({own_pages[k], k, INT32_MAX, k});
      tile.forward(out, sums);
    };

    // Heads outermost: neighbouring sequences share a prefix, whose pages then stay in cache.
#pragma omp for schedule(dynamic)
    for (int64_t number = 0; number < key_pages.heads * per_head; ++number) {
      const int64_t key_head = number / per_head;
      const Task task = tasks[number % per_head];
      const int64_t to_position = sequences.length(task.sequence) - query_start[task.sequence + 1];
      if (!by_token || !sequences.decodes(task.sequence)) {
        attend_in_tile(task, key_head, to_position, (task.last_lane - 1) / group + to_position + 1, nullptr);
        continue;
      }
      if (task.shared) attend_in_tile(task, key_head, to_position, task.shared, shared_sums.data());
      for (int64_t s = task.sequence; query_start[s] * group < task.last_lane; ++s) {
        const int64_t length = sequences.length(s), begin = std::max(task.shared, oldest_seen(length - 1));
        single.attend(query_start[s], key_head, sequences.pages(s) + begin, length - begin, out,
                      task.shared ? shared_sums.data() : nullptr);
      }
    }
  }
}

}  // namespace mage
