// Builds a classifier from the fused LSTM, a called subgraph and Nll, trains it and saves it. It learns whether the
// first half of a sequence has a greater sum than the second.
#include <cstdio>
#include <random>
#include <tenon/tenon.hpp>

namespace {

using tenon::DType;
using tenon::Tensor;

constexpr int64_t length = 8;
constexpr int64_t hidden = 16;
constexpr int64_t classes = 2;
constexpr int64_t batch_size = 64;

Tensor normal(std::mt19937& random, const tenon::Shape& shape, float deviation) {
  std::normal_distribution<float> draw(0, deviation);
  std::vector<float> items(shape.product());
  for (float& item : items) item = draw(random);
  return {shape, items};
}

tenon::Model build(std::mt19937& random) {
  tenon::Builder b({.name = "lstm_classifier"});
  const std::string x = b.input("x", DType::float32, {length, "batch", 1});
  const std::string label = b.input("label", DType::int32, {"batch"});

  const std::string gates = b.weight("gates", normal(random, {4, 1 + hidden, hidden}, 0.2F));
  const std::string bias = b.weight("bias", Tensor::filled(DType::float32, {4, hidden}, 0));
  const std::string last = b.op("ai.graphcore.LSTM", {x, gates, bias}, {{"output_full_sequence", 0}});

  tenon::Builder head = b.subgraph("head");
  {
    const auto scope = b.name_scope("head");
    const std::string features = head.untyped_input("features");
    const std::string weight = head.weight("weight", normal(random, {hidden, classes}, 0.2F));
    head.output(head.op("Softmax", {head.op("MatMul", {features, weight})}));
  }

  const std::string scores = b.op("Call", {last}, {{"callee", head}}, {.outputs = tenon::Builder::Names{"scores"}});
  b.output(scores);
  b.output(b.op("Nll", {scores, label}, {{"reduction", "Mean"}}, {.outputs = tenon::Builder::Names{"loss"}}));
  return b.model();
}

tenon::Tensors make_batch(std::mt19937& random) {
  const Tensor x = normal(random, {length, batch_size, 1}, 1);
  std::vector<int32_t> labels;
  for (int64_t sample = 0; sample < batch_size; ++sample) {
    float lead = 0;
    for (int64_t t = 0; t < length; ++t) lead += (t < length / 2 ? 1 : -1) * x.data<float>()[t * batch_size + sample];
    labels.push_back(lead > 0 ? 1 : 0);
  }
  return {{"x", x}, {"label", Tensor({batch_size}, labels)}};
}

}  // namespace

int main(int argc, char** argv) try {
  std::mt19937 random(0);
  tenon::TrainingOptions training;
  training.loss = tenon::Setting::map({{"output", "loss"}});
  training.optimizer = tenon::Setting::map({{"type", "adam"}, {"lr", 0.02}});
  tenon::TrainingSession session(build(random), {}, training);
  for (int step = 1; step <= 1000; ++step) {
    const double loss = session.step(make_batch(random));
    if (step % 200 == 0) std::printf("step %d: loss %.3f\n", step, loss);
  }
  session.model().save(argc > 1 ? argv[1] : "lstm_classifier.onnx");
} catch (const tenon::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
