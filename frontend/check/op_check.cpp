#include "frontend/check/op_check.hpp"

#include <cmath>
#include <optional>
#include <set>

#include "frontend/check/compare.hpp"
#include "frontend/check/guarded_run.hpp"
#include "frontend/check/slopes.hpp"
#include "tenon/inspect.hpp"
#include "tenon/support/threads.hpp"

namespace tenon::checking {
namespace {

using Results = std::vector<Tensor>;

constexpr int64_t large_count = 50'000;
/// Some ops square the size of a large guess.
constexpr int64_t most_elements_made = 1'000'000;

/// One way to compile and run a sample.
struct Way {
  bool backward = false;  ///< its outputs are the gradients
  bool fixed = false;     ///< the model has the inputs' sizes
  bool optimize = false;  ///< likewise; and forward, all inputs but the first are weights
  bool expand = false;
  int threads = 1;
};

/// What is checked of a sample, beside the pack's devices.
struct Scope {
  bool cpu;
  bool slopes;
};

struct Compiled {
  Trial trial;
  std::vector<Tensor> feeds;
};

bool is_finite(const Tensor& tensor) {
  if (!tensor.has_shape() || !floats.contains(tensor.dtype())) return true;
  return std::ranges::all_of(tensor.to_vector<double>(), [](double element) { return std::isfinite(element); });
}

class SampleCheck {
 public:
  SampleCheck(const Subject& subject, const OpInfo& op, Sample sample, Findings& findings)
      : subject_(subject), op_(op), sample_(std::move(sample)), findings_(findings) {}

  /// An Error if the op refuses the sample. False if a result is not finite.
  bool run_forward() {
    // An expansion can refuse only the sizes that it knows.
    const Compiled fixed = compile(subject_.on_cpu, {.fixed = true});
    for (const Tensor& type : fixed.trial.values) {
      require(!type.has_shape() || type.count() <= most_elements_made, "it makes ", type,
              ", which is too large to check");
    }
    try {
      compile(subject_.on_cpu, {});
    } catch (const Error&) {
      needs_sizes_ = true;
    }
    outputs_ = run(subject_.on_cpu, {});
    return std::ranges::all_of(outputs_, is_finite);
  }

  void check_all(const Scope& scope) {
    const auto compare_ways = [&](const Way& plain, const Results& wanted) {
      if (scope.cpu) check_on_cpu(plain, wanted);
      check_on_devices(plain, wanted);
    };
    compare_ways({}, outputs_);
    const std::optional<Results> gradients = run_backward(scope);
    if (!gradients) return;
    if (scope.cpu && scope.slopes) check_gradients(*gradients);
    compare_ways({.backward = true}, *gradients);
  }

  bool has_run_kernel = false;  ///< of the pack's

 private:
  bool has_gradient(size_t input) const {
    const Tensor& x = sample_.inputs[input];
    return x.has_shape() && (DType::float32 | DType::float64).contains(x.dtype()) && !sample_.is_setting[input];
  }

  Compiled compile(const Workbench& bench, const Way& way) {
    TrialOptions options{.optimize = way.optimize, .expand = way.expand ? &op_ : nullptr};
    std::vector<Tensor> feeds;
    for (size_t i = 0; i < sample_.inputs.size(); ++i) {
      const Tensor& given = sample_.inputs[i];
      const bool is_weight = way.optimize && !way.backward && i > 0 && given.has_shape();
      const bool has_sizes = (way.fixed || way.optimize || needs_sizes_) && given.has_shape();
      options.inputs.push_back(is_weight ? given : has_sizes ? Tensor::of_type(*given.abi()) : Tensor());
      if (!is_weight) feeds.push_back(given);
      if (way.backward && has_gradient(i)) options.wrt.push_back(i);
    }
    if (way.backward) {
      options.seeds = seeds_;
      std::ranges::copy_if(seeds_, std::back_inserter(feeds), &Tensor::raw);
    }
    if (!sample_.inputs.empty()) options.state_shape = sample_.inputs[0].shape();
    return {bench.compile(sample_.model, options), feeds};
  }

  Results run(const Workbench& bench, const Way& way) {
    const ThreadScope threads(way.threads);
    return run(compile(bench, way));
  }

