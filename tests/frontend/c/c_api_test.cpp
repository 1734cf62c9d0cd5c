#include "tenon/c_api.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "tenon/model.hpp"

namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using Floats = std::vector<float>;

#define EXPECT_OK(call) EXPECT_EQ(call, TENON_OK) << tenon_error()
#define EXPECT_REFUSED(call, words) \
  EXPECT_EQ(call, TENON_ERROR);     \
  EXPECT_THAT(tenon_error(), HasSubstr(words))

constexpr const char* line =
    "g (float[batch, 1] x) => (float[batch, 1] y) <float[1, 1] w = {1}, float[1] b = {0}> { y = Gemm(x, w, b) }";

/// Releases what the functions give.
class CApi : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder); }
  void TearDown() override {
    for (void* object : objects_) tenon_release(object);
    std::filesystem::remove_all(folder);
  }

  /// Calls a function whose last parameter receives an object.
  template <class T, class Function, class... Arguments>
  T* make(Function function, Arguments... arguments) {
    T* made = nullptr;
    EXPECT_OK(function(arguments..., &made));
    objects_.push_back(made);
    return made;
  }

  static std::string bytes_of(const std::string& graph) {
    return tenon::Model::from_text(R"(<ir_version: 8, opset_import: ["" : 17, "host" : 1]> )" + graph).to_bytes();
  }

  TenonSettings* settings_for(const std::string& graph, const std::map<std::string, std::string>& keys = {}) {
    auto* settings = make<TenonSettings>(tenon_settings_new, nullptr);
    const std::string bytes = bytes_of(graph);
    EXPECT_OK(tenon_settings_set_model(settings, bytes.data(), bytes.size()));
    for (const auto& [key, value] : keys) EXPECT_OK(tenon_settings_set(settings, key.c_str(), value.c_str()));
    return settings;
  }

  TenonSession* trainer(std::map<std::string, std::string> keys = {}) {
    keys.insert({{"train.loss", "{type: mse, output: y, target: t}"}, {"train.optimizer", "{type: sgd, lr: 0.25}"}});
    return make<TenonSession>(tenon_training_new, settings_for(line, keys));
  }

  /// Each is a column.
  TenonTensors* list(const std::map<std::string, Floats>& columns) {
    auto* tensors = make<TenonTensors>(tenon_tensors_new);
    for (const auto& [name, column] : columns) {
      const Floats& kept = arrays_.emplace_back(column);
      const int64_t shape[] = {std::ssize(kept), 1};
      EXPECT_OK(tenon_tensors_set(tensors, name.c_str(), TENON_FLOAT32, 2, shape, kept.data(), kept.size() * 4));
    }
    return tensors;
  }

  template <class T = float>
  static std::vector<T> read(const TenonTensors* tensors, const char* name) {
    const TenonTensor* tensor = nullptr;
    EXPECT_OK(tenon_tensors_get(tensors, name, static_cast<int32_t>(tenon::dtype_of<T>), &tensor));
    if (tensor == nullptr) return {};
    const auto* first = static_cast<const T*>(tensor->data);
    return {first, first + tensor->count};
  }

  static std::vector<std::string> names(const TenonTensors* tensors) {
    int64_t count = 0;
    EXPECT_OK(tenon_tensors_count(tensors, &count));
    std::vector<std::string> all;
    for (int64_t i = 0; i < count; ++i) {
      const char* name = "";
      EXPECT_OK(tenon_tensors_name(tensors, i, &name));
      all.emplace_back(name);
    }
    return all;
  }

  Floats predict(TenonSession* session, const Floats& x) {
    return read(make<TenonTensors>(tenon_run, session, list({{"x", x}})), "y");
  }

  const std::filesystem::path folder = testing::TempDir() + "tenon-c-" + std::to_string(getpid());

 private:
  std::vector<void*> objects_;
  std::vector<Floats> arrays_;
};

