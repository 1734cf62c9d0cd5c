#include "frontend/check/candidates.hpp"

#include <bit>
#include <iterator>
#include <numeric>
#include <set>
#include <sstream>

namespace tenon::checking {
namespace {

using Axes = std::vector<Extent::Axis>;
using Spellings = std::vector<std::string>;

/// The numbers in "= [1, 2]", or in "1".
std::vector<double> numbers_in(std::string chars) {
  std::ranges::replace_if(
      chars, [](char c) { return std::string_view("0123456789.e-").find(c) == std::string_view::npos; }, ' ');
  std::istringstream words(chars);
  return {std::istream_iterator<double>(words), {}};
}

/// A float has a point.
std::string spelt(double number, bool is_float) {
  const std::string digits = is_float ? to_text(number) : to_text(static_cast<int64_t>(number));
  return is_float && digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

std::string spelt(const std::vector<double>& items, bool is_float) {
  Spellings parts;
  for (const double item : items) parts.push_back(spelt(item, is_float));
  return text("[", join(parts), "]");
}

/// Lists whose items differ from each other, so that an op which mixes them up is caught.
std::vector<Spellings> other_lists(const std::vector<double>& given, bool is_float) {
  std::vector<Spellings> lists;
  if (!given.empty()) {
    for (const size_t i : {size_t{0}, given.size() - 1}) {
      std::vector<double> changed = given;
      changed[i] = is_float ? 0.7 * changed[i] + 0.1 : changed[i] + 1;
      lists.push_back({spelt(changed, is_float)});
    }
    lists.push_back({spelt({given.rbegin(), given.rend()}, is_float)});
    return lists;
  }
  const std::vector<std::vector<double>> patterns = {{2, 1, 1, 2, 1, 2}, {1, 2, 0, 1, 1, 0}, {1, 0, 2, 3, 4, 5}};
  for (const std::vector<double>& pattern : patterns) {
    Spellings& lengths = lists.emplace_back();
    for (const int length : {2, 1, 3, 4, 6}) {
      std::vector<double> items(pattern.begin(), pattern.begin() + length);
      for (double& item : items) item = is_float ? 0.3 + 0.2 * item : item;
      lengths.push_back(spelt(items, is_float));
    }
  }
  return lists;
}

/// Those of random tensors. A constant's elements would not fill another shape.
Axes free_axes(const Example& example) {
  Axes axes;
  for (size_t i = 0; i < example.operands.size(); ++i) {
    const Operand& operand = example.operands[i];
    for (int axis = 0; !operand.elements && axis < operand.shape.size(); ++axis) axes.push_back({i, axis});
  }
  return axes;
}

/// Of `count` things, as bits, the smaller sets first. Of many things, only each alone and all.
std::vector<uint64_t> subsets(size_t count) {
  constexpr size_t most_combined = 11;
  std::vector<uint64_t> sets;
  if (count > most_combined) {
    for (size_t i = 0; i < std::min<size_t>(count, 64); ++i) sets.push_back(uint64_t{1} << i);
    sets.push_back(~uint64_t{0});
    return sets;
  }
  sets.resize((size_t{1} << count) - 1);
  std::iota(sets.begin(), sets.end(), 1);
  std::ranges::stable_sort(sets, {}, [](uint64_t set) { return std::popcount(set); });
  return sets;
}

}  // namespace

std::vector<Spellings> other_values(const AttributeInfo& attribute, const Example& example) {
  const auto listed = example.attributes.find(attribute.name);
  const std::string given = listed != example.attributes.end() ? listed->second.substr(listed->second.find('=') + 1)
                                                               : attribute.fallback.value_or("");
  const std::vector<double> numbers = numbers_in(given);
  if (attribute.type == "ints" || attribute.type == "floats") return other_lists(numbers, attribute.type == "floats");

  std::vector<Spellings> values;
  for (const std::string& choice : attribute.choices) {
    if (given != choice && given.find('"' + choice + '"') == std::string::npos) values.push_back({'"' + choice + '"'});
  }
  std::set<double> others;
  if (attribute.type == "float") others = {0.3, 1.7};
  if (attribute.type == "int") others = {0, 1, 2, 3, -1, numbers.empty() ? 0 : numbers[0] + 1};
  if (!numbers.empty()) others.erase(numbers[0]);
  for (const double other : others) values.push_back({spelt(other, attribute.type == "float")});
  return values;
}

Spellings doubtful_values(const AttributeInfo& attribute) {
  if (attribute.type == "float") return {"0.0", "-0.6"};
  if (attribute.type == "int") return {"77", "-77"};
  if (attribute.type == "ints") return {"[0]", "[77]", "[0, 0]", "[-77, 77]"};
  return {};
}

std::vector<Shape> shapes_to_try(const Example& example) {
  constexpr size_t most_shapes = 1500;
  std::set<int64_t> sizes;
  for (const Operand& operand : example.operands) sizes.insert(operand.shape.begin(), operand.shape.end());
  // Such as the biases of all gates.
  for (const int64_t size : std::set(sizes)) sizes.insert(2 * size);
  std::vector<Shape> shapes = {{}};
  for (size_t i = 0; i < shapes.size() && shapes.size() < most_shapes && shapes[i].size() < 4; ++i) {
    for (const int64_t size : sizes) shapes.push_back(Shape(shapes[i]).append({size}));
  }
  // A scalar and sizes of 1 hide mistakes of indexing, so they come last.
  std::stable_partition(shapes.begin(), shapes.end(), [](const Shape& shape) { return shape.product() > 1; });
  for (const Operand& operand : example.operands) {
    if (operand.shape.product() > 1) shapes.insert(shapes.begin(), operand.shape);
  }
  return shapes;
}

Example Extent::resized(Example example, int64_t new_size) const {
  for (const auto& [operand, axis, factor] : axes) {
    if (example.operands[operand].is_present) example.operands[operand].shape[axis] = factor * new_size;
  }
  for (const std::string& name : attributes) example.attributes[name] = text("= ", new_size);
  return example;
}

Example Extent::resized_with_indices(const Example& example, int64_t new_size) const {
  Example made = resized(example, new_size);
  const Operand& first = example.operands[axes[0].operand];
  const int64_t old_size = first.is_present ? first.shape[axes[0].axis] / axes[0].factor : size;
  for (Operand& operand : made.operands) {
    if (!operand.range || floats.contains(operand.dtype.value_or(DType::int64))) continue;
    Range& range = *operand.range;
    const double short_by = static_cast<double>(old_size) - range.high;
    if (range.low < 0 || range.high < 2 || (short_by != 0 && short_by != 1)) continue;
    range.high = std::max(static_cast<double>(new_size) - short_by, 0.0);
    range.low = std::min(range.low, range.high);
  }
  return made;
}

std::vector<Extent> find_extents(const Example& example, const std::function<bool(const Example&)>& fits) {
  const auto size_of_axis = [&](const Extent::Axis& at) { return example.operands[at.operand].shape[at.axis]; };
  std::map<int64_t, Axes> by_size;
  for (const Extent::Axis& axis : free_axes(example)) by_size[size_of_axis(axis)].push_back(axis);
  by_size.erase(0);

  std::vector<Extent> extents;
  const auto accept = [&](const Extent& extent) {
    const bool is_one = fits(extent.resized(example, 2 * extent.size));
    if (is_one) extents.push_back(extent);
    return is_one;
  };
  Axes bound;
  for (const auto& [size, axes] : by_size) {
    uint64_t taken = 0;
    const auto has = [](uint64_t set, size_t i) { return (set >> std::min<size_t>(i, 63) & 1) != 0; };
    for (const uint64_t set : subsets(axes.size())) {
      if ((set & taken) != 0) continue;
      Extent extent{size};
      for (size_t i = 0; i < axes.size(); ++i) {
        if (has(set, i)) extent.axes.push_back(axes[i]);
      }
      if (accept(extent)) taken |= set;
    }
    for (size_t i = 0; i < axes.size(); ++i) {
      if (!has(taken, i)) bound.push_back(axes[i]);
    }
  }

  // The others may be multiples of one size, as the weights of a recurrent layer's gates are.
  for (const auto& [size, unused] : by_size) {
    Extent extent{size};
    for (const Extent::Axis& at : bound) {
      if (size_of_axis(at) % size == 0) extent.axes.push_back({at.operand, at.axis, size_of_axis(at) / size});
    }
    if (size == 1 || extent.axes.empty()) continue;
    bool is_found = accept(extent);
    for (const auto& [name, rest] : example.attributes) {
      if (rest == text("= ", size)) extent.attributes.push_back(name);
    }
    is_found = is_found || (!extent.attributes.empty() && accept(extent));
    if (is_found) std::erase_if(bound, [&, divisor = size](const auto& at) { return size_of_axis(at) % divisor == 0; });
  }
  return extents;
}

}  // namespace tenon::checking
