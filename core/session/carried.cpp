#include "core/session/carried.hpp"

#include <cstring>

#include "core/run/call.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace {

std::vector<std::string> names_of(const std::vector<ValueInfo>& values) {
  std::vector<std::string> names;
  for (const ValueInfo& value : values) names.push_back(value.name);
  return names;
}

/// The output that an entry pairs with this input, if its key matches.
std::optional<std::string> paired_output(const Setting& entry, const std::string& input) {
  std::string output = entry.as_string();
  if (entry.key == input) return output;
  const size_t star = entry.key.find('*');
  if (star == std::string::npos || input.size() + 1 < entry.key.size()) return std::nullopt;
  if (!input.starts_with(entry.key.substr(0, star)) || !input.ends_with(entry.key.substr(star + 1)))
    return std::nullopt;
  const size_t slot = output.find('*');
  if (slot == std::string::npos) entry.refuse("the pattern '" + entry.key + "' needs a * in its output too");
  return output.replace(slot, 1, input.substr(star, input.size() + 1 - entry.key.size()));
}

std::string symbol_at(const ValueInfo& value, int axis) {
  return axis < std::ssize(value.symbols) && value.symbols[axis] != "?" ? value.symbols[axis] : "";
}

/// The value from which placement copied it to or from a device, or itself.
const ir::Value& original(const ir::Value& value) {
  const ir::Node* maker = value.producer;
  const bool is_copy = maker != nullptr && maker->op->pack_name == "core";
  return is_copy ? original(*maker->inputs[0]) : value;
}

/// Works out what one input's state starts as.
class Sizer {
 public:
  Sizer(const std::vector<ValueInfo>& fed, const ir::Graph& lowered) : fed_(fed), lowered_(lowered) {}

  void describe(Carried& carried, const ValueInfo& output, const OpEntry* concat) const {
    const ir::Value& before = lowered_input(carried.input.name);
    const ir::Value& after = *std::ranges::find(lowered_.outputs, carried.output, &ir::Output::name)->value;
    const ir::Node* maker = original(after).producer;
    const int rank = before.type.rank();
    const bool appends = maker != nullptr && maker->op == concat && maker->inputs.size() == 2 &&
                         &original(*maker->inputs[0]) == &before && rank > 0 && maker->inputs[1]->type.rank() == rank;
    const int growing = appends ? normalize_axis(maker->attribute("axis")->ints[0], rank) : -1;
    if (appends && before.reader_count == 1 && !before.is_result && before.type.dtype() != DType::string &&
        std::ranges::count(lowered_.outputs, &after, &ir::Output::value) == 1) {
      carried.join = maker;
    }
    const Tensor& next = appends ? maker->inputs[1]->type : after.type;
    for (int axis = 0; axis < rank; ++axis) {
      const Dim now = before.type.shape()[axis];
      if (now.known() || axis == growing) {
        carried.sizes.push_back({now.known() ? now.raw() : 0});
      } else {
        const Dim later = next.rank() == rank ? next.shape()[axis] : Dim();
        carried.sizes.push_back(free_size(symbol_at(carried.input, axis), symbol_at(output, axis), now, later));
      }
    }
  }

 private:
  const ir::Value& lowered_input(const std::string& name) const {
    return **std::ranges::find(lowered_.inputs, name, &ir::Value::name);
  }

  /// A size that the file names like a fed input's, or that the model takes from one, is that one. A size that changes
  /// from the input to the output grows, and starts at 0.
  Carried::Size free_size(const std::string& symbol, const std::string& later_symbol, Dim now, Dim later) const {
    if (later.known()) return {later.raw()};
    const bool keeps_symbol = !symbol.empty() && (later_symbol.empty() || later_symbol == symbol);
    for (const ValueInfo& input : fed_) {
      const Tensor& type = lowered_input(input.name).type;
      for (int axis = 0; axis < type.rank() && !type.is_sequence() && !type.is_optional(); ++axis) {
        const bool is_named_alike = keeps_symbol && symbol_at(input, axis) == symbol;
        if (is_named_alike || type.shape()[axis] == later.raw()) return {std::nullopt, input.name, axis};
      }
    }
    const bool stays = later.raw() == now.raw() || (keeps_symbol && !later_symbol.empty());
    return stays ? Carried::Size() : Carried::Size{0};
  }

  const std::vector<ValueInfo>& fed_;
  const ir::Graph& lowered_;
};

