// softmax(scale Q K' + mask) V without the matrix of scores in memory: a block of queries at a time, and computed again
// in the backward pass. The operands' leading axes broadcast, and each is read through a permutation of its axes.
#include <cmath>

#include "plugins/common/product.hpp"
#include "plugins/common/thread_work.hpp"
#include "plugins/nn/attention/attention.hpp"
#include "plugins/nn/attention/one_query.hpp"
#include "plugins/nn/normalization/row_kernels.hpp"
#include "plugins/nn/workspace.hpp"

namespace tenon::fused {
namespace {

Masking::Mode masking_mode(const AttributeReader& node) {
  const auto name = node.attribute<std::string_view>("masking");
  return name == "add" ? Masking::Mode::add : name == "select" ? Masking::Mode::select : Masking::Mode::skip;
}

/// The matrices of the next head. Their rows are short and far apart, so the hardware does not fetch them ahead.
class Lookahead {
 public:
  void add(Matrix<float> matrix, int64_t rows, int64_t columns) { parts_[count_++] = {matrix, rows, columns}; }

  [[gnu::always_inline]] void fetch(int64_t row) const {
    for (const Part* part = parts_; part < parts_ + count_; ++part) {
      for (int64_t i = 0; row < part->rows && i < part->columns; i += 16)
        __builtin_prefetch(part->matrix.at(row, i), 0, 2);
    }
  }

 private:
  struct Part {
    Matrix<float> matrix;
    int64_t rows, columns;
  };

  Part parts_[2 * operand_count];
  int count_ = 0;
};

class Attention {
 public:
  Attention(const Prepare& p, const Operands& operands, bool backward)
      : scale_(p.attribute<float>("scale")),
        masking_(masking_mode(p)),
        nan_to_zero_(p.attribute<bool>("nan_to_zero")),
        causal_(p.attribute<bool>("is_causal")),
        backward_(backward),
        heads_(operands.heads),
        queries_(operands.queries),
        keys_(operands.keys),
        width_(operands.width),
        value_width_(operands.value_width),
        past_(p.attribute_or("queries_are_last", false) ? std::max<int64_t>(keys_ - queries_, 0) : 0) {
    std::ranges::copy(operands.layouts, inputs_);
    for (const Operand i : {query, key, value, mask}) {
      if (backward) gradients_[i] = operands.layout_of(p, i, p.output(i));
    }

    // A block's scores should stay in the first two caches. A causal block skips the keys after its last query.
    constexpr int64_t cached_scores = 1 << 14;
    constexpr int64_t min_block = 48;
    const int64_t most = causal_ ? min_block : std::max(cached_scores / (keys_ + 1), min_block);
    block_ = round_up(ceil_div(queries_ + 1, ceil_div(queries_ + 1, most)), 6);
    stride_ = round_up(keys_, 16);
    scores_size_ = block_ * stride_;
    const int64_t panels = packed_size(width_, keys_) + (backward ? packed_size(value_width_, keys_) : 0);
    thread_size_ = scores_size_ * (backward ? 2 : 1) + round_up(panels, 16);
  }

  void forward(const Call& call) const {
    const int64_t blocks = ceil_div(queries_, block_);
    parallel_for(heads_ * blocks, grain(std::min(block_, queries_)), [&](int64_t begin, int64_t end) {
      float* weights = thread_workspace<float>(thread_size_);
      float* packed_keys = weights + scores_size_;
      for (int64_t task = begin; task < end; ++task) {
        const Block block = block_at(task / blocks, task % blocks * block_);
        if (task == begin || block.row == 0) pack_transposed(call, key, block.head, width_, packed_keys);
        weigh(call, block, packed_keys, weights);
        mix_values(call, block, weights);
      }
    });
  }

