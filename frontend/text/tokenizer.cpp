#include "tenon/tokenizer.hpp"

#include <utility>

#include "frontend/text/added_tokens.hpp"
#include "frontend/text/unicode.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon {
namespace language {
namespace {

constexpr size_t max_tokenizer_bytes = size_t{256} << 20;

/// The special tokens around a text.
struct Frame {
  explicit Frame(const Setting& post_processor) {
    for (const Setting& step : steps_of(post_processor, "processors")) {
      const std::string& type = step["type"].as_string();
      if (type == "TemplateProcessing") {
        add_template(step);
      } else if (type == "BertProcessing" || type == "RobertaProcessing") {
        before.insert(before.begin(), id_in_pair(field(step, "cls")));
        after.push_back(id_in_pair(field(step, "sep")));
      } else if (type != "ByteLevel") {  // which only moves offsets
        refuse_type(step);
      }
    }
  }

  Tokens before;
  Tokens after;

 private:
  static int64_t id_in_pair(const Setting& pair) {
    if (pair.items.size() != 2) pair.refuse("expected a token and its id");
    return pair.items[1].as_integer();
  }

  void add_template(const Setting& step) {
    Tokens opening;
    int texts = 0;
    for (const Setting& piece : field(step, "single").as_list()) {
      if (piece["Sequence"] || piece["seq"]) {
        ++texts;
        continue;
      }
      // Version 1.0 names the token, and has its ids in a table.
      const Setting& named = piece["SpecialToken"];
      const Setting& token = named ? field(field(step, "special_tokens"), field(named, "id").as_string()) : piece;
      for (const Setting& id : field(token, "ids").as_list()) {
        (texts == 0 ? opening : after).push_back(id.as_integer());
      }
    }
    if (texts != 1) step.refuse(text("a template that holds the text ", texts, " times is not supported"));
    before.insert(before.begin(), opening.begin(), opening.end());
  }
};

}  // namespace
}  // namespace language

class Tokenizer::Pipeline {
 public:
  Pipeline(const Setting& file, FlatJson tokens, const FlatJson& merges)
      : vocabulary_(language::field(language::field(file, "model"), "vocab"), std::move(tokens)),
        normalize_(language::read_normalizer(file["normalizer"])),
        added_(file["added_tokens"], vocabulary_, normalize_),
        divide_(language::read_pre_tokenizer(file)),
        subwords_(language::read_subwords(file["model"], vocabulary_, merges)),
        detokenize_(language::read_detokenizer(file)) {
    language::Frame frame(file["post_processor"]);
    opening_ = std::move(frame.before);
    closing_ = std::move(frame.after);
  }

  int64_t size() const {
    return std::max(std::ssize(vocabulary_.tokens), added_.by_id.empty() ? 0 : added_.by_id.rbegin()->first + 1);
  }

  const Tokens& opening() const { return opening_; }
  const Tokens& closing() const { return closing_; }

  std::optional<int64_t> special_token(std::string_view spelling) const {
    for (const auto& [id, token] : added_.by_id) {
      if (token.is_special && token.content == spelling) return id;
    }
    return std::nullopt;
  }

  Tokens encode(std::string_view utf8, bool is_framed) const {
    const size_t valid = language::valid_length(utf8);
    require(valid == utf8.size(), "the text is not UTF-8: see byte ", valid);
    Tokens ids = is_framed ? opening_ : Tokens();
    added_.encode(utf8, false, ids, [&](std::string_view raw) {
      const std::string normalized = normalize_(raw);
      added_.encode(normalized, true, ids, [&](std::string_view plain) {
        std::vector<language::Word> words;
        divide_({std::string(plain), raw.data() == utf8.data() && plain.data() == normalized.data()}, words);
        for (const language::Word& word : words) subwords_(word.text, ids);
      });
    });
    if (is_framed) ids.insert(ids.end(), closing_.begin(), closing_.end());
    return ids;
  }

  std::string decode(std::span<const int64_t> ids, bool skips_special) const {
    language::Strings tokens;
    for (const int64_t id : ids) {
      require(id >= 0 && id < size(), "there is no token ", id, "; the ids are from 0 to ", size() - 1);
      if (const auto added = added_.by_id.find(id); added != added_.by_id.end()) {
        if (!skips_special || !added->second.is_special) tokens.push_back(added->second.spelling);
      } else if (id < std::ssize(vocabulary_.tokens) && !vocabulary_.tokens[id].empty()) {
        tokens.push_back(vocabulary_.tokens[id]);
      }
    }
    return join(detokenize_(std::move(tokens)), "");
  }

 private:
  language::Vocabulary vocabulary_;
  language::Normalizer normalize_;
  language::AddedTokens added_;
  language::PreTokenizer divide_;
  language::Subwords subwords_;
  language::Detokenizer detokenize_;
  Tokens opening_;
  Tokens closing_;
};

Tokenizer::Tokenizer(const std::filesystem::path& file) {
  const MappedFile json(file);
  const auto read = [&] {
    require(json.bytes.size() <= language::max_tokenizer_bytes, "it is larger than the limit of ",
            language::max_tokenizer_bytes >> 20, " MiB");
    FlatJson tokens{"model.vocab"};
    FlatJson merges{"model.merges"};
    const Setting tree = parse_json(json.bytes, {&tokens, &merges});
    require(tree.kind == Setting::Kind::map && tree["model"], "it has no 'model', and so is no tokenizer.json");
    const std::string version = language::string_or(tree["version"], "1.0");
    require(version == "1.0" || version == "2.0", "its version is '", version, "', but Tenon reads 1.0 and 2.0");
    return std::make_shared<const Pipeline>(tree, std::move(tokens), merges);
  };
  pipeline_ = within([&] { return file.string(); }, read);
}

Tokens Tokenizer::encode(std::string_view utf8, bool add_special_tokens) const {
  return pipeline_->encode(utf8, add_special_tokens);
}

std::string Tokenizer::decode(std::span<const int64_t> tokens, bool skip_special_tokens) const {
  return pipeline_->decode(tokens, skip_special_tokens);
}

int64_t Tokenizer::size() const { return pipeline_->size(); }

const Tokens& Tokenizer::opening() const { return pipeline_->opening(); }
const Tokens& Tokenizer::closing() const { return pipeline_->closing(); }

std::optional<int64_t> Tokenizer::special_token(std::string_view spelling) const {
  return pipeline_->special_token(spelling);
}

TextStream::TextStream(Tokenizer tokenizer, Tokens context)
    : tokenizer_(std::move(tokenizer)),
      window_(std::move(context)),
      shown_count_(window_.size()),
      shown_(tokenizer_.decode(window_)) {}

std::string TextStream::push(int64_t token) {
  window_.push_back(token);
  const std::string whole = tokenizer_.decode(window_);
  return whole == shown_ || whole.ends_with(language::replacement_character) ? "" : release(whole);
}

std::string TextStream::flush() { return release(tokenizer_.decode(window_)); }

std::string TextStream::release(const std::string& whole) {
  window_.erase(window_.begin(), window_.begin() + static_cast<ptrdiff_t>(shown_count_));
  shown_count_ = window_.size();
  const std::string earlier = std::exchange(shown_, tokenizer_.decode(window_));
  // A stray byte can spoil the characters before it, but those have been shown.
  return whole.starts_with(earlier) ? whole.substr(earlier.size()) : shown_;
}

}  // namespace tenon
