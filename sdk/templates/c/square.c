#include <tenon/abi.h>

static const TenonHost* host;

static double scale_of(const TenonNode* node) {
  TenonAttribute scale = {.size = sizeof scale};
  host->attribute(node, "scale", &scale);
  return *(const double*)scale.data;
}

static TenonStatus infer(void* user, TenonCall* call) {
  TenonTensor type = *call->inputs[0];
  (void)user;
  type.data = NULL; /* a constant input has data, which is not the output's */
  return host->set_output_type(call, 0, &type);
}

static TenonStatus run_range(void* user, int64_t begin, int64_t end, int32_t thread) {
  const TenonCall* call = user;
  const float scale = (float)scale_of(call->node);
  const float* x = call->inputs[0]->data;
  float* y = call->outputs[0]->data;
  (void)thread;
  for (int64_t i = begin; i < end; ++i) y[i] = scale * x[i] * x[i];
  return TENON_OK;
}

static TenonStatus run(void* user, TenonCall* call) {
  (void)user;
  return host->parallel_for(call->inputs[0]->count, 16384, run_range, call);
}

static TenonStatus multiply(TenonEditor* editor, TenonValue* a, TenonValue* b, TenonValue** product) {
  TenonValue* inputs[] = {a, b};
  const TenonNewNode node = {.size = sizeof node,
                             .opset = 26,
                             .domain = "",
                             .op_type = "Mul",
                             .input_count = 2,
                             .output_count = 1,
                             .inputs = inputs};
  return host->emit(editor, &node, product);
}

/* dx = 2 scale x dy, in ops that any device has. */
static TenonStatus gradient(void* user, TenonRuleCall* call) {
  float factor = 2 * (float)scale_of(call->node);
  const TenonTensor scalar = {.size = sizeof scalar, .dtype = TENON_FLOAT32, .count = 1, .data = &factor};
  TenonValue* slope = NULL;
  (void)user;
  TenonStatus status = host->constant(call->editor, &scalar, &slope);
  if (status == TENON_OK) status = multiply(call->editor, slope, host->node_input(call->node, 0), &slope);
  if (status == TENON_OK) status = multiply(call->editor, slope, call->output_gradients[0], &call->results[0]);
  return status;
}

TenonStatus tenon_pack_entry(const TenonHost* given, TenonPack* pack) {
  host = given;
  host->describe_pack(pack, TENON_PACK_NAME, TENON_PACK_VERSION, 1, 0);
  if (host->abi_major != 1) return TENON_ERROR;

  const uint64_t float32 = TENON_TYPE_BIT(TENON_FLOAT32);
  const double one = 1;
  const TenonParameter x = {.size = sizeof x, .name = "x", .types = float32};
  const TenonParameter y = {.size = sizeof y, .name = "y", .types = float32};
  const TenonAttribute scale = {
      .size = sizeof scale, .type = TENON_ATTRIBUTE_FLOAT, .name = "scale", .count = 1, .data = &one};
  const TenonKernel kernel = {.size = sizeof kernel, .device = "cpu", .types = float32, .run = run};

  TenonOp* op = host->define_op(pack, "@domain@", "Square", 1);
  host->set_doc(op, "y = scale * x^2");
  host->add_input(op, &x);
  host->add_output(op, &y);
  host->add_attribute(op, &scale, 0, NULL);
  host->add_example(op, "[2, 3] <scale = 0.5>");
  host->set_shape_rule(op, infer, NULL);
  host->set_rule(op, TENON_RULE_GRADIENT, gradient, NULL);
  host->add_kernel(op, &kernel);
  return TENON_OK;
}
