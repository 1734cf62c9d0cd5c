#pragma once

#include <filesystem>
#include <optional>

#include "tenon/tokenizer.hpp"

namespace tenon::language {

/// What the files of a language model's folder say.
struct Folder {
  /// `chosen` names the decoder, or is empty.
  Folder(const std::filesystem::path& folder, const std::filesystem::path& chosen);

  std::filesystem::path decoder;
  std::filesystem::path tokenizer;
  std::optional<int64_t> context_length;
  Tokens start_tokens;
  Tokens stop_tokens;
};

}  // namespace tenon::language
