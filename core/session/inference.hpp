// What an InferenceSession shares with the series of calls that it starts.
#pragma once

#include <optional>

#include "core/session/carried.hpp"
#include "core/session/compilation.hpp"
#include "core/session/feeds.hpp"

namespace tenon {

using running::Inference;

class running::Inference {
 public:
  Inference(const Model& model, const SessionOptions& options, std::vector<std::string> fetch);

  /// `feeds` holds the inputs; `overrides` are initializers that are fed. Results may share their data.
  std::vector<Tensor> run(std::vector<const Tensor*> feeds, const Tensors& overrides = {});
  /// The same, on a program from appending().
  std::vector<Tensor> run(const Program& program, std::span<const Tensor* const> feeds);

  std::vector<Carried> carried(const Setting& pairs) const;
  /// The program in which the caches among these are appended to in place; null if none can be. For each cache it has
  /// a further feed, its buffer, and a further result, its new length. The cache's own feed gives only its shape, and
  /// its own result is the buffer.
  std::shared_ptr<const Program> appending(const std::vector<Carried>& carried);

  /// For making what lasts between calls.
  MappingScope outside_limit() const { return outside_of(context_.limit); }

  const std::vector<ValueInfo> inputs;
  const std::vector<ValueInfo> overridable;
  std::vector<ValueInfo> outputs;

 private:
  std::shared_ptr<Program> compile(std::set<std::string> fed);
  const Program& variant_for(const Tensors& overrides);

  std::optional<Model> model_;  // while a variant may have to be compiled
  Context context_;
  int threads_;
  uint64_t seed_;
  std::vector<std::string> fetch_;
  Setting default_pairs_;
  SymbolCheck check_symbols_;
  std::shared_ptr<Program> program_;
  std::atomic<uint64_t> runs_ = 0;

  std::mutex mutex_;  // over the rest; runs that update initializers take turns
  Tensors updated_;   // the initializers that ops update
  std::map<std::set<std::string>, std::shared_ptr<Program>> variants_;          // by the initializers that are fed
  std::map<std::vector<const ir::Node*>, std::shared_ptr<Program>> appending_;  // by the caches' joins
};

}  // namespace tenon
