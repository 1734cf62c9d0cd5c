// tenon._native, on which the classes in tenon/ are built. tenon/_native.pyi has its types.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <optional>

#include "frontend/python/arrays.hpp"
#include "frontend/python/builder.hpp"
#include "frontend/python/gil.hpp"
#include "frontend/python/ops.hpp"
#include "frontend/python/text.hpp"
#include "frontend/python/training.hpp"
#include "tenon/packs.hpp"
#include "tenon/support/text.hpp"
#include "tenon/trainer.hpp"
#include "tenon/tuning.hpp"

namespace tenon::python {
namespace {

using namespace nb::literals;
using Names = std::vector<std::string>;
using Path = std::filesystem::path;
using Others = Borrower::Others;

/// For a run, which may be long.
template <class F>
auto run_freely(nb::handle options, F f) {
  return interruptible([&] { return without_gil(f); }, options);
}

/// From text, and lists and dicts of it.
Setting to_setting(nb::handle value) {
  Setting setting;
  if (nb::isinstance<nb::dict>(value)) {
    setting.kind = Setting::Kind::map;
    for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
      setting.items.emplace_back(to_setting(item)).key = nb::cast<std::string>(key);
    }
  } else if (nb::isinstance<nb::list>(value)) {
    setting.kind = Setting::Kind::list;
    for (nb::handle item : value) setting.items.push_back(to_setting(item));
  } else if (!value.is_none()) {
    setting = nb::cast<std::string>(value);
  }
  return setting;
}

SessionFile with_keywords(Setting tree, const nb::dict& keywords) {
  for (const auto [name, value] : keywords) set_keyword(tree, nb::cast<std::string>(name), to_setting(value));
  return SessionFile(std::move(tree));
}

nb::bytes to_bytes(const Model& model) {
  const std::string bytes = without_gil([&] { return model.to_bytes(); });
  return nb::bytes(bytes.data(), bytes.size());
}

/// "seq(tensor(float))", as ONNX writes types.
std::string onnx_type(const ValueInfo& value) {
  const DType dtype = value.type.dtype();
  std::string type = dtype == DType::float32 ? "float" : dtype == DType::float64 ? "double" : to_text(dtype);
  type = text("tensor(", type, ")");
  const bool has_string_keys = (value.type.abi()->flags & TENON_HAS_STRING_KEYS) != 0;
  if (value.type.is_maps()) type = text("map(", has_string_keys ? "string," : "int64,", type, ")");
  if (value.type.is_sequence()) type = text("seq(", type, ")");
  return value.type.is_optional() ? text("optional(", type, ")") : type;
}

nb::list onnx_shape(const ValueInfo& value) {
  nb::list sizes;
  for (int axis = 0; axis < value.type.rank(); ++axis) {
    const Dim size = value.type.shape()[axis];
    const bool named = axis < std::ssize(value.symbols) && !value.symbols[axis].empty();
    sizes.append(size.known() ? nb::cast(size.raw()) : named ? nb::cast(value.symbols[axis]) : nb::none());
  }
  return sizes;
}

/// The positions in `outputs` of `names`, or of all of them for None or an empty list.
std::vector<size_t> choose_outputs(nb::handle names, const std::vector<ValueInfo>& outputs) {
  std::vector<size_t> chosen;
  require(!nb::isinstance<nb::str>(names), "output_names is a string; expected a list of names, or None");
  if (names.is_none() || nb::len(names) == 0) {
    for (size_t i = 0; i < outputs.size(); ++i) chosen.push_back(i);
    return chosen;
  }
  for (nb::handle item : names) {
    const std::string name = nb::str(item).c_str();
    chosen.push_back(std::ranges::find(outputs, name, &ValueInfo::name) - outputs.begin());
    if (chosen.back() < outputs.size()) continue;
    Names known;
    for (const ValueInfo& output : outputs) known.push_back(output.name);
    fail("the model has no output '", name, "'", suggest(name, known));
  }
  return chosen;
}

nb::list to_list(const Tensors& results, const std::vector<size_t>& chosen, const std::vector<ValueInfo>& outputs) {
  nb::list list;
  for (const size_t i : chosen) list.append(to_python(results.at(outputs[i].name)));
  return list;
}

class Inference {
 public:
  Inference(const Model& model, const SessionFile& settings, const Names& fetch)
      : session(without_gil([&] { return InferenceSession(model, settings.options, fetch); })),
        feedable_(session.inputs()) {
    for (const ValueInfo& input : session.inputs()) keys_.push_back(nb::cast(input.name));
    feedable_.insert(feedable_.end(), session.overridable().begin(), session.overridable().end());
  }

