// A table with the columns a to e and `class` is read as CSV and as JSONL, and trains for two steps.
#include "tenon/trainer.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tenon::fuzz {
namespace {

const char* const session_over_table = R"(
  model: model.onnx
  threads: 1
  data:
    arrays: {x: {type: numbers, columns: [a, b, c, d, e], standardize: true}, label: {type: classes, column: class}}
    batch_size: 2
    validation: 0.3
  train: {loss: {type: cross_entropy, output: y, target: label}, optimizer: sgd, steps: 2}
  output: out)";

void train_on(const std::filesystem::path& table) {
  const auto settings = SessionFile::load(put("table.yaml", session_over_table), {"data.train=" + table.string()});
  std::filesystem::remove_all(settings.output);
  TrainingSession session(settings.load_model(), settings.options, settings.training);
  fit(session, settings, {.show_progress = false});
}

}  // namespace
}  // namespace tenon::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tenon::fuzz;
  for (const char* name : {"table.csv", "table.jsonl"}) attempt([&] { train_on(put(name, as_chars(data, size))); });
  return 0;
}