  void backward(const Call& call) const {
    // Without queries no block writes the gradients of K and V, and no block writes the scores that causality hides.
    for (const Operand i : {key, value, mask}) {
      if (call.output(i) && (queries_ == 0 || causal_)) std::fill_n(call.out<float>(i), call.output(i).count(), 0.0F);
    }
    parallel_for(heads_, grain(queries_), [&](int64_t begin, int64_t end) {
      float* weights = thread_workspace<float>(thread_size_);
      float* packed_keys = weights + 2 * scores_size_;
      float* packed_values = packed_keys + packed_size(width_, keys_);
      for (int64_t head = begin; head < end; ++head) {
        pack_transposed(call, key, head, width_, packed_keys);
        pack_transposed(call, value, head, value_width_, packed_values);
        for (int64_t row = 0; row < queries_; row += block_) {
          const Block block = block_at(head, row);
          weigh(call, block, packed_keys, weights);
          backward_block(call, block, packed_values, weights, weights + scores_size_);
        }
      }
    });
  }

 private:
  /// Some queries of one head, and how many keys they see.
  struct Block {
    int64_t head, row, rows, keys;
  };

  Block block_at(int64_t head, int64_t row) const {
    const int64_t rows = std::min(block_, queries_ - row);
    return {head, row, rows, keys_up_to(row + rows - 1)};
  }

  /// How many tasks of that many queries are worth a thread.
  int64_t grain(int64_t rows) const {
    return ceil_div(min_thread_work, (rows + 8) * keys_ * (width_ + value_width_) + 1);
  }

  Matrix<float> input(const Call& call, Operand i, int64_t head, int64_t row = 0) const {
    return inputs_[i].matrix(call.in<float>(i), head, row);
  }

  void pack_transposed(const Call& call, Operand i, int64_t head, int64_t width, float* packed) const {
    pack_matrix(input(call, i, head).transposed(), width, keys_, packed);
  }

  /// The softmax of a block's scores. Rows are padded to whole vectors, with weights of 0.
  void weigh(const Call& call, const Block& block, const float* packed_keys, float* weights) const {
    score(call, block, packed_keys, weights);
    const Lookahead next = lookahead(call, block.head + 1);
    for (int64_t i = 0; i < block.rows; ++i) {
      next.fetch(block.row + i);
      float* row = weights + i * stride_;
      softmax(block.row + i, row);
      // One NaN spoils a whole row, so the usual case costs one look.
      if (keys_ > 0 && std::isnan(row[0])) mend(call, {block.head, block.row + i, 1, block.keys}, packed_keys, row);
    }
  }

  /// How many keys causality lets a query see.
  int64_t keys_up_to(int64_t row) const { return causal_ ? std::min(past_ + row + 1, keys_) : keys_; }

  void softmax(int64_t row, float* scores) const {
    std::fill(scores + keys_up_to(row), scores + stride_, -INFINITY);
    row_kernels().softmax({1, stride_}, false, scores, scores);
  }

  /// Weighs again a row that came out as NaN, as `masking` and `nan_to_zero` say.
  [[gnu::noinline]] void mend(const Call& call, const Block& one, const float* packed_keys, float* weights) const {
    bool is_empty = false;
    if (call.input(mask) && masking_ != Masking::Mode::add) {
      const float* given = input(call, mask, one.head, one.row).data;
      const int64_t step = inputs_[mask].strides[-1];
      const int64_t count = keys_up_to(one.row);
      score(call, one, packed_keys, weights);
      for (int64_t j = 0; j < count; ++j) {
        if (given[j * step] == -INFINITY) weights[j] = -INFINITY;
      }
      is_empty = std::count(weights, weights + count, -INFINITY) == count;
      softmax(one.row, weights);
    }
    const bool gives_zero = (is_empty && masking_ == Masking::Mode::skip) || (nan_to_zero_ && std::isnan(weights[0]));
    if (gives_zero) std::fill_n(weights, stride_, 0.0F);
  }

  /// Writes a block's results.
  void mix_values(const Call& call, const Block& block, const float* weights) const {
    const Matrix<float> values = input(call, value, block.head);
    const int64_t y_stride = inputs_[result].row_stride;
    float* y = call.out<float>(0) + inputs_[result].offset(block.head, block.row);
    multiply_serial({block.rows, value_width_, block.keys, {weights, stride_}, values, y, y_stride});
    // A hidden value that is not finite spoils its column in every row, since its weight of 0 gives NaN.
    if (masking_ != Masking::Mode::skip || std::none_of(y, y + value_width_, [](float x) { return std::isnan(x); }))
      return;
    for (int64_t i = 0; i < block.rows; ++i, y += y_stride, weights += stride_) {
      std::fill_n(y, value_width_, 0.0F);
      for (int64_t j = 0; j < block.keys; ++j) {
        if (weights[j] == 0) continue;
        const float* row = values.at(j, 0);
        for (int64_t c = 0; c < value_width_; ++c) y[c] += weights[j] * row[c];
      }
    }
  }

