#include "plugins/gpu/launch.hpp"

#include <array>

#include "plugins/common/op_name.hpp"

namespace tenon::gpu {
namespace {

/// Leaves room for the items that round a launch up to whole groups.
constexpr int64_t most_elements = INT32_MAX - GROUP;

static_assert(MAX_RANK == max_rank);
static_assert(type_float32 == static_cast<int>(DType::float32) && type_bfloat16 == static_cast<int>(DType::bfloat16));

void check_size(TypeView operand) {
  if (operand && operand.has_shape()) narrow(operand.count());
}

const KernelSource* find_source(std::string_view name) {
  for (const KernelSource& source : kernel_sources()) {
    if (source.name == name) return &source;
  }
  fail("there is no kernel '", name, "'");
}

}  // namespace

void add_kernel(const Pack& pack, std::string_view op, TypeSet types, std::function<Run(Prepare&)> prepare,
                std::initializer_list<int> host_inputs, bool (*accepts)(const Node&)) {
  const size_t dot = op.rfind('.');
  const bool is_standard = dot == std::string_view::npos;
  const std::string domain(is_standard ? "" : op.substr(0, dot));
  const std::string op_type(is_standard ? op : op.substr(dot + 1));
  const auto checked = [prepare = std::move(prepare)](Prepare& p) {
    for (int i = 0; i < p.input_count(); ++i) check_size(p.input(i));
    for (int i = 0; i < p.output_count(); ++i) check_size(p.output(i));
    return prepare(p);
  };
  pack.extend(domain.c_str(), op_type.c_str(), is_standard ? onnx_opset : 1)
      .kernel(types, checked, {device_name, host_inputs, accepts});
}

Values annotated(const Node& node, const Attribute& annotation) {
  Attributes attributes = node.attributes();
  attributes.push_back(annotation);
  return emit(node.output_count(), qualified_name(node), node.inputs(), attributes);
}

int narrow(int64_t count) {
  require(count >= -most_elements && count <= most_elements, "the device ", device_name, " counts up to ",
          most_elements, " elements, but there are ", count);
  return static_cast<int>(count);
}

Kernel::Kernel(const Prepare& p, std::string_view name, DType type)
    : stream_(&as_stream(p.stream())), source_(find_source(name)), function_(stream_->function(*source_, type)) {}

void Kernel::groups(int64_t count, std::initializer_list<Argument> arguments) const {
  using Kind = Parameter::Kind;
  if (count == 0) return;
  const DevicePointer fault = stream_->fault();
  std::array<Slot, most_parameters> slots;
  std::array<int, most_parameters> narrowed;
  size_t used = 0;
  const Argument* next = arguments.begin();
  for (const auto& [kind, name] : source_->parameters) {
    require(kind == Kind::fault || next != arguments.end(), "the kernel ", source_->name, " is given no ", name);
    Slot& slot = slots.at(used);
    switch (kind) {
      case Kind::fault: slot = {kind, &fault, sizeof fault}; break;
      case Kind::pointer: slot = {kind, &next->pointer, sizeof next->pointer}; break;
      case Kind::int32: slot = {kind, &(narrowed[used] = narrow(next->integer)), sizeof(int)}; break;
      case Kind::int64: slot = {kind, &next->integer, sizeof next->integer}; break;
      case Kind::float64: slot = {kind, &next->real, sizeof next->real}; break;
      case Kind::structure: slot = {kind, next->structure, next->bytes}; break;
    }
    ++used;
    if (kind != Kind::fault) ++next;
  }
  require(next == arguments.end(), "the kernel ", source_->name, " is given too many arguments");
  stream_->launch(function_, narrow(count), {slots.data(), used});
}

Layout make_layout(const Shape& shape, std::initializer_list<Strides> strides) {
  Layout layout{};
  layout.count = narrow(shape.product());
  for (int axis = shape.size() - 1; axis >= 0 && layout.count > 0; --axis) {
    if (shape[axis] == 1) continue;
    const int last = layout.rank - 1;
    bool merges = last >= 0;
    for (size_t k = 0; k < strides.size(); ++k) {
      const int64_t stride = strides.begin()[k][axis];
      merges = merges && stride == int64_t{layout.stride[k][last]} * layout.size[last];
      layout.stride[k][layout.rank] = narrow(stride);
    }
    if (merges) {
      layout.size[last] *= narrow(shape[axis]);
    } else {
      layout.size[layout.rank++] = narrow(shape[axis]);
    }
  }
  return layout;
}

Array updated_in_place(const Call& call, int output, int input) {
  if (!call.input(input)) return {};
  const DevicePointer from = call.input(input).device_pointer();
  const DevicePointer to = call.output(output).device_pointer();
  if (from.memory != to.memory || from.offset != to.offset) {
    as_stream(call.stream()).copy(from, to, call.output(output).bytes());
  }
  return call.output(output);
}

}  // namespace tenon::gpu
