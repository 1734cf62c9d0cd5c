/* Running and training ONNX models from C, and from any language that can call it. Link libtenon_c, whose flags
 * `pkg-config tenon` gives. docs/c-api.md is the tutorial.
 *
 * A program that works with one release works with every later one, without being rebuilt: functions are only added,
 * structs start with their size and only grow, and constants keep their numbers.
 *
 * Each function returns TENON_OK, or TENON_ERROR with its message in tenon_error(). Its last parameters receive its
 * results, which are null or 0 after an error. A pointer may be null only where a comment says so. Strings are UTF-8,
 * and are copied. Each object that a function gives is the caller's, to be passed to tenon_release(). One thread at a
 * time may use an object, except that any number may share one that they pass as const. */
#ifndef TENON_C_API_H
#define TENON_C_API_H

/* NOLINTBEGIN(modernize-*): this header is C99. */
#include "tenon/abi.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Rises with each addition to this header. */
#define TENON_C_API_VERSION 1

typedef struct TenonTensors TenonTensors;   /* a list of named tensors */
typedef struct TenonSettings TenonSettings; /* the keys of a session file */
typedef struct TenonSession TenonSession;   /* a model that runs, carries state or trains */

/* The library's TENON_C_API_VERSION, and its release: "0.1.0". */
TENON_EXPORT int32_t tenon_c_api_version(void);
TENON_EXPORT const char* tenon_version(void);

/* The message of this thread's last failure, which lives until its next. */
TENON_EXPORT const char* tenon_error(void);

/* Takes any of the three kinds of object, in any order, or null. */
TENON_EXPORT void tenon_release(void* object);

/* ---- Tensors --------------------------------------------------------------------------------------------------- */

TENON_EXPORT TenonStatus tenon_tensors_new(TenonTensors** tensors);

/* Adds a tensor, or replaces the one of that name. The shape is copied and the data is not: it is only read, in each
 * call that is given the list. It is dense and row-major, aligned for `dtype`, and has exactly `bytes` bytes. `shape`
 * may be null for a scalar, and `data` for 0 bytes. */
TENON_EXPORT TenonStatus tenon_tensors_set(TenonTensors* tensors, const char* name, int32_t dtype, int32_t rank,
                                           const int64_t* shape, const void* data, size_t bytes);
/* The same for a sequence, whose items are copies of those in another list, in order. */
TENON_EXPORT TenonStatus tenon_tensors_set_sequence(TenonTensors* tensors, const char* name, int32_t dtype,
                                                    const TenonTensors* items);

/* What these three give lives until the list is changed or released. A `dtype` of 0 accepts any. */
TENON_EXPORT TenonStatus tenon_tensors_get(const TenonTensors* tensors, const char* name, int32_t dtype,
                                           const TenonTensor** tensor);
TENON_EXPORT TenonStatus tenon_tensors_name(const TenonTensors* tensors, int64_t index, const char** name);
/* In a list that describes a model: the file's name for a size, such as "batch", or "". */
TENON_EXPORT TenonStatus tenon_tensors_symbol(const TenonTensors* tensors, const char* name, int32_t axis,
                                              const char** symbol);
TENON_EXPORT TenonStatus tenon_tensors_count(const TenonTensors* tensors, int64_t* count);
/* The items of a sequence, named "0", "1" and so on. For a sequence of N maps, "keys" [K] and "values" [N, K]. */
TENON_EXPORT TenonStatus tenon_tensors_get_sequence(const TenonTensors* tensors, const char* name,
                                                    TenonTensors** items);

/* ---- Settings -------------------------------------------------------------------------------------------------- */

/* `file` is a session file (.yaml or .yml), a model, or null. */
TENON_EXPORT TenonStatus tenon_settings_new(const char* file, TenonSettings** settings);
/* Any key of a session file, as with `--set`: ("threads", "2"), ("train.loss", "{type: mse, output: y, target: t}").
 * The keys are checked together when a session is made. */
TENON_EXPORT TenonStatus tenon_settings_set(TenonSettings* settings, const char* key, const char* value);
/* Reads a model's binary form from memory, in place of the key `model`. The bytes are not needed afterwards. */
TENON_EXPORT TenonStatus tenon_settings_set_model(TenonSettings* settings, const void* data, size_t bytes);

/* ---- All sessions ---------------------------------------------------------------------------------------------- */

TENON_EXPORT TenonStatus tenon_inference_new(const TenonSettings* settings, TenonSession** session);
TENON_EXPORT TenonStatus tenon_training_new(const TenonSettings* settings, TenonSession** session);

/* What tenon_run takes and gives, in the model's order, as tensors without data. A size that is not fixed is
 * negative. */
