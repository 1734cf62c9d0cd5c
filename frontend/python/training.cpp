#include "frontend/python/training.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "tenon/trainer.hpp"

namespace tenon::python {
namespace {

using namespace nb::literals;
using Names = std::vector<std::string>;
using Path = std::filesystem::path;
using Others = Borrower::Others;

/// None is no name.
Names to_names(nb::handle given, const char* argument) {
  require(!nb::isinstance<nb::str>(given), argument, " is a string; expected a list of names, or None");
  Names names;
  if (given.is_none()) return names;
  for (nb::handle name : given) names.emplace_back(nb::str(name).c_str());
  return names;
}

StepResult step(Training& self, const Tensors& batch, const Names& fetch) {
  return self.stepper.step(self.session, batch, fetch);
}

StepResult accumulate(Training& self, const Tensors& batch, const Names& fetch) {
  return self.stepper.accumulate(self.session, batch, fetch);
}

StepResult dry_step(Training& self, const Tensors& batch, const Names& fetch) {
  return self.session.dry_step(batch, fetch);
}

template <auto pass>
nb::object take_batch(Training& self, nb::handle arrays, nb::handle fetch) {
  const Names names = to_names(fetch, "fetch");
  const StepResult result =
      self.with_batch(arrays, !names.empty(), [&](const Tensors& batch) { return pass(self, batch, names); });
  if (fetch.is_none()) return nb::cast(result.loss);
  return nb::make_tuple(result.loss, to_python(result.fetched));
}

nb::list run_training(Training& self, nb::handle output_names, nb::handle feed) {
  Names outputs;
  for (const ValueInfo& output : self.session.model_outputs()) outputs.push_back(output.name);
  Names names = to_names(output_names, "output_names");
  if (names.empty()) names = outputs;
  Borrower borrower;
  const Tensors inputs = borrower.borrow_all(feed, self.session.model_inputs(), Others::keep);
  const Names fetch = names == outputs ? Names() : names;
  const Tensors results = interruptible([&] { return self.locked([&] { return self.session.run(inputs, fetch); }); });
  nb::list list;
  for (const std::string& name : names) list.append(to_python(results.at(name)));
  return list;
}

void set_optimizer(Training& self, const SessionFile& settings) {
  self.locked([&] { self.session.set_optimizer(settings.training.optimizer); });
}

auto get_weights(Training& self, const std::string& names) {
  require(names == "file" || names == "framework", "names is '", names, "'; expected 'file' or 'framework'");
  return to_python(self.locked(
      [&] { return names == "file" ? self.session.weights() : framework_weights(self.session, self.options); }));
}

void set_weights(Training& self, nb::handle arrays) {
  Borrower borrower;
  const Tensors weights = borrower.borrow_all(arrays, {}, Others::keep);
  self.locked([&] { set_framework_weights(self.session, weights, self.options); });
}

}  // namespace

void bind_training(nb::module_& module) {
  nb::class_<Training> training(module, "TrainingSession");
  bind_fit(training);
  training.def(nb::init<const Model&, const SessionFile&>())
      .def("step", take_batch<step>, "batch"_a, "fetch"_a = nb::none(),
           "Trains on one batch, and returns the loss from before the update; with `fetch`, also those values by name.")
      .def("accumulate", take_batch<accumulate>, "batch"_a, "fetch"_a = nb::none(),
           "Adds a batch's gradients to the coming step, and returns what step does.")
      .def("dry_step", take_batch<dry_step>, "batch"_a, "fetch"_a = nb::none(),
           "Returns what step would, and changes nothing.")
      .def("_set_optimizer", set_optimizer)
      .def(
          "set_seed", [](Training& self, uint64_t seed) { self.locked([&] { self.session.set_seed(seed); }); },
          "seed"_a, "Starts the random ops afresh, as in a new session with that seed.")
      .def(
          "gradients",
          [](Training& self, nb::handle batch) {
            return to_python(
                self.with_batch(batch, false, [&](const Tensors& arrays) { return self.session.gradients(arrays); }));
          },
          "batch"_a, "Each weight's gradient on one batch, with no update.")
      .def("run", run_training, "output_names"_a.none(), "input_feed"_a, "Inference with the current weights.")
      .def("get_inputs", [](const Training& self) { return self.session.model_inputs(); })
      .def("get_outputs", [](const Training& self) { return self.session.model_outputs(); })
      .def("weights", get_weights, "names"_a = "file",
           "Copies of the weights that train, by the names and in the layouts of the 'file' or of the 'framework'.")
      .def("set_weights", set_weights, "weights"_a,
           "Replaces some or all of the weights, each as the file or the framework has it.")
      .def(
          "save",
          [](Training& self, const Path& file) {
            self.locked([&] { save_finite_model(self.session, file, self.options); });
          },
          "path"_a, "Writes the model with its current weights, or to a .safetensors file the framework's parameters.")
      .def(
          "save_adapter",
          [](Training& self, const Path& folder) {
            self.locked([&] { save_adapter(self.session, folder, self.options); });
          },
          "folder"_a, "Writes the adapter in PEFT's layout.")
      .def(
          "reset", [](Training& self) { self.locked([&] { self.session.start_epoch(); }); },
          "Starts the values that `state` carries from step to step afresh.")
      .def_prop_ro("rank", [](const Training& self) { return self.session.replicas().rank(); })
      .def_prop_ro("steps_done", [](Training& self) { return self.locked([&] { return self.session.steps_done(); }); })
      .def_prop_rw(
          "learning_rate", [](Training& self) { return self.locked([&] { return self.session.learning_rate(); }); },
          [](Training& self, double rate) { self.locked([&] { self.session.set_learning_rate(rate); }); },
          "The optimizer's rate, which a schedule multiplies.")
      .def(
          "save_checkpoint",
          [](Training& self, const Path& file) { self.between_steps([&] { save_checkpoint(self.session, file); }); },
          "path"_a, "Writes all that later steps depend on: weights, the optimizer's state and the counters.")
      .def(
          "load_checkpoint",
          [](Training& self, const Path& file) { self.between_steps([&] { load_checkpoint(self.session, file); }); },
          "path"_a);
}

}  // namespace tenon::python
