// Generating text with a language model's ONNX decoder. docs/text.md is the manual.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <random>

#include "tenon/session.hpp"
#include "tenon/tokenizer.hpp"

namespace tenon {
namespace language {
class Decoder;
}

/// Tokens that a decoder has read, with their cache. It keeps the weights alive. One thread uses it at a time.
class Sequence {
 public:
  /// Appends tokens, and gives the logits after the last, as float32 [vocabulary]. Many tokens are read in parts, and
  /// if the run is interrupted, size() tells how far it came.
  Tensor feed(std::span<const int64_t> tokens);
  int64_t size() const { return std::ssize(tokens_); }

 private:
  friend class Generator;
  explicit Sequence(std::shared_ptr<const language::Decoder> decoder);

  std::shared_ptr<const language::Decoder> decoder_;
  std::optional<StatefulSession> cache_;
  Tokens tokens_;
};

struct GenerationOptions {
  int64_t max_tokens = 256;
  /// 0 takes the likeliest token. That is the default, unless top_k or top_p is set; then it is 1.
  std::optional<double> temperature;
  int64_t top_k = 0;             ///< draws from so many of the likeliest tokens; 0 for all
  double top_p = 1;              ///< and of those, from the fewest whose probabilities reach this
  std::optional<uint64_t> seed;  ///< by default the session's
};

/// The continuation of one prompt. One thread uses it at a time.
class Generation {
 public:
  /// Makes one token, and gives the text that it completes, which may be empty. There is nothing after a stop token,
  /// max_tokens, or the end of the model's context.
  std::optional<std::string> next();
  /// Those made so far, without a stop token.
  const Tokens& tokens() const { return made_; }

 private:
  friend class Generator;
  Generation(Sequence sequence, const Tokenizer& tokenizer, Tokens prompt, Tokens stops,
             const GenerationOptions& options);

  Sequence sequence_;
  TextStream stream_;
  int64_t choices_;  // the logits beyond them are padding
  Tokens stops_;
  GenerationOptions options_;
  std::mt19937_64 random_;
  Tokens all_;  // the prompt, and those made
  Tokens made_;
  bool has_ended_ = false;
};

/// Copies share the weights. Any number of threads may use one at once.
class Generator {
 public:
  /// `folder` has a tokenizer.json, and a decoder in itself or in onnx/. `model` picks one of several, and `adapter` is
  /// a folder in PEFT's layout.
  explicit Generator(const std::filesystem::path& folder, const SessionOptions& options = {},
                     const std::filesystem::path& model = {}, const std::filesystem::path& adapter = {});

  Generation generate(std::string_view prompt, const GenerationOptions& options = {}) const;
  Generation generate(Tokens prompt, GenerationOptions options = {}) const;
  Sequence sequence() const { return Sequence(decoder_); }

  const Tokenizer& tokenizer() const { return *tokenizer_; }
  /// The most tokens that a sequence may have, if the folder's files tell.
  std::optional<int64_t> context_length() const;

 private:
  std::shared_ptr<const language::Decoder> decoder_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  Tokens start_;  // stands for an empty prompt
  Tokens stops_;
  uint64_t seed_;
};

}  // namespace tenon
