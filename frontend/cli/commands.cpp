// What the commands share.
#include "frontend/cli/commands.hpp"

#include <cstdio>

#include "frontend/data/batches.hpp"
#include "tenon/arrays.hpp"
#include "tenon/support/log.hpp"
#include "tenon/support/text.hpp"

namespace tenon::cli {
namespace {

/// A longer cell pushes the rest of its own row along, and not the whole column.
constexpr size_t widest_column = 48;

/// Names and paths may both hold '='.
ArraySource parse_source(const std::string& given, const std::vector<ValueInfo>& inputs) {
  for (const ValueInfo& input : inputs) {
    if (given.starts_with(input.name + "=")) return {input.name, given.substr(input.name.size() + 1)};
  }
  const size_t equals = given.find('=');
  std::error_code unreadable;
  if (equals == std::string::npos || std::filesystem::exists(given, unreadable)) return {"", given};
  return {given.substr(0, equals), given.substr(equals + 1)};
}

}  // namespace

SessionFile load_settings(const Arguments& arguments) {
  Setting tree;
  if (is_session_file(arguments.source)) {
    tree = read_session_file(arguments.source);
  } else if (!arguments.source.empty()) {
    set_keyword(tree, "model", arguments.source);
  }
  for (const std::string& assignment : arguments.overrides) set_assignment(tree, assignment);
  if (!arguments.threads.empty()) set_keyword(tree, "threads", arguments.threads);
  if (!arguments.device.empty()) set_keyword(tree, "device", arguments.device);
  SessionFile settings(std::move(tree));
  auto& plugins = settings.options.plugins;
  plugins.insert(plugins.begin(), arguments.plugins.begin(), arguments.plugins.end());
  return settings;
}

void choose_trained_model(SessionFile& settings, const Arguments& arguments, const char* doing) {
  const auto sets_model = [](const std::string& assignment) { return assignment.starts_with("model="); };
  if (!arguments.weights.empty() || std::ranges::any_of(arguments.overrides, sets_model)) return;
  const std::filesystem::path trained = settings.output / "model.onnx";
  if (!settings.output.empty() && std::filesystem::exists(trained)) settings.model = trained;
  log::info(text(doing, " ", settings.model.string()));
}

Tensors load_inputs(const Arguments& arguments, const std::vector<ValueInfo>& inputs,
                    const std::vector<ValueInfo>& overridable) {
  std::vector<ValueInfo> all = inputs;
  all.insert(all.end(), overridable.begin(), overridable.end());
  std::vector<ArraySource> sources;
  for (const std::string& given : arguments.inputs) sources.push_back(parse_source(given, all));
  Strings offered;
  Tensors arrays = read_arrays(sources, all, &offered);

  Strings known;
  for (const ValueInfo& input : all) {
    known.push_back(input.name);
    if (arrays.contains(input.name)) arrays[input.name] = converted_for(input, arrays[input.name]);
  }
  for (const std::string& name : offered) {
    if (!arrays.contains(name)) fail("the model has no input '", name, "'", suggest(name, known));
  }
  return arrays;
}

void print(const std::string& line) { std::puts(line.c_str()); }

void print_json(const Json& json) { print(to_text(json)); }

void print_table(const std::vector<Strings>& rows) {
  std::vector<size_t> widths;
  for (const Strings& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], std::min(row[i].size(), widest_column));
  }
  for (const Strings& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += "  " + row[i] + std::string(widths[i] - std::min(widths[i], row[i].size()), ' ');
    }
    print(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

}  // namespace tenon::cli
