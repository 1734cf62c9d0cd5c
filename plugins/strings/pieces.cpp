#include "plugins/strings/pieces.hpp"

#include <utf8proc.h>

namespace tenon {

Character::Character(std::string_view chars) {
  const auto read = utf8proc_iterate(reinterpret_cast<const uint8_t*>(chars.data()), std::ssize(chars), &code);
  require(read > 0, "a string is not valid UTF-8, at a byte ", static_cast<uint8_t>(chars[0]));
  length = static_cast<size_t>(read);
}

void infer_pieces(Infer& c) { c.set(0, c.input(0).dims().append({Dim()})); }

void set_pieces(const Call& call, const std::vector<Pieces>& rows, std::string_view padding) {
  size_t width = 0;
  for (const Pieces& row : rows) width = std::max(width, row.size());
  const Handle padded = Handle::allocate(DType::string, call.input(0).shape().append({static_cast<int64_t>(width)}));
  const TenonString pad{padding.data(), padding.size()};
  std::vector<std::vector<TenonString>> records(rows.size());
  auto* element = padded.raw<const TenonString*>();
  for (size_t i = 0; i < rows.size(); ++i) {
    for (const std::string_view piece : rows[i]) records[i].push_back({piece.data(), piece.size()});
    for (size_t k = 0; k < width; ++k) *element++ = k < records[i].size() ? &records[i][k] : &pad;
  }
  call.set_output(0, padded);
}

}  // namespace tenon
