/* The C interface between Tenon and a pack.
 *
 * A pack exports one symbol, tenon_pack_entry, which receives the host's table of functions and registers what the
 * pack offers. Structs start with their size, which whoever makes one sets, and only grow. Constants are never
 * renumbered. docs/abi.md has the promise in full.
 *
 * Unless a comment says otherwise, a pointer handed to a callback lives until that callback returns, and the host
 * copies what it is given. Callbacks may run on any thread, and on several at once for different calls. No exception
 * or longjmp may cross this interface. */
#ifndef TENON_ABI_H
#define TENON_ABI_H

/* NOLINTBEGIN(modernize-*): this header is C99. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TENON_ABI_MAJOR 1
#define TENON_ABI_MINOR 1

/* Whether a struct from the other side is new enough to have a field, as in TENON_HAS(TenonHost, host, barrier). */
#define TENON_HAS(type, pointer, field) ((pointer)->size >= offsetof(type, field) + sizeof((pointer)->field))

/* ---- Status ---------------------------------------------------------------------------------------------------- */

typedef int32_t TenonStatus;
enum {
  TENON_OK = 0,
  TENON_ERROR = 1,  /* the message is in TenonHost.error; a callback sets it with TenonHost.fail */
  TENON_NOT_YET = 2 /* a shape rule or a kernel's prepare needs a size or a value that is not known yet */
};

/* ---- Tensors --------------------------------------------------------------------------------------------------- */

/* A size that is not known yet. Smaller numbers are unknown too, and equal ones stand for equal sizes. */
#define TENON_UNKNOWN (-(INT64_C(1) << 62))

/* The common element types. All are numbered as ONNX's TensorProto.DataType. Strings, floats of 6 bits and maps came
 * with version 1.1, and a pack meets them only if it states that it needs that version. */
enum {
  TENON_FLOAT32 = 1,
  TENON_UINT8 = 2,
  TENON_INT8 = 3,
  TENON_INT32 = 6,
  TENON_INT64 = 7,
  TENON_STRING = 8,
  TENON_BOOL = 9,
  TENON_FLOAT16 = 10,
  TENON_FLOAT64 = 11,
  TENON_BFLOAT16 = 16
};

/* An element of TENON_STRING is a pointer to one of these, or null for the empty string, so it is moved like any 8
 * bytes. The host copies the characters of a tensor that it is given, and of an output when its kernel returns. Until
 * then, those of the inputs and of the bodies' results last. This struct never grows. */
typedef struct TenonString {
  const char* chars; /* UTF-8, with no NUL at the end */
  size_t length;
} TenonString;

/* A set of element types has this bit for each. */
#define TENON_TYPE_BIT(dtype) (UINT64_C(1) << (dtype))

enum { TENON_TENSOR = 0, TENON_SEQUENCE = 1, TENON_NONE = 2 /* an optional that holds nothing */ };

enum {
  TENON_IS_OPTIONAL = 1, /* has an optional type, and so may be TENON_NONE in a run */
  TENON_IS_PARTIAL = 2,  /* int64 data in which some elements are unknown sizes */
  /* With one of these, a sequence holds maps that all have the same keys, and an item is the vector of one's values. */
  TENON_HAS_INT64_KEYS = 4,
  TENON_HAS_STRING_KEYS = 8
};

/* A tensor or a sequence of tensors, or before a run what is known of one. Data is dense and row-major, and an
 * element of fewer than 8 bits takes the low bits of a byte whose other bits are 0. For a sequence, dtype, rank and
 * shape say what its items have in common. */
typedef struct TenonTensor {
  uint32_t size;
  int32_t kind;
  uint32_t flags;
  int32_t dtype;
  int32_t rank; /* -1 if unknown */
  const int64_t* shape;
  int64_t count; /* elements, or a sequence's items; -1 if unknown */
  void* data;    /* null if unknown; on a device, the handle that its allocate gave */
  size_t offset; /* on a device: bytes from the start of that memory */
  void* device;  /* null on the host */
} TenonTensor;

