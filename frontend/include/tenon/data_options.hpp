// The keys under `data:`. docs/data.md has their meanings.
#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "tenon/setting.hpp"

namespace tenon {

/// A file of named arrays, or a table, or with a `name` the file of that one array.
struct ArraySource {
  std::string name;
  std::filesystem::path file;
};

/// An entry of `data.arrays`: how an array comes from a table's columns.
struct ArrayRecipe {
  enum class Type { numbers, classes, tokens, image, audio };

  /// The array that is nonzero at the tokens which follow the prompt.
  std::string scored() const { return name + "_scored"; }

  std::string name;
  std::string where;  ///< for errors
  Type type = Type::numbers;
  std::vector<std::string> columns;
  int64_t offset = 0;  ///< sample i starts at row i + offset

  // numbers
  int64_t window = 0;  ///< 0: one row, and no axis for it
  bool standardize = false;

  // classes
  std::vector<std::string> names;

  // tokens and audio
  int64_t max_length = 0;  ///< 0: none
  std::string mask;
  std::string lengths;
  std::filesystem::path tokenizer;
  std::string prompt_column;
  int64_t rate = 0;

  // image
  int64_t height = 0;
  int64_t width = 0;
  std::array<double, 3> mean = {0, 0, 0};
  std::array<double, 3> deviation = {1, 1, 1};
  bool flip = false;
  double crop = 1;  ///< the least share of the area that a random crop keeps
};

struct DataOptions {
  std::vector<ArraySource> train;
  std::vector<ArraySource> validation;
  int64_t batch_size = 0;  ///< 0: every step gets the arrays whole
  bool shuffle = true;
  bool drop_last = false;
  Setting batch_axis;           ///< {input: axis}
  double validation_share = 0;  ///< of the training data, in place of `validation`
  std::vector<ArrayRecipe> arrays;
  char delimiter = 0;  ///< 0: the one under which a row has the named columns
  char decimal = '.';
  bool bucket = false;
  std::string learned;  ///< no key: the text of a learned.json, in place of that in the output folder
};

}  // namespace tenon
