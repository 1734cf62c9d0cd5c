#include "frontend/text/decoder.hpp"

#include <algorithm>
#include <numeric>

#include "frontend/text/last_logits.hpp"
#include "tenon/inspect.hpp"
#include "tenon/outline.hpp"
#include "tenon/support/text.hpp"
#include "tenon/tuning.hpp"

namespace tenon::language {
namespace {

/// A prompt is read in parts of this many tokens. Their values then stay in the processor's caches, and most of the
/// scores that causality hides are never computed.
constexpr int64_t prompt_part = 128;

bool is_cache(const ValueInfo& input) { return input.name.starts_with("past_key_values."); }

void check_inputs(const std::vector<ValueInfo>& inputs) {
  const std::vector<std::string> known = {"input_ids",        "attention_mask",     "position_ids",
                                          "use_cache_branch", "num_logits_to_keep", "past_key_values.*"};
  for (const ValueInfo& input : inputs) {
    require(is_cache(input) || std::ranges::count(known, input.name) > 0,
            "it is no decoder of text: it has the input '", input.name, "', but only these can be fed: ", join(known));
  }
  require(std::ranges::count(inputs, "input_ids", &ValueInfo::name) > 0,
          "it is no decoder of text: it has no input 'input_ids'");
}

/// The entry of that key, which is `otherwise` if the map had none.
Setting& entry_of(Setting& map, const std::string& key, Setting otherwise) {
  if (!map) map.kind = Setting::Kind::map;
  const auto found = std::ranges::find(map.items, key, &Setting::key);
  otherwise.key = key;
  return found != map.items.end() ? *found : map.items.emplace_back(std::move(otherwise));
}

InferenceSession open_decoder(const std::filesystem::path& file, SessionOptions options,
                              const std::filesystem::path& adapter) {
  const Model model = load_model(file, options);
  within([&] { return file.string(); }, [&] { check_inputs(inputs_of(model)); });
  if (std::ranges::count(nodes_of(model), "GroupQueryAttention", &NodeOutline::op) > 0) {
    entry_of(entry_of(options.pack_options, "microsoft", {}), "full_caches", true);
  }
  return InferenceSession(with_last_logits(with_adapter(model, adapter, options)), options);
}

/// For tokens from `first` on.
Tensor feed_of(const ValueInfo& input, std::span<const int64_t> tokens, int64_t first) {
  const DType dtype = input.type.dtype();
  const Shape single = Shape::filled(std::max(input.type.rank(), 0), 1);
  if (input.name == "use_cache_branch") return Tensor::filled(dtype, single, first > 0 ? 1 : 0);
  if (input.name == "num_logits_to_keep") return Tensor::filled(dtype, single, 1);
  if (input.name == "attention_mask") return Tensor::filled(dtype, {1, std::ssize(tokens)}, 1);
  Tokens row(tokens.begin() + first, tokens.end());
  if (input.name == "position_ids") std::iota(row.begin(), row.end(), first);
  return Tensor(Shape{1, std::ssize(row)}, row).converted(dtype);
}

}  // namespace

Decoder::Decoder(const Folder& folder, const SessionOptions& options, const std::filesystem::path& adapter)
    : session_(open_decoder(folder.decoder, options, adapter)), context_length_(folder.context_length) {
  const auto logits = std::ranges::find(session_.outputs(), "logits", &ValueInfo::name);
  require(logits != session_.outputs().end(), folder.decoder.string(),
          ": it is no decoder of text: it has no output 'logits'");
  for (const ValueInfo& input : session_.inputs()) {
    if (!is_cache(input)) fed_.push_back(input);
    if (input.name == "use_cache_branch") is_merged_ = true;
    if (input.name == "input_ids") takes_one_token_ = input.type.rank() == 2 && input.type.shape()[1] == 1;
  }
  has_cache_ = fed_.size() < session_.inputs().size();

  std::optional<StatefulSession> cache = new_cache();
  const bool tells_width = logits->type.rank() > 0 && logits->type.dims()[-1].known();
  vocabulary_ = tells_width ? logits->type.shape()[-1] : run(cache, Tokens{0}, 0).count();
}

std::optional<StatefulSession> Decoder::new_cache() const {
  if (!has_cache_) return std::nullopt;
  return session_.with_state(Setting::map({{"past_key_values.*", "present.*"}}));
}

int64_t Decoder::most_at_once(int64_t past) const {
  // A merged model's graph for later tokens may have been traced without a causal mask.
  if (!has_cache_ || (is_merged_ && past == 0)) return INT64_MAX;
  return is_merged_ || takes_one_token_ ? 1 : prompt_part;
}

Tensor Decoder::run(std::optional<StatefulSession>& cache, std::span<const int64_t> tokens, int64_t past) const {
  Tensors feeds;
  for (const ValueInfo& input : fed_) feeds[input.name] = feed_of(input, tokens, cache ? past : 0);
  const Tensor logits = (cache ? cache->run(feeds) : session_.run(feeds)).at("logits");
  require(logits.rank() >= 2 && logits.count() > 0, "the logits are ", logits,
          ", but [batch, tokens, vocabulary] is expected");
  const int64_t width = logits.shape()[-1];
  const Tensor last = logits.view(logits.dtype(), {width}, logits.bytes() - width * size_of(logits.dtype()));
  return (logits.count() == width ? last : last.clone()).converted(DType::float32);
}

void Decoder::check(std::span<const int64_t> tokens, int64_t past) const {
  require(!tokens.empty(), "there are no tokens to read");
  for (const int64_t token : tokens) {
    require(token >= 0 && token < vocabulary_, "the model has no token ", token, "; its ids are from 0 to ",
            vocabulary_ - 1);
  }
  const int64_t total = past + std::ssize(tokens);
  if (context_length_ && total > *context_length_) {
    fail("there are ", total, " tokens, but the model's context holds ", *context_length_);
  }
}

}  // namespace tenon::language
