#include <algorithm>
#include <unordered_map>

#include "frontend/tables/cells.hpp"
#include "frontend/tables/encoder.hpp"
#include "tenon/support/log.hpp"

namespace tenon::tables {
namespace {

constexpr size_t max_classes = size_t{1} << 20;
constexpr size_t max_class_name_bytes = 1024;
constexpr size_t most_classes_listed = 20;

/// By their characters' code points, or by value if all are numbers, so that 10 follows 9.
Strings in_sorted_order(Strings names) {
  std::ranges::sort(names);
  const auto is_number = [](const std::string& name) { return parse_number(name).has_value(); };
  if (std::ranges::all_of(names, is_number)) std::ranges::stable_sort(names, {}, parse_number);
  return names;
}

/// Such as "Spam" and "spam", or "1" and "1.0".
void warn_of_twins(const Strings& names, const std::string& where) {
  std::unordered_map<std::string, const std::string*> seen;
  for (const std::string& name : names) {
    const std::optional<double> number = parse_number(name);
    const auto [twin, is_new] = seen.emplace(number ? std::to_string(*number) : column_key(name), &name);
    if (!is_new)
      return log::warning(text(where, ": ", in_quotes(*twin->second), " and ", in_quotes(name), " are two classes"));
  }
}

class ClassesEncoder : public Encoder {
 public:
  explicit ClassesEncoder(const EncoderSetup& setup) : Encoder(setup), has_column_axis_(setup.input.rank() == 2) {
    for (const std::string& name : recipe.names) names_.push_back(name_in(name));
    if (setup.lesson) {
      require(names_.empty() || names_ == setup.lesson->names, recipe.where,
              ": `names` differs from the classes with which the run began, ", setup.lesson->names);
      names_ = setup.lesson->names;
    }
    are_given_ = !names_.empty();
    for (const std::string& name : names_) {
      require(numbers_.emplace(name, numbers_.size()).second, recipe.where, ": the class ", in_quotes(name),
              " is named twice");
    }
  }

  void see(const Row& row) override {
    classes_.push_back(row.read(cells_[0], [&](const std::string& cell) { return number_of(name_in(cell)); }));
  }

  std::optional<Lesson> learn(const Table& /*table*/, std::span<const int64_t> /*training_rows*/) override {
    if (are_given_) return Lesson{names_};
    const Strings sorted = in_sorted_order(names_);
    std::vector<int32_t> renumbered(sorted.size());
    for (int32_t i = 0; i < std::ssize(sorted); ++i) renumbered[numbers_.at(sorted[i])] = i;
    for (int32_t& number : classes_) number = renumbered[number];
    warn_of_twins(sorted, recipe.where);
    return Lesson{sorted};
  }

  std::map<std::string, int> ranks() const override { return {{recipe.name, has_column_axis_ ? 2 : 1}}; }

  bool is_slow(const Table& /*table*/) const override { return false; }

  void encode(const Table& /*table*/, const BatchPart& part, Tensors& arrays) const override {
    std::vector<int64_t> numbers;
    for (const int64_t sample : part.samples()) numbers.push_back(classes_[sample + recipe.offset]);
    arrays[recipe.name] = Tensor(has_column_axis_ ? Shape{part.count, 1} : Shape{part.count}, numbers);
  }

 private:
  /// Unless they are given, classes are numbered as they appear, until learn() sorts them.
  int32_t number_of(const std::string& name) {
    if (const auto known = numbers_.find(name); known != numbers_.end()) return known->second;
    require(!name.empty(), "the cell is empty; expected a class");
    require(name.size() <= max_class_name_bytes, "a class's name may have at most ", max_class_name_bytes, " bytes");
    if (are_given_) {
      fail("the class ", in_quotes(name), " is unknown",
           names_.size() <= most_classes_listed ? suggest(name, names_) : "");
    }
    require(names_.size() < max_classes, "there are more classes than the limit of ", max_classes);
    names_.push_back(name);
    return numbers_[name] = static_cast<int32_t>(names_.size() - 1);
  }

  bool has_column_axis_;
  bool are_given_;
  Strings names_;
  std::unordered_map<std::string, int32_t> numbers_;
  std::vector<int32_t> classes_;  ///< of each row
};

}  // namespace

std::unique_ptr<Encoder> classes_encoder(const EncoderSetup& setup) { return std::make_unique<ClassesEncoder>(setup); }

}  // namespace tenon::tables
