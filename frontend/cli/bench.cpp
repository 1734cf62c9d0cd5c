// tenon bench
#include <cmath>
#include <fstream>
#include <random>
#include <sstream>

#include "frontend/cli/commands.hpp"
#include "frontend/cli/op_times.hpp"
#include "frontend/train/data_sets.hpp"
#include "frontend/train/progress.hpp"
#include "tenon/support/text.hpp"
#include "tenon/tuning.hpp"

namespace tenon::cli {
namespace {

/// Caches fill and clocks rise in this share of the time, which is not counted.
constexpr double warm_up_share = 0.1;
constexpr size_t fewest_runs = 3;
/// More would only raise the memory that is being measured.
constexpr size_t most_runs = 100'000;
constexpr size_t most_profiled_runs = 20;

std::map<std::string, Shape> parse_shapes(const Strings& given, const std::vector<ValueInfo>& inputs) {
  Strings known;
  for (const ValueInfo& input : inputs) known.push_back(input.name);
  std::map<std::string, Shape> shapes;
  for (const std::string& assignment : given) {
    const std::string name = assignment.substr(0, assignment.rfind('='));
    require(name != assignment, "--shape ", assignment, ": expected NAME=2,3,...");
    if (std::ranges::count(known, name) == 0)
      fail("--shape: the model has no input '", name, "'", suggest(name, known));
    Shape& shape = shapes[name] = {};
    std::istringstream sizes(assignment.substr(name.size() + 1));
    for (Setting size = ""; std::getline(sizes, size.text, ',');) {
      size.where = "--shape " + assignment;
      shape.push_back(size.as_integer());
    }
  }
  return shapes;
}

/// What `-i` gives, and for the rest random floats or zeros, where a free size is 1.
Tensors make_inputs(const Arguments& arguments, const std::vector<ValueInfo>& inputs) {
  Tensors arrays = load_inputs(arguments, inputs);
  std::map<std::string, Shape> shapes = parse_shapes(arguments.shapes, inputs);
  std::minstd_rand random;
  for (const auto& [name, type, symbols] : inputs) {
    if (arrays.contains(name)) continue;
    require(type.dtype() != DType::undefined && !type.is_sequence() && (type.rank() >= 0 || shapes.contains(name)),
            "the input '", name, "' cannot be generated; give it with -i");
    Shape shape;
    for (const Dim size : type.dims()) shape.push_back(size.known() ? size.raw() : 1);
    Tensor array(type.dtype(), shapes.contains(name) ? shapes[name] : shape);
    std::fill_n(array.raw(), array.bytes(), std::byte{0});
    for (int64_t i = 0; floats.contains(type.dtype()) && i < array.count(); ++i) {
      const float number = std::uniform_real_distribution<float>(-1, 1)(random);
      store_as(type.dtype(), &number, 1, array.raw() + i * size_of(type.dtype()));
    }
    arrays[name] = array;
  }
  return arrays;
}

/// getrusage would count the peak of the parent process too.
double peak_memory_mib() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) continue;
  double kib = 0;
  status >> kib;
  return kib / 1024;
}

double milliseconds_of(const std::function<void()>& call) {
  const Stopwatch clock;
  call();
  return clock.seconds() * 1e3;
}

void measure(const Arguments& arguments, const char* what, double load_seconds, const Tensors& inputs,
             const std::function<void()>& call) {
  const double first = milliseconds_of(call);
  for (const Stopwatch clock; clock.seconds() < arguments.seconds * warm_up_share;) call();
  std::vector<double> times;
  for (const Stopwatch clock;
       times.size() < fewest_runs || (clock.seconds() < arguments.seconds && times.size() < most_runs);) {
    times.push_back(milliseconds_of(call));
  }
  std::ranges::sort(times);
  const double median = times[times.size() / 2];
  const double slow = times[times.size() * 9 / 10];
  const double peak_mib = peak_memory_mib();

  const OpTimes op_times(call, std::clamp<size_t>(times.size() / 4, 1, most_profiled_runs));
  if (!arguments.trace.empty()) op_times.write_trace(arguments.trace);

  Json::Members shapes;
  std::vector<Strings> rows;
  for (const auto& [name, array] : inputs) {
    shapes.emplace_back(name, Json::array(array.shape()));
    rows.push_back({"input", text(name, ": ", array)});
  }
  if (arguments.json) {
    return print_json(Json::object({{"measured", what},
                                    {"inputs", Json::object(shapes)},
                                    {"load_ms", load_seconds * 1e3},
                                    {"first_ms", first},
                                    {"median_ms", median},
                                    {"min_ms", times[0]},
                                    {"p90_ms", slow},
                                    {"runs", times.size()},
                                    {"peak_memory_mib", peak_mib},
                                    {"ops", op_times.json()}}));
  }
  const auto ms = [](double time) {
    const double scale = time < 1 ? 1e4 : time < 100 ? 1e2 : 1;
    return text(std::round(time * scale) / scale, " ms");
  };
  print(text(what, ": ", ms(median)));
  rows.push_back({"runs", text(times.size(), "; the fastest ", ms(times[0]), ", 90% within ", ms(slow))});
  rows.push_back({"loading", ms(load_seconds * 1e3)});
  rows.push_back({"first run", ms(first)});
  rows.push_back({"peak memory", text(std::llround(peak_mib), " MiB")});
  print_table(rows);
  print("time per op:");
  print_table(op_times.table());
}

void bench_inference(const Arguments& arguments, const SessionFile& settings) {
  const Stopwatch clock;
  const InferenceSession session(load_adapted_model(settings), settings.options);
  const double load_seconds = clock.seconds();
  const Tensors inputs = make_inputs(arguments, session.inputs());
  std::vector<Tensor> in_order;
  for (const ValueInfo& input : session.inputs()) in_order.push_back(inputs.at(input.name));
  measure(arguments, "latency", load_seconds, inputs, [&] { session.run(in_order); });
}

void bench_training(const Arguments& arguments, const SessionFile& settings) {
  const Stopwatch clock;
  TrainingSession session = open_training(load_adapted_model(settings), settings.options, alone(settings.training));
  const double load_seconds = clock.seconds();
  const DataOptions& data = settings.data;
  Tensors batch;
  if (arguments.inputs.empty() && arguments.shapes.empty() && !data.train.empty()) {
    Batches batches = open_data_sets(session, settings, {}, {}).train;
    batch = batches.get(0).take(0, batches.size(0));
  } else {
    batch = make_inputs(arguments, session.inputs());
  }
  // The work is the same, and thousands of steps on one batch neither diverge nor drive its gradients to zero.
  session.set_rate_factor(0);
  measure(arguments, "step time", load_seconds, batch, [&] {
    for (int64_t i = 1; i < settings.loop.accumulate; ++i) session.accumulate(batch);
    session.step(batch);
  });
}

}  // namespace

int bench_command(const Arguments& arguments) {
  const SessionFile settings = load_settings(arguments);
  (settings.training.loss ? bench_training : bench_inference)(arguments, settings);
  return 0;
}

}  // namespace tenon::cli
