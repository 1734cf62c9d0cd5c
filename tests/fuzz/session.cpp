// A session file is read, and trains for two steps.
#include "tenon/trainer.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tenon::fuzz {
namespace {

/// Keeps the session to this process and its own folder, whatever the file says.
void confine(SessionFile& settings) {
  settings.model = project() / "model.onnx";
  settings.output = project() / "out";
  for (auto* sources : {&settings.data.train, &settings.data.validation}) {
    for (ArraySource& source : *sources) source.file = project() / source.file.filename();
  }
  settings.options.plugins.clear();
  settings.options.device = "cpu";
  settings.options.threads = 1;
  settings.training.replicas = 1;
}

void train(std::string_view yaml) {
  SessionFile settings = SessionFile::load(put("session.yaml", yaml));
  confine(settings);
  std::filesystem::remove_all(settings.output);
  TrainingSession session(settings.load_model(), settings.options, settings.training);
  fit(session, settings, {.show_progress = false, .should_stop = [&] { return session.steps_done() >= 2; }});
}

}  // namespace
}  // namespace tenon::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tenon::fuzz;
  attempt([&] { train(as_chars(data, size)); });
  return 0;
}
