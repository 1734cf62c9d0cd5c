// Running a model, and what else needs a model and the packs.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tenon/model.hpp"
#include "tenon/setting.hpp"

namespace tenon {

/// The top-level keys of a session file that every kind of session reads.
struct SessionOptions {
  /// Folders or files, searched before TENON_PLUGIN_PATH and the installation's own packs.
  std::vector<std::filesystem::path> plugins;
  std::string device = "cpu";
  bool allow_fallback = true;  ///< to the CPU, for an op with no kernel on the device
  int threads = 0;             ///< 0: the cores that this process may use
  uint64_t seed = 0;
  bool optimize = true;
  bool mixed_precision = false;  ///< `precision: bf16`
  Setting pack_options;          ///< {pack: {option: value}}
  Setting packs;                 ///< {pack: {version: "1.2", ops: [those for which it comes first]}}
  Setting state;                 ///< {input: the output that feeds it in the next call}
  int64_t memory_limit = 0;      ///< in bytes, on the device, or on the CPU outside mapped files; 0 is none
};

namespace running {
class Inference;
}

/// A series of calls, in which some inputs take what outputs gave in the call before. One thread uses it at a time.
/// It keeps its session's weights alive. A call that fails leaves the state as it was.
class StatefulSession {
 public:
  StatefulSession(StatefulSession&&) noexcept;
  StatefulSession& operator=(StatefulSession&&) noexcept;
  ~StatefulSession();

  /// The session's, without the inputs that are state, and without the outputs that are a growing cache.
  const std::vector<ValueInfo>& inputs() const;
  const std::vector<ValueInfo>& outputs() const;
  Tensors run(const Tensors& inputs);

  /// Copies, by the inputs' names. It starts as zeros, or empty along an axis that grows. Where only the first call can
  /// tell a size, there is none before it.
  Tensors state() const;
  /// Replaces those that are given. With none, it is reset().
  void set_state(const Tensors& state);
  void reset();
  /// Each input that is state, with its output.
  std::vector<std::pair<ValueInfo, std::string>> pairs() const;

 private:
  friend class InferenceSession;
  class Series;
  explicit StatefulSession(std::unique_ptr<Series> series);

  std::unique_ptr<Series> series_;
};

/// Any number of threads may run one session at once.
class InferenceSession {
 public:
  /// `fetch` names inner values, which follow the model's outputs.
  explicit InferenceSession(const Model& model, const SessionOptions& options = {},
                            const std::vector<std::string>& fetch = {});
  InferenceSession(InferenceSession&&) noexcept;
  InferenceSession& operator=(InferenceSession&&) noexcept;
  ~InferenceSession();

  /// The inputs that must be fed, the initializers that may be, and the outputs.
  const std::vector<ValueInfo>& inputs() const;
  const std::vector<ValueInfo>& overridable() const;
  const std::vector<ValueInfo>& outputs() const;

  /// Inputs have exactly the model's element types, and are only read. The outputs are the caller's own.
  Tensors run(const Tensors& inputs) const;
  /// The same by position in inputs() and outputs(), which spares the lookups.
  std::vector<Tensor> run(std::span<const Tensor> inputs) const;

  /// `pairs` is {input: output}, where a `*` in both stands for the same text; by default the options' `state`.
  StatefulSession with_state(const Setting& pairs = {}) const;

 private:
  std::shared_ptr<running::Inference> inference_;
};

/// Model::load, except that weights which cannot stay in the model's file are kept outside the options' memory limit.
Model load_model(const std::filesystem::path& file, const SessionOptions& options);

/// The forward and backward graph: after the model's own, it has an input `Y.grad` for each of `of`, and an output
/// `X.grad` for each of `wrt`, which may be any float value. Where the model has such a name, it is `X.grad2`.
Model grad(const Model& model, const std::vector<std::string>& of, const std::vector<std::string>& wrt,
           const SessionOptions& options = {});

/// The model with every other domain's ops rewritten into standard ONNX. An error names those that cannot be.
Model to_standard(const Model& model, const SessionOptions& options = {});

}  // namespace tenon
