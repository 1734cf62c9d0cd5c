#include "frontend/check/variations.hpp"

#include <cmath>
#include <set>

#include "frontend/check/candidates.hpp"

namespace tenon::checking {
namespace {

/// No element and one; whole blocks; and remainders past the sizes that blocks and fixed buffers commonly have.
constexpr int64_t long_size = 1153;
constexpr int64_t sizes_to_try[] = {0, 1, 64, 131, long_size};
/// Past the thresholds at which kernels switch to a formula for large values, and past those at which they clamp.
constexpr double magnitudes[] = {30, 300};
constexpr int random_mixtures = 16;

Example with_attribute(Example example, const std::string& name, const std::string& value) {
  example.attributes[name] = "= " + value;
  return example;
}

class Explorer {
 public:
  Explorer(const OpInfo& op, const Example& example, const std::vector<DType>& types, const Examiner& examiner)
      : op_(op), given_(example), types_(types), dtype_(types.at(0)), examiner_(examiner) {
    given_.operands.resize(std::max(given_.operands.size(), op.inputs.size()));
    full_ = given_;
  }

  std::vector<std::string> run() {
    add_operands();
    drop_operands();
    vary_attributes();
    extents_ = find_extents(full_, [&](const Example& example) { return fits(example); });
    vary_sizes();
    for (const Example* example : {&full_, &changed_}) enlarge_values(*example);
    spoil_shapes();
    spoil_values();
    mix();
    return varied_;
  }

 private:
  static bool is_small(const Example& example) {
    return std::ranges::all_of(example.operands, [](const Operand& operand) {
      double count = 1;
      for (const int64_t size : operand.shape) count *= static_cast<double>(size);
      return count <= most_varied_elements;
    });
  }

  bool fits(const Example& example) const { return is_small(example) && examiner_.fits(example, dtype_); }

  /// Each is checked once.
  Verdict verdict(const Example& example, Change change) {
    if (!is_small(example)) return Verdict::refused;
    const auto [known, is_new] = verdicts_.try_emplace(text(example.notation(), dtype_, change == Change::misfit));
    if (is_new) known->second = examiner_.check(example, dtype_, change);
    return known->second;
  }
  bool takes(const Example& example, Change change) { return verdict(example, change) == Verdict::taken; }

  DType element_type(size_t i) const { return type_of(full_.operands[i], op_, op_.input(i), dtype_); }
  bool is_optional(size_t i) const { return op_.input(i).has(TENON_PARAM_OPTIONAL); }
  bool is_random(size_t i) const { return full_.operands[i].is_present && !full_.operands[i].elements; }

  /// Gives full_ all the inputs and outputs that the op takes.
  void add_operands() {
    verdict(given_, Change::operands);
    for (size_t i = 0; i < op_.inputs.size(); ++i) {
      if (!is_optional(i)) continue;
      if (full_.operands[i].is_present || add_input(i)) varied_.push_back(input_part(op_.input(i)));
    }
    for (size_t count = required_outputs(op_); count <= op_.outputs.size(); ++count) {
      Example made = full_;
      made.outputs = count;
      if (takes(made, Change::operands) && count > full_.outputs.value_or(required_outputs(op_))) full_ = made;
    }
    if (!op_.inputs.empty() && op_.inputs.back().has(TENON_PARAM_VARIADIC)) {
      Example made = full_;
      made.operands.insert(made.operands.end(), 3, full_.operands.back());
      verdict(made, Change::operands);
      made.operands.resize(op_.inputs.size());
      verdict(made, Change::operands);
    }
  }

  bool add_input(size_t i) {
    constexpr int most_runs = 4;
    int runs = 0;
    for (const Shape& shape : shapes_to_try(given_)) {
      Example made = full_;
      made.operands[i] = {.is_present = true, .shape = shape};
      if (!fits(made)) continue;
      // As a length, or as a scale or a variance.
      const Range positive = floats.contains(element_type(i)) ? Range{0.1, 0.9} : Range{1, 2};
      for (const std::optional<Range> range : {std::optional(positive), std::optional<Range>()}) {
        made.operands[i].range = range;
        if (!takes(made, Change::operands)) continue;
        full_ = made;
        return true;
      }
      if (++runs == most_runs) break;
    }
    return false;
  }

