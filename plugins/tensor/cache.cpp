// A cache that grows from call to call, in a buffer with room to spare along one axis.
#include "plugins/common/strided_copy.hpp"
#include "tenon/pack.hpp"

namespace tenon {
namespace {

enum AppendInput { buffer_input, past_input, more_input };

/// Growing by half copies each element about twice in all.
int64_t capacity_for(int64_t length) {
  constexpr int64_t least_room = 64;
  return length + std::max(length / 2, least_room);
}

void infer_append(Infer& c) {
  Dims dims = c.input(more_input).dims();
  const int axis = normalize_axis(c.attribute<int64_t>("axis"), dims.size());
  const Dim added = std::exchange(dims[axis], Dim());
  c.expect(buffer_input, "the buffer", dims);
  c.expect(past_input, "the cache", dims);
  const Dim room = c.input(buffer_input).dim(axis);
  const Dim past = c.input(past_input).dim(axis);
  Dims joined = dims;
  joined[axis] = past + added;
  c.set(2, joined);
  if (room.known() && past.known() && added.known()) {
    require(past.raw() <= room.raw(), "the cache has the length ", past, ", but its buffer only ", room);
    const int64_t length = past.raw() + added.raw();
    dims[axis] = length <= room.raw() ? room.raw() : capacity_for(length);
  }
  c.set(0, dims);
  c.set(1, {});
}

Run prepare_append(Prepare& p) {
  const DType dtype = p.output(0).dtype();
  const Shape past = p.input(past_input).shape();
  const Shape more = p.input(more_input).shape();
  const int axis = normalize_axis(p.attribute<int64_t>("axis"), more.size());
  const Placement grown = Placement::dense(p.output(0).shape());
  const Shape joined = p.output(2) ? p.output(2).shape() : Shape();
  const StridedCopy append(dtype, more, grown.shifted(axis, past[axis]), Placement::dense(more));
  p.may_overwrite(0, buffer_input);
  // Most calls neither move the buffer nor want the joined cache, so those copies are not planned ahead.
  return [=, length = past[axis] + more[axis]](Call& call) {
    const TensorView buffer = call.input(buffer_input);
    std::byte* target = call.output(0).raw();
    if (target != buffer.raw()) StridedCopy(dtype, past, grown, Placement::dense(buffer.shape()))(target, buffer.raw());
    append(target, call.input(more_input).raw());
    *call.out<int64_t>(1) = length;
    if (call.output(2)) StridedCopy(dtype, joined, Placement::dense(joined), grown)(call.output(2).raw(), target);
  };
}

Run prepare_leading_part(Prepare& p) {
  const Shape whole = p.input(0).shape();
  const Shape part = p.output(0).shape();
  require(whole.size() == part.size() && std::equal(part.begin(), part.end(), whole.begin(), std::less_equal()),
          "the shape ", part, " does not fit into ", whole);
  const StridedCopy copy(p.input(0).dtype(), part, Placement::dense(part), Placement::dense(whole));
  if (copy.contiguous()) return view_input(p);
  return [copy](Call& call) { copy(call.output(0).raw(), call.input(0).raw()); };
}

}  // namespace

TENON_OPS(pack) {
  pack.op("ai.tenon", "Append", 1)
      .doc(
          "Writes `more` after the part of the buffer that has the shape of `past`. A full buffer is replaced by a "
          "larger one.")
      .role("append")
      .input("buffer", "T")
      .input("past", "T", param::shape_only)
      .input("more", "T")
      .output("grown", "T", param::opaque)
      .output("length", DType::int64)
      .output("joined", "T", param::optional)
      .type("T", any_type)
      .required<int64_t>("axis")
      .shape(infer_append)
      .kernel(any_type, prepare_append)
      .example("[2, 5, 3], [2, 2, 3], [2, 1, 3] <axis = 1>");

  pack.op("ai.tenon", "LeadingPart", 1)
      .doc("The first elements along each axis, as many as `like` has.")
      .role("leading_part")
      .input("buffer", "T")
      .input("like", any_type, param::shape_only)
      .output("part", "T")
      .type("T", any_type)
      .shape([](Infer& c) { c.set(0, c.input(1).dims()); })
      .kernel(any_type, prepare_leading_part)
      .example("[2, 5, 3], [2, 2, 3]");
}

}  // namespace tenon