/* ---- Graphs ---------------------------------------------------------------------------------------------------- */

typedef struct TenonValue TenonValue; /* an edge of a graph */
typedef struct TenonNode TenonNode;
typedef struct TenonBody TenonBody; /* a graph attribute, with the outer values that it captures */

/* What TenonAttribute.data points to. The numbers are ONNX's. */
enum {
  TENON_ATTRIBUTE_FLOAT = 1,   /* double */
  TENON_ATTRIBUTE_INT = 2,     /* int64_t */
  TENON_ATTRIBUTE_STRING = 3,  /* a string that ends in NUL */
  TENON_ATTRIBUTE_TENSOR = 4,  /* TenonTensor */
  TENON_ATTRIBUTE_GRAPH = 5,   /* TenonBody */
  TENON_ATTRIBUTE_FLOATS = 6,  /* double[count] */
  TENON_ATTRIBUTE_INTS = 7,    /* int64_t[count] */
  TENON_ATTRIBUTE_STRINGS = 8, /* count strings, back to back, each ending in NUL */
  TENON_ATTRIBUTE_TYPE = 13    /* TenonTensor without data */
};

typedef struct TenonAttribute {
  uint32_t size;
  int32_t type;
  const char* name;
  int64_t count;
  const void* data;
} TenonAttribute;

typedef struct TenonNodeInfo {
  uint32_t size;
  int32_t since; /* of the schema that the node follows */
  const char* domain;
  const char* op_type;
  int32_t inputs;
  int32_t captures; /* outer values that its bodies read; they are numbered after the inputs */
  int32_t outputs;
  int32_t attributes;
  uint32_t traits; /* the schema's, joined with those of the nodes in its bodies */
} TenonNodeInfo;

/* ---- Schemas --------------------------------------------------------------------------------------------------- */

/* Traits of an op. */
enum {
  TENON_OP_RANDOM = 1,             /* never folded or merged */
  TENON_OP_SIDE_EFFECT = 2,        /* runs even if nothing reads its outputs, and in the graph's order */
  TENON_OP_COLLECTIVE = 4,         /* every replica runs it, in the graph's order */
  TENON_OP_IDENTITY = 8,           /* output 0 is input 0, so state is traced through it */
  TENON_OP_WIDENS_INTS = 16,       /* the int64 kernel serves narrower integers too, between casts */
  TENON_OP_SAFE_IN_BF16 = 32,      /* with `precision: bf16`, its nodes get the annotation below */
  TENON_OP_SURROGATE_GRADIENT = 64 /* its gradient is on purpose not its derivative, as a straight-through one is */
};

/* An INT attribute of such a node, and of all that its rules emit. It lets products round their float32 operands to
 * bfloat16; sums and results stay float32. */
#define TENON_BF16_ANNOTATION "__bf16"

/* Traits of an input, an output or an attribute. */
enum {
  TENON_PARAM_OPTIONAL = 1,        /* may be absent; so is, for a kernel, an optional output that nothing reads */
  TENON_PARAM_VARIADIC = 2,        /* the last one, which repeats */
  TENON_PARAM_SEQUENCE = 4,        /* is a sequence */
  TENON_PARAM_ANY_KIND = 8,        /* may be a tensor, a sequence or an optional */
  TENON_PARAM_SETTING = 16,        /* an initializer here is no weight */
  TENON_PARAM_SCALAR_SETTING = 32, /* a one-element initializer here is no weight */
  TENON_PARAM_BROADCAST = 64,      /* is broadcast as in NumPy; the host sums its gradient back to its shape */
  TENON_PARAM_SHAPE_ONLY = 128,    /* only its type and shape are read; a kernel gets no data */
  TENON_PARAM_MOVED = 256,         /* its elements are only copied, so the op may run on partly known sizes */
  TENON_PARAM_TRAINING_ONLY = 512, /* is dropped to give the node's inference form */
  TENON_PARAM_REQUIRED = 1024,     /* an attribute that must be given */
  TENON_PARAM_STATE = 2048,        /* an initializer here is replaced by an output, after each training batch */
  TENON_PARAM_OPAQUE = 4096,       /* an output, such as a tape, that only its readers understand; it may have gaps */
  TENON_PARAM_HINT = 8192          /* an annotation that is meant for this op, but changes no result */
};

