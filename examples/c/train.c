/* train MODEL TRAINED teaches the network in curve.onnxtxt the curve y = x^3 - x, saves it, and runs what it saved. */
#include <stdio.h>
#include <stdlib.h>
#include <tenon/c_api.h>

enum { batch_size = 64, steps = 1500 };

static void check(TenonStatus status) {
  if (status == TENON_OK) return;
  fprintf(stderr, "%s\n", tenon_error());
  exit(1);
}

static TenonSession* new_trainer(const char* model) {
  TenonSettings* settings;
  check(tenon_settings_new(model, &settings));
  check(tenon_settings_set(settings, "train.loss", "{type: mse, output: y, target: wanted}"));
  check(tenon_settings_set(settings, "train.optimizer", "{type: adam, lr: 0.02}"));
  check(tenon_settings_set(settings, "train.init", "{'w*': normal, 'b*': normal}"));
  TenonSession* trainer;
  check(tenon_training_new(settings, &trainer));
  tenon_release(settings);
  return trainer;
}

static void train(TenonSession* trainer) {
  /* The list borrows these arrays, so each step sees what is in them then. */
  float x[batch_size] = {0};
  float wanted[batch_size] = {0};
  const int64_t shape[] = {batch_size, 1};
  TenonTensors* batch;
  check(tenon_tensors_new(&batch));
  check(tenon_tensors_set(batch, "x", TENON_FLOAT32, 2, shape, x, sizeof x));
  check(tenon_tensors_set(batch, "wanted", TENON_FLOAT32, 2, shape, wanted, sizeof wanted));

  for (int step = 1; step <= steps; ++step) {
    for (int i = 0; i < batch_size; ++i) {
      x[i] = 2 * (float)rand() / (float)RAND_MAX - 1;
      wanted[i] = x[i] * x[i] * x[i] - x[i];
    }
    double loss;
    check(tenon_step(trainer, batch, &loss));
    if (step == 1 || step % 500 == 0) printf("step %d: loss %.5f\n", step, loss);
  }
  tenon_release(batch);
}

static float predict(const char* model, float x) {
  TenonSettings* settings;
  TenonSession* session;
  check(tenon_settings_new(model, &settings));
  check(tenon_inference_new(settings, &session));

  const int64_t shape[] = {1, 1};
  TenonTensors* inputs;
  TenonTensors* outputs;
  const TenonTensor* y;
  check(tenon_tensors_new(&inputs));
  check(tenon_tensors_set(inputs, "x", TENON_FLOAT32, 2, shape, &x, sizeof x));
  check(tenon_run(session, inputs, &outputs));
  check(tenon_tensors_get(outputs, "y", TENON_FLOAT32, &y));
  const float answer = *(const float*)y->data;

  tenon_release(outputs);
  tenon_release(inputs);
  tenon_release(session);
  tenon_release(settings);
  return answer;
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: train MODEL TRAINED\n");
    return 2;
  }
  TenonSession* trainer = new_trainer(argv[1]);
  train(trainer);
  check(tenon_save(trainer, argv[2]));
  tenon_release(trainer);
  printf("y(0.5) = %.3f\n", predict(argv[2], 0.5F));
  return 0;
}