  Results run(const Compiled& compiled) {
    const auto has_run = [&](const Schema& op, const KernelInfo& kernel) {
      findings_.checked(kernel_part(op, kernel));
      has_run_kernel = true;
    };
    Results results = run_guarded(compiled.trial, compiled.feeds, subject_.pack.name, has_run);
    for (const Trial::Rule& rule : compiled.trial.rules) {
      if (rule.kind == Trial::Rule::Kind::gradient) gradient_rules_.insert(gradient_part(*rule.op));
      if (rule.kind == Trial::Rule::Kind::expansion) findings_.checked(expansion_part(*rule.op));
      if (is_own_rewrite(rule)) findings_.checked(rewrite_part(rule.name));
    }
    for (Tensor& result : results) result = result.on(nullptr);
    return results;
  }

  bool is_own_rewrite(const Trial::Rule& rule) const {
    return rule.kind == Trial::Rule::Kind::rewrite && rule.pack == subject_.pack.name;
  }

  bool involves_pack(const Trial& trial) const {
    return std::ranges::any_of(trial.rules, [&](const Trial::Rule& rule) { return is_own_rewrite(rule); }) ||
           std::ranges::any_of(trial.nodes, [&](const auto& node) { return node.kernel.pack == subject_.pack.name; });
  }

  void expect(const Results& wanted, const Way& way, const std::string& how,
              const std::function<Results()>& compute) const {
    or_fault(text(way.backward ? "the gradient" : "the result", " is not the same ", how), [&] {
      const Results got = compute();
      for (size_t i = 0; i < wanted.size(); ++i)
        require_close(text(way.backward ? "gradient " : "output ", i), got[i], wanted[i],
                      rounding_of(wanted[i], sample_.inputs));
    });
  }

  void check_on_cpu(const Way& plain, const Results& wanted) {
    expect(wanted, plain, "on two threads as on one",
           [&] { return run(subject_.on_cpu, {.backward = plain.backward, .threads = 2}); });
    expect(wanted, plain, "with fixed shapes and the rewrites as without",
           [&] { return run(subject_.on_cpu, {.backward = plain.backward, .optimize = true, .threads = 2}); });
    // Two ways to draw random numbers need not agree.
    if (plain.backward || op_.has(TENON_OP_RANDOM)) return;
    if (op_.pack_name != subject_.pack.name) {
      if (const auto other = attempt(subject_.without_pack, plain))
        expect(*other, plain, "as without this pack", [&] { return wanted; });
    }
    if (op_.expansion_pack == subject_.pack.name) {
      // An expansion need not cover all that a kernel does.
      if (const auto expanded = attempt(subject_.on_cpu, {.expand = true})) {
        expect(wanted, plain, "from the expansion as from the kernel", [&] { return *expanded; });
      }
    }
  }

