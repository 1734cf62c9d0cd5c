#include "core/session/inference.hpp"
#include "core/tensor/memory.hpp"
#include "tenon/support/text.hpp"

namespace tenon {

class StatefulSession::Series {
 public:
  Series(std::shared_ptr<Inference> inference, const Setting& pairs)
      : carried(inference->carried(pairs)),
        inputs(fed_inputs(inference->inputs, carried)),
        outputs(inference->outputs),
        inference_(std::move(inference)),
        appending_(inference_->appending(carried)),
        held_(carried.size()) {
    require(!carried.empty(), "there is no state: give pairs of an input and an output, here or under the key `state`");
    for (const Carried& one : carried) {
      places_.push_back({position(inference_->inputs, one.input.name), position(inference_->outputs, one.output)});
      if (one.join != nullptr)
        std::erase_if(outputs, [&](const ValueInfo& output) { return output.name == one.output; });
    }
    for (const ValueInfo& input : inputs) input_places_.push_back(position(inference_->inputs, input.name));
    for (const ValueInfo& output : outputs) output_places_.push_back(position(inference_->outputs, output.name));
  }

  Tensors run(const Tensors& given) {
    refuse_unknown(given, {&inputs});
    std::vector<const Tensor*> feeds(inference_->inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i)
      feeds[input_places_[i]] = &feed_for(given, inputs[i].name, inputs[i].type);
    std::vector<Held> next = ready_for(given);
    for (size_t i = 0; i < carried.size(); ++i) {
      feeds[places_[i].input] = is_appended(i) ? &next[i].type : &next[i].memory;
      if (is_appended(i)) feeds.push_back(&next[i].memory);
    }
    std::vector<Tensor> results = appending_ ? inference_->run(*appending_, feeds) : inference_->run(std::move(feeds));
    take_state(results, next);
    held_ = std::move(next);

    std::vector<Tensor> shown;
    for (const size_t place : output_places_) shown.push_back(results[place]);
    results.clear();
    make_room();
    make_exclusive(shown);
    return name_results(outputs, std::move(shown));
  }

  Tensors state() const {
    Tensors copies;
    for (size_t i = 0; i < carried.size(); ++i) {
      const Held& held = held_[i];
      const std::optional<Tensor> value =
          held.is_set() ? leading_part(held.memory, held.type.shape()) : carried[i].initial({});
      if (value) copies[carried[i].input.name] = *value;
    }
    // A part of the first state would not bring the rest back.
    const bool is_fresh = std::ranges::none_of(held_, &Held::is_set);
    return is_fresh && copies.size() < carried.size() ? Tensors() : copies;
  }

  void set_state(const Tensors& state) {
    std::vector<Held> next = state.empty() ? std::vector<Held>(carried.size()) : held_;
    std::vector<std::string> names;
    for (const Carried& one : carried) names.push_back(one.input.name);
    for (const auto& [name, value] : state) {
      const size_t i = std::ranges::find(names, name) - names.begin();
      if (i == names.size()) fail("there is no state '", name, "'", suggest(name, names));
      require(value.has_shape() && is_compatible(value, carried[i].input.type), "the state '", name, "' is ", value,
              ", but ", carried[i].input.type, " is expected");
      next[i] = Held(value.clone());
    }
    held_ = std::move(next);
  }

  const std::vector<Carried> carried;
  const std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;

 private:
  struct Held {
    Held() = default;
    explicit Held(const Tensor& value) : memory(value), type(Tensor::of_type(*value.abi())) {}
    bool is_set() const { return memory.raw() != nullptr; }

    Tensor memory;      ///< a cache has room to spare along the axis that grows
    Tensor type;        ///< without data
    int64_t added = 0;  ///< to a cache, by the last call
  };

  struct Place {
    size_t input;
    size_t output;
  };

  static size_t position(const std::vector<ValueInfo>& values, const std::string& name) {
    return std::ranges::find(values, name, &ValueInfo::name) - values.begin();
  }