typedef struct TenonParameter {
  uint32_t size;
  uint32_t flags;
  const char* name;
  const char* type_variable; /* parameters that name one share their element type; or null, and then: */
  uint64_t types;            /* those allowed */
  int32_t replaced_by;       /* with TENON_PARAM_STATE: that output */
} TenonParameter;

/* ---- Shape rules and kernels ----------------------------------------------------------------------------------- */

/* One node with its operands. An absent input or output is null. Shape rules and prepare read an input's data only
 * through TenonHost.input_value, so that the host learns what their result depends on. */
typedef struct TenonCall {
  uint32_t size;
  int32_t input_count;
  int32_t output_count;
  const TenonNode* node;
  const TenonTensor* const* inputs;
  const TenonTensor* const* outputs;
  void* scratch;         /* in a run: the bytes that prepare asked for, aligned to 64; on a device, a handle */
  size_t scratch_offset; /* on a device */
  void* stream;          /* on a device: what its open gave */
} TenonCall;

typedef TenonStatus (*TenonCallback)(void* user, TenonCall* call);

/* What prepare makes for one set of input shapes. One thread runs it at a time. A view needs no run. */
typedef struct TenonPrepared {
  uint32_t size;
  void* state;
  TenonCallback run;
  void (*release)(void* state);
  size_t scratch_bytes;
} TenonPrepared;

typedef struct TenonKernel {
  uint32_t size;
  const char* device;
  uint64_t types; /* of the schema's first type variable, or without one of the first input */
  void* user;     /* lives as long as the process */
  /* One of the two. A kernel that needs no preparation gives `run`, which is called with `user`. */
  TenonCallback run;
  TenonStatus (*prepare)(void* user, TenonCall* call, TenonPrepared* prepared);
  /* On a device, the outputs and inputs are in its memory, but for the inputs whose bits are set here: shapes, axes,
   * and all else whose value the shape rule needs. */
  uint64_t host_inputs;
  /* Null, or says by the node's attributes and types whether this kernel can run it; if not, the next one is asked. */
  int32_t (*accepts)(void* user, const TenonNode* node);
} TenonKernel;

/* A device. Each session opens a stream of its own, and makes one call on it at a time. Work on a stream runs in
 * order, and may still be under way when a kernel or one of these functions returns. */
typedef struct TenonDevice {
  uint32_t size;
  const char* name;
  void* user; /* lives as long as the process */
  /* `index` is the 1 of "cuda:1". If the device is absent, the error says what is missing. */
  TenonStatus (*open)(void* user, int32_t index, void** stream);
  void (*close)(void* stream);
  TenonStatus (*allocate)(void* stream, size_t bytes, void** memory); /* never of 0 bytes */
  void (*release)(void* stream, void* memory);                        /* once the work that uses it is done */
  /* Both are done with the host's memory when they return. */
  TenonStatus (*upload)(void* stream, const void* from, void* to, size_t to_offset, size_t bytes);
  TenonStatus (*download)(void* stream, void* from, size_t from_offset, void* to, size_t bytes);
  TenonStatus (*copy)(void* stream, void* from, size_t from_offset, void* to, size_t to_offset, size_t bytes);
  /* Waits for all work. It and download report the errors that kernels found, such as an index out of range. */
  TenonStatus (*synchronize)(void* stream);
  /* Null, or all three. `record` calls `work`, whose kernels have each run before, and keeps their launches instead
   * of running them. The host replays a recording only while every operand is where it was. */
  TenonStatus (*record)(void* stream, TenonStatus (*work)(void* user), void* user, void** recording);
  TenonStatus (*replay)(void* stream, void* recording);
  void (*release_recording)(void* stream, void* recording);
} TenonDevice;

/* ---- Rules that emit nodes ------------------------------------------------------------------------------------- */

