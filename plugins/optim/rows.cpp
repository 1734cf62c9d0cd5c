// An embedding's gradient, kept as the rows that a batch touched. An update that leaves a weight alone where its
// gradient is zero then costs by those rows, not by the table.
#include <bit>

#include "plugins/optim/optimizer.hpp"

namespace tenon {
namespace {

void infer_merge_rows(Infer& c) {
  const Dims indices = c.input(1).dims();
  const Dims table = c.input(2).dims();
  require(!table.empty(), "the table is a scalar");
  c.expect(0, "dY", Dims(indices).append(table.slice(1)));
  c.set(0, {indices.product()});
  c.set(1, {indices.product(), table.product(1)});
}

template <class T>
Run prepare_merge_rows(Prepare& p, T /*zero*/) {
  const int64_t count = p.input(1).count();
  const int64_t height = p.input(2).size(0);
  const int64_t width = p.output(1).size(1);
  // An open-addressed table, at most half full, from a row to the place where it first came.
  const int bits = std::bit_width(static_cast<uint64_t>(2 * count));
  const int64_t capacity = int64_t{1} << bits;
  const Scratch<int64_t> scratch = p.scratch<int64_t>(capacity);
  p.may_overwrite(1, 0);
  return [=](Call& call) {
    auto* rows = call.out<int64_t>(0);
    T* sums = call.out<T>(1);
    if (sums != call.in<T>(0)) std::copy_n(call.in<T>(0), count * width, sums);
    load_as(call.input(1).dtype(), call.input(1).raw(), count, rows);
    int64_t* first_place = scratch(call);
    std::fill_n(first_place, capacity, -1);
    for (int64_t i = 0; i < count; ++i) {
      require(rows[i] >= -height && rows[i] < height, "index ", rows[i], " is out of range for ", height, " rows");
      if (rows[i] < 0) rows[i] += height;
      auto slot = static_cast<int64_t>(static_cast<uint64_t>(rows[i]) * 0x9E3779B97F4A7C15U >> (64 - bits));
      while (first_place[slot] >= 0 && rows[first_place[slot]] != rows[i]) slot = (slot + 1) % capacity;
      if (first_place[slot] < 0) {
        first_place[slot] = i;
        continue;
      }
      T* repeated = sums + i * width;
      T* first = sums + first_place[slot] * width;
      for (int64_t j = 0; j < width; ++j) first[j] += std::exchange(repeated[j], 0);
      rows[i] = -1;
    }
  };
}

/// Rows of zeros do not change it.
bool sums_all(const Node& node) {
  if (node.is("ai.tenon.SquaredNorm")) return true;
  return node.is("ReduceSum") && !node.input(1) && node.output(0).has_rank() && node.output(0).rank() == 0;
}

bool takes_rows(const Node& node, Value gradient) {
  if (sums_all(node)) return true;
  const bool is_sparse_safe = (node.is("ai.tenon.SGDUpdate") && node.attribute<double>("momentum") == 0) ||
                              (node.is("ai.tenon.AdagradUpdate") && node.attribute<double>("eps") > 0);
  return is_sparse_safe && node.attribute<double>("weight_decay") == 0 && !node.input(rows_input) &&
         node.input(gradient_input) == gradient;
}

/// Applies if every reader of the gradient can do with its rows.
Values keep_rows(Rule& r) {
  const Value dense = r.output(0);
  const std::vector<Node> readers = dense.consumers();
  if (normalize_axis(r.attribute<int64_t>("axis"), dense.rank()) != 0 || !reals.contains(dense.dtype()) ||
      !std::all_of(readers.begin(), readers.end(), [&](const Node& reader) { return takes_rows(reader, dense); })) {
    return {};
  }
  const Dim lookups = r.input(1).dims().product();
  if (lookups.known() && dense.dim(0).known() && lookups.raw() >= dense.size(0)) return {};
  const Values merged = emit(2, "ai.tenon.MergeRows", r.inputs());
  for (const Node& reader : readers) {
    Values inputs = reader.inputs();
    if (sums_all(reader)) {
      inputs[0] = merged[1];
    } else {
      inputs[gradient_input] = merged[1];
      inputs[rows_input] = merged[0];
    }
    const Values outputs =
        emit(reader.output_count(), reader.is("ReduceSum") ? "ReduceSum" : text(reader.domain(), ".", reader.op_type()),
             inputs, reader.attributes());
    for (int i = 0; i < reader.output_count(); ++i) replace(reader.output(i), outputs[i]);
  }
  return {};
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "MergeRows", 1)
      .doc(
          "The gradient of a table's gathered rows. A row that repeats is summed where it first comes, and is -1 and "
          "zeros after.")
      .input("dY", "T")
      .input("indices", integers)
      .input("table", any_type, param::shape_only)
      .output("rows", DType::int64)
      .output("sums", "T")
      .type("T", reals)
      .shape(infer_merge_rows)
      .kernel<float, double>([](Prepare& p, auto zero) { return prepare_merge_rows(p, zero); });

  pack.rewrite("gradient as rows", "ai.tenon.GatherGrad", Stage::simplify, keep_rows);
}

}  // namespace tenon
