#include <atomic>

#include "frontend/tables/cells.hpp"
#include "frontend/tables/ragged.hpp"
#include "frontend/text/unicode.hpp"
#include "tenon/support/log.hpp"
#include "tenon/tokenizer.hpp"

namespace tenon::tables {
namespace {

class TokensEncoder : public RaggedEncoder<int64_t> {
 public:
  explicit TokensEncoder(const EncoderSetup& setup) : RaggedEncoder(setup), tokenizer_(recipe.tokenizer) {
    const int64_t special = std::ssize(tokenizer_.opening()) + std::ssize(tokenizer_.closing());
    require(recipe.max_length == 0 || recipe.max_length > special, recipe.where,
            ": max_length leaves no room beside the ", special, " special tokens");
    if (recipe.max_length > 0) room_ = recipe.max_length - special;
    // Some models find the padding by its id.
    for (const char* spelling : {"<|pad|>", "<pad>", "[PAD]"}) {
      if (const std::optional<int64_t> id = tokenizer_.special_token(spelling)) padding_ = *id;
    }
  }

  void see(const Row& row) override {
    require(!row.shard->is_folder(), recipe.where,
            ": tokens come from a .csv, .tsv or .jsonl file, and not from a folder");
    for (const size_t cell : cells_) row.read(cell, require_utf8);
    row.read(cells_[0], [](const std::string& cell) {
      require(!language::without_leading_space(cell).empty(), "the cell is empty; expected text");
    });
  }

  std::optional<int64_t> length(const Table& table, int64_t sample) const override {
    return std::ssize(read(table.row(sample + recipe.offset)).items);
  }

 private:
  /// The prompt is encoded by itself, as it will be when the model generates. A cut keeps the special tokens.
  Sequence read(const Row& row) const override {
    const auto encode = [&](const std::string& cell) { return tokenizer_.encode(cell, false); };
    Tokens body = cells_.size() > 1 ? row.read(cells_[1], encode) : Tokens();
    const int64_t prompt = std::min(std::ssize(body), room_);
    if (prompt == room_ && !has_warned_.exchange(true)) {
      log::warning(row.place(cells_[1]) + ": the prompt fills max_length, so none of the text is left; others may too");
    }
    const Tokens own = row.read(cells_[0], encode);
    body.insert(body.end(), own.begin(), own.end());
    body.resize(std::min(std::ssize(body), room_));

    Sequence sequence{tokenizer_.opening(), std::ssize(tokenizer_.opening()) + prompt};
    sequence.items.insert(sequence.items.end(), body.begin(), body.end());
    sequence.items.insert(sequence.items.end(), tokenizer_.closing().begin(), tokenizer_.closing().end());
    if (sequence.items.empty())
      fail(row.place(cells_[0]), ": the tokenizer makes no token of ", in_quotes(row.cells[cells_[0]]));
    return sequence;
  }

  Tokenizer tokenizer_;
  int64_t room_ = INT64_MAX;  ///< for the prompt and the text
  mutable std::atomic<bool> has_warned_ = false;
};

}  // namespace

std::unique_ptr<Encoder> tokens_encoder(const EncoderSetup& setup) { return std::make_unique<TokensEncoder>(setup); }

}  // namespace tenon::tables
