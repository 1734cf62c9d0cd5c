// What the training rows teach about the arrays, by which later rows are treated alike.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace tenon::tables {

struct Lesson {
  std::vector<std::string> names;    ///< of the classes, by their numbers
  std::vector<std::string> columns;  ///< that are standardized
  std::vector<double> mean;
  std::vector<double> deviation;
};

/// By the array's name.
using Learned = std::map<std::string, Lesson>;

std::string to_json(const Learned& learned);
Learned parse_learned(std::string_view json);
/// Whether a file that starts so holds the result of to_json().
bool is_learned(std::string_view start);

}  // namespace tenon::tables