  /// scale Q K' + mask
  void score(const Call& call, const Block& block, const float* packed_keys, float* weights) const {
    Product<float> scores{block.rows, block.keys, width_};
    scores.a = input(call, query, block.head, block.row);
    scores.b = Matrix<float>::from_packed(packed_keys);
    scores.c = weights;
    scores.c_stride = stride_;
    scores.alpha = scale_;
    if (call.input(mask)) {
      const Matrix<float> given = input(call, mask, block.head, block.row);
      const bool varies = inputs_[mask].strides[-1] != 0;
      scores.accumulate = !varies || given.row_stride != 0;
      scores.bias = scores.accumulate ? nullptr : given.data;
      for (int64_t i = 0; i < block.rows && scores.accumulate; ++i) {
        if (varies) {
          std::copy_n(given.at(i, 0), block.keys, weights + i * stride_);
        } else {
          std::fill_n(weights + i * stride_, block.keys, *given.at(i, 0));
        }
      }
    }
    multiply_serial(scores);
  }

  Lookahead lookahead(const Call& call, int64_t head) const {
    Lookahead made;
    // A longer head has left the cache again before its turn.
    constexpr int64_t cached_floats = 1 << 15;
    if (head == heads_ || keys_ * width_ > cached_floats) return made;
    for (const Operand i : {query, key, value}) {
      const int64_t rows = i == query ? queries_ : keys_;
      const int64_t columns = i == value ? value_width_ : width_;
      made.add(input(call, i, head), rows, columns);
      if (backward_ && call.output(i)) made.add(gradients_[i].matrix(call.out<float>(i), head), rows, columns);
    }
    made.add(inputs_[result].matrix(backward_ ? call.in<float>(result) : call.out<float>(0), head), queries_,
             value_width_);
    return made;
  }

  void backward_block(const Call& call, const Block& block, const float* packed_values, const float* weights,
                      float* dscores) const {
    const Matrix<float> dy = input(call, result, block.head, block.row);
    std::fill_n(dscores, block.keys < stride_ ? block.rows * stride_ : 0, 0.0F);
    multiply_serial(
        {block.rows, block.keys, value_width_, dy, Matrix<float>::from_packed(packed_values), dscores, stride_});
    row_kernels().softmax_gradient({block.rows, stride_}, false, weights, dscores, dscores);

    const auto write = [&](Operand i, Product<float> product) {
      if (!call.output(i)) return;
      product.c = call.out<float>(i) + gradients_[i].offset(block.head, i == query ? block.row : 0);
      product.c_stride = gradients_[i].row_stride;
      product.accumulate = i != query && block.row > 0;
      product.alpha = i == value ? 1 : scale_;
      multiply_serial(product);
    };
    write(query, {block.rows, width_, block.keys, {dscores, stride_}, input(call, key, block.head)});
    write(key, {block.keys, width_, block.rows, {dscores, 1, stride_}, input(call, query, block.head, block.row)});
    write(value, {block.keys, value_width_, block.rows, {weights, 1, stride_}, dy});
    for (int64_t i = 0; i < block.rows && call.output(mask); ++i) {
      std::copy_n(dscores + i * stride_, block.keys,
                  call.out<float>(mask) + gradients_[mask].offset(block.head, block.row + i));
    }
  }

