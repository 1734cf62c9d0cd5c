#include "tenon/support/text.hpp"

#include <algorithm>
#include <cctype>
#include <numeric>

namespace tenon {
namespace {

/// Levenshtein's distance.
size_t distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t substituted = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({substituted, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string lowercase(std::string_view name) {
  std::string lower(name);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

std::string suggest(std::string_view name, const std::vector<std::string>& known) {
  constexpr size_t most_listed = 16;
  constexpr size_t longest_compared = 256;
  if (known.empty()) return "";
  const std::string wanted = lowercase(name.substr(0, longest_compared));
  const std::string* nearest = nullptr;
  size_t least = wanted.size() / 3 + 2;
  for (const std::string& candidate : known) {
    const size_t edits = distance(wanted, lowercase(candidate).substr(0, longest_compared));
    if (edits < least) {
      least = edits;
      nearest = &candidate;
    }
  }
  if (nearest != nullptr) return text("; did you mean '", *nearest, "'?");
  const std::vector listed(known.begin(), known.begin() + std::min(known.size(), most_listed));
  return text("; expected one of: ", join(listed), listed.size() < known.size() ? ", ..." : "");
}

}  // namespace tenon
