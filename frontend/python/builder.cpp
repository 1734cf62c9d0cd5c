#include "frontend/python/builder.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "frontend/python/arrays.hpp"
#include "tenon/builder.hpp"
#include "tenon/outline.hpp"
#include "tenon/packs.hpp"

namespace tenon::python {
namespace {

using namespace nb::literals;
using Name = const std::string&;
using Path = std::filesystem::path;

/// The innermost line outside this package.
SourceLine caller() {
  nb::object frame = nb::module_::import_("sys").attr("_getframe")();
  while (nb::cast<std::string>(nb::str(frame.attr("f_globals").attr("get")("__name__"))).starts_with("tenon.") &&
         !frame.attr("f_back").is_none()) {
    frame = frame.attr("f_back");
  }
  return {nb::cast<std::string>(frame.attr("f_code").attr("co_filename")), nb::cast<int>(frame.attr("f_lineno"))};
}

/// Converts Python's values, and blames the caller for those that have no counterpart.
class Arguments {
 public:
  Tensor array(nb::handle value, const std::string& what) {
    try {
      return borrower_.borrow(value, what);
    } catch (const Error& error) {
      fail(at.file, ":", at.line, ": ", error.what());
    }
  }

  Operand operand(nb::handle value, const std::string& what) {
    if (value.is_none()) return "";
    if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
    Tensor data = array(value, what);
    const bool has_own_type = nb::hasattr(value, "dtype");
    // NumPy takes [] for floats, which would convert to no other type.
    return {has_own_type || data.count() > 0 ? std::move(data) : Tensor(DType::int64, data.shape()), has_own_type};
  }

  NodeAttribute attribute(Name name, nb::handle value) {
    if (nb::isinstance<Builder>(value)) return {name, nb::cast<Builder>(value)};
    if (nb::isinstance<nb::str>(value)) return {name, nb::cast<std::string>(value)};
    if (nb::hasattr(value, "dtype")) return {name, array(value, name)};
    if (int64_t number = 0; nb::try_cast(value, number)) return {name, number};
    if (double number = 0; nb::try_cast(value, number)) return {name, number};
    if (Ints items; nb::try_cast(value, items)) return {name, items};
    if (std::vector<double> items; nb::try_cast(value, items)) return {name, items};
    if (Builder::Names items; nb::try_cast(value, items)) return {name, items};
    fail(at.file, ":", at.line, ": the attribute '", name, "' is ", nb::cast<std::string>(nb::repr(value)),
         "; expected a number, a string, a list of either, an array, a dtype or a subgraph");
  }

  NodeAttributes attributes(const nb::dict& given) {
    NodeAttributes all;
    for (const auto [name, value] : given) all.push_back(attribute(nb::cast<std::string>(name), value));
    return all;
  }

  const SourceLine at = caller();

