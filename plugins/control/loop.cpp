// Loop and its gradient. The body maps (trip, condition, states...) to (condition, states..., slices...), and the
// slices of all trips are stacked.
#include "plugins/common/derivatives.hpp"
#include "plugins/control/values.hpp"

namespace tenon {
namespace {

/// The trip count and the condition come before the states, among the node's inputs and among the body's.
constexpr int first_state = 2;

using Types = std::vector<Type>;
using Handles = std::vector<Handle>;

int state_count(const AttributeReader& node) { return node.attribute<Body>("body").input_count() - first_state; }

Types counter_types() { return {{DType::int64, Dims{}}, {DType::boolean, Dims{}}}; }

bool same_knowledge(const Type& a, const Type& b) {
  if (a.optional != b.optional || !a.dims || !b.dims) return a.optional == b.optional && !a.dims && !b.dims;
  const auto same_size = [](Dim x, Dim y) { return x.raw() == y.raw(); };
  return std::equal(a.dims->begin(), a.dims->end(), b.dims->begin(), b.dims->end(), same_size);
}

/// Infers a body whose inputs from `first_input` on are fed by its outputs from `first_output` on. It widens the types
/// of those inputs until they hold for every trip, and returns the outputs' types.
Types settle(const Infer& c, const char* body, Types& inputs, int first_input, int first_output) {
  while (true) {
    Types outputs = c.infer_body(body, inputs);
    bool settled = true;
    for (int i = first_input; i < std::ssize(inputs); ++i) {
      const Type widened = either(inputs[i], outputs[i - first_input + first_output], text("the body's input ", i));
      settled = settled && same_knowledge(widened, inputs[i]);
      inputs[i] = widened;
    }
    if (settled) return outputs;
  }
}

/// The types of the inputs and outputs of the attribute "body".
std::pair<Types, Types> infer_trips(const Infer& c) {
  Types inputs = counter_types();
  for (int k = 0; k < state_count(c); ++k) inputs.push_back(c.input(first_state + k).type());
  Types outputs = settle(c, "body", inputs, first_state, 1);
  require(outputs[0].dtype == DType::boolean, "the body's condition is ", outputs[0].dtype, ", not bool");
  return {std::move(inputs), std::move(outputs)};
}

Type stacked(Type slice, Dim trips) {
  require(!slice.sequence, "a sequence cannot be stacked");
  if (slice.dims) slice.dims->insert(0, trips);
  return slice;
}

void infer_loop(Infer& c) {
  const auto body = c.attribute<Body>("body");
  const int states = std::max(c.input_count() - first_state, 0);
  require(body.input_count() == first_state + states, "the body has ", body.input_count(), " inputs, but ",
          first_state + states, " are expected");
  require(body.output_count() > std::max(states, c.output_count()), "the body has ", body.output_count(),
          " outputs, too few for the condition and ", std::max(states, c.output_count()), " results");
  const auto [inputs, outputs] = infer_trips(c);
  Dim trips;
  if (c.input(0) && !c.input(1) && c.input(0).has_shape() && c.input(0).count() == 1) {
    trips = c.sizes(0)[0];
    if (trips.known()) trips = std::max<int64_t>(trips.raw(), 0);
  }
  for (int i = 0; i < c.output_count(); ++i) {
    c.set_type(i, i < states ? inputs[first_state + i] : stacked(outputs[1 + i], trips));
  }
}

template <class T>
Handle scalar_handle(T value) {
  Handle made = Handle::allocate(dtype_of<T>, {});
  *made.data<T>() = value;
  return made;
}

/// Runs the attribute "body" to the end, and returns the last states. `after_trip` sees each trip's inputs and outputs.
Handles run_trips(const Call& call, const std::function<void(const Handles&, const Handles&)>& after_trip) {
  const int64_t limit = call.input(0) ? call.input(0).scalar<int64_t>() : INT64_MAX;
  const bool only_counts = call.input(0) && !call.input(1);
  Handles inputs = {Handle(), scalar_handle(true)};
  for (int k = 0; k < state_count(call); ++k) inputs.push_back(Handle::retain(call.input(first_state + k)));
  bool goes_on = !call.input(1) || call.input(1).scalar<bool>();
  for (int64_t trip = 0; goes_on && trip < limit; ++trip) {
    inputs[0] = scalar_handle(trip);
    const Handles outputs = call.run_body("body", inputs, trip);
    after_trip(inputs, outputs);
    goes_on = only_counts || outputs[0].scalar<bool>();
    std::copy_n(outputs.begin() + 1, inputs.size() - first_state, inputs.begin() + first_state);
  }
  return {inputs.begin() + first_state, inputs.end()};
}

/// Collects slices for the outputs from `first` on. Output i takes the body's output i + shift.
class Stacks {
 public:
  Stacks(const Prepare& p, int first, int shift) : first_(first), shift_(shift) {
    for (int i = first; i < p.output_count(); ++i) {
      Shape& empty = stacks_.emplace_back().empty_shape;
      if (!p.output(i) || !p.output(i).has_rank()) continue;
      for (const Dim size : p.output(i).dims().slice(1)) empty.push_back(size.known() ? size.raw() : 0);
    }
  }

