// A Llama-style layer for inference, as the two halves around its attention. The weights that stream
// past evict the interpreter from the caches, so each return to Python costs far more than usual.
#include <memory>

#include "kernels.h"

namespace mage {
namespace {

struct Scratch {
  Scratch(int64_t rows, int64_t columns)
      : memory(new float[rows * columns]), matrix{memory.get(), columns, rows, columns} {}
  const std::unique_ptr<float[]> memory;
  const Matrix matrix;
};

void project(Matrix input, PackedLinear layer, Matrix out, bool accumulate) {
  packed_linear(input, layer.weight, out, accumulate);
  if (layer.down.outputs) {
    const Scratch low(input.rows, layer.down.outputs);
    packed_linear(input, layer.down, low.matrix, false);
    packed_linear(low.matrix, layer.up, out, true);
  }
  if (!layer.bias) return;
  for (int64_t r = 0; r < out.rows; ++r)
    for (int64_t i = 0; i < out.columns; ++i) out.row(r)[i] += layer.bias[i];
}

void normalise(Matrix input, Norm norm, Matrix out) {
  const auto one_head = [](Matrix x) { return Heads{x.data, x.stride, 0, 1, x.columns}; };
  rms_norm(one_head(input), input.rows, norm.weight, norm.epsilon, one_head(out));
}

void normalise_and_project(Matrix input, Norm norm, PackedLinear layer, Matrix out) {
  const Scratch normed(input.rows, input.columns);
  normalise(input, norm, normed.matrix);
  project(normed.matrix, layer, out, false);
}

void add_branch(Matrix input, Branch branch, Matrix residual) {
  if (!branch.norm.weight && branch.multiplier == 1) return project(input, branch.projection, residual, true);
  const Scratch update(residual.rows, residual.columns);
  project(input, branch.projection, update.matrix, false);
  if (branch.norm.weight) normalise(update.matrix, branch.norm, update.matrix);
  for (int64_t r = 0; r < residual.rows; ++r)
    for (int64_t i = 0; i < residual.columns; ++i) residual.row(r)[i] += branch.multiplier * update.matrix.row(r)[i];
}

Heads some_of(Heads heads, int64_t first, int64_t count) {
  return {heads.at(0, first), heads.token_stride, heads.head_stride, count, heads.dim};
}

}  // namespace

void before_attention(Matrix residual, Norm norm, PackedLinear into_heads, int64_t query_heads,
                      int64_t key_heads, Norm query_norm, Norm key_norm, Matrix cos, Matrix sin, Heads heads) {
  const int64_t tokens = residual.rows;
  normalise_and_project(residual, norm, into_heads, {heads.data, heads.token_stride, tokens, into_heads.weight.outputs});
  const Heads query = some_of(heads, 0, query_heads), key = some_of(heads, query_heads, key_heads);
  if (query_norm.weight) rms_norm(query, tokens, query_norm.weight, query_norm.epsilon, query);
  if (key_norm.weight) rms_norm(key, tokens, key_norm.weight, key_norm.epsilon, key);
  const Heads both = some_of(heads, 0, query_heads + key_heads);
  rotate(both, cos, sin, both);
}

void after_attention(Matrix attended, Branch from_heads, Norm norm, PackedLinear into_mlp, bool is_gelu,
                     Branch from_mlp, Matrix residual) {
  add_branch(attended, from_heads, residual);
  const Scratch both(residual.rows, into_mlp.weight.outputs);
  normalise_and_project(residual, norm, into_mlp, both.matrix);
  Matrix gate = both.matrix;
  gate.columns /= 2;
  gated(gate, {gate.data + gate.columns, gate.stride, gate.rows, gate.columns}, is_gelu, gate);
  add_branch(gate, from_mlp, residual);
}

}  // namespace mage