typedef struct TenonEditor TenonEditor; /* a graph to which nodes are being added */

enum {
  TENON_RULE_GRADIENT = 0,  /* results: the gradients of the inputs and captures */
  TENON_RULE_EXPANSION = 1, /* results: the outputs; used where a kernel or a gradient rule is missing */
  TENON_RULE_SIMPLIFY = 2   /* results: the outputs, or all null to decline; tried on each node before its shape rule */
};

typedef struct TenonRuleCall {
  uint32_t size;
  int32_t training; /* whether the graph is a training step */
  const char* device;
  TenonEditor* editor;
  const TenonNode* node;
  TenonValue** results;
  TenonValue* const* output_gradients; /* null where none flows */
  uint8_t* needed;                     /* per input and capture; a rule clears an entry whose gradient is zero */
} TenonRuleCall;

typedef TenonStatus (*TenonRule)(void* user, TenonRuleCall* call);

typedef struct TenonNewNode {
  uint32_t size;
  int32_t opset; /* the version of the domain that the pack was written for; 0 is the newest */
  const char* domain;
  const char* op_type;
  int32_t input_count;
  int32_t attribute_count;
  int32_t output_count;
  TenonValue* const* inputs;
  const TenonAttribute* const* attributes;
} TenonNewNode;

/* Rewrites run stage by stage, each stage until none applies. From TENON_STAGE_FUSE on, they serve only the devices
 * that their pack adds, or the CPU if it adds none. */
enum {
  TENON_STAGE_RECOGNIZE = 100, /* exporters' spellings become the ops that they mean, before differentiation */
  TENON_STAGE_SIMPLIFY = 200,
  TENON_STAGE_FUSE = 300,
  TENON_STAGE_LAYOUT = 400 /* packed weights and other layouts of one device */
};

/* ---- The host -------------------------------------------------------------------------------------------------- */

typedef struct TenonPack TenonPack;
typedef struct TenonOp TenonOp;
typedef struct TenonTeam TenonTeam;

enum { TENON_LOG_DEBUG = 1, TENON_LOG_INFO = 2, TENON_LOG_WARNING = 3 };