  bool is_appended(size_t i) const { return appending_ && carried[i].join != nullptr; }

  int axis_of(size_t i) const {
    return normalize_axis(carried[i].join->attribute("axis")->ints[0], carried[i].input.type.rank());
  }

  /// Enlarges the buffers that another such call would overfill. A run would do that too, but it must keep all the old
  /// ones until it has succeeded, and here each is freed before the next is made.
  void make_room() {
    const MappingScope outside = inference_->outside_limit();
    for (size_t i = 0; i < carried.size(); ++i) {
      Held& held = held_[i];
      if (held.added == 0) continue;
      Shape room = held.memory.shape();
      int64_t& capacity = room[axis_of(i)];
      const int64_t expected = held.type.shape()[axis_of(i)] + held.added;
      if (expected <= capacity) continue;
      capacity = std::max(expected, capacity + capacity / 2);
      held.memory = leading_part(held.memory, held.type.shape(), room);
      release_spare_memory();
    }
  }

  /// The state as a call with these feeds finds it.
  std::vector<Held> ready_for(const Tensors& feeds) const {
    std::vector<Held> ready = held_;
    for (size_t i = 0; i < carried.size(); ++i) {
      if (!ready[i].is_set()) ready[i] = Held(carried[i].required_initial(feeds));
      const Shape needed = carried[i].needed_shape(ready[i].type.shape(), feeds);
      require(needed == ready[i].type.shape(), "the state '", carried[i].input.name, "' is ", ready[i].type,
              ", but these inputs need the shape ", needed, "; reset the state before a size changes");
    }
    return ready;
  }

  void take_state(const std::vector<Tensor>& results, std::vector<Held>& state) const {
    const Tensor* length = results.data() + inference_->outputs.size();
    for (size_t i = 0; i < carried.size(); ++i) {
      const Tensor& result = results[places_[i].output];
      if (is_appended(i)) {
        Dims dims = result.dims();
        const int64_t total = *length++->data<int64_t>();
        state[i].added = total - state[i].type.shape()[axis_of(i)];
        dims[axis_of(i)] = total;
        state[i].memory = result;
        state[i].type = Tensor::of_type(result.dtype(), dims);
      } else {
        state[i] = Held(result);
      }
      carried[i].check(state[i].type);
    }
  }

  std::shared_ptr<Inference> inference_;
  std::shared_ptr<const Program> appending_;  // or null
  std::vector<Held> held_;                    // by pair
  std::vector<Place> places_;                 // by pair: among the session's inputs and outputs
  std::vector<size_t> input_places_;
  std::vector<size_t> output_places_;
};

StatefulSession InferenceSession::with_state(const Setting& pairs) const {
  return StatefulSession(std::make_unique<StatefulSession::Series>(inference_, pairs));
}

StatefulSession::StatefulSession(std::unique_ptr<Series> series) : series_(std::move(series)) {}
StatefulSession::StatefulSession(StatefulSession&&) noexcept = default;
StatefulSession& StatefulSession::operator=(StatefulSession&&) noexcept = default;
StatefulSession::~StatefulSession() = default;

const std::vector<ValueInfo>& StatefulSession::inputs() const { return series_->inputs; }
const std::vector<ValueInfo>& StatefulSession::outputs() const { return series_->outputs; }
Tensors StatefulSession::run(const Tensors& inputs) { return series_->run(inputs); }
Tensors StatefulSession::state() const { return series_->state(); }
void StatefulSession::set_state(const Tensors& state) { series_->set_state(state); }
void StatefulSession::reset() { series_->set_state({}); }

std::vector<std::pair<ValueInfo, std::string>> StatefulSession::pairs() const {
  std::vector<std::pair<ValueInfo, std::string>> all;
  for (const Carried& one : series_->carried) all.emplace_back(one.input, one.output);
  return all;
}

}  // namespace tenon
