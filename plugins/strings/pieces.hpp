// What the ops that cut strings up share.
#pragma once

#include <string_view>
#include <vector>

#include "tenon/pack.hpp"

namespace tenon {

using Pieces = std::vector<std::string_view>;

/// The character at the start of `chars`, which is not empty. Anything but UTF-8 is an error.
struct Character {
  explicit Character(std::string_view chars);

  int32_t code = 0;
  size_t length = 0;  ///< in bytes
};

/// Output 0 has the shape of input 0, and an axis more whose size only the run knows.
void infer_pieces(Infer& c);

/// Makes output 0 from the pieces of each element of input 0, padded to the same number.
void set_pieces(const Call& call, const std::vector<Pieces>& rows, std::string_view padding);

}  // namespace tenon
