// The commands of `tenon`. Each returns the exit status, and throws Error for bad input.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "frontend/data/json.hpp"
#include "tenon/session_file.hpp"

namespace tenon::cli {

using Strings = std::vector<std::string>;

/// The command line, of which each command reads its part.
struct Arguments {
  Strings words;       ///< all of it, after the program's name
  std::string source;  ///< a model or a session file
  Strings plugins;
  std::string threads;
  std::string device;
  Strings overrides;

  Strings inputs;
  Strings shapes;
  Strings fetch;
  Strings of;
  Strings wrt;
  Strings folders;
  std::string output;
  std::string weights;
  std::string op;
  std::string trace;
  std::string pack;
  std::string language = "cpp";
  std::string folder;
  std::string decoder;
  std::string adapter;
  std::string prompt;
  int64_t max_tokens = 256;
  int64_t top_k = 0;
  double top_p = 1;
  std::optional<double> temperature;
  std::optional<uint64_t> seed;
  unsigned timeout = 300;
  double seconds = 2;
  bool quick = false;
  bool resume = false;
  bool standard = false;
  bool json = false;
  bool dot = false;
  bool markdown = false;
};

int train_command(const Arguments& arguments);
int eval_command(const Arguments& arguments);
int run_command(const Arguments& arguments);
int generate_command(const Arguments& arguments);
int grad_command(const Arguments& arguments);
int convert_command(const Arguments& arguments);
int inspect_command(const Arguments& arguments);
int bench_command(const Arguments& arguments);
int test_command(const Arguments& arguments);
int packs_command(const Arguments& arguments);
int ops_command(const Arguments& arguments);
int pack_new_command(const Arguments& arguments);
int pack_check_command(const Arguments& arguments);

/// The session file, or settings that only name the model, with the command line's over them.
SessionFile load_settings(const Arguments& arguments);

/// Takes the model that training wrote, if there is one, unless the command line names the model or the weights.
void choose_trained_model(SessionFile& settings, const Arguments& arguments, const char* doing);

/// For a command that looks at a session in one process, whatever `replicas` says.
inline TrainingOptions alone(TrainingOptions training) {
  training.replicas = 1;
  return training;
}

/// The arrays that `-i` names, in the element types of `inputs` and `overridable`. Any other array is an error.
Tensors load_inputs(const Arguments& arguments, const std::vector<ValueInfo>& inputs,
                    const std::vector<ValueInfo>& overridable = {});

/// A line on stdout.
void print(const std::string& line);
void print_json(const Json& json);

/// Indented, aligned columns.
void print_table(const std::vector<Strings>& rows);

}  // namespace tenon::cli
