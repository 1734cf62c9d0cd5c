#include "plugins/tensor/text.hpp"

#include <charconv>
#include <cmath>

namespace tenon {
namespace {

template <class T>
std::string printed(T number) {
  if constexpr (std::is_integral_v<T>) {
    return std::to_string(number);
  } else {
    if (!std::isfinite(number)) return std::isnan(number) ? "NaN" : number > 0 ? "INF" : "-INF";
    char digits[400];  // the least float64 has 324 decimals
    return {digits, std::to_chars(digits, std::end(digits), number, std::chars_format::fixed).ptr};
  }
}

template <class T>
T parsed(const std::string_view whole) {
  constexpr std::string_view spaces = " \t\r\n";
  std::string_view chars = whole.substr(0, whole.find_last_not_of(spaces) + 1);
  chars.remove_prefix(std::min(chars.find_first_not_of(spaces), chars.size()));
  if (chars.starts_with('+') && !chars.starts_with("+-")) chars.remove_prefix(1);
  const auto reads_all = [&](auto& number) {
    const auto [end, failure] = std::from_chars(chars.data(), chars.data() + chars.size(), number);
    return failure == std::errc() && end == chars.data() + chars.size();
  };
  T exact = 0;
  if (reads_all(exact)) return exact;
  double wide = 0;
  require(reads_all(wide), "the string '", whole, "' is not a number that float64 holds");
  store_as(dtype_of<T>, &wide, 1, &exact);
  return exact;
}

}  // namespace

void print_numbers(Call& call) {
  Strings items(call.input(0).count());
  dispatch<float, double, int64_t, uint64_t>(call.input(0).dtype(), [&]<class T>(T) {
    std::transform(call.in<T>(0), call.in<T>(0) + items.size(), items.begin(), printed<T>);
  });
  call.set_output(0, Handle::strings(call.input(0).shape(), items));
}

void parse_numbers(Call& call) {
  dispatch<float, double, int64_t, uint64_t>(call.output(0).dtype(), [&]<class T>(T) {
    for (int64_t i = 0; i < call.input(0).count(); ++i) call.out<T>(0)[i] = parsed<T>(call.input(0).string(i));
  });
}

}  // namespace tenon