  float scale_;
  Masking::Mode masking_;
  bool nan_to_zero_, causal_, backward_;
  int64_t heads_, queries_, keys_, width_, value_width_;
  int64_t past_;  // the keys before the first query's own
  Layout inputs_[operand_count];
  Layout gradients_[operand_count];
  int64_t block_, stride_, scores_size_, thread_size_;
};

Value logical_input(const Rule& r, Operand i) { return transpose(r.input(i), order_of(r, i, r.input(query).rank())); }

Masking masking_of(const Node& node) {
  return {.mask = node.input(mask),
          .causal = node.attribute<bool>("is_causal"),
          .mode = masking_mode(node),
          .nan_to_zero = node.attribute<bool>("nan_to_zero")};
}

/// K or V, without what the keys that are not read hold.
Value readable_input(const Rule& r, Operand i) { return masking_of(r).readable(logical_input(r, i)); }

Value probabilities(const Rule& r) {
  const Masking masking = masking_of(r);
  const Value scores = scaled_scores(logical_input(r, query), logical_input(r, key), r.attribute<double>("scale"));
  return masking.weigh(masking.apply(scores));
}

Value stored_form(const Rule& r, Operand i, Value x) {
  return transpose(x, inverse_order(order_of(r, i, r.input(query).rank())));
}

Values expand_attention(Rule& r) {
  return stored_form(r, result, emit("MatMul", {probabilities(r), readable_input(r, value)}));
}

void attention_gradient(Gradient& g) {
  Values inputs{g.input(query), g.input(key), g.input(value), g.input(mask), g.output_grad(0)};
  // The backward pass multiplies all keys and values, if only by 0.
  if (g.input(mask) && masking_mode(g) == Masking::Mode::skip) {
    for (const Operand i : {key, value}) inputs[i] = stored_form(g, i, readable_input(g, i));
  }
  const Values found = emit(4, "ai.tenon.FusedAttentionGrad", inputs, g.attributes());
  for (const Operand i : {query, key, value, mask}) g.set(i, found[i]);
}

Values expand_attention_gradient(Rule& r) {
  const auto product = [](Value a, Value b, bool a_transposed, bool b_transposed) {
    return emit("ai.tenon.TransposedMatMul", {a, b}, {{"transA", a_transposed}, {"transB", b_transposed}});
  };
  const auto scale = r.attribute<double>("scale");
  const Value dy = logical_input(r, result);
  const Value p = probabilities(r);
  const Value dp = product(dy, logical_input(r, value), false, true);
  const Value ds = emit("ai.tenon.SoftmaxGrad", {expand(p, shape_of(dp)), dp});
  return {stored_form(r, query, product(ds, logical_input(r, key), false, false) * scale),
          stored_form(r, key, product(ds, logical_input(r, query), true, false) * scale),
          stored_form(r, value, product(p, dy, true, false)), ds};
}

}  // namespace

Run prepare_attention(Prepare& p) {
  const Operands operands(p, p.output(0));
  const Attention attention(p, operands, false);
  const bool hides_keys = p.attribute<bool>("is_causal") && !p.attribute_or("queries_are_last", false);
  if (operands.queries != 1 || operands.keys == 0 || hides_keys)
    return [attention](Call& call) { attention.forward(call); };
  return [attention, one_query = OneQuery(p, operands)](Call& call) {
    if (!one_query.run(call)) attention.forward(call);
  };
}

TENON_OPS(pack) {
  attention_schema(pack, "FusedAttention")
      .doc("softmax(scale Q K' + mask) V, where each operand stands for its transpose by its perm.")
      .output("Y", "T")
      .shape([](Infer& c) { c.set(0, stored_dims(c, result)); })
      .gradient(attention_gradient)
      .expansion(expand_attention)
      .kernel(DType::float32, prepare_attention)
      .example(
          "(float[2, 19, 3, 8] x, float[2, 3, 8, 21] k, float[2, 3, 21, 5] v) => (float[2, 3, 19, 5] y) { "
          "q = Transpose <perm = [0, 2, 1, 3]> (x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }");

  attention_schema(pack, "FusedAttentionGrad")
      .doc("The gradients of FusedAttention, for its operands after broadcasting.")
      .input("dY", "T")
      .output("dQ", "T", param::optional)
      .output("dK", "T", param::optional)
      .output("dV", "T", param::optional)
      .output("dmask", "T", param::optional)
      .shape([](Infer& c) {
        for (const Operand i : {query, key, value, mask}) c.set(i, stored_dims(c, i));
        c.expect(result, "dY", stored_dims(c, result));
      })
      .expansion(expand_attention_gradient)
      .kernel<float>([](Prepare& p) -> Run {
        return [attention = Attention(p, Operands(p, p.input(result)), true)](Call& call) { attention.backward(call); };
      });
}

}  // namespace tenon::fused
