/* A pack of version 1.0 of the interface. It must never change: it stands for those that vendors have shipped. */
#include <stdlib.h>
#include <string.h>

#include "tenon/abi.h"

static const TenonHost* host;

static TenonStatus like_input(void* user, TenonCall* call) {
  TenonTensor type = *call->inputs[0];
  (void)user;
  type.data = NULL;
  return type.rank == 0 ? host->fail("x is a scalar") : host->set_output_type(call, 0, &type);
}

/* com.v1.Shift: y = x + by, prepared, with scratch memory, threads and in place. */

struct Shift {
  float by;
  TenonCall* call;
};

static TenonStatus shift_range(void* user, int64_t begin, int64_t end, int32_t thread) {
  const struct Shift* shift = user;
  const float* x = shift->call->inputs[0]->data;
  float* y = shift->call->outputs[0]->data;
  float* staged = shift->call->scratch;
  (void)thread;
  for (int64_t i = begin; i < end; ++i) staged[i] = x[i] + shift->by;
  memcpy(y + begin, staged + begin, (size_t)(end - begin) * sizeof *y);
  return TENON_OK;
}

static TenonStatus run_shift(void* user, TenonCall* call) {
  struct Shift* shift = user;
  shift->call = call;
  return host->parallel_for(call->inputs[0]->count, 4, shift_range, shift);
}

static TenonStatus prepare_shift(void* user, TenonCall* call, TenonPrepared* prepared) {
  TenonAttribute by = {.size = sizeof by};
  struct Shift* shift = malloc(sizeof *shift);
  (void)user;
  if (shift == NULL) return host->fail("out of memory");
  host->attribute(call->node, "by", &by);
  shift->by = (float)*(const double*)by.data;
  host->may_overwrite(call, 0, 0);
  prepared->state = shift;
  prepared->run = run_shift;
  prepared->release = free;
  prepared->scratch_bytes = (size_t)call->inputs[0]->count * sizeof(float);
  return TENON_OK;
}

static TenonStatus shift_gradient(void* user, TenonRuleCall* call) {
  (void)user;
  call->results[0] = call->output_gradients[0];
  return TENON_OK;
}

/* com.v1.Scaled: y = x * the option `factor`, by expansion. */
static TenonStatus expand_scaled(void* user, TenonRuleCall* call) {
  TenonAttribute option = {.size = sizeof option};
  (void)user;
  host->option(call->editor, "factor", &option);
  float factor = (float)*(const double*)option.data;
  const TenonTensor scalar = {.size = sizeof scalar, .dtype = TENON_FLOAT32, .count = 1, .data = &factor};
  TenonValue* inputs[] = {host->node_input(call->node, 0), NULL};
  const TenonNewNode node = {.size = sizeof node,
                             .opset = 26,
                             .domain = "",
                             .op_type = "Mul",
                             .input_count = 2,
                             .output_count = 1,
                             .inputs = inputs};
  const TenonStatus status = host->constant(call->editor, &scalar, &inputs[1]);
  return status != TENON_OK ? status : host->emit(call->editor, &node, call->results);
}

/* com.v1.Positive: the elements above 0, whose number only the run knows. */

static TenonStatus infer_positive(void* user, TenonCall* call) {
  const int64_t unknown = TENON_UNKNOWN;
  const TenonTensor type = {.size = sizeof type, .dtype = TENON_FLOAT32, .rank = 1, .shape = &unknown, .count = -1};
  (void)user;
  return host->set_output_type(call, 0, &type);
}

static TenonStatus run_positive(void* user, TenonCall* call) {
  const float* x = call->inputs[0]->data;
  int64_t count = 0;
  (void)user;
  for (int64_t i = 0; i < call->inputs[0]->count; ++i) count += x[i] > 0;
  if (host->allocate(call, 0, &count, 1) != TENON_OK) return TENON_ERROR;
  float* y = call->outputs[0]->data;
  for (int64_t i = 0; i < call->inputs[0]->count; ++i) {
    if (x[i] > 0) *y++ = x[i];
  }
  return TENON_OK;
}

/* Positive(Positive(x)) is Positive(x). */
static TenonStatus drop_repeat(void* user, TenonRuleCall* call) {
  TenonValue* x = host->node_input(call->node, 0);
  TenonNodeInfo info = {.size = sizeof info};
  (void)user;
  if (host->producer(x) == NULL) return TENON_OK;
  host->node_info(host->producer(x), &info);
  if (strcmp(info.op_type, "Positive") == 0) call->results[0] = x;
  return TENON_OK;
}

static TenonOp* unary(TenonPack* pack, const char* name) {
  const TenonParameter x = {.size = sizeof x, .name = "x", .type_variable = "T"};
  const TenonParameter y = {.size = sizeof y, .name = "y", .type_variable = "T"};
  TenonOp* op = host->define_op(pack, "com.v1", name, 1);
  host->add_type_variable(op, "T", TENON_TYPE_BIT(TENON_FLOAT32));
  host->add_input(op, &x);
  host->add_output(op, &y);
  return op;
}

TenonStatus tenon_pack_entry(const TenonHost* given, TenonPack* pack) {
  host = given;
  host->describe_pack(pack, "v1", "1.0.0", 1, 0);
  if (host->abi_major != 1 || !TENON_HAS(TenonHost, host, gradients)) return TENON_ERROR;

  const double one = 1;
  const TenonAttribute by = {.size = sizeof by, .type = TENON_ATTRIBUTE_FLOAT, .name = "by", .count = 1, .data = &one};
  const TenonKernel shift = {
      .size = sizeof shift, .device = "cpu", .types = TENON_TYPE_BIT(TENON_FLOAT32), .prepare = prepare_shift};
  TenonOp* op = unary(pack, "Shift");
  host->add_attribute(op, &by, 0, NULL);
  host->set_shape_rule(op, like_input, NULL);
  host->set_rule(op, TENON_RULE_GRADIENT, shift_gradient, NULL);
  host->add_kernel(op, &shift);

  TenonAttribute factor = by;
  factor.name = "factor";
  host->add_option(pack, &factor, NULL);
  host->set_rule(unary(pack, "Scaled"), TENON_RULE_EXPANSION, expand_scaled, NULL);

  const TenonKernel positive = {
      .size = sizeof positive, .device = "cpu", .types = TENON_TYPE_BIT(TENON_FLOAT32), .run = run_positive};
  op = unary(pack, "Positive");
  host->add_example(op, "(float[9] x) => (float[N] y) { p = com.v1.Positive(x)  y = com.v1.Positive(p) }");
  host->set_shape_rule(op, infer_positive, NULL);
  host->add_kernel(op, &positive);
  host->add_rewrite(pack, "drop a repeat", "com.v1", "Positive", TENON_STAGE_SIMPLIFY, drop_repeat, NULL);
  return TENON_OK;
}
