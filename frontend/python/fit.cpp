// The loops of a TrainingSession: fit and evaluate.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "frontend/python/training.hpp"
#include "tenon/trainer.hpp"

namespace tenon::python {
namespace {

using namespace nb::literals;
using Others = Borrower::Others;

/// Data as a loop is given it: None, a mapping of arrays, or an iterable of batches. It is made and destroyed with the
/// GIL held, and its stream takes the GIL.
class GivenData {
 public:
  GivenData(const Training& self, nb::handle data) : inputs_(self.session.inputs()), data_(data) {
    if (data.is_none()) return;
    if (nb::hasattr(data, "keys")) {
      samples = borrower_.borrow_all(data, inputs_, Others::ignore);
      if (samples.empty() && !inputs_.empty()) fail("the data has no array '", inputs_[0].name, "'");
      return;
    }
    stream.start = [this] { start(); };
    stream.next = [this] { return next(); };
    stream.count = static_cast<int64_t>(nb::len_hint(data));
  }
  GivenData(const GivenData&) = delete;

  Tensors samples;
  BatchStream stream;

 private:
  void start() {
    const nb::gil_scoped_acquire acquire;
    iterator_ = nb::iter(data_);
  }

  /// The arrays are copied, since an iterable may fill the same ones again.
  std::optional<Tensors> next() {
    const nb::gil_scoped_acquire acquire;
    const nb::object batch = nb::steal(PyIter_Next(iterator_.ptr()));
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    if (!batch.is_valid()) return std::nullopt;
    Borrower borrower;
    Tensors arrays = borrower.borrow_all(by_name(batch), inputs_, Others::ignore);
    for (auto& [name, array] : arrays) array = array.clone();
    return arrays;
  }

  nb::object by_name(const nb::object& batch) const {
    if (!nb::isinstance<nb::tuple>(batch) && !nb::isinstance<nb::list>(batch)) return batch;
    std::vector<std::string> names;
    for (const ValueInfo& input : inputs_) names.push_back(input.name);
    require(nb::len(batch) == names.size(), "a batch has ", nb::len(batch),
            " arrays; expected a mapping, or in this order ", join(names));
    nb::dict named;
    for (size_t i = 0; i < names.size(); ++i) named[names[i].c_str()] = batch[i];
    return named;
  }

  const std::vector<ValueInfo>& inputs_;
  nb::handle data_;
  nb::object iterator_;
  Borrower borrower_;
};

/// `on_record` is None, or takes a line of the log and returns whether the run should end. Returns the lines.
std::vector<std::string> fit_data(Training& self, const SessionFile& settings, nb::handle train_data,
                                  nb::handle validation_data, bool resume, bool show_progress, nb::handle on_record) {
  const GivenData train(self, train_data);
  const GivenData validation(self, validation_data);
  FitOptions options{train.samples, validation.samples, resume, show_progress};
  options.train_batches = train.stream;
  options.validation_batches = validation.stream;
  std::vector<std::string> records;
  bool is_enough = false;
  options.on_record = [&](const std::string& line) {
    records.push_back(line);
    if (on_record.is_none()) return;
    const nb::gil_scoped_acquire acquire;
    is_enough |= nb::cast<bool>(on_record(line));
  };
  options.on_learned = [&](const std::string& json) { self.learned = json; };
  options.should_finish = [&] { return is_enough; };
  Signals signals;
  options.should_stop = [&] { return signals.have_raised(); };
  self.between_steps([&] { fit(self.session, settings, options); });
  signals.rethrow();
  return records;
}

auto evaluate_data(Training& self, SessionFile settings, nb::handle given) {
  const GivenData data(self, given);
  return self.locked([&] {
    settings.data.learned = self.learned;
    return data.stream ? evaluate_batches(self.session, settings, data.stream)
                       : evaluate(self.session, settings, data.samples);
  });
}

}  // namespace

void bind_fit(nb::class_<Training>& training) {
  training
      .def("_fit", fit_data, "settings"_a, "train"_a.none(), "validation"_a.none(), "resume"_a, "progress"_a,
           "on_record"_a.none())
      .def("_evaluate", evaluate_data, "settings"_a, "arrays"_a.none());
}

}  // namespace tenon::python