 private:
  Borrower borrower_;
};

nb::object to_object(const NodeAttribute& attribute) {
  const auto convert = []<class T>(const T& value) -> nb::object {
    if constexpr (std::is_same_v<T, Tensor>) {
      return value.has_value() ? to_python(value) : nb::cast(to_text(value));
    } else {
      return nb::cast(value);
    }
  };
  return std::visit(convert, attribute.value);
}

std::string add_input(Builder& self, Name name, nb::handle dtype, const nb::list& shape, bool broadcast) {
  const SourceLine at = caller();
  std::vector<Size> sizes;
  for (const nb::handle size : shape) {
    Size& made = sizes.emplace_back();
    int64_t fixed = 0;
    if (nb::try_cast(size, fixed)) made = fixed;
    require(made.fixed || size.is_none() || nb::try_cast(size, made.symbol), at.file, ":", at.line, ": the input '",
            name, "' has the size ", nb::cast<std::string>(nb::repr(size)), "; expected an integer, a name or None");
  }
  return self.input(name, from_numpy(dtype), sizes, {broadcast}, at);
}

std::string add_weight(Builder& self, Name name, nb::handle data, bool feedable, int group, int64_t size,
                       int retrieval) {
  Arguments given;
  const WeightSettings settings{feedable, WeightSettings::Group{group}, size, WeightSettings::Retrieval{retrieval}};
  return self.weight(name, given.array(data, name), settings, given.at);
}

std::string add_constant(Builder& self, nb::handle data) {
  Arguments given;
  return self.constant(given.array(data, "value"), given.at);
}

Builder::Names add_op(Builder& self, Name type, const nb::tuple& inputs, const nb::dict& attributes, Name name,
                      decltype(NodeOptions::outputs) outputs, int opset) {
  Arguments given;
  std::vector<Operand> operands;
  for (const nb::handle input : inputs)
    operands.push_back(given.operand(input, text("input ", operands.size(), " of ", type)));
  return self.op(type, operands, given.attributes(attributes), {name, std::move(outputs), opset}, given.at);
}

void set_attribute(Builder& self, Name tensor, Name name, nb::handle value, bool replace) {
  Arguments given;
  const NodeAttribute attribute = given.attribute(name, value);
  replace ? self.set_attribute(tensor, attribute, given.at) : self.add_attribute(tensor, attribute, given.at);
}

/// A method whose last parameter is the caller's line.
template <auto method, class... Parameters>
auto at_caller(Builder& self, Parameters... arguments) {
  return (self.*method)(arguments..., caller());
}

Builder::Scope open_annotations(Builder& self, const nb::dict& annotations) {
  Arguments given;
  return self.annotations(given.attributes(annotations), given.at);
}

void annotate(Builder& self, Name tensor, const nb::dict& annotations) {
  Arguments given;
  self.annotate(tensor, given.attributes(annotations), given.at);
}

void replace_weights(Builder& self, nb::handle arrays) {
  Borrower borrower;
  self.set_weights(borrower.borrow_all(arrays, {}, Borrower::Others::keep), caller());
}

/// What can be learned of a model and of the ops without a session.
void bind_outlines(nb::module_& module) {
  nb::class_<ModelOutline>(module, "ModelOutline")
      .def(nb::new_(&outline_of))
      .def_ro("producer_name", &ModelOutline::producer_name)
      .def_ro("domain", &ModelOutline::domain)
      .def_ro("description", &ModelOutline::description)
      .def_ro("version", &ModelOutline::version)
      .def_ro("graph_name", &ModelOutline::graph_name)
      .def_ro("graph_description", &ModelOutline::graph_description)
      .def_ro("custom_metadata_map", &ModelOutline::metadata)
      .def_ro("ops", &ModelOutline::ops);
  nb::class_<NodeOutline>(module, "NodeOutline")
      .def_ro("op", &NodeOutline::op)
      .def_ro("inputs", &NodeOutline::inputs)
      .def_ro("outputs", &NodeOutline::outputs);
  module.def("nodes_of", nodes_of);

  nb::class_<Parameter>(module, "Parameter")
      .def_ro("name", &Parameter::name)
      .def_prop_ro("is_optional", [](const Parameter& self) { return self.has(TENON_PARAM_OPTIONAL); })
      .def_prop_ro("is_variadic", [](const Parameter& self) { return self.has(TENON_PARAM_VARIADIC); });
  nb::class_<AttributeInfo>(module, "AttributeInfo")
      .def_ro("name", &AttributeInfo::name)
      .def_ro("type", &AttributeInfo::type)
      .def_ro("is_required", &AttributeInfo::is_required);
  nb::class_<OpInfo>(module, "OpInfo")
      .def_ro("domain", &OpInfo::domain)
      .def_ro("op_type", &OpInfo::op_type)
      .def_ro("inputs", &OpInfo::inputs)
      .def_ro("outputs", &OpInfo::outputs)
      .def_ro("attributes", &OpInfo::attributes);
  module.def("list_ops", [] { return list_packs().ops; });
}

}  // namespace

void bind_builder(nb::module_& module) {
  bind_outlines(module);
  module.def("element_type", [](nb::handle dtype) { return static_cast<int>(from_numpy(dtype)); });
  module.def("numpy_type", [](int number) {
    const auto dtype = static_cast<DType>(number);
    require(number > 0 && number < 64 && any_or_string.contains(dtype), "there is no element type ", number);
    return to_numpy(dtype);
  });
  nb::class_<Builder::Scope>(module, "Scope")
      .def("__enter__", [](const Builder::Scope&) {})
      .def("__exit__", [](Builder::Scope& self, const nb::args&) { self.close(); });

  nb::class_<Builder>(module, "Builder")
      .def(
          "__init__",
          [](Builder* self, const Model* model, Name name, const std::map<std::string, int>& opsets,
             const std::vector<Path>& plugins) {
            const BuilderOptions options{name, opsets, plugins};
            new (self) Builder(model != nullptr ? Builder(*model, options, caller()) : Builder(options, caller()));
          },
          "model"_a.none(), "name"_a, "opsets"_a, "plugins"_a)
      .def("input", add_input)
      .def("untyped_input", at_caller<&Builder::untyped_input, Name>)
      .def("weight", add_weight)
      .def("constant", add_constant)
      .def("op", add_op, "type"_a, "inputs"_a, "attributes"_a, "name"_a, "outputs"_a.none(), "opset"_a)
      .def("checkpoint", at_caller<&Builder::checkpoint, Name>)
      .def("output", at_caller<&Builder::output, Name>)
      .def("remove_output", at_caller<&Builder::remove_output, Name>)
      .def("subgraph", &Builder::subgraph)
      .def("name_scope", at_caller<&Builder::name_scope, Name>)
      .def("scope_name", &Builder::scope_name)
      .def("annotations", open_annotations)
      .def("scoped_annotations",
           [](const Builder& self) {
             nb::dict all;
             for (const NodeAttribute& each : self.scoped_annotations()) all[nb::cast(each.name)] = to_object(each);
             return all;
           })
      .def("annotate", annotate)
      .def("set_attribute", set_attribute)
      .def("remove_attribute", at_caller<&Builder::remove_attribute, Name, Name>)
      .def("attribute_names", at_caller<&Builder::attribute_names, Name>)
      .def("attribute", [](const Builder& self, Name tensor,
                           Name name) { return to_object(self.attribute(tensor, name, caller())); })
      .def("inputs", &Builder::inputs)
      .def("outputs", &Builder::outputs)
      .def("weights", &Builder::weights)
      .def("values", &Builder::values)
      .def("info", at_caller<&Builder::info, Name>)
      .def("has_rank", [](const Builder& self, Name tensor) { return self.info(tensor, caller()).type.rank() >= 0; })
      .def("dtype",
           [](const Builder& self, Name tensor) {
             const DType dtype = self.info(tensor, caller()).type.dtype();
             return dtype == DType::undefined ? nb::none() : to_numpy(dtype);
           })
      .def("data", [](const Builder& self, Name weight) { return to_python(self.data(weight, caller())); })
      .def("set_weights", replace_weights)
      .def("opsets", &Builder::opsets)
      .def("set_opset", at_caller<&Builder::set_opset, Name, int>)
      .def("set_name", &Builder::set_name)
      .def("set_metadata", &Builder::set_metadata)
      .def("metadata", &Builder::metadata)
      .def("store_externally", at_caller<&Builder::store_externally, const Builder::Names&, Name>)
      .def("model", &Builder::model)
      .def("to_text", &Builder::to_text)
      .def("save", at_caller<&Builder::save, const Path&>);
}

}  // namespace tenon::python