TEST_F(CApi, DescribesAModelInItsOrder) {
  auto* session = make<TenonSession>(tenon_inference_new,
                                     settings_for("g (float[batch, 1] x) => (float[batch, 1] z, float[batch, 1] a) {"
                                                  "z = Neg(x) a = Abs(x) }"));
  EXPECT_THAT(names(make<TenonTensors>(tenon_outputs, session)), ElementsAre("z", "a"));
  EXPECT_THAT(names(make<TenonTensors>(tenon_run, session, list({{"x", {1}}}))), ElementsAre("z", "a"));

  auto* inputs = make<TenonTensors>(tenon_inputs, session);
  const TenonTensor* x = nullptr;
  ASSERT_EQ(tenon_tensors_get(inputs, "x", 0, &x), TENON_OK);
  EXPECT_EQ(x->dtype, TENON_FLOAT32);
  EXPECT_THAT(std::vector(x->shape, x->shape + x->rank), ElementsAre(testing::Lt(0), 1));
  const char* symbol = nullptr;
  EXPECT_OK(tenon_tensors_symbol(inputs, "x", 0, &symbol));
  EXPECT_STREQ(symbol, "batch");
  EXPECT_REFUSED(tenon_tensors_symbol(inputs, "x", 2, &symbol), "`axis` is 2");
  TenonTensors* outputs = nullptr;
  EXPECT_REFUSED(tenon_run(session, inputs, &outputs), "'x' is only a description");
}

TEST_F(CApi, OutputsOutliveTheSessionAndTheInputs) {
  TenonSession* session = nullptr;
  EXPECT_OK(tenon_inference_new(settings_for("g (float[2] x) => (float[2] y) { y = Identity(x) }"), &session));
  float x[] = {1, 2};
  const int64_t size = 2;
  auto* inputs = make<TenonTensors>(tenon_tensors_new);
  EXPECT_OK(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 1, &size, x, sizeof x));
  auto* outputs = make<TenonTensors>(tenon_run, session, inputs);
  tenon_release(session);
  x[0] = 9;
  EXPECT_THAT(read(outputs, "y"), ElementsAre(1, 2));
}

TEST_F(CApi, ThreadsShareASessionAndKeepTheirOwnErrors) {
  auto* session = make<TenonSession>(tenon_inference_new, settings_for(line));
  const auto work = [&](const TenonTensors* inputs, float x, const char* absent) {
    for (int i = 0; i < 200; ++i) {
      TenonTensors* outputs = nullptr;
      const TenonTensor* none = nullptr;
      EXPECT_OK(tenon_run(session, inputs, &outputs));
      EXPECT_THAT(read(outputs, "y"), ElementsAre(x));
      EXPECT_REFUSED(tenon_tensors_get(outputs, absent, 0, &none), absent);
      tenon_release(outputs);
    }
  };
  const std::jthread first(work, list({{"x", {3}}}), 3, "first");
  work(list({{"x", {4}}}), 4, "second");
}

TEST_F(CApi, PassesSequences) {
  auto* session = make<TenonSession>(
      tenon_inference_new, settings_for("g (float[n, 1] x) => (float[?, 1] y) { y = SequenceConstruct(x, x) }"));
  auto* outputs = make<TenonTensors>(tenon_run, session, list({{"x", {5, 6}}}));
  const TenonTensor* tensor = nullptr;
  EXPECT_REFUSED(tenon_tensors_get(outputs, "y", TENON_FLOAT32, &tensor), "a tensor of float32 is expected");
  auto* items = make<TenonTensors>(tenon_tensors_get_sequence, outputs, "y");
  EXPECT_THAT(names(items), ElementsAre("0", "1"));

  auto* again = make<TenonTensors>(tenon_tensors_new);
  EXPECT_REFUSED(tenon_tensors_set_sequence(again, "s", TENON_INT64, items), "the item '0' is float32");
  EXPECT_OK(tenon_tensors_set_sequence(again, "s", TENON_FLOAT32, items));
  EXPECT_THAT(read(make<TenonTensors>(tenon_tensors_get_sequence, again, "s"), "1"), ElementsAre(5, 6));
}

