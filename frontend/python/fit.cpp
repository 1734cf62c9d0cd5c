// The loops of a TrainingSession: fit and evaluate.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "frontend/python/training.hpp"
#include "tenon/trainer.hpp"

namespace tenon::python {
namespace {

using namespace nb::literals;
using Names = std::vector<std::string>;
using Others = Borrower::Others;

Tensors borrow_samples(Borrower& borrower, const Training& self, nb::handle arrays) {
  if (arrays.is_none()) return {};
  Tensors samples = borrower.borrow_all(arrays, self.session.inputs(), Others::ignore);
  for (const ValueInfo& input : self.session.inputs()) {
    require(samples.contains(input.name), "the data has no array '", input.name, "'");
  }
  return samples;
}

Names fit_arrays(Training& self, const SessionFile& settings, nb::handle train, nb::handle validation, bool resume,
                 bool show_progress) {
  Borrower borrower;
  FitOptions options{borrow_samples(borrower, self, train), borrow_samples(borrower, self, validation), resume,
                     show_progress};
  Names records;
  options.on_record = [&](const std::string& line) { records.push_back(line); };
  Signals signals;
  options.should_stop = [&] { return signals.have_raised(); };
  self.between_steps([&] { fit(self.session, settings, options); });
  signals.rethrow();
  return records;
}

auto evaluate_arrays(Training& self, const SessionFile& settings, nb::handle arrays) {
  Borrower borrower;
  const Tensors samples = borrow_samples(borrower, self, arrays);
  return self.locked([&] { return evaluate(self.session, settings, samples); });
}

}  // namespace

void bind_fit(nb::class_<Training>& training) {
  training.def("_fit", fit_arrays, "settings"_a, "train"_a.none(), "validation"_a.none(), "resume"_a, "progress"_a)
      .def("_evaluate", evaluate_arrays, "settings"_a, "arrays"_a.none());
}

}  // namespace tenon::python
