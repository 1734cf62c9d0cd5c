#include "frontend/check/region_check.hpp"

#include <set>
#include <utility>

#include "frontend/check/compare.hpp"
#include "frontend/check/guarded_run.hpp"
#include "frontend/check/overflow.hpp"
#include "frontend/check/variations.hpp"
#include "tenon/support/threads.hpp"

namespace tenon::checking {
namespace {

constexpr size_t longest_chain = 5;
/// Of each length from three nodes on. All pairs are tried.
constexpr size_t most_chains = 24;

/// How a model holds a sample's inputs. A pack may claim only nodes with fixed sizes, or with constant weights.
struct Form {
  const char* description;
  bool has_weights;  ///< all inputs but the first
  bool has_sizes;
};

constexpr Form forms[] = {{"with constant weights", true, true},
                          {"with no constant weights", false, true},
                          {"with sizes left open", true, false}};

enum class Depth { first_form, all_ways };

/// An example that the op takes.
struct Offer {
  const OpInfo* op;
  Example example;
  DType dtype;
};

/// What became of a sample.
struct Claim {
  size_t nodes = 0;  ///< the most that the pack's regions held
  Tensor result;     ///< the first, on the CPU
};

/// With its first operand in that shape, and the sizes that the others share with it changed likewise.
Example reading(Example example, const Shape& shape) {
  const Shape old = example.operands.at(0).shape;
  for (Operand& operand : example.operands) {
    if (operand.elements) continue;
    if (operand.shape == old) {
      operand.shape = shape;
      continue;
    }
    for (int64_t& size : operand.shape) {
      const int axis = static_cast<int>(std::ranges::find(old, size) - old.begin());
      if (axis < std::min(old.size(), shape.size())) size = shape[axis];
    }
  }
  return example;
}

class RegionCheck {
 public:
  RegionCheck(const Subject& subject, const Workbench& bench, Findings& findings)
      : subject_(subject), bench_(bench), findings_(findings) {}

  void check_alone(const OpInfo& op) {
    if (op.inputs.empty() || op.has(TENON_OP_RANDOM | TENON_OP_SIDE_EFFECT | TENON_OP_COLLECTIVE)) return;
    const Example* first_taken = nullptr;
    for (const Example& example : examples_of(op)) {
      std::vector<DType> claimed;
      for (const DType dtype : types_to_try(op)) {
        const auto sample = sample_of({&op, example, dtype});
        const std::optional<Claim> claim = sample ? check(*sample, 1, Depth::all_ways) : std::nullopt;
        if (!claim) break;
        if (first_taken == nullptr) {
          first_taken = &example;
          offers_.push_back({&op, example, dtype});
        }
        // One example is enough to learn which types the pack takes.
        if (claim->nodes == 0 && claimed.empty() && &example != first_taken) break;
        if (claim->nodes == 0) continue;
        if (claimed.empty()) starts_.push_back({*sample, claim->result});
        claimed.push_back(dtype);
      }
      if (claimed.empty()) continue;
      findings_.has_part(text(versioned_name(op), ": in a region"), "");
      findings_.checked(text(versioned_name(op), ": in a region"));
      if (!subject_.is_quick) check_variations(op, example, claimed);
      return;
    }
  }

  /// A compiler fuses neighbours, and must not lose a value between them that something else reads.
  void check_chains() {
    std::vector<Chain> chains = starts_;
    std::vector<Offer> followers = offers_;
    for (size_t length = 2; length <= longest_chain && !chains.empty(); ++length) {
      std::vector<Chain> longer;
      std::set<const OpInfo*> joiners;
      for (const Chain& chain : chains) {
        for (const Offer& follower : followers) {
          if (extend(chain, follower, length, longer)) joiners.insert(follower.op);
        }
      }
      std::erase_if(followers, [&](const Offer& follower) { return !joiners.contains(follower.op); });
      std::ranges::shuffle(longer, random_);
      while (longer.size() > most_chains / std::max<size_t>(followers.size(), 1) + 1) longer.pop_back();
      chains = std::move(longer);
    }
  }

 private:
  struct Chain {
    Sample sample;
    Tensor result;
  };

  /// Its own, then those with no optional output, and then guesses.
  static std::vector<Example> examples_of(const OpInfo& op) {
    std::vector<Example> examples;
    for (const std::string& notation : op.examples) {
      if (!is_graph(notation)) examples.push_back(Example::read(notation));
    }
    for (Example example : std::vector(examples)) {
      if (std::exchange(example.outputs, std::nullopt)) examples.push_back(example);
    }
    for (const auto& alternatives : guess_examples(op, false)) examples.push_back(Example::read(alternatives[0]));
    std::erase_if(examples, [](const Example& example) { return example.operands.empty(); });
    return examples;
  }

  static std::optional<Sample> sample_of(const Offer& offer) {
    try {
      Sample sample = make_sample(*offer.op, offer.example.notation(), offer.dtype);
      sample.label = text(versioned_name(*offer.op), " on ", sample.label);
      if (!sample.inputs.empty() && std::ranges::all_of(sample.inputs, &Tensor::has_shape)) return sample;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its constants do not suit the type
    }
    return std::nullopt;
  }

  void check_variations(const OpInfo& op, const Example& start, const std::vector<DType>& types) {
    Examiner examiner;
    examiner.fits = [&](const Example& example, DType dtype) {
      const std::optional<Sample> sample = sample_of({&op, example, dtype});
      return sample && reference_for(*sample);
    };
    examiner.check = [&](const Example& example, DType dtype, Change /*change*/) {
      const std::optional<Sample> sample = sample_of({&op, example, dtype});
      const std::optional<Claim> claim = sample ? check(*sample, 1, Depth::first_form) : std::nullopt;
      return !claim ? Verdict::refused : claim->nodes == 0 ? Verdict::taken_in_part : Verdict::taken;
    };
    vary(op, start, types, examiner);
  }