  nb::list run(nb::handle output_names, nb::handle feed, nb::handle options) const {
    const std::vector<size_t> chosen = choose_outputs(output_names, session.outputs());
    Borrower borrower;
    std::vector<Tensor> inputs;
    if (!borrow_by_position(feed, borrower, inputs)) {
      const Tensors named = borrower.borrow_all(feed, feedable_, Others::keep);
      return to_list(run_freely(options, [&] { return session.run(named); }), chosen, session.outputs());
    }
    const std::vector<Tensor> results =
        run_freely(options, [&] { return session.run(std::span<const Tensor>(inputs)); });
    nb::list list;
    for (const size_t i : chosen) list.append(to_python(results[i]));
    return list;
  }

  const InferenceSession session;

 private:
  /// The usual call: a dict of exactly the inputs.
  bool borrow_by_position(nb::handle feed, Borrower& borrower, std::vector<Tensor>& inputs) const {
    if (!PyDict_Check(feed.ptr()) || PyDict_Size(feed.ptr()) != std::ssize(keys_)) return false;
    inputs.reserve(keys_.size());
    for (size_t i = 0; i < keys_.size(); ++i) {
      const nb::handle value = PyDict_GetItem(feed.ptr(), keys_[i].ptr());
      if (!value) return false;
      inputs.push_back(borrower.borrow(value, feedable_[i].name, feedable_[i].type));
    }
    return true;
  }

  std::vector<ValueInfo> feedable_;
  std::vector<nb::object> keys_;
};

class Stateful {
 public:
  Stateful(const InferenceSession& source, const Setting& pairs)
      : session_(without_gil([&] { return source.with_state(pairs); })), all_outputs_(source.outputs()) {
    for (const auto& [input, output] : session_.pairs()) {
      carried_.push_back(input);
      input_of_[output] = input.name;
    }
  }

  /// A cache is copied out only if it is named.
  nb::list run(nb::handle output_names, nb::handle feed) {
    const bool takes_all = output_names.is_none() || nb::len(output_names) == 0;
    const std::vector<ValueInfo>& outputs = takes_all ? session_.outputs() : all_outputs_;
    const std::vector<size_t> chosen = choose_outputs(output_names, outputs);
    Borrower borrower;
    const Tensors inputs = borrower.borrow_all(feed, session_.inputs(), Others::keep);
    const auto run_and_fetch = [&] {
      Tensors results = session_.run(inputs);
      const auto is_missing = [&](size_t i) { return !results.contains(outputs[i].name); };
      if (std::ranges::none_of(chosen, is_missing)) return results;
      const Tensors state = session_.state();
      for (const auto& [output, input] : input_of_) results.emplace(output, state.at(input));
      return results;
    };
    return to_list(interruptible([&] { return locked(run_and_fetch); }), chosen, outputs);
  }

  auto state() {
    return to_python(locked([&] { return session_.state(); }));
  }

  void set_state(nb::handle arrays) {
    Borrower borrower;
    const Tensors state = borrower.borrow_all(arrays, carried_, Others::keep);
    locked([&] { session_.set_state(state); });
  }

  void reset() {
    locked([&] { session_.reset(); });
  }
  const StatefulSession& session() const { return session_; }

 private:
  template <class F>
  std::invoke_result_t<F> locked(F f) {
    const nb::gil_scoped_release release;
    const std::lock_guard lock(mutex_);
    require(!is_busy_, "a signal handler cannot use the state of a run that it interrupts");
    const std::unique_ptr<bool, void (*)(bool*)> busy(&(is_busy_ = true), [](bool* flag) { *flag = false; });
    return f();
  }

