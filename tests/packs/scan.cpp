// A selective scan with a hand-written backward kernel, and with the one bug that the environment's TENON_TEST_FAULT
// names, or with none. No bug shows on the op's one example.
//
//   step = softplus(gate[t]),  h[t] = exp(-step rate^2) h[t - 1] + scale step x[t],  y[t] = h[t] + skip x[t]
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <tenon/pack.hpp>

using namespace tenon;

namespace {

const std::string_view chosen_bug = std::getenv("TENON_TEST_FAULT") != nullptr ? std::getenv("TENON_TEST_FAULT") : "";

bool has(std::string_view bug) { return bug == chosen_bug; }

// The backward op has the same inputs and two more, and a gradient for each of the first five.
enum Input { x, gate, rate, start, skip, y_gradient, last_gradient };

void check_operands(const Infer& c) {
  const Dims dims = c.dims(x, "x", 3);
  c.expect(gate, "gate", dims);
  c.expect(rate, "rate", {has("rate_unchecked") ? Dim() : dims[2]});
  c.expect(start, "start", {dims[0], dims[2]});
  c.expect(skip, "skip", {dims[2]});
}

void infer_forward(Infer& c) {
  check_operands(c);
  const Dims dims = c.dims(x, "x", 3);
  c.set(0, dims);
  c.set(1, {dims[0], dims[2]});
}

void infer_backward(Infer& c) {
  check_operands(c);
  const Dims dims = c.dims(x, "x", 3);
  c.expect(y_gradient, "dy", dims);
  c.expect(last_gradient, "dlast", {dims[0], dims[2]});
  const Dims shapes[] = {dims, dims, {dims[2]}, {dims[0], dims[2]}, {dims[2]}};
  for (int i = x; i <= skip; ++i) c.set(i, shapes[i]);
}

float softplus(float v) {
  return has("softplus_overflows") ? std::log1p(std::exp(v)) : std::max(v, 0.0F) + std::log1p(std::exp(-std::abs(v)));
}

/// A row is one channel of one sample.
struct Scan {
  explicit Scan(const Call& of) : call(of) {}

  int64_t place(int64_t row, int64_t step) const {
    return (row / channels * length + (is_reversed ? length - 1 - step : step)) * channels + row % channels;
  }
  float read(Input input, int64_t at) const { return call.input(input) ? call.in<float>(input)[at] : 0; }
  void write(int output, int64_t at, float value) const {
    if (call.output(output)) call.out<float>(output)[at] = value;
  }
  float advance(float h, int64_t at, float r) const {
    const float step = softplus(read(gate, at));
    return std::exp(-step * r * r) * h + scale * step * read(x, at);
  }

  const Call& call;
  int64_t length = call.input(x).size(1);
  int64_t channels = call.input(x).size(2);
  int64_t rows = call.input(x).size(0) * channels;
  float scale = call.attribute<float>("scale");
  bool is_reversed = call.attribute<bool>("reverse");
};

void forward(Call& call) {
  const Scan scan(call);
  static std::vector<float> kept(1 << 18);
  std::vector<float> own(scan.channels);
  float* rates = has("static_buffer") ? kept.data() : own.data();
  std::copy_n(call.in<float>(rate), scan.channels, rates);
  parallel_for(scan.rows, 1000, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t channel = row % scan.channels;
      float h = scan.read(start, row);
      for (int64_t t = 0; t < scan.length; ++t) {
        const int64_t at = scan.place(row, t);
        h = scan.advance(h, at, rates[channel]);
        scan.write(0, at, h + scan.read(skip, channel) * scan.read(x, at));
      }
      if (scan.length > 0 || !has("last_unwritten_if_empty")) scan.write(1, row, h);
    }
  });
}

struct Sums {
  double rate = 0;
  double skip = 0;
};