  void add(const Handles& outputs) {
    for (size_t k = 0; k < stacks_.size(); ++k) stacks_[k].slices.push_back(outputs[first_ + shift_ + k]);
  }

  void finish(const Call& call) const {
    for (int i = first_; i < call.output_count(); ++i) {
      if (!call.output(i)) continue;
      const Stack& stack = stacks_[i - first_];
      const auto allocate = [&](const Shape& shape) { return call.allocate(i, shape); };
      if (stack.slices.empty()) {
        allocate(stack.empty_shape);
      } else {
        join_tensors({stack.slices.begin(), stack.slices.end()}, 0, true, allocate);
      }
    }
  }

 private:
  struct Stack {
    Shape empty_shape = {0};  // after no trips
    Handles slices;
  };

  int first_;
  int shift_;
  std::vector<Stack> stacks_;
};

Run prepare_loop(Prepare& p) {
  return [empty = Stacks(p, state_count(p), 1)](Call& call) {
    Stacks stacks = empty;
    const Handles states = run_trips(call, [&](const Handles&, const Handles& outputs) { stacks.add(outputs); });
    for (int k = 0; k < std::min<int>(std::ssize(states), call.output_count()); ++k) call.set_output(k, states[k]);
    stacks.finish(call);
  };
}

/// Builds the LoopGrad node of a Loop.
class LoopGradient {
 public:
  explicit LoopGradient(Gradient& g) : g_(g), states_(state_count(g)) {
    for (int k = 0; k < states_; ++k) {
      if (floats.contains(g.input(first_state + k).dtype())) carried_.push_back(k);
    }
  }

  void emit_node() {
    require(g_.output_count() >= states_, "a Loop that leaves out a state's output cannot be differentiated");
    Types types = counter_types();
    for (int k = 0; k < states_; ++k) {
      types.push_back(either(g_.input(first_state + k).type(), g_.output(k).type(), "a state"));
    }
    Values inputs = g_.inputs();
    inputs.resize(first_state + states_);
    for (const int k : carried_) {
      types.push_back(types[first_state + k]);
      inputs.push_back(g_.output_grad(k) ? g_.output_grad(k) : zeros_of(g_.output(k)));
    }
    const Body backward = make_body(types, [&](const Values& given) { return differentiate_trip(given); });
    for (const int k : summed_) inputs.push_back(zeros_of(g_.captures()[k]));

    const Values results = emit(backward.output_count(), "ai.tenon.LoopGrad", inputs,
                                {{"body", g_.attribute<Body>("body")}, {"backward", backward}});
    auto next = results.begin();
    for (const int k : carried_) g_.set(first_state + k, *next++);
    for (const int k : summed_) g_.set(g_.input_count() + k, *next++);
    for (const int k : sliced_) {
      const Value table = g_.captures()[k];
      const Value rows = *next++;
      const Value indices = *next++;
      const Value shaped = reshape(rows, concat({shape_of(indices), shape_of(table, 1)}));  // also after no trips
      g_.set(g_.input_count() + k, gather_grad(shaped, indices, table));
    }
  }