TEST_F(CApi, PassesStringsAndCopiesTheirCharactersOut) {
  auto* session = make<TenonSession>(tenon_inference_new, settings_for("g (string[2] x) => (string[2] x) {}"));
  char chars[] = "word";
  const TenonString word = {chars, 4};
  const TenonString* const elements[] = {&word, nullptr};
  const int64_t size = 2;
  auto* inputs = make<TenonTensors>(tenon_tensors_new);
  EXPECT_OK(
      tenon_tensors_set(inputs, "x", TENON_STRING, 1, &size, static_cast<const void*>(elements), sizeof elements));
  const TenonTensor* y = nullptr;
  ASSERT_EQ(tenon_tensors_get(make<TenonTensors>(tenon_run, session, inputs), "x", TENON_STRING, &y), TENON_OK);
  chars[0] = 'c';
  const TenonString* first = *static_cast<const TenonString* const*>(y->data);
  EXPECT_EQ(std::string_view(first->chars, first->length), "word");
}

TEST_F(CApi, EachSeriesOfCallsCarriesItsOwnState) {
  const std::string sum = "g (float[1, 1] x, float[1, 1] h) => (float[1, 1] y) { y = Add(x, h) }";
  TenonSession* shared = nullptr;
  EXPECT_OK(tenon_inference_new(settings_for(sum, {{"state", "{h: y}"}}), &shared));
  auto* first = make<TenonSession>(tenon_with_state, shared, nullptr);
  auto* second = make<TenonSession>(tenon_with_state, shared, "{h: y}");
  TenonSession* refused = nullptr;
  EXPECT_REFUSED(tenon_with_state(shared, "{h: z}", &refused), "'z'");
  EXPECT_REFUSED(tenon_with_state(first, nullptr, &refused), "an inference session is expected");
  EXPECT_REFUSED(tenon_reset(shared), "carries no state");
  tenon_release(shared);

  EXPECT_THAT(names(make<TenonTensors>(tenon_inputs, first)), ElementsAre("x"));
  EXPECT_THAT(predict(first, {1}), ElementsAre(1));
  EXPECT_THAT(predict(second, {10}), ElementsAre(10));
  auto* saved = make<TenonTensors>(tenon_state, first);
  EXPECT_THAT(predict(first, {2}), ElementsAre(3));
  EXPECT_THAT(read(saved, "h"), ElementsAre(1));
  EXPECT_OK(tenon_set_state(second, saved));
  EXPECT_THAT(predict(second, {5}), ElementsAre(6));
  EXPECT_OK(tenon_reset(first));
  EXPECT_THAT(predict(first, {7}), ElementsAre(7));
}

TEST_F(CApi, StateKeepsNoneOfTheCallersMemory) {
  auto* shared =
      make<TenonSession>(tenon_inference_new, settings_for("g (float[1] x, float[1] h) => (float[1] y, float[1] next) {"
                                                           "y = Identity(h) next = Identity(x) }"));
  auto* delay = make<TenonSession>(tenon_with_state, shared, "{h: next}");
  float number = 4;
  const int64_t size = 1;
  auto* state = make<TenonTensors>(tenon_tensors_new);
  auto* inputs = make<TenonTensors>(tenon_tensors_new);
  EXPECT_OK(tenon_tensors_set(state, "h", TENON_FLOAT32, 1, &size, &number, sizeof number));
  EXPECT_OK(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 1, &size, &number, sizeof number));
  EXPECT_OK(tenon_set_state(delay, state));
  for (const float earlier : {4.0F, 5.0F, 6.0F}) {
    ++number;
    EXPECT_THAT(read(make<TenonTensors>(tenon_run, delay, inputs), "y"), ElementsAre(earlier));
  }
}

