#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <csignal>
#include <cstdio>

#include "frontend/cli/commands.hpp"
#include "tenon/support/text.hpp"

namespace tenon::cli {
namespace {

constexpr int bad_input = 1;
constexpr int bad_usage = 2;

using Command = int (*)(const Arguments&);

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "tenon " TENON_VERSION);
    app_.require_subcommand(1);
    add_training_commands();
    add_model_commands();
    add_generate_command();
    add_pack_commands();
  }

  int run(int argc, char** argv) {
    if (argc == 1) return usage_error(app_.help());
    Strings known;
    for (const CLI::App* command : app_.get_subcommands({})) known.push_back(command->get_name());
    if (const std::string name = argv[1]; !name.starts_with('-') && std::ranges::find(known, name) == known.end()) {
      return usage_error(text("tenon: unknown command '", name, "'", suggest(name, known), "\n"));
    }
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : bad_usage;
    }
    arguments_.words.assign(argv + 1, argv + argc);
    return chosen_(arguments_);
  }

 private:
  static int usage_error(const std::string& message) {
    std::fputs(message.c_str(), stderr);
    return bad_usage;
  }

  /// An option that may repeat, with one value each time.
  static CLI::Option* repeated(CLI::App* command, const char* name, Strings& values, const char* form,
                               const char* help) {
    return command->add_option(name, values, help)->type_name(form)->allow_extra_args(false);
  }

  CLI::App* add(const char* name, Command function, const char* source, const char* help, CLI::App* parent = nullptr) {
    CLI::App* command = (parent != nullptr ? parent : &app_)->add_subcommand(name, help);
    command->callback([this, function] { chosen_ = function; });
    if (source != nullptr) command->add_option("FILE", arguments_.source, source)->type_name("")->required();
    const auto is_assignment = [](const std::string& given) {
      return std::string(given.find('=') == std::string::npos ? "expected KEY.PATH=VALUE" : "");
    };
    for (CLI::Option* option :
         {repeated(command, "--plugins", arguments_.plugins, "DIR", "Looks here for packs first; may repeat"),
          command->add_option("--threads", arguments_.threads, "Default: the cores that this process may use")
              ->type_name("N")
              ->check(CLI::TypeValidator<unsigned>("")),
          command->add_option("--device", arguments_.device, "cpu, or one that a pack registers")->type_name("NAME"),
          repeated(command, "--set", arguments_.overrides, "KEY.PATH=VALUE", "Overrides the session file; may repeat")
              ->check(is_assignment)}) {
      option->group("Session options");
    }
    return command;
  }

  CLI::Option* add_output(CLI::App* command, const char* help) {
    return command->add_option("-o,--output", arguments_.output, help)->type_name("FILE");
  }
  void add_inputs(CLI::App* command) {
    repeated(command, "-i,--input", arguments_.inputs, "[NAME=]FILE", "Named arrays, or one input's; may repeat");
  }
  CLI::Option* add_json(CLI::App* command) { return command->add_flag("--json", arguments_.json, "Prints JSON"); }

  void add_training_commands() {
    CLI::App* train = add("train", train_command, "A session file", "Trains a model and writes its output folder");
    train->add_flag("--resume", arguments_.resume, "Continues from the newest whole checkpoint, if there is one");

    CLI::App* eval = add("eval", eval_command, "A session file", "Gives the loss and metrics on the validation data");
    eval->add_option("--checkpoint", arguments_.weights, "Takes the weights from this checkpoint")->type_name("FILE");
    add_json(eval);
  }

  void add_model_commands() {
    const char* source = "A model or a session file";
    CLI::App* run = add("run", run_command, source, "Runs a model on arrays, or on a table");
    add_inputs(run);
    add_output(run, "An .npz, .npy or .safetensors file, or for a table .csv; without it the outputs are printed");
    repeated(run, "--fetch", arguments_.fetch, "NAME", "Adds an inner value to the outputs; may repeat");

    CLI::App* grad = add("grad", grad_command, source, "Writes a model's forward and backward graph");
    repeated(grad, "--of", arguments_.of, "Y,...", "Each gets an input Y.grad")->delimiter(',')->required();
    repeated(grad, "--wrt", arguments_.wrt, "X,...", "Each gets an output X.grad")->delimiter(',')->required();
    add_output(grad, "The .onnx file to write")->required();

    CLI::App* convert = add("convert", convert_command, source, "Writes a model in ONNX's binary form");
    convert->add_flag("--standard", arguments_.standard, "Rewrites other domains' ops into standard ONNX");
    add_output(convert, "The .onnx file to write, or a .safetensors file for its parameters")->required();

    CLI::App* inspect = add("inspect", inspect_command, source, "Shows a model's values, nodes and weights");
    inspect->add_flag("--dot", arguments_.dot, "Prints the graph for Graphviz")->excludes(add_json(inspect));

    CLI::App* bench = add("bench", bench_command, source, "Measures a model's latency, or a training step's time");
    add_inputs(bench);
    repeated(bench, "--shape", arguments_.shapes, "NAME=2,3,...", "The shape of a generated input; may repeat");
    bench->add_option("--seconds", arguments_.seconds, "How long to measure; default 2")->type_name("S");
    bench->add_option("--profile", arguments_.trace, "Writes a trace that Perfetto opens")->type_name("TRACE.json");
    add_json(bench);

    CLI::App* test = add("test", test_command, nullptr, "Runs folders in ONNX's test layout");
    test->add_option("DIR", arguments_.folders, "A test's folder, or a folder of them")->type_name("")->required();
  }

  void add_generate_command() {
    CLI::App* generate = add("generate", generate_command, nullptr, "Continues a text with a language model");
    generate->add_option("FOLDER", arguments_.folder, "Has an ONNX decoder and a tokenizer.json")
        ->type_name("")
        ->required();
    generate->add_option("--prompt", arguments_.prompt, "The text to continue; - reads stdin")->required();
    generate->add_option("--model", arguments_.decoder, "Picks one of several decoders")->type_name("FILE");
    generate->add_option("--adapter", arguments_.adapter, "A LoRA adapter in PEFT's layout")->type_name("DIR");
    generate->add_option("--max-tokens", arguments_.max_tokens, "Default: 256")->type_name("N");
    generate->add_option("--temperature", arguments_.temperature, "Samples; the default is the likeliest token")
        ->type_name("T");
    generate->add_option("--top-k", arguments_.top_k, "Samples from the K likeliest tokens")->type_name("K");
    generate->add_option("--top-p", arguments_.top_p, "Samples from the fewest whose probabilities reach P")
        ->type_name("P");
    generate->add_option("--seed", arguments_.seed, "For sampling; default 0")->type_name("N");
  }

  void add_pack_commands() {
    add_json(add("packs", packs_command, nullptr, "Lists the packs and devices"));

    CLI::App* ops = add("ops", ops_command, nullptr, "Lists the ops, or shows one's schemas");
    ops->add_option("NAME", arguments_.op, "Such as Conv or com.acme.Cube")->type_name("");
    ops->add_flag("--markdown", arguments_.markdown, "Prints a page of documentation")->excludes(add_json(ops));

    CLI::App* pack = app_.add_subcommand("pack", "Makes a new pack, or checks a built one")->require_subcommand(1);
    CLI::App* make = add("new", pack_new_command, nullptr, "Makes a CMake project with one differentiable op", pack);
    make->add_option("NAME", arguments_.pack, "The pack's name, and its folder")->type_name("")->required();
    make->add_option("--lang", arguments_.language, "Default: cpp")->check(CLI::IsMember({"cpp", "c"}));
    CLI::App* check =
        add("check", pack_check_command, nullptr, "Tests a built pack; status 1 if it finds a fault", pack);
    check->add_option("FILE", arguments_.pack, "The pack's .so file")->type_name("")->required();
    check->add_option("--timeout", arguments_.timeout, "The seconds that one input may take; default 300")
        ->type_name("S");
    check->add_option("--op", arguments_.op, "Checks only this op")->type_name("NAME");
    check->add_flag("--quick", arguments_.quick, "Runs the examples as they are, and does not search for races");
    add_json(check);
  }

  CLI::App app_{"Runs and trains ONNX models.", "tenon"};
  Arguments arguments_;
  Command chosen_ = nullptr;
};

}  // namespace
}  // namespace tenon::cli

int main(int argc, char** argv) {
  // A write past the limit on a file's size then fails with a message, as on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const int status = tenon::cli::Parser().run(argc, argv);
    tenon::require(std::fflush(stdout) == 0 && std::ferror(stdout) == 0, "cannot write the results to stdout");
    return status;
  } catch (const std::exception& error) {
    const bool out_of_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    std::fflush(stdout);
    // In one piece, or the messages of replicas would interleave.
    const std::string cause = out_of_memory ? "out of memory" : error.what();
    std::fputs(("tenon: error: " + cause + "\n").c_str(), stderr);
    return tenon::cli::bad_input;
  }
}
