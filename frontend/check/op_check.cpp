#include "frontend/check/op_check.hpp"

#include <cmath>
#include <optional>

#include "core/compile/differentiate.hpp"
#include "core/compile/rewrite.hpp"
#include "core/session/compilation.hpp"
#include "core/tensor/device.hpp"
#include "frontend/check/compare.hpp"
#include "frontend/check/guarded_run.hpp"
#include "frontend/check/slopes.hpp"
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

bool is_finite(const Tensor& tensor) {
  if (!tensor.has_shape() || !floats.contains(tensor.dtype())) return true;
  return std::ranges::all_of(tensor.to_vector<double>(), [](double element) { return std::isfinite(element); });
}

class SampleCheck {
 public:
  SampleCheck(const Subject& subject, const OpEntry& op, Sample sample, Findings& findings)
      : subject_(subject), op_(op), sample_(std::move(sample)), findings_(findings) {}

  /// An Error if the op refuses the sample. False if a result is not finite.
  bool run_forward() {
    // An expansion can refuse only the sizes that it knows.
    std::vector<Tensor> feeds;
    const std::shared_ptr<Program> fixed = compile(subject_.on_cpu, {.fixed = true}, feeds);
    for (const ir::Value* value : fixed->values) {
      require(!value->type.has_shape() || value->type.count() <= most_elements_made, "it makes ", value->type,
              ", which is too large to check");
    }
    try {
      compile(subject_.on_cpu, {}, feeds);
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

  void note_rule(const OpEntry& op, const Callback<TenonRule>& rule) {
    if (&rule == &op.rules[TENON_RULE_GRADIENT]) gradient_rules_.insert(rule_part(op, TENON_RULE_GRADIENT));
    if (&rule == &op.rules[TENON_RULE_EXPANSION]) applied_.insert(rule_part(op, TENON_RULE_EXPANSION));
    for (const RewriteEntry& rewrite : subject_.pack.rewrites) {
      if (&rule == &rewrite.rule) applied_.insert(rewrite_part(rewrite));
      is_rewritten_ = is_rewritten_ || &rule == &rewrite.rule;
    }
  }

  /// Also gives the program's feeds.
  std::shared_ptr<Program> compile(Context context, const Way& way, std::vector<Tensor>& feeds) {
    applied_.clear();
    is_rewritten_ = false;
    const std::shared_ptr<ir::Graph> source = ir::clone(*sample_.graph);
    for (size_t i = 0; i < sample_.inputs.size(); ++i) {
      const Tensor& given = sample_.inputs[i];
      const bool is_weight = way.optimize && !way.backward && i > 0 && given.has_shape();
      if ((way.fixed || way.optimize || needs_sizes_) && given.has_shape())
        source->inputs[i]->type = is_weight ? given : Tensor::of_type(*given.abi());
      if (!is_weight) feeds.push_back(given);
    }
    context.optimize = way.optimize;
    context.observer = [this](const ir::Node& node, const Callback<TenonRule>& rule) { note_rule(*node.op, rule); };
    Compilation compilation(*source, std::move(context));
    Emitter& emitter = compilation.emitter;
    compilation.context.make_variable = [&](const char* name, const Tensor& type, double fill) {
      require(type.has_shape() || !sample_.inputs.empty(), "its state has no fixed shape");
      return emitter.constant(
          Tensor::filled(type.dtype(), type.has_shape() ? type.shape() : sample_.inputs[0].shape(), fill), name);
    };
    compilation.lower();
    Values results;
    for (const ir::Output& output : source->outputs)
      results.push_back(emitter.resolve(output.value, compilation.bindings));
    if (way.backward) results = emit_gradients(emitter, results, feeds);
    for (ir::Value* result : results) compilation.graph->add_output("", ir::current(result));
    for (ir::Node* node : std::vector(compilation.graph->nodes)) {
      if (way.expand && node->op == &op_) emitter.expand_in_place(*node);
    }
    return compilation.finish();
  }

  Values emit_gradients(Emitter& emitter, const Values& ys, std::vector<Tensor>& feeds) const {
    Values xs;
    for (size_t i = 0; i < sample_.inputs.size(); ++i) {
      if (has_gradient(i)) xs.push_back(emitter.graph().inputs[i]);
    }
    Values y_gradients(ys.size());
    for (size_t k = 0; k < ys.size(); ++k) {
      if (seeds_[k].raw() == nullptr) continue;
      y_gradients[k] = emitter.input("", ys[k]->type.rank() >= 0 ? ys[k]->type : seeds_[k]);
      feeds.push_back(seeds_[k]);
    }
    Values gradients = differentiate(emitter, ys, y_gradients, xs);
    for (size_t i = 0; i < xs.size(); ++i) {
      if (gradients[i] == nullptr) gradients[i] = zeros_like(emitter, xs[i]);
    }
    return gradients;
  }

  Results run(const Context& context, const Way& way) {
    const ThreadScope threads(way.threads);
    std::vector<Tensor> feeds;
    const std::shared_ptr<Program> program = compile(context, way, feeds);
    return run(*program, feeds);
  }

  Results run(const Program& program, const std::vector<Tensor>& feeds) {
    const auto has_run = [&](const OpEntry& op, const KernelEntry& kernel) {
      findings_.checked(kernel_part(op, kernel));
      has_run_kernel = true;
    };
    Results results = run_guarded(program, feeds, subject_.pack, has_run);
    for (const std::string& part : applied_) findings_.checked(part);
    for (Tensor& result : results) result = result.on(nullptr);
    return results;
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
    if (op_.pack != &subject_.pack) {
      if (const auto other = attempt(subject_.without_pack, plain))
        expect(*other, plain, "as without this pack", [&] { return wanted; });
    }
    if (op_.rules[TENON_RULE_EXPANSION].pack == &subject_.pack) {
      // An expansion need not cover all that a kernel does.
      if (const auto expanded = attempt(subject_.on_cpu, {.expand = true})) {
        expect(wanted, plain, "from the expansion as from the kernel", [&] { return *expanded; });
      }
    }
  }

  std::optional<Results> attempt(const Context& context, const Way& way) {
    try {
      return run(context, way);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  void check_on_devices(const Way& plain, const Results& wanted) {
    for (const Context& context : subject_.on_devices) {
      for (const Way& way : {plain, Way{.backward = plain.backward, .optimize = true}}) {
        expect(wanted, way, "on " + context.device + " as on the CPU", [&] {
          std::vector<Tensor> feeds;
          const std::shared_ptr<Program> program = compile(context, way, feeds);
          const auto is_watched = [&](const Program::Instruction& step) {
            return step.runtime->kernel->pack == &subject_.pack;
          };
          if (!is_rewritten_ && std::ranges::none_of(program->instructions, is_watched)) return wanted;
          Results results = run(*program, feeds);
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
    if (!scope.cpu || op_.rules[TENON_RULE_GRADIENT].pack != &subject_.pack)
      return attempt(subject_.on_cpu, {.backward = true});
    return or_fault("the gradient fails", [&] { return run(subject_.on_cpu, {.backward = true}); });
  }

  void check_gradients(const Results& gradients) {
    if (op_.has(TENON_OP_SURROGATE_GRADIENT)) return;
    std::vector<Tensor> feeds;
    const std::shared_ptr<Program> program = compile(subject_.on_cpu, {}, feeds);
    auto gradient = gradients.begin();
    for (size_t i = 0; i < feeds.size(); ++i) {
      if (!has_gradient(i)) continue;
      const Function f = [&](const Tensor& x) {
        std::vector<const Tensor*> given;
        for (const Tensor& feed : feeds) given.push_back(&feed == &feeds[i] ? &x : &feed);
        return program->run(given, 0);
      };
      if (check_slopes(sample_.graph->inputs[i]->name, f, feeds[i], seeds_, *gradient++, random_)) {
        for (const std::string& part : gradient_rules_) findings_.checked(part);
      }
    }
  }

  const Subject& subject_;
  const OpEntry& op_;
  Sample sample_;
  Findings& findings_;
  Random random_;
  std::set<std::string> applied_;  ///< the expansions and rewrites of the last compilation
  bool is_rewritten_ = false;      ///< by the pack, in the last compilation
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
Outcome check_example(const Subject& subject, const OpEntry& op, const std::vector<std::string>& alternatives,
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

std::string versioned_name(const OpEntry& op) { return text(qualified(op.domain, op.op_type), "-", op.since); }

std::string kernel_part(const OpEntry& op, const KernelEntry& kernel) {
  return text(versioned_name(op), ": the ", kernel.device, " kernel for ",
              (kernel.types.mask & any_type.mask) == any_type.mask ? "any type" : to_text(kernel.types));
}

std::string rule_part(const OpEntry& op, int kind) {
  return versioned_name(op) + (kind == TENON_RULE_GRADIENT ? ": the gradient" : ": the expansion");
}

std::string rewrite_part(const RewriteEntry& rewrite) { return "the rewrite '" + rewrite.name + "'"; }

void check_op(const Subject& subject, const OpEntry& op, bool devices_only, Findings& findings) {
  std::vector<std::vector<std::string>> guesses = guess_examples(op, false);
  // What suits one version of an op may suit the others.
  for (const auto& [since, version] : subject.on_cpu.registry->ops().at(qualified(op.domain, op.op_type))) {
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