 private:
  /// The backward body. It takes a trip's inputs and the gradients of the states that it gave.
  Values differentiate_trip(const Values& given) {
    const auto incoming = given.begin() + first_state + states_;
    const Values outputs = inline_body(g_.attribute<Body>("body"), Values(given.begin(), incoming));
    Values seeds(outputs.size());
    Values wanted;
    for (size_t j = 0; j < carried_.size(); ++j) {
      seeds[1 + carried_[j]] = incoming[j];
      wanted.push_back(given[first_state + carried_[j]]);
    }
    for (int i = states_; i < g_.output_count(); ++i) {
      if (g_.output_grad(i)) seeds[1 + i] = gather(g_.output_grad(i), given[0]);
    }
    const Values captures = g_.captures();
    std::vector<int> needed;
    for (int k = 0; k < std::ssize(captures); ++k) {
      if (!g_.needs(g_.input_count() + k)) continue;
      needed.push_back(k);
      wanted.push_back(captures[k]);
    }

    const Values found = gradients(outputs, seeds, wanted);
    Values results(found.begin(), found.begin() + std::ssize(carried_));
    Values slices;
    for (size_t j = 0; j < needed.size(); ++j) {
      const Value gradient = found[carried_.size() + j];
      const Node row = gradient.producer("ai.tenon.GatherGrad");
      const bool is_one_row =
          row && row.attribute<int64_t>("axis") == 0 && row.input(1).has_rank() && row.input(1).rank() == 0;
      (is_one_row ? sliced_ : summed_).push_back(needed[j]);
      if (is_one_row) {
        slices.append({row.input(0), row.input(1)});
      } else {
        results.push_back(gradient);
      }
    }
    return results.append(slices);
  }

  Gradient& g_;
  int states_;
  std::vector<int> carried_;  // the states that have gradients
  std::vector<int> summed_;   // captures whose gradients are summed over the trips
  std::vector<int> sliced_;   // captures of which a trip reads one row: summing whole gradients would be quadratic
};

void loop_gradient(Gradient& g) {
  refuse_random_body(g);
  LoopGradient(g).emit_node();
}

// LoopGrad's inputs are the Loop's, the gradients that are carried backwards, and the starts of the sums. Its outputs
// are those gradients, the sums, and stacks; the backward body gives one output for each.
void infer_loop_grad(Infer& c) {
  const auto backward = c.attribute<Body>("backward");
  const int first = first_state + state_count(c);
  const int kept = c.input_count() - first;
  require(first >= first_state && c.attribute<Body>("body").output_count() > state_count(c) &&
              backward.input_count() >= first && backward.input_count() <= c.input_count() &&
              kept <= c.output_count() && backward.output_count() == c.output_count(),
          "the bodies' inputs and outputs do not match the node's");
  Types inputs = infer_trips(c).first;
  for (int i = first; i < backward.input_count(); ++i) inputs.push_back(c.input(i).type());
  const Types outputs = settle(c, "backward", inputs, first, 0);
  for (int i = 0; i < c.output_count(); ++i) {
    if (first + i < backward.input_count()) {
      c.set_type(i, inputs[first + i]);
    } else {
      c.set_type(i, i < kept ? c.input(first + i).type() : stacked(outputs[i], Dim()));
    }
  }
}

// Runs the loop again to record each trip's inputs, and then the backward body on those, last first.
Run prepare_loop_grad(Prepare& p) {
  const int first = first_state + state_count(p);
  const int carried = p.attribute<Body>("backward").input_count() - first;
  const int kept = p.input_count() - first;
  return [=, empty = Stacks(p, kept, 0)](Call& call) {
    std::vector<Handles> trips;
    run_trips(call, [&](const Handles& inputs, const Handles&) { trips.push_back(inputs); });
    Handles results(kept);
    for (int i = 0; i < kept; ++i) results[i] = Handle::retain(call.input(first + i));
    Stacks stacks = empty;
    for (; !trips.empty(); trips.pop_back()) {
      Handles& inputs = trips.back();
      inputs.insert(inputs.end(), results.begin(), results.begin() + carried);
      const Handles outputs = call.run_body("backward", inputs, std::ssize(trips) - 1);
      for (int i = 0; i < kept; ++i) results[i] = i < carried ? outputs[i] : add_values(results[i], outputs[i]);
      stacks.add(outputs);
    }
    for (int i = 0; i < kept; ++i) call.set_output(i, results[i]);
    stacks.finish(call);
  };
}

/// The states with which each trip of a Loop began, as nodes that can be differentiated.
class History {
 public:
  /// `inputs` are those of the Loop.
  History(Body body, const Values& inputs) : body_(body), initial_(inputs.begin() + first_state, inputs.end()) {
    const int states = static_cast<int>(initial_.size());
    const Values last = states > 0 ? emit(states, "Loop", inputs, {{"body", body}}) : Values();
    Types types = counter_types();
    for (int k = 0; k < states; ++k) {
      types.push_back(either(initial_[k].type(), last[k].type(), "a state"));
      const bool keeps_shape = last[k].has_rank() && initial_[k].has_rank() && last[k].dims() == initial_[k].dims();
      is_stacked_ = is_stacked_ && keeps_shape && !types.back().sequence && !types.back().optional;
    }
    const Body recording = make_body(types, [&](const Values& given) {
      Values outputs = inline_body(body, given);
      outputs.resize(1 + states);
      outputs.push_back(given[0]);
      return is_stacked_ ? outputs.append(Values(given.begin() + first_state, given.end())) : outputs;
    });
    const Values recorded = emit(recording.output_count() - 1, "Loop", inputs, {{"body", recording}});
    trips = as_scalar(shape_of(recorded[states]));
    stacks_.assign(recorded.begin() + states + 1, recorded.end());
  }

