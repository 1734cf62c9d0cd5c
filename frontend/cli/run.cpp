// tenon run, grad and convert
#include <optional>
#include "frontend/cli/commands.hpp"
#include "frontend/train/predictions.hpp"
#include "tenon/arrays.hpp"
#include "tenon/support/files.hpp"
#include "tenon/tuning.hpp"

namespace tenon::cli {
namespace {

/// Of a tensor with more elements than this, only the ends of each axis are printed.
constexpr int64_t most_printed = 1000;
constexpr int64_t printed_at_each_end = 3;

/// Types of 8 bits or fewer that are neither integers nor bool show their bits.
std::string element_text(const Tensor& tensor, int64_t index) {
  const std::byte* element = tensor.raw() + index * size_of(tensor.dtype());
  if (tensor.dtype() == DType::boolean) return *element != std::byte{0} ? "true" : "false";
  if (tensor.dtype() == DType::string) return text("\"", Tensor::wrap(DType::string, {}, element).strings()[0], "\"");
  char digits[32];
  if (integers.contains(tensor.dtype())) {
    std::string number;
    dispatch_integers(tensor.dtype(), [&](auto zero) { number = to_text(tensor.data<decltype(zero)>()[index]); });
    return number;
  }
  if (floats.contains(tensor.dtype())) {
    double number = 0;
    load_as(tensor.dtype(), element, 1, &number);
    std::snprintf(digits, sizeof digits, tensor.dtype() == DType::float64 ? "%.15g" : "%.7g", number);
  } else {
    std::snprintf(digits, sizeof digits, "0x%02x", static_cast<unsigned>(*element));
  }
  return digits;
}

/// In nested brackets, as NumPy prints. `position` counts the blocks of this rank that come before.
std::string elements_text(const Tensor& tensor, int axis = 0, int64_t position = 0) {
  if (axis == tensor.rank()) return element_text(tensor, position);
  const int64_t size = tensor.shape()[axis];
  Strings parts;
  for (int64_t i = 0; i < size && tensor.count() > 0; ++i) {
    if (tensor.count() > most_printed && size > 2 * printed_at_each_end && i == printed_at_each_end) {
      parts.emplace_back("...");
      i = size - printed_at_each_end;
    }
    parts.push_back(elements_text(tensor, axis + 1, position * size + i));
  }
  return "[" + join(parts, axis + 1 == tensor.rank() ? ", " : ",\n" + std::string(axis + 1, ' ')) + "]";
}

void print_value(const std::string& name, const Tensor& value) {
  if (value.is_none()) return print(name + ": none");
  if (value.is_maps()) {
    print_value(name + ".keys", value.keys());
    return print_value(name, value.values());
  }
  if (!value.is_sequence()) return print(text(name, ": ", value, "\n", elements_text(value)));
  print(text(name, ": a sequence of ", value.count()));
  for (int64_t i = 0; i < value.count(); ++i) print_value(text(name, ".", i), value.items()[i]);
}

/// Puts this replica's number in place of each `{rank}` in the paths.
Arguments with_rank(Arguments arguments, const SessionOptions& options) {
  constexpr std::string_view marker = "{rank}";
  const auto fill = [&](std::string& path) {
    for (size_t at = 0; (at = path.find(marker, at)) != std::string::npos;) {
      path.replace(at, marker.size(), to_text(Replicas::join(options).rank()));
    }
  };
  std::ranges::for_each(arguments.inputs, fill);
  fill(arguments.output);
  return arguments;
}

int run_on_tables(SessionFile settings, const Arguments& arguments) {
  require(!settings.data.arrays.empty(),
          "a table or a folder needs a session file, whose data.arrays says how each input comes from its columns");
  const std::filesystem::path output = arguments.output;
  std::vector<ArraySource> sources;
  for (const std::string& table : arguments.inputs) {
    std::error_code absent;
    require(!std::filesystem::equivalent(table, output, absent), "the predictions would replace the table ", table);
    sources.push_back({"", table});
  }
  if (!settings.settings["adapter"]) choose_trained_model(settings, arguments, "running");
  const Predictions predictions(settings, sources, arguments.fetch);

  const DataOptions& data = settings.data;
  const char delimiter = data.delimiter != 0 ? data.delimiter : data.decimal == ',' ? ';' : ',';
  const std::string extension = lowercase(output.extension().string());
  if (output.empty()) {
    const std::string csv = predictions.as_csv(delimiter, false);
    std::fwrite(csv.data(), 1, csv.size(), stdout);
  } else if (extension == ".csv" || extension == ".tsv") {
    write_atomically(output, predictions.as_csv(extension == ".tsv" ? '\t' : delimiter, true));
  } else {
    write_arrays(output, predictions.as_arrays());
  }
  return 0;
}

}  // namespace

int run_command(const Arguments& given) {
  const SessionFile settings = load_settings(given);
  const Arguments arguments = with_rank(given, settings.options);
  if (std::ranges::any_of(arguments.inputs, tables::is_table)) return run_on_tables(settings, arguments);
  const InferenceSession session(load_adapted_model(settings), settings.options, arguments.fetch);
  std::optional<StatefulSession> series;
  if (!settings.options.state.entries().empty()) series = session.with_state();
  const Tensors outputs = series ? series->run(load_inputs(arguments, series->inputs(), {}))
                                 : session.run(load_inputs(arguments, session.inputs(), session.overridable()));
  if (arguments.output.empty()) {
    for (const ValueInfo& output : series ? series->outputs() : session.outputs())
      print_value(output.name, outputs.at(output.name));
  } else {
    write_arrays(arguments.output, outputs);
  }
  return 0;
}

int grad_command(const Arguments& arguments) {
  const SessionFile settings = load_settings(arguments);
  grad(load_adapted_model(settings), arguments.of, arguments.wrt, settings.options).save(arguments.output);
  return 0;
}

int convert_command(const Arguments& arguments) {
  const SessionFile settings = load_settings(arguments);
  const Model model = load_adapted_model(settings);
  if (is_safetensors(arguments.output)) {
    save_framework_weights(model, arguments.output, settings.options);
  } else {
    (arguments.standard ? to_standard(model, settings.options) : model).save(arguments.output);
  }
  return 0;
}

}  // namespace tenon::cli
