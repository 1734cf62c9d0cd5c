#pragma once

#include <optional>

#include "frontend/text/folder.hpp"
#include "tenon/session.hpp"

namespace tenon::language {

/// A session of a decoder, and the conventions by which exporters name its inputs and outputs.
class Decoder {
 public:
  Decoder(const Folder& folder, const SessionOptions& options, const std::filesystem::path& adapter);

  /// Nothing for a model that takes none.
  std::optional<StatefulSession> new_cache() const;
  /// How many tokens one run may add to so many.
  int64_t most_at_once(int64_t past) const;
  /// The logits after the last of `tokens`, of which the cache has seen the first `past`.
  Tensor run(std::optional<StatefulSession>& cache, std::span<const int64_t> tokens, int64_t past) const;

  /// Refuses an id that the model lacks, and tokens that do not fit after `past` others.
  void check(std::span<const int64_t> tokens, int64_t past) const;

  int64_t vocabulary() const { return vocabulary_; }
  std::optional<int64_t> context_length() const { return context_length_; }

 private:
  InferenceSession session_;
  std::optional<int64_t> context_length_;
  std::vector<ValueInfo> fed_;  // the inputs but for the cache
  int64_t vocabulary_ = 0;
  bool has_cache_ = false;
  bool is_merged_ = false;  // of one graph for the prompt and one for later tokens
  bool takes_one_token_ = false;
};

}  // namespace tenon::language
