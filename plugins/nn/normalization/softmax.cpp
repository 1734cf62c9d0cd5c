// Softmax, LogSoftmax and Hardmax.
#include <cmath>

#include "plugins/nn/normalization/row_kernels.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

void infer_along_axis(Infer& c) {
  normalize_axis(c.attribute<int64_t>("axis"), c.input(0).rank());
  c.expect(1, "dY", c.input(0).dims());
  like_input(c);
}

/// Runs f(call, lines, first element) on all lines along the node's axis.
template <class F>
Run over_lines(const Prepare& p, F f) {
  const Shape shape = p.input(0).shape();
  const int axis = normalize_axis(p.attribute<int64_t>("axis"), shape.size());
  const int64_t length = shape[axis];
  const int64_t step = shape.product(axis + 1);
  const int64_t count = shape.product(0, axis) * step;
  return [=](Call& call) {
    parallel_for(count, ceil_div(row_grain, length), [&](int64_t begin, int64_t end) {
      if (step == 1) return f(call, Lines{end - begin, length}, begin * length);
      for (int64_t line = begin; line < end;) {
        const int64_t side_by_side = std::min(step - line % step, end - line);
        f(call, Lines{side_by_side, length, step}, line / step * length * step + line % step);
        line += side_by_side;
      }
    });
  };
}

Run prepare_softmax(Prepare& p, bool logarithm) {
  p.may_overwrite(0, 0);
  return over_lines(p, [=](const Call& call, Lines lines, int64_t first) {
    row_kernels().softmax(lines, logarithm, call.in<float>(0) + first, call.out<float>(0) + first);
  });
}

Run prepare_softmax_gradient(Prepare& p) {
  p.may_overwrite(0, 1);
  return over_lines(p, [logarithm = p.attribute<bool>("logarithm")](const Call& call, Lines lines, int64_t first) {
    row_kernels().softmax_gradient(lines, logarithm, call.in<float>(0) + first, call.in<float>(1) + first,
                                   call.out<float>(0) + first);
  });
}

Value along_axis(const Rule& r, std::string_view reduction, Value x) {
  return reduce(reduction, x, {r.attribute<int64_t>("axis")}, true);
}

// A line of -inf gives NaN. It is computed as one of zeros first, so that its gradient is 0.
Value expand_softmax(const Rule& r, bool logarithm) {
  const Value top = along_axis(r, "ReduceMax", r.input(0));
  const Value is_empty = equal(top, scalar(top.dtype(), -INFINITY));
  const Value shifted = where(is_empty, 0, r.input(0) - top);
  const Value powers = emit("Exp", {shifted});
  const Value total = along_axis(r, "ReduceSum", powers);
  return where(is_empty, NAN, logarithm ? shifted - emit("Log", {total}) : powers / total);
}

Values expand_softmax_gradient(Rule& r) {
  const Value dy = r.input(1);
  const Value is_unused = emit("And", {emit("IsNaN", {r.input(0)}), equal(dy, scalar(dy.dtype(), 0))});
  const Value y = where(is_unused, 0, r.input(0));
  if (r.attribute<bool>("logarithm")) return dy - emit("Exp", {y}) * along_axis(r, "ReduceSum", dy);
  return y * (dy - along_axis(r, "ReduceSum", dy * y));
}

template <class T>
void hardmax(Call& call, T /*type*/) {
  const Shape shape = call.input(0).shape();
  const int axis = normalize_axis(call.attribute<int64_t>("axis"), shape.size());
  const int64_t step = shape.product(axis + 1);
  const int64_t span = shape[axis] * step;
  const T* x = call.in<T>(0);
  T* y = call.out<T>(0);
  std::fill_n(y, shape.product(), T{0});
  for (int64_t line = 0; line < shape.product(0, axis) * step; ++line) {
    const int64_t first = line / step * span + line % step;
    int64_t best = first;
    for (int64_t i = first; i < first + span; i += step) best = x[i] > x[best] ? i : best;
    y[best] = 1;
  }
}

/// Before opset 13, all axes from `axis` on counted as one.
Values flattening_form(Rule& r) {
  const Value x = r.input(0);
  const auto axis = r.attribute<int64_t>("axis");
  const bool is_last = axis == -1 || (x.has_rank() && normalize_axis(axis, x.rank()) == x.rank() - 1);
  if (is_last) return emit(r.op_type(), {x});
  return reshape(emit(r.op_type(), {emit("Flatten", {x}, {{"axis", axis}})}), shape_of(x));
}

/// Registers both forms, and returns the newer.
Op schemas(const Pack& pack, const char* name, const char* doc) {
  const auto schema = [&](int since, int axis) {
    return pack.op(name, since)
        .doc(doc)
        .input("input", "T")
        .output("output", "T")
        .type("T", floats)
        .attribute("axis", axis);
  };
  schema(1, 1).expansion(flattening_form);
  return schema(13, -1).shape(infer_along_axis);
}

void add_softmax_rules(Op op, bool logarithm) {
  op.gradient([=](Gradient& g) {
      g.set(0, emit("ai.tenon.SoftmaxGrad", {g.output(0), g.output_grad(0)},
                    {{"axis", g.attribute<int64_t>("axis")}, {"logarithm", logarithm}}));
    })
      .expansion([=](Rule& r) { return expand_softmax(r, logarithm); })
      .kernel<float>([=](Prepare& p) { return prepare_softmax(p, logarithm); });
}

}  // namespace

TENON_OPS(pack) {
  add_softmax_rules(schemas(pack, "Softmax", "exp(x) divided by its sum along an axis."), false);
  add_softmax_rules(schemas(pack, "LogSoftmax", "The logarithm of Softmax."), true);

  schemas(pack, "Hardmax", "1 at the first maximum along an axis, and 0 elsewhere.")
      .gradient(zero_gradient)
      .kernel<float, double>([](Call& call, auto type) { hardmax(call, type); });

  pack.op("ai.tenon", "SoftmaxGrad", 1)
      .doc("The gradient of Softmax or LogSoftmax, from its output. A line of NaN whose dY is 0 gives 0.")
      .input("Y", "T")
      .input("dY", "T")
      .output("dX", "T")
      .type("T", floats)
      .attribute("axis", -1)
      .attribute("logarithm", 0)
      .shape(infer_along_axis)
      .expansion(expand_softmax_gradient)
      .kernel<float>(prepare_softmax_gradient);
}

}  // namespace tenon
