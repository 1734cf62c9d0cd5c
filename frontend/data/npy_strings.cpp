// NumPy's strings of a fixed width: bytes, or UTF-32, padded with zeros.
#include <boost/locale/encoding_utf.hpp>

#include "frontend/data/formats.hpp"

namespace tenon {
namespace {

template <class To, class From>
std::basic_string<To> recoded(std::basic_string_view<From> chars) {
  namespace conv = boost::locale::conv;
  try {
    return conv::utf_to_utf<To>(chars.data(), chars.data() + chars.size(), conv::stop);
  } catch (const conv::conversion_error&) {
    fail("a string is not valid Unicode");
  }
}

template <class Char>
std::basic_string_view<Char> without_padding(const Tensor& units, int64_t index, int64_t width) {
  const std::basic_string_view<Char> padded(reinterpret_cast<const Char*>(units.raw()) + index * width, width);
  return padded.substr(0, padded.find_last_not_of(Char{0}) + 1);
}

}  // namespace

Tensor from_fixed_width(const Tensor& units) {
  const int64_t width = units.shape()[-1];
  const Shape shape = units.shape().slice(0, units.rank() - 1);
  std::vector<std::string> items(shape.product());
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    items[i] = units.dtype() == DType::uint8 ? std::string(without_padding<char>(units, i, width))
                                             : recoded<char>(without_padding<char32_t>(units, i, width));
  }
  return {shape, items};
}

Tensor to_fixed_width(const Tensor& strings) {
  std::vector<std::u32string> items;
  int64_t width = 1;
  for (const std::string_view item : strings.strings()) {
    width = std::max(width, std::ssize(items.emplace_back(recoded<char32_t>(item))));
  }
  Tensor units = Tensor::filled(DType::uint32, Shape(strings.shape()).append({width}), 0);
  for (int64_t i = 0; i < std::ssize(items); ++i) std::ranges::copy(items[i], units.data<uint32_t>() + i * width);
  return units;
}

}  // namespace tenon
