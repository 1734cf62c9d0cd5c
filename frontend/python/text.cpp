#include "frontend/python/text.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <atomic>

#include "frontend/python/arrays.hpp"
#include "frontend/python/gil.hpp"
#include "tenon/generator.hpp"
#include "tenon/session_file.hpp"

namespace tenon::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

/// Something that runs without the GIL, and that a second thread or a signal handler must not enter meanwhile.
template <class T>
class Exclusive {
 public:
  explicit Exclusive(T object) : object_(std::move(object)) {}

  template <class F>
  auto use(F f) {
    require(!is_busy_.exchange(true), "the sequence is in use; give each thread its own");
    const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> busy(
        &is_busy_, [](std::atomic<bool>* flag) { *flag = false; });
    return interruptible([&] { return without_gil([&] { return f(object_); }); });
  }

 private:
  T object_;
  std::atomic<bool> is_busy_ = false;
};

void bind_tokenizer(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> freely;
  nb::class_<Tokenizer>(module, "Tokenizer", "Reads a tokenizer.json. Its length is one more than the largest id.")
      .def(nb::init<const Path&>(), "path"_a)
      .def("encode", &Tokenizer::encode, "text"_a, "add_special_tokens"_a = true, freely,
           "The ids of the text's tokens, neither padded nor truncated.")
      .def(
          "decode", [](const Tokenizer& self, const Tokens& ids, bool skips) { return self.decode(ids, skips); },
          "ids"_a, "skip_special_tokens"_a = true, freely, "The text. Bytes that form no character become U+FFFD.")
      .def("__len__", &Tokenizer::size);
}

}  // namespace

void bind_text(nb::module_& module) {
  bind_tokenizer(module);

  nb::class_<Exclusive<Sequence>>(module, "TokenSequence",
                                  "Tokens that a decoder has read. Generator.sequence makes one.")
      .def(
          "feed",
          [](Exclusive<Sequence>& self, const Tokens& tokens) {
            return to_python(self.use([&](Sequence& sequence) { return sequence.feed(tokens); }));
          },
          "tokens"_a, "Appends tokens, and gives the logits after the last, as float32 [vocabulary].")
      .def("__len__", [](Exclusive<Sequence>& self) { return self.use(std::mem_fn(&Sequence::size)); });

  nb::class_<Exclusive<Generation>>(module, "Generation").def("next", [](Exclusive<Generation>& self) {
    return self.use(std::mem_fn(&Generation::next));
  });

  nb::class_<Generator>(module, "Generator")
      .def("__init__",
           [](Generator* self, const Path& folder, const SessionFile& settings, const std::string& model) {
             new (self)
                 Generator(without_gil([&] { return Generator(folder, settings.options, model, settings.adapter); }));
           })
      .def(
          "_start",
          [](const Generator& self, const Tokens& prompt, int64_t max_tokens, std::optional<double> temperature,
             int64_t top_k, double top_p, std::optional<uint64_t> seed) {
            return new Exclusive(self.generate(prompt, {max_tokens, temperature, top_k, top_p, seed}));
          },
          "prompt"_a, "max_tokens"_a, "temperature"_a.none(), "top_k"_a, "top_p"_a, "seed"_a.none(),
          nb::rv_policy::take_ownership)
      .def(
          "sequence", [](const Generator& self) { return new Exclusive(self.sequence()); },
          nb::rv_policy::take_ownership, "An empty sequence, to feed with tokens. Any number share the weights.")
      .def_prop_ro("tokenizer", [](const Generator& self) { return self.tokenizer(); })
      .def_prop_ro("context_length", &Generator::context_length,
                   "The most tokens that a sequence may have, or None if the folder's files do not tell.");
}

}  // namespace tenon::python
