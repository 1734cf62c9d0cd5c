// tenon train and eval
#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "frontend/cli/commands.hpp"
#include "tenon/inspect.hpp"
#include "tenon/support/text.hpp"
#include "tenon/trainer.hpp"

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
  TrainingSession session(settings.load_model(), settings.options, settings.training);
  const FitOptions options{.resume = arguments.resume, .should_stop = [] { return caught_signal != 0; }};
  return fit(session, settings, options) == FitEnd::interrupted ? signal_status + caught_signal : 0;
}

int eval(SessionFile settings, const Arguments& arguments) {
  choose_trained_model(settings, arguments, "evaluating");
  const Model model = settings.load_model();
  if (arguments.weights.empty()) keep_weights(settings, model);
  TrainingSession session(model, settings.options, settings.training);
  if (!arguments.weights.empty()) load_checkpoint(session, arguments.weights);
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
  return on_replicas(arguments, settings, train);
}

int eval_command(const Arguments& arguments) { return on_replicas(arguments, load_training_settings(arguments), eval); }

}  // namespace tenon::cli