/* Lives as long as the process. */
typedef struct TenonHost {
  uint32_t size;
  uint32_t abi_major;
  uint32_t abi_minor;

  /* Anywhere. Each thread has its own error message. */
  TenonStatus (*fail)(const char* message); /* returns TENON_ERROR */
  const char* (*error)(void);
  void (*log)(int32_t level, const char* message);

  /* Registration, inside tenon_pack_entry. A mistake here refuses the whole pack when the entry returns. A pack
   * first describes itself, with the oldest version of this interface that it needs. */
  void (*describe_pack)(TenonPack*, const char* name, const char* version, uint32_t abi_major, uint32_t abi_minor);
  /* The newest opset of a domain that the pack knows; a model that needs a later one is refused. */
  void (*know_opset)(TenonPack*, const char* domain, int32_t opset);
  /* Starts a schema, which holds from opset `since` up to the op's next schema. */
  TenonOp* (*define_op)(TenonPack*, const char* domain, const char* op_type, int32_t since);
  /* Adds rules or kernels to the schema that any pack defines for that opset. */
  TenonOp* (*extend_op)(TenonPack*, const char* domain, const char* op_type, int32_t opset);
  void (*set_doc)(TenonOp*, const char* doc);
  /* Operands for `tenon pack check`; see docs/writing-a-pack.md. */
  void (*add_example)(TenonOp*, const char* example);
  void (*add_traits)(TenonOp*, uint32_t traits);
  /* Offers the op where the host or a session file asks for a role: "add", "loss:mse", "optimizer:adam". */
  void (*add_role)(TenonOp*, const char* role);
  void (*add_type_variable)(TenonOp*, const char* name, uint64_t types);
  void (*add_input)(TenonOp*, const TenonParameter*);
  void (*add_output)(TenonOp*, const TenonParameter*);
  /* `value` has the name, the type and the default, if its data is not null. `choices` is null or STRINGS. */
  void (*add_attribute)(TenonOp*, const TenonAttribute* value, uint32_t flags, const TenonAttribute* choices);
  void (*set_shape_rule)(TenonOp*, TenonCallback rule, void* user);
  void (*set_rule)(TenonOp*, int32_t kind, TenonRule rule, void* user);
  void (*add_kernel)(TenonOp*, const TenonKernel*);
  /* The rule sees each node of that op, or every node if op_type is null. Its results are as for a simplification. */
  void (*add_rewrite)(TenonPack*, const char* name, const char* domain, const char* op_type, int32_t stage,
                      TenonRule rule, void* user);
  /* A key under `options.<pack>` in session files, described as an attribute is. */
  void (*add_option)(TenonPack*, const TenonAttribute* value, const TenonAttribute* choices);
  void (*add_device)(TenonPack*, const TenonDevice*);
  /* A table of functions for the host or other packs; it lives as long as the process. */
  void (*add_service)(TenonPack*, const char* name, const void* service);

  /* Reading a graph, inside any callback. The caller sets the size of a struct that the host fills. */
  void (*node_info)(const TenonNode*, TenonNodeInfo* info);
  /* Finds the node's attribute or its default; returns 0 if there is neither. */
  int32_t (*attribute)(const TenonNode*, const char* name, TenonAttribute* found);
  void (*attribute_at)(const TenonNode*, int32_t index, TenonAttribute* found);
  void (*body_arity)(const TenonBody*, int32_t* inputs, int32_t* outputs);

  /* Inside a shape rule or prepare: the input with its data, or null while that is unknown. */
  const TenonTensor* (*input_value)(TenonCall*, int32_t input);

  /* Inside a shape rule. Outputs start with the element types that the schema implies, and unknown rank. A type with
   * data also gives the output's value. The rule of an op with bodies infers each of them; the last call for a body
   * must describe every set of inputs that the kernel will run it on. */
  TenonStatus (*set_output_type)(TenonCall*, int32_t output, const TenonTensor* type);
  TenonStatus (*infer_body)(TenonCall*, const char* attribute, const TenonTensor* const* inputs, int32_t input_count,
                            const TenonTensor** outputs, int32_t output_count);

  /* Inside prepare. A view is a run of the input's bytes, which the kernel does not write. With may_overwrite, the
   * host may give the output the input's memory. */
  void (*view)(TenonCall*, int32_t output, int32_t input, size_t byte_offset);
  void (*may_overwrite)(TenonCall*, int32_t output, int32_t input);
  /* The input becomes a run of the output's bytes. The host may have it made there, which the kernel sees by its
   * address. */
  void (*may_embed)(TenonCall*, int32_t output, int32_t input, size_t byte_offset);
  /* An object that all plans and threads share for this node. The first call with a key makes it. */
  TenonStatus (*shared)(TenonCall*, const char* key, TenonStatus (*make)(void* user, void** object), void* user,
                        void (*release)(void* object), void** object);

  /* Inside a run. An output whose shape the rule left unknown is either allocated or set to another tensor. */
  TenonStatus (*allocate)(TenonCall*, int32_t output, const int64_t* shape, int32_t rank);
  TenonStatus (*set_output)(TenonCall*, int32_t output, const TenonTensor* tensor);
  /* Depends only on the session's seed, the step, the node and the iterations of the loops around it. */
  uint64_t (*random_key)(const TenonCall*);
  /* The outputs are handles. */
  TenonStatus (*run_body)(TenonCall*, const char* attribute, int64_t iteration, const TenonTensor* const* inputs,
                          int32_t input_count, TenonTensor** outputs, int32_t output_count);

  /* Handles keep a tensor beyond a call, until they are released. Only a new tensor may be written. */
  TenonStatus (*new_tensor)(const TenonTensor* type, TenonTensor** handle); /* or TENON_NONE, by its kind */
  TenonStatus (*new_sequence)(int32_t dtype, const TenonTensor* const* items, int64_t count, TenonTensor** handle);
  TenonStatus (*retain)(const TenonTensor* from_host, TenonTensor** handle);
  void (*release)(TenonTensor* handle);
  const TenonTensor* (*sequence_item)(const TenonTensor* sequence, int64_t index); /* null if out of range */

  /* Threads, inside prepare or a run. Nested calls get one thread. parallel_for splits [0, count) into at most one
   * range per thread; `grain` hints at the shortest that is worth a thread. A team runs its body once on each of up to
   * `limit` threads. `work` is a rough count of all their multiplications: the more, the longer the host waits for a
   * thread that is slow to wake. */
  int32_t (*thread_count)(void);
  TenonStatus (*parallel_for)(int64_t count, int64_t grain,
                              TenonStatus (*body)(void* user, int64_t begin, int64_t end, int32_t thread), void* user);
  TenonStatus (*team)(int32_t limit, double work,
                      TenonStatus (*body)(void* user, TenonTeam*, int32_t thread, int32_t threads), void* user);
  TenonStatus (*barrier)(TenonTeam*); /* fails once another member has */

  /* Inside a rule. Values and nodes live until the rule returns. */
  TenonValue* (*node_input)(const TenonNode*, int32_t index); /* null if absent */
  TenonValue* (*node_output)(const TenonNode*, int32_t index);
  const TenonTensor* (*value_type)(const TenonValue*); /* with data, for a constant */
  const char* (*value_name)(const TenonValue*);        /* the model's, or "" */
  const TenonNode* (*producer)(const TenonValue*);     /* null for inputs and constants */
  /* Returns how often its elements are read, and lists up to `capacity` readers; null is the graph's output. */
  int32_t (*consumers)(const TenonValue*, const TenonNode** nodes, int32_t capacity);
  int32_t (*option)(const TenonEditor*, const char* name, TenonAttribute* found);
  const void* (*service)(const TenonEditor*, const char* name); /* null if no pack offers it */
  TenonStatus (*emit)(TenonEditor*, const TenonNewNode*, TenonValue** outputs);
  TenonStatus (*constant)(TenonEditor*, const TenonTensor*, TenonValue** value);
  /* State that lasts between training steps and is saved in checkpoints: for an optimizer's expansion. */
  TenonStatus (*variable)(TenonEditor*, const char* name, const TenonTensor* type, double fill, TenonValue** value);
  /* Once the rule succeeds, whatever read `old_value` reads `new_value`. */
  TenonStatus (*replace)(TenonEditor*, TenonValue* old_value, TenonValue* new_value);
  /* A body's editor may use the values of the editors around it, and ends with end_body. */
  TenonStatus (*begin_body)(TenonEditor*, const TenonTensor* const* input_types, int32_t count, TenonEditor** body,
                            TenonValue** inputs);
  TenonStatus (*end_body)(TenonEditor* body, TenonValue* const* outputs, int32_t count, const TenonBody** made);
  TenonStatus (*inline_body)(TenonEditor*, const TenonBody*, TenonValue* const* inputs, int32_t input_count,
                             TenonValue** outputs, int32_t output_count);
  /* In a body's editor: the gradients of its inputs or captures `xs`, given those of `ys`; zeros where none flows. */
  TenonStatus (*gradients)(TenonEditor*, TenonValue* const* ys, TenonValue* const* y_gradients, int32_t y_count,
                           TenonValue* const* xs, int32_t x_count, TenonValue** x_gradients);

  /* Since 1.1. A handle to a sequence of maps, one for each row of `values` [N, K], which all have the `keys` [K]. */
  TenonStatus (*new_maps)(const TenonTensor* keys, const TenonTensor* values, TenonTensor** handle);
  /* Since 1.1, in registration. The pack is not used without that other one, in `least_version` or later if that is
   * not null. Versions are compared number by number. */
  void (*rely_on)(TenonPack*, const char* pack_name, const char* least_version);
} TenonHost;

#define TENON_EXPORT __attribute__((visibility("default")))

/* Called once per process. The library is never unloaded. */
TENON_EXPORT TenonStatus tenon_pack_entry(const TenonHost* host, TenonPack* pack);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
