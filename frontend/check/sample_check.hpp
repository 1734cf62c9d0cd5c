// Checking an op on one sample, in all the ways in which a session may run it.
#pragma once

#include <optional>
#include <set>

#include "frontend/check/op_check.hpp"
#include "frontend/check/sample.hpp"
#include "frontend/check/turns.hpp"
#include "frontend/check/variations.hpp"

namespace tenon::checking {

/// What is checked of a sample, beside the pack's devices.
struct Scope {
  bool cpu = true;
  bool slopes = true;
  bool is_thorough = false;
  Change change = Change::none;
};

/// What the samples of one op share.
struct OpSubject {
  const Subject& subject;
  const OpInfo& op;
  Findings& findings;
  std::set<std::string> searched_for_races;
  /// The feeds of the last thorough sample that was not varied, forward and backward.
  std::vector<Tensor> earlier_feeds[2];
};

class SampleCheck {
 public:
  SampleCheck(OpSubject& shared, Sample sample, const Scope& scope);

  /// An Error if the op refuses the sample's shapes and attributes, or makes too much of them.
  void infer();
  /// An Error if the op refuses the sample. False if a result is not finite.
  bool run_forward();
  /// After run_forward. False if the op's gradient refuses the sample, where it may.
  bool check_all();

  bool has_run_kernel = false;  ///< of the pack's

 private:
  using Results = std::vector<Tensor>;

  /// One way to compile and run a sample.
  struct Way {
    bool backward = false;  ///< its outputs are the gradients
    bool fixed = false;     ///< the model has the inputs' sizes
    bool optimize = false;  ///< likewise; and forward, all inputs but the first are weights
    bool expand = false;
    bool is_brief = false;  ///< what a thorough check adds for each kernel has been done in another way
    int threads = 1;
    std::optional<Order> order;        ///< in place of real threads
    std::optional<size_t> only_input;  ///< needs a gradient
    std::optional<Results> seeds;      ///< in place of the sample's
  };

  struct Compiled {
    Trial trial;
    std::vector<Tensor> feeds;
  };

  bool has_gradient(size_t input) const;
  bool is_own_rewrite(const Trial::Rule& rule) const;
  bool involves_pack(const Trial& trial) const;

  Compiled compile(const Workbench& bench, const Way& way) const;
  Results run(const Workbench& bench, const Way& way);
  Results run(const Compiled& compiled, bool is_brief);
  std::optional<Results> attempt(const Workbench& bench, const Way& way);
  std::optional<Results> run_backward();

  void expect(const Results& wanted, const Way& plain, const std::string& how,
              const std::function<Results()>& compute) const;
  std::optional<std::vector<double>> sensitivity(const Results& wanted, const Way& plain) const;

  void check_threads(const Way& plain, const Results& wanted);
  void check_session(const Way& plain, const Results& wanted);
  void check_on_cpu(const Way& plain, const Results& wanted);
  void check_on_devices(const Way& plain, const Results& wanted);
  void check_gradients(const Results& gradients);
  void check_partial_gradients(const Results& gradients);
  void check_large_values(bool with_gradients) const;

  OpSubject& shared_;
  const Subject& subject_;
  const OpInfo& op_;
  Sample sample_;
  Scope scope_;
  Random random_;
  std::set<std::string> gradient_rules_;
  bool needs_sizes_ = false;  ///< the op refuses a model that leaves them open
  int regions_ = 0;           ///< of parallel work, in the last run that had an order
  Results outputs_;
  Results seeds_;  ///< by output: its gradient, or no data
};

}  // namespace tenon::checking
