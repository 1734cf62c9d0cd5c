#include "frontend/check/op_check.hpp"

#include "frontend/check/fault.hpp"
#include "frontend/check/sample_check.hpp"

namespace tenon::checking {
namespace {

constexpr int64_t large_count = 50'000;

struct Outcome {
  std::string refusal;       ///< the op's first, if it takes no sample
  std::string example;       ///< the first that it takes
  std::vector<DType> types;  ///< in which it takes one; if a kernel of the pack's ran in any, only those
  bool has_run_kernel = false;
};

void announce(const OpSubject& shared, const std::string& label) {
  shared.findings.trying(text(versioned_name(shared.op), " on ", label));
}

/// Checks the first of the alternatives that the op takes with finite results, for each type.
Outcome check_example(OpSubject& shared, const std::vector<std::string>& alternatives, const Scope& scope) {
  std::set<std::string> tried;
  Outcome outcome;
  for (const DType dtype : types_to_try(shared.op)) {
    for (const std::string& example : alternatives) {
      try {
        Sample sample = make_sample(shared.op, example, dtype);
        if (!tried.insert(sample.label).second) break;
        // A large one is there for the threads. Its elements lie too close together for finite differences.
        const bool is_large =
            std::ranges::any_of(sample.inputs, [](const Tensor& input) { return input.count() > large_count; });
        announce(shared, sample.label);
        SampleCheck check(shared, std::move(sample), {scope.cpu, scope.slopes && !is_large, scope.is_thorough});
        if (!check.run_forward() && &example != &alternatives.back()) continue;
        check.check_all();
        if (outcome.types.empty()) outcome.example = example;
        if (check.has_run_kernel && !outcome.has_run_kernel) outcome.types.clear();
        if (check.has_run_kernel || !outcome.has_run_kernel) outcome.types.push_back(dtype);
        outcome.has_run_kernel |= check.has_run_kernel;
        if (is_large) return outcome;
        break;
      } catch (const Error& error) {
        if (outcome.refusal.empty()) outcome.refusal = error.what();
      }
    }
  }
  return outcome;
}

/// Gives what vary() does.
std::vector<std::string> check_variations(OpSubject& shared, const Outcome& start, Scope scope) {
  const auto prepare = [&](const Example& example, DType dtype, Change change) {
    Sample sample = make_sample(shared.op, example.notation(), dtype);
    announce(shared, sample.label);
    scope.change = change;
    return SampleCheck(shared, std::move(sample), scope);
  };
  Examiner examiner;
  examiner.fits = [&](const Example& example, DType dtype) {
    try {
      prepare(example, dtype, Change::size).infer();
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  examiner.check = [&](const Example& example, DType dtype, Change change) {
    try {
      SampleCheck check = prepare(example, dtype, change);
      check.run_forward();
      return check.check_all() ? Verdict::taken : Verdict::taken_in_part;
    } catch (const Error&) {
      return Verdict::refused;
    }
  };
  return vary(shared.op, Example::read(start.example), start.types, examiner);
}

/// Also tells of the optional inputs and the attributes of which the op takes no variation.
void vary_all(OpSubject& shared, const std::vector<Outcome>& starts, const Scope& scope) {
  std::set<std::string> fixed;
  for (const Parameter& input : shared.op.inputs) {
    if (input.has(TENON_PARAM_OPTIONAL)) fixed.insert(input_part(input));
  }
  for (const AttributeInfo& attribute : shared.op.attributes) {
    const auto gives_it = [&](const Outcome& start) {
      return Example::read(start.example).attributes.contains(attribute.name);
    };
    if (!attribute.name.starts_with("__") && std::ranges::none_of(starts, gives_it))
      fixed.insert(attribute_part(attribute));
  }
  for (const Outcome& start : starts) {
    for (const std::string& part : check_variations(shared, start, scope)) fixed.erase(part);
  }
  for (const std::string& part : fixed)
    shared.findings.has_part(text(versioned_name(shared.op), ": ", part),
                             "the op takes none that was tried; add an example");
}

/// An expansion alone has nothing to be compared with.
bool is_worth_varying(const Subject& subject, const OpInfo& op) {
  const auto is_own = [&](const KernelInfo& kernel) {
    const auto is_there = [&](const Workbench& bench) { return bench.device() == kernel.device; };
    return kernel.pack == subject.pack.name &&
           (kernel.device == "cpu" || std::ranges::any_of(subject.on_devices, is_there));
  };
  return op.gradient_pack == subject.pack.name || std::ranges::any_of(op.kernels, is_own);
}

void check_samples(OpSubject& shared, bool devices_only) {
  const OpInfo& op = shared.op;
  const bool is_thorough = !shared.subject.is_quick;
  std::vector<Outcome> starts;
  for (const std::string& example : op.examples) {
    announce(shared, example);
    const Outcome outcome = check_example(shared, {example}, {!devices_only, true, is_thorough});
    if (outcome.types.empty() && !devices_only) throw Fault("the example does not run: " + outcome.refusal);
    if (!outcome.types.empty() && !is_graph(example)) starts.push_back(outcome);
  }

  std::vector<std::vector<std::string>> guesses = guess_examples(op, false);
  // What suits one version of an op may suit the others.
  for (const auto& [since, version] : shared.subject.catalog.ops.at(op.name())) {
    for (const std::string& example : version.examples) {
      if (&version != &op && !is_graph(example)) guesses.push_back({example});
    }
  }
  // A guess may be outside what an op defines, as repeated indices are for a scatter.
  const Scope scope = {!devices_only, op.examples.empty()};
  std::vector<Outcome> guessed;
  for (const std::vector<std::string>& alternatives : guesses) {
    const Outcome outcome = check_example(shared, alternatives, scope);
    if (!outcome.types.empty()) guessed.push_back(outcome);
  }
  const auto with_kernel = std::ranges::find_if(guessed, &Outcome::has_run_kernel);
  if (with_kernel != guessed.end()) {
    for (const std::vector<std::string>& alternatives : guess_examples(op, true))
      check_example(shared, alternatives, scope);
  }

  if (!is_thorough || !is_worth_varying(shared.subject, op)) return;
  const bool has_slopes = !starts.empty() || scope.slopes;
  if (starts.empty() && !guessed.empty()) starts = {with_kernel != guessed.end() ? *with_kernel : guessed[0]};
  if (!starts.empty()) vary_all(shared, starts, {scope.cpu, has_slopes, true});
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
  OpSubject shared{subject, op, findings};
  try {
    check_samples(shared, devices_only);
  } catch (const Fault& fault) {
    findings.fault(fault.what());
  }
}

}  // namespace tenon::checking