  Example without_optional(Example example) const {
    for (size_t i = 0; i < example.operands.size(); ++i) {
      if (is_optional(i)) example.operands[i] = {};
    }
    example.outputs.reset();
    return example;
  }

  /// Each optional input is the only one that is absent, and the only one that is there.
  void drop_operands() {
    verdict(without_optional(full_), Change::operands);
    for (size_t i = 0; i < full_.operands.size(); ++i) {
      if (!is_optional(i) || !full_.operands[i].is_present) continue;
      Example made = full_;
      made.operands[i] = {};
      verdict(made, Change::operands);
      made = without_optional(full_);
      made.operands[i] = full_.operands[i];
      verdict(made, Change::operands);
    }
  }

  void vary_attributes() {
    changed_ = full_;
    for (const AttributeInfo& attribute : op_.attributes) {
      if (attribute.name.starts_with("__")) continue;
      bool is_varied = false;
      for (const std::vector<std::string>& values : other_values(attribute, full_)) {
        is_varied |=
            std::ranges::any_of(values, [&](const auto& value) { return try_attribute(attribute.name, value); });
      }
      if (is_varied) varied_.push_back(attribute_part(attribute));
      if (full_.attributes.contains(attribute.name) && !attribute.is_required) {
        Example by_default = full_;
        by_default.attributes.erase(attribute.name);
        verdict(by_default, Change::attributes);
      }
      for (const std::string& value : doubtful_values(attribute))
        verdict(with_attribute(full_, attribute.name, value), Change::misfit);
    }
    for (const auto& [name, values] : attribute_values_) {
      const Example made = with_attribute(changed_, name, values.back());
      if (takes(made, Change::attributes)) changed_ = made;
    }
  }

  /// Whether the op takes it: with the operands as they are, or as a transposition or a split into groups needs them.
  bool try_attribute(const std::string& name, const std::string& value) {
    const Example made = with_attribute(full_, name, value);
    const Verdict found = verdict(made, Change::attributes);
    if (found == Verdict::taken) attribute_values_[name].push_back(value);
    const bool is_taken_bare = verdict(without_optional(made), Change::attributes) != Verdict::refused;
    if (found != Verdict::refused || is_taken_bare) return true;
    for (size_t i = 0; i < made.operands.size(); ++i) {
      if (!is_random(i) || made.operands[i].shape.size() < 2) continue;
      Example transposed = made;
      std::swap(transposed.operands[i].shape[-1], transposed.operands[i].shape[-2]);
      Example grouped = made;
      grouped.operands[i].shape[1] /= 2;
      if (takes(transposed, Change::attributes) || takes(grouped, Change::attributes)) return true;
    }
    return false;
  }

  /// With every extent but one at a few elements, as far as the op allows. That leaves room for the one to grow.
  Example shrunk(Example example, const Extent& but) const {
    for (size_t i = 0; i < extents_.size(); ++i) {
      const auto small = static_cast<int64_t>(3 + i % 3);
      if (&extents_[i] == &but || extents_[i].size <= small) continue;
      const Example made = extents_[i].resized_with_indices(example, small);
      if (fits(made)) example = made;
    }
    return example;
  }

  void resize(const Example& example, const Extent& extent, int64_t size, Change change) {
    for (const Example& start : {size > extent.size ? shrunk(example, extent) : example, example}) {
      // The op may need a multiple of something.
      for (const int64_t tried : {size, round_up(size, extent.size)}) {
        if (verdict(extent.resized_with_indices(start, tried), change) != Verdict::refused) return;
        if (verdict(extent.resized(start, tried), change) != Verdict::refused) return;
      }
    }
  }

