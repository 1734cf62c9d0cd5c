#include "frontend/check/fenced_call.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "frontend/check/compare.hpp"
#include "frontend/check/fault.hpp"
#include "frontend/data/formats.hpp"

namespace tenon::checking {
namespace {

constexpr size_t margin_bytes = 4096;
/// Pages that nothing touches cost only addresses, so they reach as far as a wild index is likely to.
constexpr size_t unused_bytes = size_t{1} << 20;
constexpr size_t cache_line = 64;

bool has_same_bytes(const Tensor& a, const Tensor& b) {
  if (a.is_sequence()) return std::ranges::equal(a.items(), b.items(), has_same_bytes);
  if (a.has_shape() && a.dtype() == DType::string) return a.strings() == b.strings();
  return a.is_none() || bytes_of(a.on(nullptr)) == bytes_of(b.on(nullptr));
}

bool is_all(std::string_view bytes, char poison) {
  return bytes.empty() || (bytes[0] == poison && bytes.substr(1) == bytes.substr(0, bytes.size() - 1));
}

size_t rounded_up(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

}  // namespace

std::string Task::input_name(size_t i) const {
  return i < node.input_count ? "the input " + node.op->input(i).name : "a captured value";
}

std::string Task::output_name(size_t i) const { return "the output " + node.op->output(i).name; }

bool Task::is_judged(size_t output) const {
  return node.outputs[output] >= 0 && !node.op->output(output).has(TENON_PARAM_OPAQUE);
}

void Task::expect(const std::vector<Tensor>& wanted, const std::vector<Tensor>& got,
                  const std::string& otherwise) const {
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!is_judged(i)) continue;
    const Tensor found = got[i].on(nullptr);
    const Tensor reference = wanted[i].on(nullptr);
    if (is_plain(found) && is_plain(reference) && found.shape() == reference.shape() &&
        has_same_bytes(found, reference))
      continue;
    or_fault(otherwise, [&] { require_close(output_name(i), found, reference, rounding_of(reference, inputs)); });
  }
}

Fenced::Fenced(const Tensor& like, char poison) : start_(margin_bytes), poison_(poison) {
  fill(Tensor(DType::uint8, {static_cast<int64_t>(like.bytes() + 2 * margin_bytes)}), like);
}

Fenced::Fenced(const Tensor& like, char poison, size_t alignment) : poison_(poison) {
  const size_t used = rounded_up(like.bytes() + 1, getpagesize());
  const size_t all = used + 2 * unused_bytes;
  void* mapped = mmap(nullptr, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const std::shared_ptr<void> owner(mapped, [all](void* start) { munmap(start, all); });
  const Bytes whole(static_cast<std::byte*>(mapped), all);
  pages_before = whole.first(unused_bytes);
  pages = whole.subspan(unused_bytes, used);
  pages_after = whole.last(unused_bytes);
  start_ = used - rounded_up(like.bytes(), alignment);
  fill(Tensor::wrap(DType::uint8, {static_cast<int64_t>(used)}, pages.data(), owner), like);
}

void Fenced::fill(const Tensor& image, const Tensor& like) {
  std::memset(image.raw(), poison_, image.bytes());
  if (like.raw() != nullptr) image.view(like.dtype(), like.shape(), start_).copy_from(like);
  memory_ = image.on(like.device());
  tensor = memory_.view(like.dtype(), like.shape(), start_);
}

void Fenced::check_margins(const std::string& name) const {
  const Tensor image = memory_.on(nullptr);
  const std::string_view bytes = bytes_of(image);
  if (!is_all(bytes.substr(0, start_), poison_)) throw Fault("writes before the start of " + name);
  if (!is_all(bytes.substr(start_ + tensor.bytes()), poison_)) throw Fault("writes past the end of " + name);
}

FencedCall::FencedCall(const Task& task, Fencing fencing)
    : task_(task), fencing_(std::move(fencing)), copies_(task.inputs) {
  for (size_t i = 0; i < copies_.size(); ++i) {
    if (!task.node.is_read[i]) continue;
    Tensor& copy = copies_[i];
    copy = is_plain(copy) ? add_buffer(task.input_name(i), copy, true).memory.tensor : copy.clone();
  }
}

const FencedCall::Buffer& FencedCall::add_buffer(const std::string& name, const Tensor& like, bool is_input) {
  const size_t alignment = is_input ? size_of(like.dtype()) : cache_line;
  buffers.push_back(
      {name, fencing_.has_pages ? Fenced(like, fencing_.poison, alignment) : Fenced(like, fencing_.poison), is_input});
  return buffers.back();
}

void FencedCall::run(const std::function<void(const Buffer&)>& meet) {
  if (meet) std::ranges::for_each(buffers, meet);
  const auto allocate = [&](int output, const Tensor& type) {
    if (output >= 0 && output == fencing_.in_place.output)
      return copies_[fencing_.in_place.input].view(type.dtype(), type.shape());
    const std::string name = output < 0 ? "its scratch memory" : task_.output_name(output);
    const Buffer& buffer = add_buffer(name, Tensor::of_type(*type.abi()), false);
    if (meet) meet(buffer);
    return buffer.memory.tensor;
  };
  try {
    results_ = task_.trial.run_node(task_.number, copies_, allocate, fencing_.unread);
  } catch (const Trial::Contradiction& error) {
    throw Fault(text("disagrees with the shape rule: ", error.what()));
  }
}

Trial::Results FencedCall::results() const {
  for (const Buffer& buffer : buffers) buffer.memory.check_margins(buffer.name);
  for (int i = 0; i < std::ssize(copies_); ++i) {
    if (!task_.node.is_read[i] || i == fencing_.in_place.input) continue;
    if (!has_same_bytes(copies_[i], task_.inputs[i])) throw Fault("writes into " + task_.input_name(i));
  }
  Trial::Results results = results_;
  for (Tensor& output : results.outputs) {
    if (output.has_shape()) output = output.clone();
  }
  return results;
}

Trial::Results run_fenced(const Task& task, const Fencing& fencing) {
  FencedCall call(task, fencing);
  call.run();
  return call.results();
}

}  // namespace tenon::checking
