// Text as a model's tokens, and back. docs/text.md lists what a tokenizer's file may hold.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tenon {

using Tokens = std::vector<int64_t>;

/// Reads the `tokenizer.json` of the `tokenizers` library. Copies share it, and any number of threads may use it.
class Tokenizer {
 public:
  explicit Tokenizer(const std::filesystem::path& file);

  /// `utf8` is neither padded nor truncated. `add_special_tokens` puts those of the file's template around it.
  Tokens encode(std::string_view utf8, bool add_special_tokens = true) const;
  /// Bytes that form no character become U+FFFD.
  std::string decode(std::span<const int64_t> tokens, bool skip_special_tokens = true) const;

  /// One more than the largest id.
  int64_t size() const;
  /// The special tokens that the template puts before a text, and after it.
  const Tokens& opening() const;
  const Tokens& closing() const;
  /// The id of the special token that is spelt so.
  std::optional<int64_t> special_token(std::string_view spelling) const;

 private:
  class Pipeline;
  std::shared_ptr<const Pipeline> pipeline_;
};

/// Decodes tokens as they come, and holds back a character until it is whole.
class TextStream {
 public:
  /// The text continues that of `context`, which decides such things as a leading space.
  explicit TextStream(Tokenizer tokenizer, Tokens context = {});

  /// The text that this token completes, which may be empty.
  std::string push(int64_t token);
  /// What is still held back.
  std::string flush();

 private:
  std::string release(const std::string& whole);

  Tokenizer tokenizer_;
  Tokens window_;       // the tokens of the last piece, and then those that are held back
  size_t shown_count_;  // how many are not held back
  std::string shown_;   // the text of those
};

}  // namespace tenon