  void vary_sizes() {
    // With whole cache lines along every axis, no padding hides a write that goes one element too far.
    Example in_lines = full_;
    for (const Extent& extent : extents_) {
      for (const int64_t size : sizes_to_try) resize(full_, extent, size, Change::size);
      for (const int64_t size : {int64_t{1}, long_size}) resize(changed_, extent, size, Change::size);
      if (const Example made = extent.resized_with_indices(in_lines, 16); fits(made)) in_lines = made;
    }
    verdict(in_lines, Change::size);
  }

  void enlarge_values(const Example& example) {
    for (size_t i = 0; i < example.operands.size(); ++i) {
      if (!is_random(i) || !floats.contains(element_type(i)) || op_.input(i).has(TENON_PARAM_SETTING)) continue;
      const auto [low, high] = example.operands[i].range.value_or(default_range(element_type(i)));
      const double largest = std::max(std::abs(low), std::abs(high));
      for (const double magnitude : magnitudes) {
        if (largest == 0 || largest >= magnitude) continue;
        Example made = example;
        made.operands[i].range = {std::round(low / largest * magnitude), std::round(high / largest * magnitude)};
        verdict(made, Change::values);
      }
    }
  }

  /// One operand has a size or a rank that does not go with the others'.
  void spoil_shapes() {
    for (size_t i = 0; i < full_.operands.size(); ++i) {
      if (!is_random(i)) continue;
      const Shape shape = full_.operands[i].shape;
      std::vector<Shape> shapes = {Shape(shape).append({2}), shape.slice(1), shape.slice(0, shape.size() - 1), {0}};
      for (int axis = 0; axis < shape.size(); ++axis) {
        for (const int64_t size : {shape[axis] - 1, shape[axis] + 1, int64_t{1}}) {
          shapes.push_back(shape);
          shapes.back()[axis] = std::max<int64_t>(size, 0);
        }
      }
      for (const Shape& other : shapes) {
        Example made = full_;
        made.operands[i].shape = other;
        verdict(made, Change::misfit);
      }
    }
  }

  /// Integers, which may be indices, lengths or axes, lie just past each size, and before the start.
  void spoil_values() {
    std::set<int64_t> beyond = {-1, -77, 77};
    for (const Operand& operand : full_.operands) {
      for (const int64_t size : operand.shape) beyond.insert({size, size + 1});
    }
    for (size_t i = 0; i < full_.operands.size(); ++i) {
      if (!full_.operands[i].is_present || !(DType::int32 | DType::int64).contains(element_type(i))) continue;
      for (const int64_t whole : beyond) {
        const auto number = static_cast<double>(whole);
        Example made = full_;
        Operand& operand = made.operands[i];
        operand.range = {number, number};
        if (operand.elements && !operand.elements->empty()) operand.elements->back() = number;
        verdict(made, Change::misfit);
      }
    }
  }

  /// Several changes at once, and in the other element types.
  void mix() {
    Random random;
    for (int round = 0; round < random_mixtures; ++round) {
      dtype_ = types_[(round + 1) % types_.size()];
      Example made = full_;
      for (const auto& [name, values] : attribute_values_) {
        const Example changed = with_attribute(made, name, values[random() % values.size()]);
        if (random() % 2 == 0 && fits(changed)) made = changed;
      }
      for (size_t i = 0; i < made.operands.size(); ++i) {
        if (is_optional(i) && random() % 3 == 0) made.operands[i] = {};
      }
      if (takes(made, Change::attributes) && !extents_.empty())
        resize(made, extents_[round / 2 % extents_.size()], sizes_to_try[3], Change::size);
    }
  }

  const OpInfo& op_;
  Example given_;
  Example full_;     // with all the optional operands that the op takes
  Example changed_;  // and with other values for all attributes
  const std::vector<DType>& types_;
  DType dtype_;
  const Examiner& examiner_;
  std::map<std::string, Verdict> verdicts_;
  std::map<std::string, std::vector<std::string>> attribute_values_;  // that the op takes in full_
  std::vector<Extent> extents_;
  std::vector<std::string> varied_;
};

}  // namespace

std::vector<std::string> vary(const OpInfo& op, const Example& example, const std::vector<DType>& types,
                              const Examiner& examiner) {
  return Explorer(op, example, types, examiner).run();
}

}  // namespace tenon::checking
