// Settings, inference, and what every session does.
#include "frontend/c/sessions.hpp"

namespace tenon::c {
namespace {

struct Inference : Session {
  static constexpr const char* description = "an inference session";
  const char* kind() const override { return description; }

  Inference(const Model& model, const SessionOptions& options) : session(model, options) {}

  const std::vector<ValueInfo>& inputs() const override { return session.inputs(); }
  const std::vector<ValueInfo>& outputs() const override { return session.outputs(); }
  Tensors run(const Tensors& feeds) override { return session.run(feeds); }

  InferenceSession session;
};

}  // namespace
}  // namespace tenon::c

using namespace tenon;
using namespace tenon::c;

TenonStatus tenon_settings_new(const char* file, TenonSettings** settings) {
  return at_boundary(__func__, [&] {
    TenonSettings*& made = result(settings, "settings");
    auto object = std::make_unique<Settings>();
    if (file != nullptr && is_session_file(file)) {
      object->tree = read_session_file(file);
    } else if (file != nullptr) {
      set_keyword(object->tree, "model", file);
    }
    made = wrap<TenonSettings>(std::move(object));
  });
}

TenonStatus tenon_settings_set(TenonSettings* settings, const char* key, const char* value) {
  return at_boundary(__func__, [&] {
    auto& object = unwrap<Settings>(settings, "settings");
    const std::string path = given(key, "key");
    require(!path.empty() && path.find('=') == std::string::npos, "`key` is '", path,
            "', but a path such as train.optimizer.lr is expected");
    set_assignment(object.tree, text(path, "=", given(value, "value")), "the settings");
    if (path == "model") object.model.reset();
  });
}

TenonStatus tenon_settings_set_model(TenonSettings* settings, const void* data, size_t bytes) {
  return at_boundary(__func__, [&] {
    auto& object = unwrap<Settings>(settings, "settings");
    object.model = Model::from_bytes({static_cast<const char*>(given(data, "data")), bytes});
  });
}

TenonStatus tenon_inference_new(const TenonSettings* settings, TenonSession** session) {
  return at_boundary(__func__, [&] {
    TenonSession*& made = result(session, "session");
    const auto& object = unwrap<const Settings>(settings, "settings");
    const SessionFile checked(object.tree);
    made = wrap<TenonSession>(std::make_unique<Inference>(object.load_model(checked), checked.options));
  });
}

TenonStatus tenon_inputs(const TenonSession* session, TenonTensors** inputs) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(inputs, "inputs");
    made = to_handle(unwrap<const Session>(session, "session").inputs());
  });
}

TenonStatus tenon_outputs(const TenonSession* session, TenonTensors** outputs) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(outputs, "outputs");
    made = to_handle(unwrap<const Session>(session, "session").outputs());
  });
}

TenonStatus tenon_run(TenonSession* session, const TenonTensors* inputs, TenonTensors** outputs) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(outputs, "outputs");
    auto& object = unwrap<Session>(session, "session");
    made = to_handle(object.run(tensors_of(inputs, "inputs")), object.outputs());
  });
}