TENON_EXPORT TenonStatus tenon_inputs(const TenonSession* session, TenonTensors** inputs);
TENON_EXPORT TenonStatus tenon_outputs(const TenonSession* session, TenonTensors** outputs);

/* The inputs have exactly the model's element types. Any number of threads may run a session of tenon_inference_new at
 * once. A training session runs with its current weights. */
TENON_EXPORT TenonStatus tenon_run(TenonSession* session, const TenonTensors* inputs, TenonTensors** outputs);

/* ---- State between calls --------------------------------------------------------------------------------------- */

/* Makes a session that shares an inference session's weights, and in which some inputs take what outputs gave in the
 * call before. Any number may exist at once. `pairs` is the value of the key `state`, as in "{h: next_h}", or null for
 * that of the settings. Its inputs leave out the state, which starts as zeros, or empty along an axis that grows. */
TENON_EXPORT TenonStatus tenon_with_state(const TenonSession* session, const char* pairs, TenonSession** stateful);

/* Copies of such a session's state, by the inputs' names, and replacing those that are given. */
TENON_EXPORT TenonStatus tenon_state(const TenonSession* session, TenonTensors** state);
TENON_EXPORT TenonStatus tenon_set_state(TenonSession* session, const TenonTensors* state);
/* Starts its state afresh; or in a training session, that which tenon_step carries from batch to batch. */
TENON_EXPORT TenonStatus tenon_reset(TenonSession* session);

/* ---- Training -------------------------------------------------------------------------------------------------- */

/* What a batch holds: the inputs that the loss needs, and then its targets, whose dtype is 0 and rank -1. */
TENON_EXPORT TenonStatus tenon_batch_inputs(const TenonSession* session, TenonTensors** inputs);

/* Trains on one batch, under `schedule` and `accumulate`, and gives its loss from before the update. If it fails, no
 * weight has changed. */
TENON_EXPORT TenonStatus tenon_step(TenonSession* session, const TenonTensors* batch, double* loss);
TENON_EXPORT TenonStatus tenon_steps_done(const TenonSession* session, int64_t* steps);
/* The optimizer's rate, which a schedule multiplies. */
TENON_EXPORT TenonStatus tenon_set_learning_rate(TenonSession* session, double rate);
/* Each weight's gradient on one batch, with no update. */
TENON_EXPORT TenonStatus tenon_gradients(TenonSession* session, const TenonTensors* batch, TenonTensors** gradients);

/* Zero every field, and set `size` to the struct's. */
typedef struct TenonFitOptions {
  uint32_t size;
  int32_t resume;        /* from the newest whole checkpoint in the output folder, if there is one */
  int32_t show_progress; /* on stderr */
  /* Null, or samples along axis 0, in place of the files that `data` names. */
  const TenonTensors* train;
  const TenonTensors* validation;
  /* Null, or is given each line of metrics.jsonl, on the calling thread; it must not use the session. Once it returns
   * other than 0, the run writes a checkpoint and stops. */
  int32_t (*on_record)(void* user, const char* json);
  void* user;
} TenonFitOptions;

/* The loop of `tenon train`, which writes the folder `output` if the settings have one. `options` may be null. */
TENON_EXPORT TenonStatus tenon_fit(TenonSession* session, const TenonFitOptions* options);
/* "val_loss" and each metric as float64 scalars, over `samples`, or if that is null over `data.validation`. */
TENON_EXPORT TenonStatus tenon_evaluate(TenonSession* session, const TenonTensors* samples, TenonTensors** results);

/* Copies of the weights that train, and replacing some or all of them. */
TENON_EXPORT TenonStatus tenon_weights(TenonSession* session, TenonTensors** weights);
TENON_EXPORT TenonStatus tenon_set_weights(TenonSession* session, const TenonTensors* weights);

/* Writes the model with its current weights. */
TENON_EXPORT TenonStatus tenon_save(TenonSession* session, const char* file);
/* All that later steps depend on: the weights, the optimizer's state and the counters. */
TENON_EXPORT TenonStatus tenon_save_checkpoint(TenonSession* session, const char* file);
TENON_EXPORT TenonStatus tenon_load_checkpoint(TenonSession* session, const char* file);

/* ---- Packs ----------------------------------------------------------------------------------------------------- */

/* Adds a pack for all later sessions of this process. `entry` is called once, before this returns, and does what a
 * library's tenon_pack_entry does. `user` may be null. What the pack registers must live as long as the process. */
TENON_EXPORT TenonStatus tenon_register_pack(TenonStatus (*entry)(void* user, const TenonHost* host, TenonPack* pack),
                                             void* user);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
