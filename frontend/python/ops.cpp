// Ops that are written in Python, as a pack in this process. tenon/_ops.py gives the calls their meaning.
#include "frontend/python/ops.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <thread>

#include "frontend/python/arrays.hpp"
#include "tenon/pack.hpp"
#include "tenon/packs.hpp"

namespace tenon::python {
namespace {

std::string string_of(nb::handle value) { return nb::cast<std::string>(nb::str(value)); }

// Exceptions

/// What a Python function last raised in this thread, while its message travels through the runtime.
struct Raised {
  PyObject* exception = nullptr;
  std::string message;
};
thread_local Raised raised;

/// Calls f from any thread, and turns a Python exception into an Error.
template <class F>
void with_python(F f) {
  const nb::gil_scoped_acquire acquire;
  try {
    f();
  } catch (const nb::python_error& error) {
    const nb::object message = nb::module_::import_("tenon._ops").attr("describe_exception")(error.value());
    Py_XDECREF(std::exchange(raised.exception, error.value().inc_ref().ptr()));
    raised.message = string_of(message);
    fail(raised.message);
  }
}

/// Makes that exception the cause of the Error that it became. One such as KeyboardInterrupt arrives as itself.
void translate_with_cause(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& caught) {
    nb::object cause = nb::steal(std::exchange(raised.exception, nullptr));
    if (!cause || std::strstr(caught.what(), raised.message.c_str()) == nullptr) throw;
    if (!nb::isinstance(cause, PyExc_Exception)) return PyErr_SetObject(cause.type().ptr(), cause.ptr());
    const nb::object message = nb::bytes(caught.what()).attr("decode")("utf-8", "backslashreplace");
    const nb::object error = nb::handle(static_cast<PyObject*>(type))(message);
    PyException_SetCause(error.ptr(), cause.release().ptr());
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
}

// Attributes

/// Calls f with a T{} of the attribute's type, as `tenon ops` spells it.
template <class F>
void with_attribute_type(const std::string& type, F f) {
  if (type == "int") return f(int64_t{});
  if (type == "float") return f(double{});
  if (type == "string") return f(std::string());
  if (type == "ints") return f(Ints());
  if (type == "floats") return f(Floats());
  require(type == "strings", "'", type, "' is no type of an attribute");
  f(Strings());
}

void declare_attribute(const Op& op, nb::handle described) {
  const std::string name = string_of(described.attr("name"));
  const nb::object fallback = described.attr("value");
  with_attribute_type(string_of(described.attr("type")), [&]<class T>(const T&) {
    if (nb::cast<bool>(described.attr("is_required"))) {
      op.required<T>(name.c_str());
    } else if (fallback.is_none()) {
      op.optional<T>(name.c_str());
    } else {
      op.attribute(name.c_str(), nb::cast<T>(fallback));
    }
  });
}

/// Those that the node has, or that have a default.
nb::dict read_attributes(const AttributeReader& node, nb::handle definition) {
  nb::dict values;
  for (const nb::handle described : definition.attr("attributes")) {
    const std::string name = string_of(described.attr("name"));
    if (!node.has_attribute(name.c_str())) continue;
    with_attribute_type(string_of(described.attr("type")),
                        [&]<class T>(const T&) { values[name.c_str()] = nb::cast(node.attribute<T>(name.c_str())); });
  }
  return values;
}

// Shapes and kernels

/// A tuple in which a size that is not known is as in a Dim; or None, if the operand is absent or has no rank yet.
nb::object sizes_of(TypeView operand) {
  if (!operand || !operand.has_rank()) return nb::none();
  nb::list sizes;
  for (const Dim size : operand.dims()) sizes.append(size.raw());
  return nb::tuple(sizes);
}

void infer_shapes(nb::handle definition, const Infer& c) {
  nb::list shapes;
  for (int i = 0; i < c.input_count(); ++i) {
    if (c.input(i) && !c.input(i).has_rank()) return;
    shapes.append(sizes_of(c.input(i)));
  }
  int i = 0;
  for (const nb::handle shape : definition.attr("infer")(shapes, read_attributes(c, definition))) {
    if (!shape.is_none()) c.set(i, nb::cast<Ints>(shape));
    ++i;
  }
}

/// The function gets copies, so that nothing which it keeps or changes is the plan's memory.
void run_function(nb::handle definition, const Call& call) {
  nb::list inputs;
  for (int i = 0; i < call.input_count(); ++i) {
    const TensorView input = call.input(i);
    const bool is_given = input && (input.raw() != nullptr || input.count() == 0);
    inputs.append(is_given ? to_python(Tensor::wrap(input.dtype(), input.shape(), input.raw())) : nb::none());
  }
  nb::list types;
  for (int i = 0; i < call.output_count(); ++i) {
    const TensorView output = call.output(i);
    types.append(output ? nb::object(nb::make_tuple(to_numpy(output.dtype()), sizes_of(output))) : nb::none());
  }
  const nb::object arrays = definition.attr("run")(inputs, read_attributes(call, definition), types);
  Borrower borrower;
  for (int i = 0; i < call.output_count(); ++i) {
    if (!call.output(i)) continue;
    const Tensor result = borrower.borrow(arrays[i], "a result");
    const TensorView output = call.output(i).has_shape() ? call.output(i) : call.allocate(i, result.shape());
    require(result.dtype() == output.dtype() && result.shape() == output.shape(), "output ", i, " is ", result);
    std::copy_n(result.raw(), result.bytes(), output.raw());
  }
}

// Gradient rules

/// The graph that a rule adds to. Python knows its values by number, and so cannot use one after the rule.
class Editor {
 public:
  using Number = std::optional<size_t>;

