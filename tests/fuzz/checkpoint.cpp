// A checkpoint is read as it is. Then it is given the right checksum, and training resumes from it.
#include "frontend/train/checkpoint.hpp"

#include "tenon/trainer.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tenon::fuzz {
namespace {

const char* const session_file = R"(
model: model.onnx
threads: 1
data: {train: train.npz, validation: validation.npz, batch_size: 4, shuffle: false}
train: {loss: {type: cross_entropy, output: y, target: label}, steps: 1000, early_stopping: 3}
output: out)";

void resume(std::string_view bytes) {
  Safetensors content = parse_safetensors({bytes});
  SessionFile settings = SessionFile::load(put("session.yaml", session_file));
  settings.training.optimizer = Setting::map({{"type", content.metadata["train.optimizer.type"]}});
  std::filesystem::remove_all(settings.output);
  std::filesystem::create_directories(settings.output / "checkpoints");
  write_checkpoint(settings.output / "checkpoints/step-1.safetensors", content);
  TrainingSession session(settings.load_model(), settings.options, settings.training);
  fit(session, settings, {.resume = true, .show_progress = false, .should_stop = [] { return true; }});
}

}  // namespace
}  // namespace tenon::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tenon::fuzz;
  attempt([&] { tenon::read_checkpoint(put("given.safetensors", as_chars(data, size))); });
  attempt([&] { resume(as_chars(data, size)); });
  return 0;
}