  /// Whether the pack takes the whole of the longer chain.
  bool extend(const Chain& chain, const Offer& follower, size_t length, std::vector<Chain>& longer) {
    if (!chain.result.has_shape() || follower.example.operands[0].elements) return false;
    const auto next = sample_of({follower.op, reading(follower.example, chain.result.shape()), chain.result.dtype()});
    if (!next || next->inputs[0].dtype() != chain.result.dtype()) return false;
    Sample joined = {chain.sample.label + ", then " + next->label, chained(chain.sample.model, next->model, false),
                     chain.sample.inputs};
    joined.inputs.insert(joined.inputs.end(), next->inputs.begin() + 1, next->inputs.end());
    const std::optional<Claim> claim = check(joined, length, Depth::first_form);
    if (!claim || claim->nodes < length) return false;
    longer.push_back({joined, claim->result});
    joined.label += ", with the value between the last two as an output too";
    joined.model = chained(chain.sample.model, next->model, true);
    check(joined, 1, Depth::first_form);
    return true;
  }

  static TrialOptions options_for(const Sample& sample, const Form& form) {
    TrialOptions options;
    for (const Tensor& input : sample.inputs) {
      const bool is_weight = form.has_weights && !options.inputs.empty();
      options.inputs.push_back(is_weight ? input : form.has_sizes ? Tensor::of_type(*input.abi()) : Tensor());
    }
    return options;
  }

  /// Nothing if the ops refuse the sample, or make too much of it.
  std::optional<Trial> reference_for(const Sample& sample, const Form& form = forms[1]) const {
    try {
      Trial trial = subject_.without_pack.compile(sample.model, options_for(sample, form));
      const auto is_large = [](const Tensor& type) { return type.has_shape() && type.count() > most_varied_elements; };
      if (std::ranges::none_of(trial.values, is_large)) return trial;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
    return std::nullopt;
  }

  /// Nothing if the CPU refuses the sample. Forms in which the pack takes fewer than `least_nodes` are not run.
  std::optional<Claim> check(const Sample& sample, size_t least_nodes, Depth depth) {
    const ThreadScope alone(1);
    findings_.trying(sample.label);
    const std::optional<Trial> reference = reference_for(sample);
    if (!reference) return std::nullopt;
    Claim claim;
    std::vector<Tensor> wanted;
    for (const Form& form : forms) {
      if (&form == &forms[1] && sample.inputs.size() == 1) continue;
      Trial trial;
      try {
        trial = bench_.compile(sample.model, options_for(sample, form));
      } catch (const Error& error) {
        if (!reference_for(sample, form)) continue;
        throw Fault(text("the model is refused ", form.description, ": ", error.what()));
      }
      if (claimed_nodes(trial) < least_nodes) continue;
      try {
        if (wanted.empty()) wanted = reference->run(sample.inputs);
      } catch (const Error&) {
        return std::nullopt;
      }
      compare(sample, form, trial, wanted, depth);
      claim = {std::max(claim.nodes, claimed_nodes(trial)), wanted.at(0)};
      if (depth == Depth::first_form) break;
    }
    return claim;
  }

  size_t claimed_nodes(const Trial& trial) const {
    size_t count = 0;
    for (const Trial::Node& node : trial.nodes)
      count += node.kernel.pack == subject_.pack.name ? node.claimed_nodes : 0;
    return count;
  }

  void compare(const Sample& sample, const Form& form, const Trial& trial, const std::vector<Tensor>& wanted,
               Depth depth) {
    const std::vector<Tensor> feeds = form.has_weights ? std::vector{sample.inputs[0]} : sample.inputs;
    const auto expect = [&](const std::string& how, const std::function<std::vector<Tensor>()>& compute) {
      or_fault(text("the result of the region, ", form.description, how, ", is not the same as on the CPU"), [&] {
        const std::vector<Tensor> got = compute();
        for (size_t i = 0; i < wanted.size(); ++i) {
          if (!is_finite(wanted[i])) continue;
          require_close(text("output ", i), got[i].on(nullptr), wanted[i], rounding_of(wanted[i], sample.inputs));
        }
      });
    };
    const Guard guard{.pack = subject_.pack.name, .has_run = [](const Schema&, const KernelInfo&) {}};
    expect("", [&] { return run_guarded(trial, feeds, guard); });
    findings_.checked(regions_part);
    if (depth == Depth::first_form) return;
    expect(", from the cache, on two threads and in a second call", [&] {
      const ThreadScope two(2);
      const Trial cached = bench_.compile(sample.model, options_for(sample, form));
      cached.run(halved(feeds));
      return cached.run(feeds);
    });
  }

  const Subject& subject_;
  const Workbench& bench_;
  Findings& findings_;
  std::vector<Offer> offers_;  // one for each op
  std::vector<Chain> starts_;  // one for each that the pack claims
  Random random_;
};

}  // namespace

void check_regions(const Subject& subject, const Workbench& bench, const std::function<bool(const Schema&)>& is_chosen,
                   Findings& findings) {
  RegionCheck check(subject, bench, findings);
  bool has_fault = false;
  const auto attempt = [&](const auto& step) {
    try {
      step();
    } catch (const Fault& fault) {
      findings.fault(fault.what());
      has_fault = true;
    }
  };
  for (const auto& [name, versions] : subject.catalog.ops) {
    const OpInfo& newest = versions.rbegin()->second;
    if (is_chosen(newest)) attempt([&] { check.check_alone(newest); });
  }
  // A wrong node would be found again in each of its chains.
  if (!has_fault) attempt([&] { check.check_chains(); });
}

}  // namespace tenon::checking