  std::optional<Results> attempt(const Workbench& bench, const Way& way) {
    try {
      return run(bench, way);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  void check_on_devices(const Way& plain, const Results& wanted) {
    for (const Workbench& bench : subject_.on_devices) {
      for (const Way& way : {plain, Way{.backward = plain.backward, .optimize = true}}) {
        expect(wanted, way, "on " + bench.device() + " as on the CPU", [&] {
          const Compiled compiled = compile(bench, way);
          if (!involves_pack(compiled.trial)) return wanted;
          Results results = run(compiled);
          // A device's random numbers are its own.
          return op_.has(TENON_OP_RANDOM) ? wanted : results;
        });
      }
    }
  }

  /// Nothing if there is no gradient. A rule of the pack's own must work wherever the op does.
  std::optional<Results> run_backward(const Scope& scope) {
    for (const Tensor& output : outputs_) {
      const bool is_float = output.has_shape() && floats.contains(output.dtype());
      seeds_.push_back(is_float ? random_tensor(output.dtype(), output.shape(), random_) : Tensor());
    }
    bool has_input = false;
    for (size_t i = 0; i < sample_.inputs.size(); ++i) has_input = has_input || has_gradient(i);
    if (!has_input || std::ranges::none_of(seeds_, &Tensor::raw)) return std::nullopt;
    if (!scope.cpu || op_.gradient_pack != subject_.pack.name) return attempt(subject_.on_cpu, {.backward = true});
    return or_fault("the gradient fails", [&] { return run(subject_.on_cpu, {.backward = true}); });
  }

  void check_gradients(const Results& gradients) {
    if (op_.has(TENON_OP_SURROGATE_GRADIENT)) return;
    const Compiled forward = compile(subject_.on_cpu, {});
    const std::vector<ValueInfo> declared = inputs_of(sample_.model);
    auto gradient = gradients.begin();
    for (size_t i = 0; i < forward.feeds.size(); ++i) {
      if (!has_gradient(i)) continue;
      const Function f = [&](const Tensor& x) {
        std::vector<Tensor> feeds = forward.feeds;
        feeds[i] = x;
        return forward.trial.run(feeds);
      };
      if (check_slopes(declared[i].name, f, forward.feeds[i], seeds_, *gradient++, random_)) {
        for (const std::string& part : gradient_rules_) findings_.checked(part);
      }
    }
  }

  const Subject& subject_;
  const OpInfo& op_;
  Sample sample_;
  Findings& findings_;
  Random random_;
  std::set<std::string> gradient_rules_;
  bool needs_sizes_ = false;  ///< the op refuses a model that leaves them open
  Results outputs_;
  Results seeds_;  ///< by output: its gradient, or no data
};

struct Outcome {
  std::string refusal;  ///< the op's first, if it takes no sample
  bool has_run_kernel = false;
};

/// Checks the first of the alternatives that the op takes with finite results, for each type.
Outcome check_example(const Subject& subject, const OpInfo& op, const std::vector<std::string>& alternatives,
                      Scope scope, Findings& findings) {
  std::set<std::string> tried;
  std::string refusal;
  std::optional<Outcome> taken;
  for (const DType dtype : types_to_try(op)) {
    for (const std::string& example : alternatives) {
      try {
        Sample sample = make_sample(op, example, dtype);
        if (!tried.insert(sample.label).second) break;
        // A large one is there for the threads. Its elements lie too close together for finite differences.
        const bool is_large =
            std::ranges::any_of(sample.inputs, [](const Tensor& input) { return input.count() > large_count; });
        findings.trying(text(versioned_name(op), " on ", sample.label));
        SampleCheck check(subject, op, std::move(sample), findings);
        if (!check.run_forward() && &example != &alternatives.back()) continue;
        if (!taken) taken.emplace();
        check.check_all({scope.cpu, scope.slopes && !is_large});
        taken->has_run_kernel |= check.has_run_kernel;
        if (is_large) return *taken;
        break;
      } catch (const Error& error) {
        if (refusal.empty()) refusal = error.what();
      }
    }
  }
  return taken.value_or(Outcome{refusal});
}

}  // namespace

std::string versioned_name(const Schema& op) { return text(op.name(), "-", op.since); }

std::string kernel_part(const Schema& op, const KernelInfo& kernel) {
  return text(versioned_name(op), ": the ", kernel.device, " kernel for ",
              (kernel.types.mask & any_type.mask) == any_type.mask ? "any type" : to_text(kernel.types));
}

std::string gradient_part(const Schema& op) { return versioned_name(op) + ": the gradient"; }
std::string expansion_part(const Schema& op) { return versioned_name(op) + ": the expansion"; }
std::string rewrite_part(const std::string& name) { return "the rewrite '" + name + "'"; }

void check_op(const Subject& subject, const OpInfo& op, bool devices_only, Findings& findings) {
  std::vector<std::vector<std::string>> guesses = guess_examples(op, false);
  // What suits one version of an op may suit the others.
  for (const auto& [since, version] : subject.catalog.ops.at(op.name())) {
    for (const std::string& example : version.examples) {
      if (&version != &op && !example.starts_with('(')) guesses.push_back({example});
    }
  }
  try {
    for (const std::string& example : op.examples) {
      findings.trying(text(versioned_name(op), " on ", example));
      const std::string refusal = check_example(subject, op, {example}, {!devices_only, true}, findings).refusal;
      if (!refusal.empty() && !devices_only) throw Fault("the example does not run: " + refusal);
    }
    // A guess may be outside what an op defines, as repeated indices are for a scatter.
    const Scope scope = {!devices_only, op.examples.empty()};
    bool has_run_kernel = false;
    for (const std::vector<std::string>& alternatives : guesses)
      has_run_kernel |= check_example(subject, op, alternatives, scope, findings).has_run_kernel;
    if (!has_run_kernel) return;
    for (const std::vector<std::string>& alternatives : guess_examples(op, true))
      check_example(subject, op, alternatives, scope, findings);
  } catch (const Fault& fault) {
    findings.fault(fault.what());
  }
}

}  // namespace tenon::checking