TEST_F(CApi, StepsCarryStateUntilItIsReset) {
  const std::string sum =
      "g (float[1, 1] x, float[1, 1] h) => (float[1, 1] y) <float[1, 1] w = {1}> { y = Gemm(x, w, h) }";
  auto* session =
      make<TenonSession>(tenon_training_new, settings_for(sum, {{"state", "{h: y}"},
                                                                {"train.loss", "{type: mse, output: y, target: t}"},
                                                                {"train.optimizer", "{type: sgd, lr: 0}"}}));
  TenonTensors* batch = list({{"x", {1}}, {"t", {0}}});
  std::vector<double> losses(3);
  EXPECT_OK(tenon_step(session, batch, &losses[0]));
  EXPECT_OK(tenon_step(session, batch, &losses[1]));
  EXPECT_OK(tenon_reset(session));
  EXPECT_OK(tenon_step(session, batch, &losses[2]));
  EXPECT_THAT(losses, ElementsAre(1, 4, 1));
}

TEST_F(CApi, TrainsStepByStep) {
  TenonSession* session = trainer();
  EXPECT_THAT(names(make<TenonTensors>(tenon_batch_inputs, session)), ElementsAre("x", "t"));
  // The loss is (2 w + b - 3)^2.
  TenonTensors* batch = list({{"x", {2}}, {"t", {3}}});
  EXPECT_THAT(read(make<TenonTensors>(tenon_gradients, session, batch), "w"), ElementsAre(-4));
  double loss = 0;
  EXPECT_OK(tenon_step(session, batch, &loss));
  EXPECT_EQ(loss, 1);
  auto* weights = make<TenonTensors>(tenon_weights, session);
  EXPECT_THAT(read(weights, "w"), ElementsAre(2));
  EXPECT_THAT(read(weights, "b"), ElementsAre(0.5));

  const std::string checkpoint = folder / "state.safetensors";
  EXPECT_OK(tenon_save_checkpoint(session, checkpoint.c_str()));
  EXPECT_OK(tenon_set_weights(session, list({{"w", {10}}})));
  EXPECT_OK(tenon_set_learning_rate(session, 0));
  EXPECT_OK(tenon_step(session, batch, &loss));
  EXPECT_THAT(predict(session, {1}), ElementsAre(10.5));
  EXPECT_OK(tenon_load_checkpoint(session, checkpoint.c_str()));
  int64_t steps = 0;
  EXPECT_OK(tenon_steps_done(session, &steps));
  EXPECT_EQ(steps, 1);

  const std::string saved = folder / "saved.onnx";
  EXPECT_OK(tenon_save(session, saved.c_str()));
  auto* settings = make<TenonSettings>(tenon_settings_new, saved.c_str());
  EXPECT_THAT(predict(make<TenonSession>(tenon_inference_new, settings), {1}), ElementsAre(2.5));
}

TEST_F(CApi, StepsFollowTheScheduleAndAccumulate) {
  TenonSession* session =
      trainer({{"train.accumulate", "2"}, {"train.schedule", "{type: step, step_size: 1, gamma: 0}"}});
  double loss = 0;
  EXPECT_OK(tenon_step(session, list({{"x", {0}}, {"t", {2}}}), &loss));
  EXPECT_REFUSED(tenon_fit(session, nullptr), "1 of its 2 batches");
  for (const float t : {6.0F, 50.0F, 70.0F}) EXPECT_OK(tenon_step(session, list({{"x", {0}}, {"t", {t}}}), &loss));
  EXPECT_THAT(predict(session, {0}), ElementsAre(2));
}

