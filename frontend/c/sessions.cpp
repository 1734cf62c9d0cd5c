// Settings, inference, carried state, and what every session does.
#include "frontend/c/sessions.hpp"

#include "frontend/settings/yaml.hpp"

namespace tenon::c {
namespace {

struct Stateless : Session {
  static constexpr const char* description = "an inference session";
  const char* kind() const override { return description; }

  Stateless(const Model& model, const SessionOptions& options) : session(model, options) {}

  const std::vector<ValueInfo>& inputs() const override { return session.inputs(); }
  const std::vector<ValueInfo>& outputs() const override { return session.outputs(); }
  Tensors run(const Tensors& feeds) override { return session.run(feeds); }
  void reset() override { fail("`session` is an inference session, which carries no state; see tenon_with_state"); }

  InferenceSession session;
};

struct Stateful : Session {
  static constexpr const char* description = "a session of tenon_with_state";
  const char* kind() const override { return description; }

  explicit Stateful(StatefulSession made) : session(std::move(made)) {}

  const std::vector<ValueInfo>& inputs() const override { return session.inputs(); }
  const std::vector<ValueInfo>& outputs() const override { return session.outputs(); }
  Tensors run(const Tensors& feeds) override { return session.run(feeds); }
  void reset() override { session.reset(); }

  StatefulSession session;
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
    made = wrap<TenonSession>(std::make_unique<Stateless>(object.load_model(checked), checked.options));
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

TenonStatus tenon_with_state(const TenonSession* session, const char* pairs, TenonSession** stateful) {
  return at_boundary(__func__, [&] {
    TenonSession*& made = result(stateful, "stateful");
    const InferenceSession& shared = unwrap<const Stateless>(session, "session").session;
    const Setting chosen = pairs != nullptr ? parse_yaml(pairs, "`pairs`", "state") : Setting();
    made = wrap<TenonSession>(std::make_unique<Stateful>(shared.with_state(chosen)));
  });
}

TenonStatus tenon_state(const TenonSession* session, TenonTensors** state) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(state, "state");
    made = to_handle(unwrap<const Stateful>(session, "session").session.state());
  });
}

TenonStatus tenon_set_state(TenonSession* session, const TenonTensors* state) {
  return at_boundary(__func__, [&] {
    const Tensors tensors = tensors_of(state, "state");
    unwrap<Stateful>(session, "session").session.set_state(tensors);
  });
}

TenonStatus tenon_reset(TenonSession* session) {
  return at_boundary(__func__, [&] { unwrap<Session>(session, "session").reset(); });
}
