// y = x^2, with the one mistake that the environment's TENON_TEST_FAULT names, or with none.
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <tenon/pack.hpp>

using namespace tenon;

namespace {

bool is(std::string_view fault) {
  const char* chosen = std::getenv("TENON_TEST_FAULT");
  return chosen != nullptr && fault == chosen;
}

/// A device whose memory is the host's.
struct Stream {
  static std::byte* address(DevicePointer at) { return static_cast<std::byte*>(at.memory) + at.offset; }

  explicit Stream(int /*index*/) { require(!is("absent_device"), "it is unplugged"); }
  static void* allocate(size_t bytes) { return std::malloc(bytes); }
  static void release(void* memory) { std::free(memory); }
  static void upload(const void* from, DevicePointer to, size_t bytes) { std::memcpy(address(to), from, bytes); }
  static void download(DevicePointer from, void* to, size_t bytes) { std::memcpy(to, address(from), bytes); }
  static void copy(DevicePointer from, DevicePointer to, size_t bytes) {
    std::memmove(address(to), address(from), bytes);
  }
  static void synchronize() {}
};

void infer(Infer& c) {
  Dims dims = c.input(0).dims();
  if (is("shape_too_large") && !dims.empty()) dims[0] = dims[0] + 1;
  if (is("shape_too_small") && !dims.empty() && dims[0] == 4) dims[0] = 3;
  if (is("shape_guessed") && !dims.empty() && !dims[0].known()) dims[0] = 1;
  if (is("shape_symbols") && dims.size() == 3 && !dims[0].known()) dims[1] = dims[0];
  c.set(0, dims);
}

Run prepare(Prepare& p) {
  const Scratch<float> scratch = p.scratch<float>(16);
  if (!is("threads")) p.may_overwrite(0, 0);
  return [scratch](Call& call) {
    if (is("crash")) std::abort();
    if (is("exit")) _exit(0);
    while (is("hang")) pause();
    if (is("allocates_otherwise")) call.allocate(0, {1, 1, 1, 1, 1});
    const int64_t count = call.input(0).count();
    auto* x = const_cast<float*>(call.in<float>(0));
    float* y = call.out<float>(0);
    if (is("in_place")) std::fill_n(y, count, 0);
    const bool accumulates = is("accumulates");
    parallel_for(is("unwritten") ? count - 1 : count, 1 << 20, [&](int64_t begin, int64_t end) {
      const float* from = is("threads") ? x : x + begin;
      for (int64_t i = begin; i < end; ++i, ++from) y[i] = *from * *from + (accumulates ? y[i] : 0);
    });
    if (is("overrun")) y[count] = 0;
    if (is("underrun")) y[-1] = 0;
    if (is("scratch_overrun")) scratch(call)[16] = 0;
    if (is("reads_past")) y[0] += 0 * x[count];
    if (is("writes_input")) x[0] = 0;
  };
}

void run_on_device(Call& call) {
  const auto* x = reinterpret_cast<float*>(Stream::address(call.input(0).device_pointer()));
  auto* y = reinterpret_cast<float*>(Stream::address(call.output(0).device_pointer()));
  const int64_t count = call.output(0).count() + (is("device_overrun") ? 1 : 0);
  for (int64_t i = 0; i < count; ++i) y[i] = is("device_overrun") ? 0 : x[i] * x[i] * (is("device") ? 1.01F : 1);
}

void gradient(Gradient& g) {
  const Value dx = (is("gradient") ? 2.1 : 2) * g.input(0) * g.output_grad(0);
  g.set(0, is("gradient_shape") ? reduce("ReduceSum", dx) : dx);
}

}  // namespace

TENON_OPS(pack) {
  if (is("crash_on_loading")) std::abort();
  const Op op = pack.op("com.test", "Square", 1)
                    .input("x", DType::float32)
                    .output("y", DType::float32)
                    .shape(infer)
                    .gradient(gradient)
                    .expansion([](Rule& r) { return r.input(0) * (is("expansion") ? -r.input(0) : r.input(0)); })
                    .kernel<float>(prepare);
  // With a device, the checker tries every other pack's ops too, which takes longer.
  if (is("") || is("device") || is("device_overrun") || is("device_rewrite") || is("absent_device")) {
    pack.device<Stream>("faulty");
    op.kernel<float>(run_on_device, "faulty");
  }
  if (is("example")) op.example("int64[2]");
  if (is("needs_example")) op.required<int>("version");
  const auto drop = [](Rule& r) { return r.input(0); };
  if (is("rewrite")) pack.rewrite("drop", "com.test.Square", Stage::simplify, drop);
  if (is("device_rewrite")) pack.rewrite("drop", "com.test.Square", Stage::fuse, drop);
  if (is("override")) pack.extend("", "Neg", onnx_opset).kernel<float>(view_input);
  if (is("extends_nothing")) pack.extend("com.test", "Sqare", 1).kernel<float>(view_input);
}
