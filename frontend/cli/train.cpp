// tenon train and eval
#include <fnmatch.h>

#include <atomic>
#include <csignal>

#include "core/session/inspect.hpp"
#include "core/support/log.hpp"
#include "frontend/cli/commands.hpp"
#include "tenon/trainer.hpp"

namespace tenon::cli {
namespace {

/// The shell's convention: the status of a program that a signal stopped is this plus the signal's number.
constexpr int signal_status = 128;

std::atomic<int> caught_signal = 0;

/// Ctrl-C a second time ends the process at once.
void note_signal(int number) {
  if (caught_signal.exchange(number) == SIGINT && number == SIGINT) {
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
}

SessionFile load_training_settings(const Arguments& arguments) {
  SessionFile settings = load_settings(arguments);
  require(settings.training.loss || is_session_file(arguments.source), arguments.source,
          " is no session file; expected a name that ends in .yaml");
  return settings;
}

/// What training wrote, unless the command line names the model or the weights.
void choose_trained_model(SessionFile& settings, const Arguments& arguments) {
  const auto sets_model = [](const std::string& assignment) { return assignment.starts_with("model="); };
  if (!arguments.weights.empty() || std::ranges::any_of(arguments.overrides, sets_model)) return;
  const std::filesystem::path trained = settings.output / "model.onnx";
  if (!settings.output.empty() && std::filesystem::exists(trained)) settings.model = trained;
  log::info("evaluating " + settings.model.string());
}

/// `init` would replace the weights that are to be evaluated; it stays only for those that the model lacks.
void keep_weights(SessionFile& settings, const Model& model) {
  Setting& init = settings.training.init;
  if (!init) return;
  const std::vector<ValueInfo> inputs = inspect(model, settings.options).inputs;
  std::erase_if(init.items, [&](const Setting& pattern) {
    return std::ranges::none_of(inputs, [&](const ValueInfo& input) {
      return input.name == pattern.key || ::fnmatch(pattern.key.c_str(), input.name.c_str(), 0) == 0;
    });
  });
}

}  // namespace

int train_command(const Arguments& arguments) {
  const SessionFile settings = load_training_settings(arguments);
  require(!settings.output.empty(), "the key 'output' is missing");
  if (!settings.training.optimizer) settings.settings.refuse("train.optimizer is missing");
  std::signal(SIGINT, note_signal);
  std::signal(SIGTERM, note_signal);
  TrainingSession session(settings.load_model(), settings.options, settings.training);
  const FitOptions options{.resume = arguments.resume, .should_stop = [] { return caught_signal != 0; }};
  return fit(session, settings, options) == FitEnd::interrupted ? signal_status + caught_signal : 0;
}

int eval_command(const Arguments& arguments) {
  SessionFile settings = load_training_settings(arguments);
  choose_trained_model(settings, arguments);
  const Model model = settings.load_model();
  if (arguments.weights.empty()) keep_weights(settings, model);
  TrainingSession session(model, settings.options, settings.training);
  if (!arguments.weights.empty()) load_checkpoint(session, arguments.weights);
  const auto results = evaluate(session, settings);
  if (arguments.json) {
    print_json(Json::object({results.begin(), results.end()}));
  } else {
    for (const auto& [name, value] : results) print(text(name, " ", value));
  }
  return 0;
}

}  // namespace tenon::cli