  StatefulSession session_;
  std::vector<ValueInfo> all_outputs_;
  std::vector<ValueInfo> carried_;
  std::map<std::string, std::string> input_of_;
  std::recursive_mutex mutex_;
  bool is_busy_ = false;
};

void bind_models(nb::module_& module) {
  nb::class_<Model>(module, "Model")
      .def_static("load", [](const Path& file) { return without_gil([&] { return Model::load(file); }); })
      .def_static("from_bytes",
                  [](const nb::bytes& bytes) {
                    return Model::from_bytes({bytes.c_str(), bytes.size()});
                  })
      .def("save", [](const Model& self, const Path& file) { without_gil([&] { self.save(file); }); })
      .def("to_bytes", to_bytes);

  nb::class_<SessionFile>(module, "Settings")
      .def(nb::init<>())
      .def_static("read", [](const Path& file,
                             const nb::dict& keywords) { return with_keywords(read_session_file(file), keywords); })
      .def("with_keywords",
           [](const SessionFile& self, const nb::dict& keywords) { return with_keywords(self.settings, keywords); })
      .def("load_model", [](const SessionFile& self) { return without_gil([&] { return load_adapted_model(self); }); })
      .def("adapted",
           [](const SessionFile& self, const Model& model) {
             return without_gil([&] { return with_adapter(model, self.adapter, self.options); });
           })
      .def("load", [](const SessionFile& self,
                      const Path& file) { return without_gil([&] { return load_model(file, self.options); }); })
      .def("devices", [](const SessionFile& self) { return list_devices(self.options); })
      .def("check_device", [](const SessionFile& self) { without_gil([&] { check_device(self.options); }); })
      .def_prop_ro("device", [](const SessionFile& self) { return self.options.device; });

  nb::class_<ValueInfo>(module, "NodeArg", "An input or output. In its shape, a free size is its symbol or None.")
      .def_ro("name", &ValueInfo::name)
      .def_prop_ro("type", onnx_type)
      .def_prop_ro("shape", onnx_shape)
      .def("__repr__", [](const ValueInfo& self) {
        return nb::str("NodeArg(name={!r}, type={!r}, shape={})").format(self.name, onnx_type(self), onnx_shape(self));
      });

  module.def("is_session_file", is_session_file);
  module.def("grad", [](const Model& model, const Names& of, const Names& wrt, const SessionFile& settings) {
    return without_gil([&] { return grad(model, of, wrt, settings.options); });
  });
}

void bind_inference(nb::module_& module) {
  nb::class_<Inference>(module, "InferenceSession")
      .def(nb::init<const Model&, const SessionFile&, const Names&>())
      .def("run", &Inference::run, "output_names"_a.none(), "input_feed"_a, "run_options"_a = nb::none(),
           "The named outputs, or for None all of them. Any number of threads may call it at once.")
      .def("get_inputs", [](const Inference& self) { return self.session.inputs(); })
      .def("get_outputs", [](const Inference& self) { return self.session.outputs(); })
      .def("get_overridable_initializers", [](const Inference& self) { return self.session.overridable(); })
      .def(
          "_with_state",
          [](const Inference& self, nb::handle pairs) { return new Stateful(self.session, to_setting(pairs)); },
          "pairs"_a.none(), nb::rv_policy::take_ownership);

  nb::class_<Stateful>(module, "StatefulSession",
                       "A series of calls that carries state. InferenceSession.with_state makes one.")
      .def("run", &Stateful::run, "output_names"_a.none(), "input_feed"_a,
           "The named outputs, or for None all but the caches that grow. The feed leaves the state out.")
      .def("get_inputs", [](const Stateful& self) { return self.session().inputs(); })
      .def("get_outputs", [](const Stateful& self) { return self.session().outputs(); })
      .def("state", &Stateful::state, "Copies of the state, by the inputs' names.")
      .def("set_state", &Stateful::set_state, "arrays"_a, "Replaces some or all of the state.")
      .def("reset", &Stateful::reset, "Starts again from zeros and empty caches.");
}

}  // namespace
}  // namespace tenon::python

NB_MODULE(_native, module) {
  using namespace tenon::python;
  import_numpy();
  // A session that a daemon thread or a traceback holds at exit is no leak.
  nb::set_leak_warnings(false);
  const nb::object error = nb::steal(
      PyErr_NewExceptionWithDoc("tenon.Error", "A bad model, array, setting or pack.", PyExc_RuntimeError, nullptr));
  module.attr("Error") = error;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const tenon::Error& caught) {
          // A message may quote bytes of a damaged file.
          const nb::object message =
              nb::steal(PyUnicode_DecodeUTF8(caught.what(), std::strlen(caught.what()), "backslashreplace"));
          PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
        }
      },
      error.inc_ref().ptr());
  module.attr("__version__") = TENON_VERSION;
  module.def("installation_prefix", tenon::installation_prefix);
  module.def("set_packaged_packs", tenon::set_packaged_packs);
  bind_models(module);
  bind_inference(module);
  bind_training(module);
  bind_builder(module);
  bind_ops(module);
  bind_text(module);
}