TEST_F(CApi, FitsFromASessionFileAndResumes) {
  std::ofstream(folder / "line.onnx", std::ios::binary) << bytes_of(line);
  std::ofstream(folder / "line.yaml") << "model: line.onnx\noutput: out\ndata: {batch_size: 2}\n"
                                         "train: {loss: {type: mse, output: y, target: t}, optimizer: sgd}\n";
  auto* settings = make<TenonSettings>(tenon_settings_new, (folder / "line.yaml").c_str());
  EXPECT_OK(tenon_settings_set(settings, "train.optimizer", "{type: sgd, lr: 0.1}"));
  EXPECT_OK(tenon_settings_set(settings, "train.epochs", "100"));
  auto* session = make<TenonSession>(tenon_training_new, settings);
  TenonTensors* samples = list({{"x", {-1, 0, 1, 2}}, {"t", {-1, 1, 3, 5}}});
  EXPECT_THAT(read<double>(make<TenonTensors>(tenon_evaluate, session, samples), "val_loss"),
              ElementsAre(DoubleNear((0 + 1 + 4 + 9) / 4.0, 1e-6)));

  int records = 0;
  TenonFitOptions options = {.size = 4, .train = samples, .user = &records};
  EXPECT_REFUSED(tenon_fit(session, &options), "sizeof(TenonFitOptions)");
  options.size = sizeof options;
  options.on_record = [](void* user, const char* json) -> int32_t {
    EXPECT_THAT(json, HasSubstr("\"loss\""));
    return ++*static_cast<int*>(user) == 7 ? 1 : 0;
  };
  EXPECT_OK(tenon_fit(session, &options));
  EXPECT_TRUE(std::filesystem::exists(folder / "out/checkpoints/step-7.safetensors"));

  options.resume = 1;
  session = make<TenonSession>(tenon_training_new, settings);
  EXPECT_OK(tenon_fit(session, &options));
  EXPECT_EQ(records, 200);
  EXPECT_THAT(predict(session, {10}), ElementsAre(FloatNear(21, 1e-3)));
  EXPECT_TRUE(std::filesystem::exists(folder / "out/model.onnx"));
}

TEST_F(CApi, NamesAHandleOfTheWrongKind) {
  TenonSettings* settings = settings_for(line);
  auto* session = make<TenonSession>(tenon_inference_new, settings);
  double loss = 1;
  EXPECT_REFUSED(tenon_step(session, list({}), &loss), "tenon_step: `session` is an inference session, but a training");
  EXPECT_EQ(loss, 0);
  TenonTensors* outputs = list({});
  EXPECT_REFUSED(tenon_run(reinterpret_cast<TenonSession*>(settings), list({}), &outputs), "`session` is settings");
  EXPECT_EQ(outputs, nullptr);
  EXPECT_REFUSED(tenon_run(session, reinterpret_cast<TenonTensors*>(session), &outputs),
                 "a list of tensors is expected");
}

TEST_F(CApi, RefusesBadTensors) {
  auto* session = make<TenonSession>(tenon_inference_new, settings_for(line));
  TenonTensors* inputs = list({});
  const int64_t data[] = {1, 2};
  const int64_t shape[] = {2, 1};
  const int64_t negative[] = {-1, 1};
  const int64_t huge[] = {int64_t{1} << 40, int64_t{1} << 40};
  const auto* askew = reinterpret_cast<const char*>(data) + 1;
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", 999, 2, shape, data, 8), "999");
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", 0, 2, shape, data, 8), "0 is not an element type");
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 17, shape, data, 8), "its rank is 17");
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 2, nullptr, data, 8), "`shape` is null");
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 2, negative, data, 8), "negative");
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 2, huge, data, 8), "too large");
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 2, shape, data, 16), "16 bytes");
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 2, shape, nullptr, 8), "`data` is null");
  EXPECT_REFUSED(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 2, shape, askew, 8), "not aligned");

  TenonTensors* outputs = nullptr;
  EXPECT_REFUSED(tenon_run(session, inputs, &outputs), "'x' is missing");
  EXPECT_OK(tenon_tensors_set(inputs, "x", TENON_INT64, 2, shape, data, 16));
  EXPECT_REFUSED(tenon_run(session, inputs, &outputs), "int64");
  const TenonTensor* tensor = nullptr;
  EXPECT_REFUSED(tenon_tensors_get(inputs, "x", TENON_FLOAT32, &tensor), "'x' is int64[2, 1]");
  const char* name = nullptr;
  EXPECT_REFUSED(tenon_tensors_name(inputs, 1, &name), "the list has 1");
  EXPECT_THAT(predict(session, {}), ElementsAre());
}