std::optional<int64_t> size_in(const Tensors& feeds, const Carried::Size& size) {
  const auto feed = feeds.find(size.input);
  if (size.input.empty() || feed == feeds.end() || size.axis >= feed->second.rank()) return size.fixed;
  return feed->second.shape()[size.axis];
}

/// From `axis` on, where the tensors' blocks start at these bytes.
void copy_corner(const Tensor& from, size_t from_start, const Tensor& to, size_t to_start, const Shape& part,
                 int axis) {
  const auto step_of = [&](const Shape& shape) {
    return static_cast<size_t>(shape.product(axis + 1) * size_of(to.dtype()));
  };
  const size_t from_step = step_of(from.shape());
  const size_t to_step = step_of(to.shape());
  if (from_step == step_of(part) && to_step == from_step) {
    std::memcpy(to.raw() + to_start, from.raw() + from_start, part[axis] * to_step);
    return;
  }
  for (int64_t i = 0; i < part[axis]; ++i)
    copy_corner(from, from_start + i * from_step, to, to_start + i * to_step, part, axis + 1);
}

}  // namespace

std::optional<Tensor> Carried::initial(const Tensors& feeds) const {
  if (input.type.rank() < 0) return std::nullopt;
  Shape shape;
  for (const Size& size : sizes) {
    const std::optional<int64_t> found = size_in(feeds, size);
    if (!found) return std::nullopt;
    shape.push_back(*found);
  }
  return Tensor::filled(input.type.dtype(), shape, 0);
}

Tensor Carried::required_initial(const Tensors& feeds) const {
  std::optional<Tensor> zeros = initial(feeds);
  if (zeros) return *std::move(zeros);
  fail("the state '", input.name, "' is ", input.type, ", and no input tells its free sizes; set its first value");
}

Shape Carried::needed_shape(Shape shape, const Tensors& feeds) const {
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    if (!sizes[axis].input.empty()) shape[axis] = size_in(feeds, sizes[axis]).value_or(shape[axis]);
  }
  return shape;
}

void Carried::check(const Tensor& value) const {
  require(!value.is_none() && is_compatible(value, input.type), "the state '", input.name, "' is ", input.type,
          ", but its value from '", output, "' is ", value);
}

std::vector<Carried> find_carried(const Setting& pairs, const std::vector<ValueInfo>& inputs,
                                  const std::vector<ValueInfo>& outputs, const ir::Graph& lowered,
                                  const Registry& registry) {
  std::vector<Carried> all;
  for (const Setting& entry : pairs.entries()) {
    const size_t earlier = all.size();
    for (const ValueInfo& input : inputs) {
      const std::optional<std::string> name = paired_output(entry, input.name);
      if (!name) continue;
      const auto output = std::ranges::find(outputs, *name, &ValueInfo::name);
      if (output == outputs.end())
        entry.refuse("the model has no output '" + *name + "'" + suggest(*name, names_of(outputs)));
      if (input.type.is_sequence() || input.type.is_optional()) {
        entry.refuse(text("the input '", input.name, "' is ", input.type, ", but state must be a tensor"));
      }
      if (std::ranges::any_of(all, [&](const Carried& other) { return other.input.name == input.name; })) {
        entry.refuse("the input '" + input.name + "' already has an output");
      }
      all.emplace_back(Carried{input, *name}).check(output->type);
    }
    if (all.size() > earlier) continue;
    entry.refuse("the model has no input '" + entry.key + "' that must be fed" + suggest(entry.key, names_of(inputs)));
  }
  const std::vector<ValueInfo> fed = fed_inputs(inputs, all);
  for (Carried& carried : all) {
    const ValueInfo& output = *std::ranges::find(outputs, carried.output, &ValueInfo::name);
    Sizer(fed, lowered).describe(carried, output, registry.role("concat"));
    if (std::ranges::count(all, carried.output, &Carried::output) > 1) carried.join = nullptr;
  }
  return all;
}

std::vector<ValueInfo> fed_inputs(std::vector<ValueInfo> inputs, const std::vector<Carried>& carried) {
  for (const Carried& one : carried) {
    std::erase_if(inputs, [&](const ValueInfo& input) { return input.name == one.input.name; });
  }
  return inputs;
}

Tensor leading_part(const Tensor& whole, const Shape& shape) { return leading_part(whole, shape, shape); }

Tensor leading_part(const Tensor& whole, const Shape& shape, const Shape& room) {
  if (shape == whole.shape() && shape == room) return whole.clone();
  const Tensor part(whole.dtype(), room);
  if (shape.product() > 0) copy_corner(whole, 0, part, 0, shape, 0);
  return part.owned();
}

}  // namespace tenon
