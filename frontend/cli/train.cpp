// tenon train and eval
#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "frontend/cli/commands.hpp"
#include "frontend/train/run_files.hpp"
#include "tenon/inspect.hpp"
#include "tenon/outline.hpp"
#include "tenon/support/text.hpp"
#include "tenon/trainer.hpp"
#include "tenon/tuning.hpp"

namespace tenon::cli {
namespace {

/// The shell's convention: the status of a program that a signal stopped is this plus the signal's number.
constexpr int signal_status = 128;

std::atomic<int> caught_signal = 0;

/// Ctrl-C or Ctrl-\ a second time ends the process at once.
void note_signal(int number) {
  if (caught_signal.exchange(number) == number && (number == SIGINT || number == SIGQUIT)) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

/// Those by which a user, a terminal, a scheduler or a limit ends a process. Under nohup, SIGHUP stays ignored.
void catch_ending_signals() {
  for (const int number : {SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGPWR}) {
    std::signal(number, note_signal);
  }
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) std::signal(SIGHUP, note_signal);
}

/// Training goes on when nobody reads its progress. The number of a stream that is closed would go to the next file
/// that is opened, and the progress with it.
void outlive_the_streams() {
  std::signal(SIGPIPE, SIG_IGN);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

SessionFile load_training_settings(const Arguments& arguments) {
  SessionFile settings = load_settings(arguments);
  require(settings.training.loss || is_session_file(arguments.source), arguments.source,
          " is no session file; expected a name that ends in .yaml");
  return settings;
}

/// Runs `work` as one of the replicas that mpirun started. Without mpirun, it starts those that the settings ask for.
int on_replicas(const Arguments& arguments, SessionFile settings, int (*work)(SessionFile, const Arguments&)) {
  const Replicas replicas = Replicas::join(settings.options);
  if (replicas.count() == 1 && settings.training.replicas == 1) return work(settings, arguments);
  if (replicas.count() == 1) {
    Strings command = {std::filesystem::read_symlink("/proc/self/exe")};
    command.insert(command.end(), arguments.words.begin(), arguments.words.end());
    return Replicas::launch(settings.options, settings.training.replicas, command);
  }
  if (settings.training.replicas == 1) settings.training.replicas = replicas.count();
  settings.options.threads = replicas.threads(settings.options);
  return within([&] { return text("replica ", replicas.rank()); }, [&] { return work(settings, arguments); });
}

/// `init` would replace the weights that are to be evaluated; it stays only for those that the model lacks.
void keep_weights(SessionFile& settings, const Model& model) {
  Setting& init = settings.training.init;
  if (!init) return;
  const std::vector<ValueInfo> inputs = inputs_of(model);
  std::erase_if(init.items, [&](const Setting& pattern) {
    return std::ranges::none_of(inputs, [&](const ValueInfo& input) {
      return input.name == pattern.key || ::fnmatch(pattern.key.c_str(), input.name.c_str(), 0) == 0;
    });
  });
}

int train(SessionFile settings, const Arguments& arguments) {
  catch_ending_signals();
  TrainingSession session = open_training(load_adapted_model(settings), settings.options, settings.training);
  const FitOptions options{.resume = arguments.resume, .should_stop = [] { return caught_signal != 0; }};
  return fit(session, settings, options) == FitEnd::interrupted ? signal_status + caught_signal : 0;
}

/// A trained model has its head and its adapter, whose weights the patterns may no longer match.
void forget_tuning(TrainingOptions& training) {
  if (!training.lora && !training.head) return;
  training.lora = training.head = training.trainable = training.freeze = training.optimizer = {};
}

/// Training with metrics leaves the model's own loss out of what it saves, so that it needs no labels.
bool lacks_own_loss(const Model& model, const Setting& loss) {
  Strings values = output_names(model);
  for (const NodeOutline& node : nodes_of(model)) values.insert(values.end(), node.outputs.begin(), node.outputs.end());
  const auto is_missing = [&](const Setting& term) {
    return !term["type"] && term["output"] && std::ranges::count(values, term["output"].text) == 0;
  };
  return loss.kind == Setting::Kind::list ? std::ranges::any_of(loss.items, is_missing) : is_missing(loss);
}

TrainingSession open_checkpoint(const SessionFile& settings, const std::filesystem::path& checkpoint) {
  TrainingSession session = open_training(load_adapted_model(settings), settings.options, settings.training);
  load_checkpoint(session, checkpoint);
  return session;
}

TrainingSession open_for_evaluation(const SessionFile& given, const Arguments& arguments) {
  if (!arguments.weights.empty()) return open_checkpoint(given, arguments.weights);
  SessionFile settings = given;
  if (settings.adapter.empty()) choose_trained_model(settings, arguments, "evaluating");
  const Model model = load_adapted_model(settings);
  const bool is_output = settings.model != given.model;
  if (is_output && lacks_own_loss(model, settings.training.loss)) {
    const auto checkpoints = list_checkpoints(settings.output);
    require(!checkpoints.empty(), settings.model.string(),
            " has no loss any more, and there is no checkpoint beside it");
    return open_checkpoint(given, checkpoints.rbegin()->second);
  }
  const auto sets_model = [](const std::string& assignment) { return assignment.starts_with("model="); };
  if (is_output || !settings.adapter.empty() || std::ranges::any_of(arguments.overrides, sets_model))
    forget_tuning(settings.training);
  keep_weights(settings, model);
  return open_training(model, settings.options, settings.training);
}

int eval(SessionFile settings, const Arguments& arguments) {
  TrainingSession session = open_for_evaluation(settings, arguments);
  const auto results = evaluate(session, settings);
  if (!session.replicas().leads()) return 0;
  if (arguments.json) {
    print_json(Json::object({results.begin(), results.end()}));
  } else {
    for (const auto& [name, value] : results) print(text(name, " ", value));
  }
  return 0;
}

}  // namespace

int train_command(const Arguments& arguments) {
  outlive_the_streams();
  const SessionFile settings = load_training_settings(arguments);
  require(!settings.output.empty(), "the key 'output' is missing");
  if (!settings.training.optimizer) settings.settings.refuse("train.optimizer is missing");
  if (!settings.adapter.empty())
    settings.settings["adapter"].refuse("is for inference; train.lora.from goes on from an adapter");
  return on_replicas(arguments, settings, train);
}

int eval_command(const Arguments& arguments) { return on_replicas(arguments, load_training_settings(arguments), eval); }

}  // namespace tenon::cli
