// A sum over many rows, taken in parts, so that the values of only one part are in memory.
#include <functional>

#include "plugins/losses/rules.hpp"

namespace tenon {
namespace {

Type row_numbers() { return {DType::int64, unknown_dims(1)}; }

void parts_shape(Infer& c) {
  const auto body = c.attribute<Body>("body");
  require(body.input_count() == 1 && body.output_count() == c.output_count(), "the body has ", body.input_count(),
          " inputs and ", body.output_count(), " outputs, but 1 and ", c.output_count(), " are expected");
  require(c.attribute<int64_t>("most_rows") > 0, "most_rows must be positive");
  const std::vector<Type> types = c.infer_body("body", {row_numbers()});
  for (int i = 0; i < c.output_count(); ++i) {
    require(!types[i].sequence && !types[i].optional, "the body's output ", i, " is no tensor");
    c.set_type(i, types[i]);
  }
}

void add_part(TensorView part, Handle& total) {
  dispatch<float, double>(part.dtype(), [&]<class T>(T) {
    const T* terms = part.data<const T>();
    if (!total) {
      total = Handle::allocate(part.dtype(), part.shape());
      std::copy_n(terms, part.count(), total.data<T>());
      return;
    }
    require(total.shape() == part.shape(), "the parts give the shapes ", total.shape(), " and ", part.shape());
    std::transform(terms, terms + part.count(), total.data<T>(), total.data<T>(), std::plus());
  });
}

/// The parts are of one size, as far as can be. Without any rows there is one, which is empty.
void sum_parts(Call& call) {
  Ints rows;
  for (int64_t i = 0; i < call.input(0).count(); ++i) {
    if (call.in<bool>(0)[i]) rows.push_back(i);
  }
  const int64_t parts = std::max<int64_t>(ceil_div(std::ssize(rows), call.attribute<int64_t>("most_rows")), 1);
  const auto start = [&](int64_t part) { return rows.begin() + std::ssize(rows) * part / parts; };
  std::vector<Handle> totals(call.output_count());
  for (int64_t part = 0; part < parts; ++part) {
    const Handle own = Handle::allocate(DType::int64, {start(part + 1) - start(part)});
    std::copy(start(part), start(part + 1), own.data<int64_t>());
    const std::vector<Handle> results = call.run_body("body", std::vector<TensorView>{own}, part);
    for (size_t i = 0; i < totals.size(); ++i) add_part(results[i], totals[i]);
  }
  for (int i = 0; i < call.output_count(); ++i) call.set_output(i, totals[i]);
}

/// Another such sum, whose body also differentiates. It serves as the forward node too, unless it depends on that.
void parts_gradient(Gradient& g) {
  const Values captures = g.captures();
  Values wanted;
  for (int k = 0; k < std::ssize(captures); ++k) {
    if (g.needs(1 + k)) wanted.push_back(captures[k]);
  }
  Values seeds;
  for (int i = 0; i < g.output_count(); ++i) seeds.push_back(g.output_grad(i));
  const Body body = make_body({row_numbers()}, [&](const Values& rows) {
    Values results = inline_body(g.attribute<Body>("body"), rows);
    for (const Value gradient : gradients(results, seeds, wanted)) results.push_back(widen(gradient));
    return results;
  });
  const Values sums = emit(body.output_count(), "ai.tenon.SumOverRows", {g.input(0)},
                           {{"body", body}, {"most_rows", g.attribute<int64_t>("most_rows")}});
  auto next = sums.begin() + g.output_count();
  for (int i = 1; i < g.operand_count(); ++i) {
    if (g.needs(i)) g.set(i, *next++);
  }
  if (depends_on(seeds, g)) return;
  for (int i = 0; i < g.output_count(); ++i) replace(g.output(i), sums[i]);
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "SumOverRows", 1)
      .doc("The sums of the body's outputs, over parts of the flat positions at which `chosen` is true.")
      .input("chosen", DType::boolean)
      .output("sums", DType::float32 | DType::float64, param::variadic)
      .required<Body>("body")
      .required<int64_t>("most_rows")
      .shape(parts_shape)
      .gradient(parts_gradient)
      .kernel(DType::boolean, sum_parts)
      .example(
          "(bool[7] c, float[7] x) => (float y) { y = ai.tenon.SumOverRows <most_rows = 2, body = "
          "b (int64[n] rows) => (float s) { g = Gather(x, rows)  s = ReduceSumSquare <keepdims = 0> (g) }> (c) }");
}

}  // namespace tenon