/// `states` has room for h before each step.
Sums backward_row(const Scan& scan, int64_t row, float* states) {
  const auto slot = [](int64_t t) { return has("steps_past_1024") ? t % 1024 : t; };
  const int64_t channel = row % scan.channels;
  const float r = scan.read(rate, has("channels_past_64") ? channel % 64 : channel);
  float h = has("start_ignored") ? 0 : scan.read(start, row);
  for (int64_t t = 0; t < scan.length; ++t) {
    states[slot(t)] = h;
    h = scan.advance(h, scan.place(row, t), r);
  }
  if (has("scratch_overrun") && row == scan.rows - 1 && scan.length > 0) states[scan.length] = h;

  Sums sums;
  float dh = has("last_gradient_ignored") ? 0 : scan.read(last_gradient, row);
  for (int64_t t = scan.length - 1; t >= 0; --t) {
    const int64_t at = scan.place(row, t);
    const float input = scan.read(x, at);
    const float dy = has("absent_gradient_read") ? scan.call.in<float>(y_gradient)[at] : scan.read(y_gradient, at);
    const float step = softplus(scan.read(gate, at));
    const float decay = std::exp(-step * r * r);
    const float kept = decay * states[slot(t)];
    dh += dy;
    scan.write(x, at, dh * step * (has("scale_ignored") ? 1 : scan.scale) + dy * scan.read(skip, channel));
    scan.write(gate, at, dh * (scan.scale * input - r * r * kept) / (1 + std::exp(-scan.read(gate, at))));
    sums.rate -= 2 * dh * step * r * kept;
    sums.skip += dy * input;
    dh *= decay;
  }
  scan.write(start, row, dh);
  return sums;
}

Run backward(Prepare& p) {
  const Scratch<float> states = p.scratch<float>(thread_count() * p.input(x).size(1));
  return [states](Call& call) {
    Scan scan(call);
    if (has("reverse_ignored")) scan.is_reversed = false;
    const auto add = [&](Input input, int64_t channel, double term) {
      if (call.output(input)) call.out<float>(input)[channel] += static_cast<float>(term);
    };
    for (int64_t channel = 0; channel < scan.channels; ++channel) {
      scan.write(rate, channel, 0);
      scan.write(skip, channel, 0);
    }
    std::mutex mutex;
    parallel_for(scan.rows, 1000, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t row = begin; row < end; ++row) {
        const Sums sums = backward_row(scan, row, states(call) + (has("scratch_shared") ? 0 : thread * scan.length));
        std::unique_lock lock(mutex, std::defer_lock);
        if (!has("sum_unlocked")) lock.lock();
        add(rate, row % scan.channels, sums.rate);
        add(skip, row % scan.channels, sums.skip);
      }
    });
  };
}

void gradient(Gradient& g) {
  Values operands;
  for (int i = x; i <= skip; ++i) operands.push_back(g.input(i));
  const Values found =
      emit(5, "com.test.ScanGrad", operands.append({g.output_grad(0), g.output_grad(1)}), g.attributes());
  for (int i = x; i <= skip; ++i) g.set(i, found[i]);
}

Op signature(const Op& op) {
  for (const char* name : {"x", "gate", "rate"}) op.input(name, DType::float32);
  for (const char* name : {"start", "skip"}) op.input(name, DType::float32, param::optional);
  return op.attribute("scale", 1.0F).attribute("reverse", 0);
}

}  // namespace

TENON_OPS(pack) {
  signature(pack.op("com.test", "Scan", 1))
      .output("y", DType::float32)
      .output("last", DType::float32, param::optional)
      .example("[2, 5, 3], [2, 5, 3], [3]")
      .shape(infer_forward)
      .gradient(gradient)
      .kernel<float>(forward);
  const Op op = signature(pack.op("com.test", "ScanGrad", 1)).shape(infer_backward).kernel<float>(backward);
  for (const char* name : {"dy", "dlast"}) op.input(name, DType::float32, param::optional);
  for (const char* name : {"dx", "dgate", "drate", "dstart", "dskip"}) op.output(name, DType::float32, param::optional);
}
