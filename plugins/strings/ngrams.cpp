// TfIdfVectorizer, which counts the n-grams that a pool lists.
#include <boost/container_hash/hash.hpp>
#include <unordered_map>

#include "tenon/pack.hpp"

namespace tenon {
namespace {

/// The pool as a trie over tokens. A token is an integer, or the number of a string that the pool has.
class Ngrams {
 public:
  explicit Ngrams(const AttributeReader& node)
      : shortest_(node.attribute<int64_t>("min_gram_length")),
        longest_(node.attribute<int64_t>("max_gram_length")),
        most_skipped_(node.attribute<int64_t>("max_skip_count")),
        words_(node.attribute_or("pool_strings", Strings())) {
    require(shortest_ > 0 && longest_ >= shortest_ && most_skipped_ >= 0, "the lengths are from ", shortest_, " to ",
            longest_, ", and max_skip_count is ", most_skipped_);
    Ints pool = node.attribute_or("pool_int64s", Ints());
    for (const std::string& word : words_) pool.push_back(numbers_.emplace(word, numbers_.size()).first->second);
    const auto columns = node.attribute<Ints>("ngram_indexes");
    auto starts = node.attribute<Ints>("ngram_counts");
    starts.push_back(std::ssize(pool));
    size_t count = 0;
    for (int64_t length = 1; length < std::ssize(starts); ++length) {
      const int64_t begin = starts[length - 1];
      const int64_t end = starts[length];
      require(begin >= 0 && begin <= end && end <= std::ssize(pool) && (end - begin) % length == 0,
              "ngram_counts does not divide the pool of ", pool.size(), " into whole n-grams");
      for (int64_t at = begin; at < end; at += length) {
        require(count < columns.size(), "ngram_indexes has fewer entries than the pool has n-grams");
        add(&pool[at], length, columns[count++]);
      }
    }
  }

  Ints tokens(TensorView x) const {
    if (x.dtype() != DType::string) return x.ints();
    Ints found(x.count());
    for (int64_t i = 0; i < x.count(); ++i) {
      const auto number = numbers_.find(x.string(i));
      found[i] = number != numbers_.end() ? number->second : -1;
    }
    return found;
  }

  void count(const int64_t* tokens, int64_t length, float* counts) const {
    const int64_t widest = longest_ > 1 ? std::min(most_skipped_, length) + 1 : 1;
    for (int64_t step = 1; step <= widest; ++step) {
      const int64_t shortest = step > 1 ? std::max<int64_t>(shortest_, 2) : shortest_;  // one token skips nothing
      for (int64_t start = 0; start < length; ++start) {
        int64_t node = 0;
        for (int64_t at = start, taken = 1; at < length && taken <= longest_; at += step, ++taken) {
          const auto edge = edges_.find({node, tokens[at]});
          if (edge == edges_.end()) break;
          node = edge->second;
          if (taken >= shortest && columns_[node] >= 0) ++counts[columns_[node]];
        }
      }
    }
  }

 private:
  using Edge = std::pair<int64_t, int64_t>;  // a node and a token

  void add(const int64_t* tokens, int64_t length, int64_t column) {
    int64_t node = 0;
    for (int64_t i = 0; i < length; ++i) {
      const auto [edge, is_new] = edges_.emplace(Edge{node, tokens[i]}, columns_.size());
      if (is_new) columns_.push_back(-1);
      node = edge->second;
    }
    require(columns_[node] < 0, "the pool has an n-gram twice, for the columns ", columns_[node], " and ", column);
    columns_[node] = column;
  }

  int64_t shortest_;
  int64_t longest_;
  int64_t most_skipped_;
  Strings words_;
  std::unordered_map<std::string_view, int64_t> numbers_;  // points into words_
  std::unordered_map<Edge, int64_t, boost::hash<Edge>> edges_;
  Ints columns_ = {-1};  // by node; -1 where no n-gram ends
};

void infer_vectorizer(Infer& c) {
  const char* pool = c.input(0).dtype() == DType::string ? "pool_strings" : "pool_int64s";
  require(c.has_attribute(pool) && c.has_attribute("pool_strings") != c.has_attribute("pool_int64s"), "X is ",
          c.input(0).dtype(), ", so ", pool, " must be the only pool");
  const auto columns = c.attribute<Ints>("ngram_indexes");
  require(!columns.empty() && std::ranges::min(columns) >= 0, "ngram_indexes is empty, or has a negative entry");
  Dims dims = c.input(0).dims();
  require(dims.size() == 1 || dims.size() == 2, "X has the shape ", dims, ", but rank 1 or 2 is expected");
  dims[-1] = Dim(std::ranges::max(columns)) + 1;
  c.set(0, dims);
}

/// The attribute lists them in the pool's order. Empty if they do not count.
Floats column_weights(const AttributeReader& node, int64_t width) {
  const auto mode = node.attribute<std::string_view>("mode");
  require(mode == "TF" || mode == "IDF" || mode == "TFIDF", "mode is '", mode, "', but TF, IDF or TFIDF is expected");
  if (mode == "TF") return {};
  const auto columns = node.attribute<Ints>("ngram_indexes");
  const Floats listed = node.attribute_or("weights", Floats(columns.size(), 1));
  require(listed.size() == columns.size(), "there are ", listed.size(), " weights for ", columns.size(), " n-grams");
  Floats weights(width);
  for (size_t i = 0; i < columns.size(); ++i) weights[columns[i]] = listed[i];
  return weights;
}

Run prepare_vectorizer(Prepare& p) {
  constexpr int64_t thread_tokens = 1024;  // fewer are done faster than another thread starts
  const int64_t length = p.input(0).size(-1);
  const int64_t width = p.output(0).size(-1);
  const Ngrams& ngrams = p.shared("ngrams", [&] { return Ngrams(p); });
  const Floats& weights = p.shared("weights", [&] { return column_weights(p, width); });
  const bool counts_once = p.attribute<std::string_view>("mode") == "IDF";
  return [=, &ngrams, &weights](Call& call) {
    const Ints tokens = ngrams.tokens(call.input(0));
    parallel_for(call.output(0).count() / width, ceil_div(thread_tokens, length + 1), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        float* y = call.out<float>(0) + row * width;
        std::fill_n(y, width, 0.0F);
        ngrams.count(tokens.data() + row * length, length, y);
        for (int64_t i = 0; i < width && !weights.empty(); ++i) {
          y[i] = (counts_once ? std::min(y[i], 1.0F) : y[i]) * static_cast<float>(weights[i]);
        }
      }
    });
  };
}

}  // namespace

TENON_OPS(pack) {
  const TypeSet token_types = DType::string | DType::int32 | DType::int64;
  pack.op("TfIdfVectorizer", 9)
      .doc("For each row, how often each n-gram of the pool occurs, or whether it does, times its weight.")
      .input("X", token_types)
      .output("Y", DType::float32)
      .required<std::string>("mode")
      .required<int64_t>("min_gram_length")
      .required<int64_t>("max_gram_length")
      .required<int64_t>("max_skip_count")
      .required<Ints>("ngram_counts")
      .required<Ints>("ngram_indexes")
      .optional<Ints>("pool_int64s")
      .optional<Strings>("pool_strings")
      .optional<Floats>("weights")
      .shape(infer_vectorizer)
      .kernel(token_types, prepare_vectorizer)
      .example(R"(int64[2, 9] in 0..2 <mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 1,
          ngram_counts = [0, 1], ngram_indexes = [1, 0], pool_int64s = [2, 0, 1]>)");
}

}  // namespace tenon
