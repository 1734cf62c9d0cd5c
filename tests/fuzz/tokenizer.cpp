// A tokenizer.json is read, and encodes and decodes a text that has some of everything.
#include "tenon/tokenizer.hpp"

#include <numeric>

#include "tests/fuzz/fuzz.hpp"

namespace tenon::fuzz {
namespace {

void tokenize(std::string_view json) {
  const Tokenizer tokenizer(put("tokenizer.json", json));
  attempt([&] { tokenizer.decode(tokenizer.encode("  The café's 1,024 ﬁles <s>\t世界 🙂[SEP]\n\n"), false); });
  Tokens first(std::min<int64_t>(tokenizer.size(), 300));
  std::iota(first.begin(), first.end(), 0);
  TextStream stream(tokenizer);
  for (const int64_t token : first) stream.push(token);
  stream.flush();
}

}  // namespace
}  // namespace tenon::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tenon::fuzz;
  attempt([&] { tokenize(as_chars(data, size)); });
  return 0;
}