TEST_F(CApi, RefusesBadSettings) {
  TenonSession* session = nullptr;
  EXPECT_REFUSED(tenon_inference_new(settings_for(line, {{"thraeds", "1"}}), &session), "did you mean 'threads'");
  EXPECT_REFUSED(tenon_training_new(settings_for(line), &session), "loss");
  auto* settings = make<TenonSettings>(tenon_settings_new, nullptr);
  EXPECT_REFUSED(tenon_inference_new(settings, &session), "'model' is missing");
  EXPECT_REFUSED(tenon_settings_set(settings, "train.loss", "{type: "), "train.loss");
  EXPECT_REFUSED(tenon_settings_set_model(settings, "\xFF\xFF", 2), "not a valid ONNX model");
}

/// A pack with the op host.Scale, which multiplies by a number of the host's.
struct Scale {
  static TenonStatus entry(void* user, const TenonHost* host, TenonPack* pack) {
    static_cast<Scale*>(user)->host = host;
    host->describe_pack(pack, "scale", "1", 1, 0);
    const TenonParameter x = {.size = sizeof x, .name = "x", .types = TENON_TYPE_BIT(TENON_FLOAT32)};
    const TenonKernel kernel = {.size = sizeof kernel, .device = "cpu", .types = x.types, .user = user, .run = run};
    TenonOp* op = host->define_op(pack, "host", "Scale", 1);
    host->add_input(op, &x);
    host->add_output(op, &x);
    if (static_cast<Scale*>(user)->factor != 0) host->set_shape_rule(op, infer, user);
    host->add_kernel(op, &kernel);
    return TENON_OK;
  }

  static TenonStatus infer(void* user, TenonCall* call) {
    TenonTensor type = *call->inputs[0];
    type.data = nullptr;
    return static_cast<Scale*>(user)->host->set_output_type(call, 0, &type);
  }

  static TenonStatus run(void* user, TenonCall* call) {
    const auto* x = static_cast<const float*>(call->inputs[0]->data);
    auto* y = static_cast<float*>(call->outputs[0]->data);
    for (int64_t i = 0; i < call->inputs[0]->count; ++i) y[i] = static_cast<Scale*>(user)->factor * x[i];
    return TENON_OK;
  }

  float factor;
  const TenonHost* host = nullptr;
};

TEST_F(CApi, APackInProcessServesLaterSessions) {
  static Scale broken{0};
  static Scale twice{2};
  static Scale thrice{3};
  TenonSettings* settings = settings_for("g (float[n, 1] x) => (float[n, 1] y) { y = host.Scale(x) }");
  EXPECT_REFUSED(tenon_register_pack(Scale::entry, &broken), "the pack 'scale' is refused: op host.Scale-1");
  const auto throws = [](void*, const TenonHost*, TenonPack*) -> TenonStatus { throw 1; };
  EXPECT_REFUSED(tenon_register_pack(throws, nullptr), "unknown exception");
  TenonSession* missing = nullptr;
  EXPECT_REFUSED(tenon_inference_new(settings, &missing), "Scale (host, opset 1");

  EXPECT_OK(tenon_register_pack(Scale::entry, &twice));
  auto* earlier = make<TenonSession>(tenon_inference_new, settings);
  EXPECT_OK(tenon_register_pack(Scale::entry, &thrice));
  EXPECT_THAT(predict(make<TenonSession>(tenon_inference_new, settings), {1, 2}), ElementsAre(3, 6));
  EXPECT_THAT(predict(earlier, {1, 2}), ElementsAre(2, 4));
}

}  // namespace