  /// States that may change their shapes cannot be stacked, so the loop runs again up to that trip.
  Values states_at(Value trip) const {
    if (!is_stacked_) {
      return emit(static_cast<int>(initial_.size()), "Loop", Values{trip, Value()}.append(initial_), {{"body", body_}});
    }
    Values states;
    for (const Value stack : stacks_) states.push_back(gather(stack, trip));
    return states;
  }

  Value trips;

 private:
  Body body_;
  Values initial_;
  bool is_stacked_ = true;
  Values stacks_;
};

/// What LoopGrad's kernel does, as Loops. Second derivatives are taken of this.
Values loop_grad_formula(const Node& node, const Values& inputs) {
  const auto backward = node.attribute<Body>("backward");
  const int first = first_state + state_count(node);
  const int carried = backward.input_count() - first;
  const History history(node.attribute<Body>("body"), Values(inputs.begin(), inputs.begin() + first));
  return counted_loop(history.trips, Values(inputs.begin() + first, inputs.end()), [&](Value done, Values kept) {
    const Value trip = history.trips - 1 - done;
    Values given = Values{trip, scalar(DType::boolean, 1)}.append(history.states_at(trip));
    Values outputs = inline_body(backward, given.append(Values(kept.begin(), kept.begin() + carried)));
    for (int i = carried; i < std::ssize(kept); ++i) {
      outputs[i] = emit(kept[i].is_sequence() ? "ai.tenon.SequenceAdd" : "Add", {kept[i], outputs[i]});
    }
    return outputs;
  });
}

void loop_second_gradient(Gradient& g) {
  differentiate_as(g, [&](const Values& inputs) { return loop_grad_formula(g, inputs); });
}

Op loop_schema(const Op& op) {
  return op.input("M", DType::int64, param::optional)
      .input("cond", DType::boolean, param::optional)
      .input("v_initial", any_or_string, param::optional | param::variadic | param::any_kind)
      .output("v_final_and_scan_outputs", any_or_string, param::variadic | param::any_kind)
      .required<Body>("body");
}

}  // namespace

Values counted_loop(Value trips, const Values& states, const std::function<Values(Value, Values)>& trip) {
  Types types = counter_types();
  for (const Value state : states) types.push_back(without_sizes(state.type()));
  const Body body = make_body(types, [&](const Values& given) {
    return Values(given[1]).append(trip(given[0], Values(given.begin() + 2, given.end())));
  });
  return emit(body.output_count() - 1, "Loop", Values{as_scalar(trips), Value()}.append(states), {{"body", body}});
}

TENON_OPS(pack) {
  loop_schema(pack.op("Loop", 1))
      .doc("Runs a graph at most M times, while its condition holds.")
      .shape(infer_loop)
      .gradient(loop_gradient)
      .kernel(any_or_string, prepare_loop)
      .example(
          "[]{3}, []{1}, [4] -> 2 <body = b (int64 i, bool c, float[4] x) "
          "=> (bool d, float[4] y, float[4] z) { d = Identity(c)  y = Sin(x)  z = Exp(x) }>");

  loop_schema(pack.op("ai.tenon", "LoopGrad", 1))
      .doc("Replays a Loop, and runs the backward body on its trips in reverse.")
      .required<Body>("backward")
      .shape(infer_loop_grad)
      .gradient(loop_second_gradient)
      .kernel(any_or_string, prepare_loop_grad);
}

}  // namespace tenon
