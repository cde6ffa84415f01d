// The kernels that Python calls. They trust their arguments: mage_kernels checks shapes, types and
// indices first. Sizes and offsets are 64-bit, and strides count elements.
#pragma once

#include <cstdint>

namespace mage {

// A [tokens, heads, dim] tensor whose last dimension is contiguous.
struct Heads {
  float* data;
  int64_t token_stride, head_stride, heads, dim;
  float* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// A [rows, columns] tensor whose last dimension is contiguous.
struct Matrix {
  float* data;
  int64_t stride, rows, columns;
  float* row(int64_t index) const { return data + index * stride; }
};

// Read one element at a time, so a transpose costs nothing.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;
  Strided from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// 0 turns the soft cap or the window off.
struct Scoring {
  float scale, softcap;
  int64_t window;
};

// z = soft_cap(scale * logit) / temperature. A logit of -inf stays masked.
struct LogitTransform {
  float scale, softcap, temperature;
};

struct LossSettings {
  double clip_low, clip_high, dual_clip, kl_coef, kl_limit, log_ratio_limit;
};

// A null weight or bias means that there is none.
struct Norm {
  const float* weight;
  float epsilon;
};

struct PackedLinear {
  const float *panels, *bias;
  int64_t outputs;
};

// Row r owns entries [entry_start[r], entry_start[r + 1]). Without `advantage` only logp and entropy
// are written; with it the logits are replaced by the gradient of the summed loss.
void head_rows(Matrix logits, LogitTransform transform, const int64_t* entry_start,
               const int64_t* target, const float* advantage, const float* entropy_coef,
               const float* old_logp, const float* ref_logp, LossSettings settings, float* logp,
               float* entropy, float* kl, float* loss);

// Overwrites the logits. `column_ids` names each column's token; null means its index.
void sample_rows(Matrix logits, LogitTransform transform, const int64_t* keys,
                 const int64_t* column_ids, int64_t* token, float* logp);

void tree_attention_forward(Heads query, Heads key, Heads value, int64_t tokens,
                            const int32_t* depth, const int32_t* subtree_end, const int32_t* parent,
                            Scoring scoring, Heads out, float* log_sum_exp);

// grad_key and grad_value are zeroed and hold `splits` copies of all tokens, for the caller to sum.
void tree_attention_backward(Heads query, Heads key, Heads value, int64_t tokens,
                             const int32_t* depth, const int32_t* subtree_end, const int32_t* parent,
                             Scoring scoring, Heads out, const float* log_sum_exp, Heads grad_out,
                             int64_t splits, Heads grad_query, Heads grad_key, Heads grad_value);

// Sequence s has pages [page_start[s], page_start[s + 1]); its queries are its last tokens.
void paged_attention(Heads query, Heads key_pages, Heads value_pages, int64_t sequences,
                     const int32_t* query_start, const int64_t* page_start, const int32_t* pages,
                     Scoring scoring, Heads out);

void group_normalise(const double* values, const int64_t* group, int64_t count, int64_t groups,
                     bool divide_by_std, double epsilon, double* out);

// packed is [ceil(outputs / panel), inputs, panel].
void pack_weight(const float* weight, int64_t output_stride, int64_t input_stride, int64_t outputs,
                 int64_t inputs, float* packed);
void packed_linear(Matrix input, const float* packed, Matrix out, bool accumulate);
// out (+)= left[rows, depth] right[depth, columns], packing both as it goes. The depth is at least 1.
void product(Strided left, Strided right, int64_t depth, Matrix out, bool accumulate);

// `out` may be `input`.
void rms_norm(Heads input, int64_t tokens, const float* weight, float epsilon, Heads out);
// In place. Dimension d turns with d + dim / 2, by the angle of its token.
void rotate(Heads heads, Matrix cos, Matrix sin);
// grad_weight is zeroed and has a row for each run of tokens, for the caller to sum.
void rms_norm_backward(Matrix input, const float* weight, float epsilon, Matrix grad_out,
                       Matrix grad_input, Matrix grad_weight);
// out = silu(gate) * up, and may be `gate`.
void gate_silu(Matrix gate, Matrix up, Matrix out);
void gate_silu_backward(Matrix gate, Matrix up, Matrix grad_out, Matrix grad_gate, Matrix grad_up);

// `heads` gets each token's query heads, key heads and value heads, in that order.
void before_attention(Matrix residual, Norm norm, PackedLinear into_heads, int64_t query_heads,
                      int64_t key_heads, Norm query_norm, Norm key_norm, Matrix cos, Matrix sin, Heads heads);
// Adds to `residual`. The outputs of `into_mlp` are the gates, then what they multiply.
void after_attention(Matrix attended, PackedLinear from_heads, Norm norm, PackedLinear into_mlp,
                     PackedLinear from_mlp, Matrix residual);

}  // namespace mage
