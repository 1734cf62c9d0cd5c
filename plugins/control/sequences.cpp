// Sequences and optionals. The gradient of a sequence is a sequence of the same shapes.
#include "plugins/common/strided_copy.hpp"
#include "plugins/control/values.hpp"

namespace tenon {
namespace {

std::vector<TensorView> items_of(TensorView sequence) {
  std::vector<TensorView> items;
  items.reserve(sequence.count());
  for (int64_t i = 0; i < sequence.count(); ++i) items.push_back(sequence.item(i));
  return items;
}

template <class Views>
void give_sequence(const Call& call, const Views& items) {
  call.set_output(0, Handle::sequence(call.output(0).dtype(), items));
}

Type as_sequence(Type item) {
  item.sequence = true;
  return item;
}

/// The dims of the items of a sequence that is known to have none. They give way to those of any item, so that a list
/// which a loop fills has a known rank.
Dims no_items() { return Dims::filled(max_rank, 0); }
bool has_no_items(const Type& type) { return type.sequence && type.dims == no_items(); }

void infer_at(Infer& c) {
  if (!has_no_items(c.input(0).type())) like_input(c);
}

void like_first(Infer& c) { c.set_type(0, c.input(0).type()); }

/// The position that input i gives in the sequence, from the front; by default the last of `choices`.
int64_t position(const Call& call, int i, int64_t choices) {
  const int64_t length = call.input(0).count();
  const int64_t given = call.input(i) ? call.input(i).scalar<int64_t>() : choices - 1;
  require(given >= -length && given < choices, "position ", given, " is out of range for a sequence of ", length);
  return given < 0 ? given + length : given;
}

/// Input i, if present, counted from the front of input 0. It then names the same place in a longer or shorter one.
Value from_front(const Node& node, int i) {
  if (!node.input(i)) return {};
  const Value given = cast(node.input(i), DType::int64);
  return where(given < 0, given + emit("SequenceLength", {node.input(0)}), given);
}

Value item_or_last(Value sequence, Value position) {
  return emit("SequenceAt", {sequence, position ? position : scalar(DType::int64, -1)});
}

void infer_construct(Infer& c) {
  Type item = c.input(0).type();
  for (int i = 1; i < c.input_count(); ++i) item = either(item, c.input(i).type(), "an item");
  c.set_type(0, as_sequence(item));
}

void construct_gradient(Gradient& g) {
  for (int i = 0; i < g.input_count(); ++i) g.set(i, item_or_last(g.output_grad(0), scalar(DType::int64, i)));
}

void run_construct(Call& call) {
  std::vector<TensorView> items(call.input_count());
  for (int i = 0; i < call.input_count(); ++i) items[i] = call.input(i);
  give_sequence(call, items);
}

void at_gradient(Gradient& g) {
  const Value at = from_front(g, 1);
  g.set(0, emit("SequenceInsert", {emit("SequenceErase", {zeros_of(g.input(0)), at}), g.output_grad(0), at}));
}

void infer_insert(Infer& c) { c.set_type(0, either(c.input(0).type(), as_sequence(c.input(1).type()), "an item")); }

void insert_gradient(Gradient& g) {
  const Value at = from_front(g, 2);
  g.set(0, emit("SequenceErase", {g.output_grad(0), at}));
  g.set(1, item_or_last(g.output_grad(0), at));
}

void run_insert(Call& call) {
  std::vector<TensorView> items = items_of(call.input(0));
  items.insert(items.begin() + position(call, 2, std::ssize(items) + 1), call.input(1));
  give_sequence(call, items);
}

void erase_gradient(Gradient& g) {
  const Value at = from_front(g, 1);
  g.set(0, emit("SequenceInsert", {g.output_grad(0), zeros_like(item_or_last(g.input(0), at)), at}));
}

void run_erase(Call& call) {
  std::vector<TensorView> items = items_of(call.input(0));
  items.erase(items.begin() + position(call, 1, std::ssize(items)));
  give_sequence(call, items);
}

template <class Operands>
bool drops_axis(const Operands& split) {
  return !split.input(1) && !split.template attribute<bool>("keepdims");
}

void infer_split(Infer& c) {
  c.set_type(0, as_sequence({c.input(0).dtype()}));
  Dims dims = c.input(0).dims();
  const int axis = normalize_axis(c.attribute<int64_t>("axis"), dims.size());
  dims[axis] = c.input(1) ? Dim() : 1;
  if (drops_axis(c)) dims.erase(axis);
  c.set(0, dims);
}

void split_gradient(Gradient& g) {
  g.set(0, emit("ConcatFromSequence", {g.output_grad(0)},
                {{"axis", g.attribute<int64_t>("axis")}, {"new_axis", drops_axis(g)}}));
}

/// A vector lists the parts' sizes. A scalar is the size of each, but the last may be smaller.
Ints part_sizes(TensorView split, int64_t size) {
  if (split && split.rank() > 0) {
    Ints sizes = split.ints();
    Dim total = 0;
    for (const int64_t part : sizes) total = part < 0 ? Dim() : total + part;
    require(split.rank() == 1 && total == size, "split ", sizes, " must list sizes that add up to ", size);
    return sizes;
  }
  const int64_t part = split ? split.scalar<int64_t>() : 1;
  require(part > 0, "split must be positive, but is ", part);
  Ints sizes(size / part, part);
  if (size % part != 0) sizes.push_back(size % part);
  return sizes;
}

void run_split(Call& call) {
  const TensorView x = call.input(0);
  const int axis = normalize_axis(call.attribute<int64_t>("axis"), x.rank());
  Shape part = x.shape();
  Placement whole = Placement::dense(part);
  std::vector<Handle> items;
  for (const int64_t size : part_sizes(call.input(1), part[axis])) {
    part[axis] = size;
    Shape shape = part;
    if (drops_axis(call)) shape.erase(axis);
    items.push_back(Handle::allocate(x.dtype(), shape));
    StridedCopy(x.dtype(), part, Placement::dense(part), whole)(items.back().raw(), x.raw());
    whole = whole.shifted(axis, size);
  }
  give_sequence(call, items);
}

void infer_concat(Infer& c) {
  if (has_no_items(c.input(0).type())) return;
  Dims dims = c.input(0).dims();
  const auto axis = c.attribute<int64_t>("axis");
  if (c.attribute<bool>("new_axis")) dims.insert(normalize_axis(axis, dims.size() + 1), 1);
  dims[axis] = Dim();
  c.set(0, dims);
}

void concat_gradient(Gradient& g) {
  const auto axis = g.attribute<int64_t>("axis");
  Value sizes;
  if (!g.attribute<bool>("new_axis")) {
    const Body size_of_item =
        make_body({Type{g.input(0).dtype()}}, [&](const Values& item) { return axis_size(item[0], axis); });
    sizes = emit("ConcatFromSequence", {emit("SequenceMap", {g.input(0)}, {{"body", size_of_item}})}, {{"axis", 0}});
  }
  g.set(0, emit("SplitToSequence", {g.output_grad(0), sizes}, {{"axis", axis}, {"keepdims", 0}}));
}

void run_concat(Call& call) {
  require(call.input(0).count() > 0, "the sequence is empty");
  join_tensors(items_of(call.input(0)), call.attribute<int64_t>("axis"), call.attribute<bool>("new_axis"),
               [&](const Shape& shape) { return call.allocate(0, shape); });
}

// Neighbours of one shape share their zeros.
void run_zeros_like(Call& call) {
  std::vector<Handle> zeros;
  for (const TensorView item : items_of(call.input(0))) {
    const bool repeats = !zeros.empty() && zeros.back().shape() == item.shape();
    zeros.push_back(repeats ? zeros.back() : Handle::allocate(item.dtype(), item.shape()));
    if (!repeats) fill_tensor(zeros.back());
  }
  give_sequence(call, zeros);
}

void infer_optional(Infer& c) {
  Type type = c.input(0) ? c.input(0).type() : c.attribute<Type>("type");
  type.optional = true;
  c.set_type(0, type);
}

void run_optional(Call& call) {
  if (call.input(0)) return call.set_output(0, call.input(0));
  call.set_output(0, Handle::none(call.output(0).dtype()));
}

void infer_get_element(Infer& c) {
  Type type = c.input(0).type();
  type.optional = false;
  c.set_type(0, type);
}

void run_get_element(Call& call) {
  require(!call.input(0).is_none(), "the optional holds nothing");
  call.set_output(0, call.input(0));
}

Values settle_has_element(Rule& r) {
  if (r.input(0) && r.input(0).type().optional) return {};
  return scalar(DType::boolean, r.input(0) ? 1 : 0);
}

void pass_gradient(Gradient& g) { g.set(0, g.output_grad(0)); }

void infer_scalar(Infer& c) { c.set(0, {}); }

Op of_sequence(const Op& op) { return op.type("T", any_or_string).input("input_sequence", "T", param::sequence); }
Op to_sequence(const Op& op) { return op.output("output_sequence", "T", param::sequence); }

}  // namespace

Type either(const Type& a, const Type& b, const std::string& what) {
  require(a.dtype == b.dtype, what, " may be ", a.dtype, " or ", b.dtype, ", but must have one type");
  require(a.sequence == b.sequence, what, " may be a tensor or a sequence, but must have one type");
  Type common{a.dtype, std::nullopt, a.sequence, a.optional || b.optional, a.keys};
  if (has_no_items(a) || has_no_items(b)) {
    common.dims = has_no_items(a) ? b.dims : a.dims;
    return common;
  }
  if (!a.dims || !b.dims || a.dims->size() != b.dims->size()) return common;
  common.dims = unknown_dims(a.dims->size());
  for (int axis = 0; axis < a.dims->size(); ++axis) {
    if ((*a.dims)[axis] == (*b.dims)[axis]) (*common.dims)[axis] = (*a.dims)[axis];
  }
  return common;
}

Type without_sizes(Type type) {
  if (type.dims && !has_no_items(type)) type.dims = unknown_dims(type.dims->size());
  return type;
}

Type slice_type(TypeView tensor) {
  Type type = tensor.type();
  if (type.dims) type.dims->erase(0);
  return type;
}

Value zeros_of(Value like) {
  return like.is_sequence() ? emit("ai.tenon.SequenceZerosLike", {like}) : zeros_like(like);
}

Handle add_values(TensorView a, TensorView b) {
  require(a.is_sequence() == b.is_sequence() && a.count() == b.count() && a.dtype() == b.dtype(),
          "values of different types or sizes cannot be added");
  if (a.is_sequence()) {
    std::vector<Handle> sums(a.count());
    for (int64_t i = 0; i < a.count(); ++i) sums[i] = add_values(a.item(i), b.item(i));
    return Handle::sequence(a.dtype(), sums);
  }
  Handle sum = Handle::allocate(a.dtype(), a.shape());
  dispatch<float, double, Float16, BFloat16>(a.dtype(), [&](auto zero) {
    using T = decltype(zero);
    std::transform(a.data<T>(), a.data<T>() + a.count(), b.data<T>(), sum.data<T>(), [](T x, T y) { return T(x + y); });
  });
  return sum;
}

void join_tensors(const std::vector<TensorView>& parts, int64_t axis, bool new_axis,
                  const std::function<TensorView(const Shape&)>& allocate) {
  const int at = normalize_axis(axis, parts[0].rank() + (new_axis ? 1 : 0));
  const auto box_of = [&](TensorView part) {
    require(part.rank() == parts[0].rank(), "the shapes ", parts[0].dims(), " and ", part.dims(), " cannot be joined");
    Shape box = part.shape();
    if (new_axis) box.insert(at, 1);
    return box;
  };
  Shape shape = box_of(parts[0]);
  shape[at] = 0;
  for (const TensorView part : parts) {
    Shape box = box_of(part);
    shape[at] += box[at];
    box[at] = shape[at];
    require(box == shape, "the shapes ", parts[0].dims(), " and ", part.dims(), " cannot be joined");
  }
  const TensorView joined = allocate(shape);
  Placement whole = Placement::dense(shape);
  for (const TensorView part : parts) {
    const Shape box = box_of(part);
    StridedCopy(part.dtype(), box, whole, Placement::dense(box))(joined.raw(), part.raw());
    whole = whole.shifted(at, box[at]);
  }
}

TENON_OPS(pack) {
  to_sequence(pack.op("SequenceEmpty", 11))
      .doc("A sequence of no tensors.")
      .type("T", any_or_string)
      .attribute("dtype", DType::float32)
      .shape([](Infer& c) {
        c.set_type(0, as_sequence({c.attribute<DType>("dtype"), no_items()}));
      })
      .kernel(any_or_string, run_construct);

  to_sequence(pack.op("SequenceConstruct", 11))
      .doc("The sequence of its inputs.")
      .input("inputs", "T", param::variadic)
      .type("T", any_or_string)
      .shape(infer_construct)
      .gradient(construct_gradient)
      .kernel(any_or_string, run_construct);

  of_sequence(pack.op("SequenceAt", 11))
      .doc("The tensor at a position.")
      .input("position", index_types)
      .output("tensor", "T")
      .shape(infer_at)
      .gradient(at_gradient)
      .kernel(any_or_string,
              [](Call& call) { call.set_output(0, call.input(0).item(position(call, 1, call.input(0).count()))); });

  to_sequence(of_sequence(pack.op("SequenceInsert", 11)))
      .doc("Inserts a tensor before a position, or at the end.")
      .input("tensor", "T")
      .input("position", index_types, param::optional)
      .shape(infer_insert)
      .gradient(insert_gradient)
      .kernel(any_or_string, run_insert);

  to_sequence(of_sequence(pack.op("SequenceErase", 11)))
      .doc("Removes the tensor at a position, or the last.")
      .input("position", index_types, param::optional)
      .shape(like_first)
      .gradient(erase_gradient)
      .kernel(any_or_string, run_erase);

  of_sequence(pack.op("SequenceLength", 11))
      .doc("The number of tensors.")
      .output("length", DType::int64)
      .shape(infer_scalar)
      .kernel(any_or_string, [](Call& call) { *call.out<int64_t>(0) = call.input(0).count(); });

  to_sequence(pack.op("SplitToSequence", 11))
      .doc("Cuts a tensor along an axis into parts of the given sizes, by default 1.")
      .input("input", "T")
      .input("split", index_types, param::optional)
      .type("T", any_or_string)
      .attribute("axis", 0)
      .attribute("keepdims", 1)
      .shape(infer_split)
      .gradient(split_gradient)
      .kernel(any_or_string, run_split)
      .example(
          "(float[3, 2] x) => (float[1, 2] y) <int64 last = {-1}> { s = SplitToSequence(x)  "
          "y = SequenceAt(s, last) }");

  of_sequence(pack.op("ConcatFromSequence", 11))
      .doc("Joins the tensors along one of their axes, or along a new one.")
      .output("concat_result", "T")
      .required<int64_t>("axis")
      .attribute("new_axis", 0)
      .shape(infer_concat)
      .gradient(concat_gradient)
      .kernel(any_or_string, run_concat)
      .example(
          "(float[3] a, float[3] b) => (float[6] y) <int64 first = {0}> { s = SequenceConstruct(a, b)  "
          "t = SequenceInsert(s, a)  u = SequenceErase(t, first)  y = ConcatFromSequence <axis = 0> (u) }");

  to_sequence(of_sequence(pack.op("ai.tenon", "SequenceAdd", 1)))
      .doc("Adds two sequences of floats, item by item.")
      .input("other", "T", param::sequence)
      .role("sequence_add")
      .shape(like_first)
      .gradient([](Gradient& g) {
        g.set(0, g.output_grad(0));
        g.set(1, g.output_grad(0));
      })
      .kernel(floats, [](Call& call) { call.set_output(0, add_values(call.input(0), call.input(1))); });

  to_sequence(of_sequence(pack.op("ai.tenon", "SequenceZerosLike", 1)))
      .doc("Zeros in the shape of each item.")
      .role("sequence_zeros_like")
      .shape(like_first)
      .gradient(zero_gradient)
      .kernel(any_or_string, run_zeros_like);

  pack.op("Optional", 15)
      .doc("An optional that holds the input, or nothing.")
      .input("input", "V", param::optional | param::any_kind)
      .output("output", "V", param::any_kind)
      .type("V", any_or_string)
      .optional<Type>("type")
      .shape(infer_optional)
      .gradient(pass_gradient)
      .kernel(any_or_string, run_optional)
      .example(
          "(float[3] x) => (bool has, float[3] y) { o = Optional(x)  has = OptionalHasElement(o)  "
          "y = OptionalGetElement(o) }");

  pack.op("OptionalGetElement", 15)
      .doc("What an optional holds, which must be something.")
      .input("input", "V", param::any_kind)
      .output("output", "V", param::any_kind)
      .type("V", any_or_string)
      .shape(infer_get_element)
      .gradient(pass_gradient)
      .kernel(any_or_string, run_get_element);

  pack.op("OptionalHasElement", 15)
      .doc("Whether the input is present and holds something.")
      .input("input", "V", param::optional | param::any_kind)
      .output("output", DType::boolean)
      .type("V", any_or_string)
      .simplify(settle_has_element)
      .shape(infer_scalar)
      .kernel(any_or_string, [](Call& call) { *call.out<bool>(0) = !call.input(0).is_none(); });
}

}  // namespace tenon
