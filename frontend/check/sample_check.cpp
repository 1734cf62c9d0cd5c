#include "frontend/check/sample_check.hpp"

#include <cmath>

#include "frontend/check/compare.hpp"
#include "frontend/check/guarded_run.hpp"
#include "frontend/check/overflow.hpp"
#include "tenon/inspect.hpp"

namespace tenon::checking {
namespace {

/// Some ops square the size of a large guess.
constexpr int64_t most_elements_made = 1'000'000;

/// The first shows what depends on an earlier range, the second what has room for too few threads, and the third what
/// counts on every thread to get a range.
constexpr Order orders[] = {{.threads = 3, .is_reversed = true}, {.threads = 17}, {.threads = 4, .splits = false}};

/// The trial's outputs, for a value of one feed.
Function of_feed(const Trial& trial, const std::vector<Tensor>& feeds, size_t i) {
  return [&trial, &feeds, i](const Tensor& x) {
    std::vector<Tensor> changed = feeds;
    changed[i] = x;
    return trial.run(changed);
  };
}

}  // namespace

SampleCheck::SampleCheck(OpSubject& shared, Sample sample, const Scope& scope)
    : shared_(shared), subject_(shared.subject), op_(shared.op), sample_(std::move(sample)), scope_(scope) {}

void SampleCheck::infer() {
  // An expansion can refuse only the sizes that it knows.
  const Compiled fixed = compile(subject_.on_cpu, {.fixed = true});
  const int64_t limit = scope_.change == Change::none ? most_elements_made : most_varied_elements;
  for (const Tensor& type : fixed.trial.values)
    require(!type.has_shape() || type.count() <= limit, "it makes ", type, ", which is too large to check");
}

bool SampleCheck::run_forward() {
  infer();
  try {
    compile(subject_.on_cpu, {});
  } catch (const Error&) {
    needs_sizes_ = true;
  }
  outputs_ = run(subject_.on_cpu, {});
  return std::ranges::all_of(outputs_, is_finite);
}

bool SampleCheck::check_all() {
  // What an op does not define, it may compute in any way that stays within its memory.
  const bool is_defined =
      scope_.change == Change::none || (scope_.change != Change::misfit && std::ranges::all_of(outputs_, is_finite));
  const auto compare_ways = [&](const Way& plain, const Results& wanted) {
    if (scope_.cpu) check_on_cpu(plain, wanted);
    check_on_devices(plain, wanted);
  };
  if (is_defined) compare_ways({}, outputs_);
  const std::optional<Results> gradients = run_backward();
  if (!is_defined) return false;
  const bool is_small = scope_.change != Change::size && scope_.change != Change::values;
  const bool looks_closer = scope_.cpu && scope_.is_thorough && is_small;
  if (gradients) {
    if (scope_.cpu && scope_.slopes) check_gradients(*gradients);
    compare_ways({.backward = true}, *gradients);
    if (looks_closer) check_partial_gradients(*gradients);
  }
  if (looks_closer) check_large_values(gradients.has_value());
  return gradients || op_.gradient_pack != subject_.pack.name;
}

bool SampleCheck::has_gradient(size_t input) const {
  const Tensor& x = sample_.inputs[input];
  return x.has_shape() && (DType::float32 | DType::float64).contains(x.dtype()) && !sample_.is_setting[input];
}

bool SampleCheck::is_own_rewrite(const Trial::Rule& rule) const {
  return rule.kind == Trial::Rule::Kind::rewrite && rule.pack == subject_.pack.name;
}

bool SampleCheck::involves_pack(const Trial& trial) const {
  return std::ranges::any_of(trial.rules, [&](const Trial::Rule& rule) { return is_own_rewrite(rule); }) ||
         std::ranges::any_of(trial.nodes, [&](const auto& node) { return node.kernel.pack == subject_.pack.name; });
}

// Running

SampleCheck::Compiled SampleCheck::compile(const Workbench& bench, const Way& way) const {
  TrialOptions options{.optimize = way.optimize, .expand = way.expand ? &op_ : nullptr};
  std::vector<Tensor> feeds;
  for (size_t i = 0; i < sample_.inputs.size(); ++i) {
    const Tensor& given = sample_.inputs[i];
    const bool is_weight = way.optimize && !way.backward && i > 0 && given.has_shape();
    const bool has_sizes = (way.fixed || way.optimize || needs_sizes_) && given.has_shape();
    options.inputs.push_back(is_weight ? given : has_sizes ? Tensor::of_type(*given.abi()) : Tensor());
    if (!is_weight) feeds.push_back(given);
    if (way.backward && has_gradient(i) && way.only_input.value_or(i) == i) options.wrt.push_back(i);
  }
  if (way.backward) {
    options.seeds = way.seeds.value_or(seeds_);
    std::ranges::copy_if(options.seeds, std::back_inserter(feeds), &Tensor::raw);
  }
  if (!sample_.inputs.empty()) options.state_shape = sample_.inputs[0].shape();
  return {bench.compile(sample_.model, options), feeds};
}

SampleCheck::Results SampleCheck::run(const Workbench& bench, const Way& way) {
  const ThreadScope threads(way.threads);
  std::optional<Turns> turns;
  if (way.order) turns.emplace(*way.order);
  Results results = run(compile(bench, way), way.is_brief);
  if (turns) regions_ = turns->regions;
  return results;
}

SampleCheck::Results SampleCheck::run(const Compiled& compiled, bool is_brief) {
  Findings& findings = shared_.findings;
  Guard guard{.pack = subject_.pack.name, .is_thorough = scope_.is_thorough && !is_brief};
  guard.has_run = [&](const Schema& op, const KernelInfo& kernel) {
    findings.checked(kernel_part(op, kernel));
    has_run_kernel = true;
  };
  if (guard.is_thorough && scope_.change != Change::misfit) {
    guard.is_new = [&](const std::string& configuration) {
      return shared_.searched_for_races.insert(configuration + sample_.attributes).second;
    };
  }
  Results results = run_guarded(compiled.trial, compiled.feeds, guard);
  for (const Trial::Rule& rule : compiled.trial.rules) {
    if (rule.kind == Trial::Rule::Kind::gradient) gradient_rules_.insert(gradient_part(*rule.op));
    if (rule.kind == Trial::Rule::Kind::expansion) findings.checked(expansion_part(*rule.op));
    if (is_own_rewrite(rule)) findings.checked(rewrite_part(rule.name));
  }
  for (Tensor& result : results) result = result.on(nullptr);
  return results;
}

std::optional<SampleCheck::Results> SampleCheck::attempt(const Workbench& bench, const Way& way) {
  try {
    return run(bench, way);
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Nothing if there is no gradient. A rule of the pack's own must work wherever the op does, though it may refuse an
/// attribute that no example gives.
std::optional<SampleCheck::Results> SampleCheck::run_backward() {
  for (const Tensor& output : outputs_) {
    const bool is_float = output.has_shape() && floats.contains(output.dtype());
    seeds_.push_back(is_float ? random_tensor(output.dtype(), output.shape(), random_) : Tensor());
  }
  bool has_input = false;
  for (size_t i = 0; i < sample_.inputs.size(); ++i) has_input = has_input || has_gradient(i);
  if (!has_input || std::ranges::none_of(seeds_, &Tensor::raw)) return std::nullopt;
  const bool may_refuse = scope_.change == Change::attributes || scope_.change == Change::misfit;
  if (!scope_.cpu || may_refuse || op_.gradient_pack != subject_.pack.name)
    return attempt(subject_.on_cpu, {.backward = true});
  return or_fault("the gradient fails", [&] { return run(subject_.on_cpu, {.backward = true}); });
}

// Comparing

void SampleCheck::expect(const Results& wanted, const Way& plain, const std::string& how,
                         const std::function<Results()>& compute) const {
  or_fault(text(plain.backward ? "the gradient" : "the result", " is not the same ", how), [&] {
    const Results got = compute();
    const auto compare = [&](const std::vector<double>& allowances) {
      for (size_t i = 0; i < wanted.size(); ++i) {
        if (std::isinf(allowances[i])) continue;
        Tolerance tolerance = rounding_of(wanted[i], sample_.inputs);
        tolerance.absolute += allowances[i];
        require_close(text(plain.backward ? "gradient " : "output ", i), got[i], wanted[i], tolerance);
      }
    };
    try {
      compare(std::vector<double>(wanted.size()));
    } catch (const Error&) {
      const auto allowances = scope_.change != Change::none ? sensitivity(wanted, plain) : std::nullopt;
      if (!allowances) throw;
      compare(*allowances);
    }
  });
}

/// An example is its author's choice, but a variation may be ill-conditioned, as a long recurrence is. So this gives,
/// by result, how far it moves when the inputs do by a few roundings.
std::optional<std::vector<double>> SampleCheck::sensitivity(const Results& wanted, const Way& plain) const {
  const ThreadScope alone(1);
  const Compiled compiled = compile(subject_.on_cpu, plain);
  const bool has_float32 = std::ranges::find(compiled.feeds, DType::float32, &Tensor::dtype) != compiled.feeds.end();
  const double reach = has_float32 ? 0x1p-19 : 0x1p-48;
  Random random;
  std::uniform_real_distribution factors(1 - reach, 1 + reach);
  std::vector<double> moves(wanted.size());
  for (int round = 0; round < 8; ++round) {
    std::vector<Tensor> feeds = compiled.feeds;
    for (Tensor& feed : feeds) feed = scaled(feed, [&] { return factors(random); });
    const Results moved = compiled.trial.run(feeds);
    for (size_t i = 0; i < moves.size(); ++i) moves[i] = std::max(moves[i], 2 * distance(moved[i], wanted[i]));
  }
  return moves;
}

void SampleCheck::check_threads(const Way& plain, const Results& wanted) {
  const auto compare = [&](const std::string& how, const Way& way) {
    expect(wanted, plain, how + " as on one", [&] { return run(subject_.on_cpu, way); });
  };
  if (scope_.is_thorough) {
    for (const Order& order : orders) {
      compare(to_text(order) + ",", {.backward = plain.backward, .is_brief = true, .order = order});
      if (regions_ == 0 && order.splits) return;
    }
  }
  if (scope_.change == Change::none || scope_.change == Change::size)
    compare("on two threads", {.backward = plain.backward, .is_brief = true, .threads = 2});
}

/// A session keeps a prepared kernel for the next call, and what is `shared` for other shapes too.
void SampleCheck::check_session(const Way& plain, const Results& wanted) {
  const ThreadScope alone(1);
  const Compiled compiled = compile(subject_.on_cpu, plain);
  std::vector<Tensor>& earlier = shared_.earlier_feeds[plain.backward ? 1 : 0];
  for (const std::vector<Tensor>& feeds : {earlier, halved(compiled.feeds)}) {
    try {
      compiled.trial.run(feeds);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): they need not suit this node
    }
  }
  expect(wanted, plain, "in a session that has had other inputs as in a first call",
         [&] { return compiled.trial.run(compiled.feeds); });
  if (scope_.change == Change::none) earlier = compiled.feeds;
}

void SampleCheck::check_on_cpu(const Way& plain, const Results& wanted) {
  check_threads(plain, wanted);
  Way optimized = {.backward = plain.backward, .optimize = true, .threads = 2};
  if (scope_.is_thorough) optimized.order = orders[0];
  expect(wanted, plain, "with fixed shapes and the rewrites as without",
         [&] { return run(subject_.on_cpu, optimized); });
  if (scope_.is_thorough && !op_.has(TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) check_session(plain, wanted);
  // Two ways to draw random numbers need not agree.
  if (plain.backward || op_.has(TENON_OP_RANDOM)) return;
  if (op_.pack_name != subject_.pack.name) {
    if (const auto other = attempt(subject_.without_pack, plain))
      expect(*other, plain, "as without this pack", [&] { return wanted; });
  }
  if (op_.expansion_pack == subject_.pack.name) {
    // An expansion need not cover all that a kernel does.
    if (const auto expanded = attempt(subject_.on_cpu, {.expand = true, .is_brief = true}))
      expect(wanted, plain, "from the expansion as from the kernel", [&] { return *expanded; });
  }
}

void SampleCheck::check_on_devices(const Way& plain, const Results& wanted) {
  for (const Workbench& bench : subject_.on_devices) {
    for (const Way& way : {plain, Way{.backward = plain.backward, .optimize = true}}) {
      expect(wanted, plain, "on " + bench.device() + " as on the CPU", [&] {
        const Compiled compiled = compile(bench, way);
        if (!involves_pack(compiled.trial)) return wanted;
        Results results = run(compiled, way.optimize);
        // A device's random numbers are its own.
        return op_.has(TENON_OP_RANDOM) ? wanted : results;
      });
    }
  }
}

void SampleCheck::check_gradients(const Results& gradients) {
  if (op_.has(TENON_OP_SURROGATE_GRADIENT)) return;
  const Compiled forward = compile(subject_.on_cpu, {});
  const std::vector<ValueInfo> declared = inputs_of(sample_.model);
  const Probes probes = {.elements = scope_.change == Change::none ? 12 : 3, .searches = scope_.is_thorough};
  auto gradient = gradients.begin();
  for (size_t i = 0; i < forward.feeds.size(); ++i) {
    if (!has_gradient(i)) continue;
    const Function f = of_feed(forward.trial, forward.feeds, i);
    if (check_slopes(declared[i].name, f, forward.feeds[i], seeds_, *gradient++, probes, random_)) {
      for (const std::string& part : gradient_rules_) shared_.findings.checked(part);
    }
  }
}

/// In a model, only some of a node's inputs may need a gradient, and only some of its outputs may have one.
void SampleCheck::check_partial_gradients(const Results& gradients) {
  if (op_.gradient_pack != subject_.pack.name) return;
  const std::vector<ValueInfo> declared = inputs_of(sample_.model);
  const Way plain = {.backward = true};
  size_t place = 0;
  for (size_t i = 0; gradients.size() > 1 && i < sample_.inputs.size(); ++i) {
    if (!has_gradient(i)) continue;
    expect(gradients, plain, "when only " + declared[i].name + " needs one", [&] {
      Results got = gradients;
      got[place++] = run(subject_.on_cpu, {.backward = true, .is_brief = true, .only_input = i}).at(0);
      return got;
    });
  }
  if (std::ranges::count_if(seeds_, &Tensor::raw) < 2) return;
  for (size_t k = 0; k < seeds_.size(); ++k) {
    if (seeds_[k].raw() == nullptr) continue;
    Way zeros = {.backward = true, .is_brief = true, .seeds = seeds_};
    Way absent = zeros;
    for (size_t other = 0; other < seeds_.size(); ++other) {
      if (other == k || seeds_[other].raw() == nullptr) continue;
      zeros.seeds->at(other) = Tensor::filled(seeds_[other].dtype(), seeds_[other].shape(), 0);
      absent.seeds->at(other) = {};
    }
    expect(run(subject_.on_cpu, zeros), zeros, text("when only output ", k, " has one as when the others' are zero"),
           [&] { return run(subject_.on_cpu, absent); });
  }
}

void SampleCheck::check_large_values(bool with_gradients) const {
  const ThreadScope alone(1);
  const Compiled forward = compile(subject_.on_cpu, {});
  const Compiled backward = compile(subject_.on_cpu, {.backward = with_gradients});
  const std::vector<ValueInfo> declared = inputs_of(sample_.model);
  for (size_t i = 0; i < sample_.inputs.size(); ++i) {
    if (!has_gradient(i)) continue;
    const Function f = of_feed(forward.trial, forward.feeds, i);
    check_overflow("the result", declared[i].name, f, sample_.inputs[i]);
    const Function with_outputs = [&](const Tensor& x) {
      Results both = of_feed(backward.trial, backward.feeds, i)(x);
      std::ranges::copy(f(x), std::back_inserter(both));
      return both;
    };
    if (with_gradients) check_overflow("the gradient", declared[i].name, with_outputs, sample_.inputs[i]);
  }
}

}  // namespace tenon::checking
