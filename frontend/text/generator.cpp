#include "tenon/generator.hpp"

#include <algorithm>
#include <future>

#include "frontend/text/decoder.hpp"
#include "frontend/text/sampling.hpp"

namespace tenon {
namespace {

/// A model's vocabulary may be rounded up, and may lack special tokens that were added later.
void check_fit(const Tokenizer& tokenizer, int64_t vocabulary) {
  const int64_t most_padding = std::max<int64_t>(1024, vocabulary / 100);
  bool fits = vocabulary <= tokenizer.size() + most_padding;
  for (int64_t id = vocabulary; fits && id < tokenizer.size(); ++id) fits = tokenizer.decode({&id, 1}).empty();
  require(fits, "the tokenizer's vocabulary of ", tokenizer.size(), " tokens does not fit the model, which has ",
          vocabulary);
}

}  // namespace

Sequence::Sequence(std::shared_ptr<const language::Decoder> decoder)
    : decoder_(std::move(decoder)), cache_(decoder_->new_cache()) {}

Tensor Sequence::feed(std::span<const int64_t> tokens) {
  decoder_->check(tokens, size());
  Tensor logits;
  while (!tokens.empty()) {
    const int64_t past = size();
    const auto part = tokens.first(std::min(std::ssize(tokens), decoder_->most_at_once(past)));
    tokens_.insert(tokens_.end(), part.begin(), part.end());
    try {
      logits = decoder_->run(cache_, tokens_, past);
    } catch (...) {
      tokens_.resize(past);
      throw;
    }
    tokens = tokens.subspan(part.size());
  }
  return logits;
}

Generation::Generation(Sequence sequence, const Tokenizer& tokenizer, Tokens prompt, Tokens stops,
                       const GenerationOptions& options)
    : sequence_(std::move(sequence)),
      stream_(tokenizer, prompt),
      choices_(tokenizer.size()),
      stops_(std::move(stops)),
      options_(options),
      random_(options.seed.value_or(0)),
      all_(std::move(prompt)) {}

std::optional<std::string> Generation::next() {
  if (has_ended_) return std::nullopt;
  if (std::ssize(made_) < options_.max_tokens) {
    const Tensor logits = sequence_.feed(std::span(all_).subspan(sequence_.size()));
    const std::span<const float> choices(logits.data<float>(), std::min(logits.count(), choices_));
    const int64_t token = language::choose_token(choices, options_, random_);
    if (std::ranges::count(stops_, token) == 0) {
      all_.push_back(token);
      made_.push_back(token);
      return stream_.push(token);
    }
  }
  has_ended_ = true;
  return stream_.flush();
}

Generator::Generator(const std::filesystem::path& folder, const SessionOptions& options,
                     const std::filesystem::path& model, const std::filesystem::path& adapter)
    : seed_(options.seed) {
  const language::Folder files(folder, model);
  auto reading = std::async([&] { return std::make_shared<const Tokenizer>(files.tokenizer); });
  decoder_ = std::make_shared<const language::Decoder>(files, options, adapter);
  tokenizer_ = reading.get();
  check_fit(*tokenizer_, decoder_->vocabulary());
  start_ = files.start_tokens;
  stops_ = files.stop_tokens;
}

Generation Generator::generate(std::string_view prompt, const GenerationOptions& options) const {
  return generate(tokenizer_->encode(prompt), options);
}

Generation Generator::generate(Tokens prompt, GenerationOptions options) const {
  language::check_sampling(options);
  if (prompt.empty()) prompt = start_;
  require(!prompt.empty(), "the prompt is empty, and the folder's files name no bos_token_id to start from");
  decoder_->check(prompt, 0);
  // The last token that is made is never read.
  if (const auto length = context_length())
    options.max_tokens = std::min(options.max_tokens, *length - std::ssize(prompt) + 1);
  options.seed = options.seed.value_or(seed_);
  return {sequence(), *tokenizer_, std::move(prompt), stops_, options};
}

std::optional<int64_t> Generator::context_length() const { return decoder_->context_length(); }

}  // namespace tenon