  Number add(Value value) {
    if (!value) return std::nullopt;
    values_.push_back(value);
    return values_.size() - 1;
  }

  Value at(Number number) const {
    require(handle_ != nullptr && thread_ == std::this_thread::get_id(),
            "a value is used outside the gradient rule that it belongs to");
    return number ? values_.at(*number) : Value();
  }

  std::vector<Number> emit_node(const std::string& op, const std::vector<Number>& inputs, nb::handle described,
                                int output_count) {
    const detail::EditorScope scope = enter();
    Values operands;
    for (const Number input : inputs) operands.push_back(at(input));
    Attributes attributes;
    for (const nb::handle attribute : described) {
      with_attribute_type(string_of(attribute.attr("type")), [&]<class T>(const T&) {
        attributes.emplace_back(string_of(attribute.attr("name")), nb::cast<T>(attribute.attr("value")));
      });
    }
    std::vector<Number> outputs;
    for (const Value output : emit(output_count, op, operands, attributes)) outputs.push_back(add(output));
    return outputs;
  }

  Number add_constant(nb::handle array) {
    const detail::EditorScope scope = enter();
    Borrower borrower;
    return add(constant(borrower.borrow(array, "a constant").abi()));
  }

  void close() { handle_ = nullptr; }

 private:
  detail::EditorScope enter() const {
    at(std::nullopt);
    return detail::EditorScope(handle_);
  }

  TenonEditor* handle_ = detail::editor;
  std::thread::id thread_ = std::this_thread::get_id();
  Values values_;
};

void emit_gradients(nb::handle definition, const Gradient& g) {
  const nb::object object = nb::cast(Editor());
  const std::unique_ptr<Editor, void (*)(Editor*)> editor(nb::cast<Editor*>(object), [](Editor* e) { e->close(); });
  std::vector<Editor::Number> inputs;
  std::vector<Editor::Number> outputs;
  std::vector<Editor::Number> output_gradients;
  for (int i = 0; i < g.input_count(); ++i) inputs.push_back(editor->add(g.input(i)));
  for (int i = 0; i < g.output_count(); ++i) {
    outputs.push_back(editor->add(g.output(i)));
    output_gradients.push_back(editor->add(g.output_grad(i)));
  }
  const auto found = nb::cast<std::vector<Editor::Number>>(
      definition.attr("differentiate")(object, inputs, outputs, output_gradients, read_attributes(g, definition)));
  for (int i = 0; i < g.input_count(); ++i) {
    if (found.at(i)) {
      g.set(i, editor->at(found[i]));
    } else {
      g.zero(i);
    }
  }
}

// Registering

void define_op(const Pack& pack, nb::handle definition) {
  const Op op = pack.op(string_of(definition.attr("domain")).c_str(), string_of(definition.attr("op_type")).c_str(), 1);
  op.doc(string_of(definition.attr("doc")).c_str());
  bool has_variable = false;
  const auto declare = [&](const char* operands, auto add) {
    for (const nb::handle operand : definition.attr(operands)) {
      const nb::object dtype = operand.attr("dtype");
      has_variable = has_variable || dtype.is_none();
      const uint32_t flags = (nb::cast<bool>(operand.attr("is_optional")) ? param::optional : 0U) |
                             (nb::cast<bool>(operand.attr("is_read")) ? 0U : param::shape_only);
      (op.*add)(string_of(operand.attr("name")).c_str(), dtype.is_none() ? Constraint("T") : from_numpy(dtype), flags);
    }
  };
  declare("inputs", &Op::input);
  declare("outputs", &Op::output);
  if (has_variable) op.type("T", floats);
  for (const nb::handle attribute : definition.attr("attributes")) declare_attribute(op, attribute);

  definition.inc_ref();  // a pack lasts as long as the process
  op.shape([definition](Infer& c) { with_python([&] { infer_shapes(definition, c); }); });
  op.kernel(has_variable ? DType::float32 | DType::float64 : any_type,
            Run([definition](Call& call) { with_python([&] { run_function(definition, call); }); }));
  if (!definition.attr("rule").is_none())
    op.gradient([definition](Gradient& g) { with_python([&] { emit_gradients(definition, g); }); });
}

void register_ops(const std::string& name, const nb::list& definitions) {
  register_pack([&](const TenonHost* host, TenonPack* pack) {
    detail::host = host;
    host->describe_pack(pack, name.c_str(), "1", TENON_ABI_MAJOR, 0);
    return detail::guarded([&] {
      for (const nb::handle definition : definitions) define_op(Pack(pack), definition);
    });
  });
}

}  // namespace

void bind_ops(nb::module_& module) {
  nb::register_exception_translator(translate_with_cause, nb::object(module.attr("Error")).release().ptr());
  module.attr("UNKNOWN_SIZE") = TENON_UNKNOWN;
  module.def("register_ops", register_ops);
  nb::class_<Editor>(module, "Editor")
      .def("emit", &Editor::emit_node)
      .def("constant", &Editor::add_constant)
      .def("dtype", [](const Editor& self, size_t number) { return to_numpy(self.at(number).dtype()); })
      .def("shape", [](const Editor& self, size_t number) { return sizes_of(self.at(number)); });
}

}  // namespace tenon::python
