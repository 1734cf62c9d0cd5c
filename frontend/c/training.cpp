// Training sessions.
#include "frontend/c/sessions.hpp"
#include "frontend/train/stepper.hpp"
#include "tenon/trainer.hpp"

namespace tenon::c {
namespace {

struct Training : Session {
  static constexpr const char* description = "a training session";
  const char* kind() const override { return description; }

  explicit Training(const Settings& chosen)
      : settings(chosen.tree),
        session(open_training(chosen.load_model(settings), settings.options, settings.training)),
        stepper(settings.loop) {}

  const std::vector<ValueInfo>& inputs() const override { return session.model_inputs(); }
  const std::vector<ValueInfo>& outputs() const override { return session.model_outputs(); }
  Tensors run(const Tensors& feeds) override { return session.run(feeds); }
  void reset() override { session.start_epoch(); }

  SessionFile settings;
  TrainingSession session;
  Stepper stepper;
};

/// Null stands for the files that the settings name, and so an empty list must not.
Tensors samples_in(const TenonTensors* handle, const char* name) {
  if (handle == nullptr) return {};
  Tensors samples = tensors_of(handle, name);
  require(!samples.empty(), "`", name, "` holds no tensor");
  return samples;
}

Training& training_of(TenonSession* handle) { return unwrap<Training>(handle, "session"); }
const Training& training_of(const TenonSession* handle) { return unwrap<const Training>(handle, "session"); }

}  // namespace
}  // namespace tenon::c

using namespace tenon;
using namespace tenon::c;

TenonStatus tenon_training_new(const TenonSettings* settings, TenonSession** session) {
  return at_boundary(__func__, [&] {
    TenonSession*& made = result(session, "session");
    made = wrap<TenonSession>(std::make_unique<Training>(unwrap<const Settings>(settings, "settings")));
  });
}

TenonStatus tenon_batch_inputs(const TenonSession* session, TenonTensors** inputs) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(inputs, "inputs");
    made = to_handle(training_of(session).session.inputs());
  });
}

TenonStatus tenon_step(TenonSession* session, const TenonTensors* batch, double* loss) {
  return at_boundary(__func__, [&] {
    double& found = result(loss, "loss");
    Training& training = training_of(session);
    found = training.stepper.step(training.session, tensors_of(batch, "batch"));
  });
}

TenonStatus tenon_steps_done(const TenonSession* session, int64_t* steps) {
  return at_boundary(__func__, [&] {
    int64_t& found = result(steps, "steps");
    found = training_of(session).session.steps_done();
  });
}

TenonStatus tenon_set_learning_rate(TenonSession* session, double rate) {
  return at_boundary(__func__, [&] { training_of(session).session.set_learning_rate(rate); });
}

TenonStatus tenon_gradients(TenonSession* session, const TenonTensors* batch, TenonTensors** gradients) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(gradients, "gradients");
    made = to_handle(training_of(session).session.gradients(tensors_of(batch, "batch")));
  });
}

TenonStatus tenon_fit(TenonSession* session, const TenonFitOptions* options) {
  return at_boundary(__func__, [&] {
    Training& training = training_of(session);
    require(options == nullptr || TENON_HAS(TenonFitOptions, options, user),
            "the field `size` of `options` is not sizeof(TenonFitOptions)");
    const TenonFitOptions asked = options != nullptr ? *options : TenonFitOptions{};
    bool stops = false;
    const auto on_record = [&](const std::string& line) {
      if (asked.on_record != nullptr && asked.on_record(asked.user, line.c_str()) != 0) stops = true;
    };
    training.stepper.require_between_steps();
    fit(training.session, training.settings,
        {.train = samples_in(asked.train, "train"),
         .validation = samples_in(asked.validation, "validation"),
         .resume = asked.resume != 0,
         .show_progress = asked.show_progress != 0,
         .should_stop = [&] { return stops; },
         .on_record = on_record});
  });
}

TenonStatus tenon_evaluate(TenonSession* session, const TenonTensors* samples, TenonTensors** results) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(results, "results");
    Training& training = training_of(session);
    Tensors scalars;
    for (const auto& [name, value] : evaluate(training.session, training.settings, samples_in(samples, "samples"))) {
      scalars[name] = Tensor::filled(DType::float64, {}, value);
    }
    made = to_handle(scalars);
  });
}

TenonStatus tenon_weights(TenonSession* session, TenonTensors** weights) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(weights, "weights");
    made = to_handle(training_of(session).session.weights());
  });
}

TenonStatus tenon_set_weights(TenonSession* session, const TenonTensors* weights) {
  return at_boundary(__func__, [&] { training_of(session).session.set_weights(tensors_of(weights, "weights")); });
}

TenonStatus tenon_save(TenonSession* session, const char* file) {
  return at_boundary(__func__, [&] {
    const Training& training = training_of(session);
    save_finite_model(training.session, given(file, "file"), training.settings.options);
  });
}

TenonStatus tenon_save_checkpoint(TenonSession* session, const char* file) {
  return at_boundary(__func__, [&] {
    const Training& training = training_of(session);
    training.stepper.require_between_steps();
    save_checkpoint(training.session, given(file, "file"));
  });
}

TenonStatus tenon_load_checkpoint(TenonSession* session, const char* file) {
  return at_boundary(__func__, [&] {
    Training& training = training_of(session);
    training.stepper.require_between_steps();
    load_checkpoint(training.session, given(file, "file"));
  });
}
