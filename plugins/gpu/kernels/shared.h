// What the host and the kernels both know. It is C, for C++, CUDA and OpenCL alike; a long has 64 bits in each.
// NOLINTBEGIN(modernize-*)

enum {
  GROUP = 256,  // items of a work-group
  TILE = 16,    // the side of a square of GROUP items
  MAX_RANK = 16
};

// ONNX's numbers.
enum {
  type_float32 = 1,
  type_uint8 = 2,
  type_int8 = 3,
  type_uint16 = 4,
  type_int16 = 5,
  type_int32 = 6,
  type_int64 = 7,
  type_bool = 9,
  type_float16 = 10,
  type_float64 = 11,
  type_uint32 = 12,
  type_bfloat16 = 16
};

enum {
  fault_none,
  fault_index,
  fault_range,  // its position is the number of a subject that the stream has
  fault_division,
  fault_label,
  fault_fractional_label,
  fault_ctc_label,
  fault_ctc_blank,
  fault_sequence_length,
  fault_input_length,
  fault_target_length
};

// The first bad value that a kernel met, and stepped around.
typedef struct {
  int kind;
  int position;
  long value;
  long limit;
} Fault;

// The positions of a shape in up to three strided operands. The innermost axis is first.
typedef struct {
  int count;
  int rank;
  int size[MAX_RANK];
  int stride[3][MAX_RANK];
} Layout;

// ---- elementwise.cl

// clang-format off
enum {
  op_cast, op_where, op_clip, op_add, op_sub, op_mul, op_div, op_min, op_max, op_neg, op_abs, op_sign, op_relu,
  op_equal, op_less, op_greater, op_less_or_equal, op_greater_or_equal, op_and, op_or, op_xor, op_not,
  op_pow, op_reciprocal, op_sqrt, op_exp, op_log, op_erf, op_sin, op_cos, op_floor, op_ceil, op_round, op_is_nan,
  op_is_inf, op_sigmoid, op_tanh, op_softplus, op_swish, op_gelu, op_gelu_slope, op_elu, op_leaky_relu, op_prelu,
  op_hard_sigmoid, op_hard_swish
};
// clang-format on

typedef struct {
  int op;
  int output_type;
  int input_types[3];
  double alpha;
  double beta;
} Formula;

// With more, a launch's arguments would pass the 1024 bytes that OpenCL promises.
enum { CHAIN_INPUTS = 6, CHAIN_LINKS = 8 };

// Its operands are numbered through the chain's inputs, and then the links' results.
typedef struct {
  int op;
  int operands[3];
  float alpha;
  float beta;
} Link;

typedef struct {
  int inputs;
  int length;
  int output_type;
  int input_types[CHAIN_INPUTS];
  Link links[CHAIN_LINKS];
} Chain;

// ---- reduce.cl and indexing.cl

enum { combine_replace, combine_add, combine_multiply, combine_min, combine_max };

// A block is this many sorted rows with one destination, or this many smaller blocks.
enum { BLOCK_PARTS = 32 };

// Pairs the rows of a list [outer, places.count, width] with rows of a table [outer, rows, width].
typedef struct {
  Layout places;  // of a row of the list: its tuple of indices, and the table's row if they were all 0
  Layout tuple;   // of each index of a tuple: the size of its axis, and that axis's stride in rows
  int index_type;
  int outer;
  int rows;
  int width;
} Lookup;

// ---- movement.cl

enum { pad_constant, pad_edge, pad_reflect, pad_wrap };

// Each axis of the output, from the innermost.
typedef struct {
  int rank;
  int mode;
  int size[MAX_RANK];
  int before[MAX_RANK];  // elements of padding
  int kept[MAX_RANK];    // elements of the input
  int stride[MAX_RANK];  // in the input
} Padding;

// ---- images.cl

enum { IMAGE_AXES = 3 };
enum { pool_max, pool_sum, pool_mean, pool_mean_with_padding };

// A window that slides over channels-last images. Axes that they lack come first, with the size 1.
typedef struct {
  int input[IMAGE_AXES];
  int output[IMAGE_AXES];
  int size[IMAGE_AXES];
  int stride[IMAGE_AXES];
  int dilation[IMAGE_AXES];
  int before[IMAGE_AXES];
  int after[IMAGE_AXES];
  int pixels;  // these three are the products of input, output and size
  int positions;
  int taps;
  int channels;
} Window;

// ---- recurrent.cl

// clang-format off
enum {
  activation_sigmoid, activation_tanh, activation_relu, activation_affine, activation_leaky_relu,
  activation_thresholded_relu, activation_scaled_tanh, activation_hard_sigmoid, activation_elu, activation_softsign,
  activation_softplus
};
// clang-format on

// A group of a time step owns STEP_UNITS hidden units of as many sequences as elements fit in STEP_ROW_BYTES.
enum { STEP_UNITS = 8, STEP_ROW_BYTES = 32 };

typedef struct {
  int kind;
  double alpha;
  double beta;
} Activation;

// Where a tensor keeps the features of a time step, a direction and a sequence.
typedef struct {
  int time;
  int direction;
  int batch;
} Placement;

typedef struct {
  int steps;
  int batch;
  int hidden;
  int gates;
  int directions;
  int reverse;
  int input_forget;
  int linear_before_reset;
  int lengths_type;
  Placement rows;  // of gates and states, in rows; they are ordered as X's are
  Placement y;
  Placement state;
  double clip;
  Activation activations[2][3];
} Layer;

// ---- losses.cl

typedef struct {
  int batch;
  int steps;
  int classes;
  int width;  // of the padded targets
  int sample_stride;
  int step_stride;
  int blank;
  int softmax;
  int zero_infinity;
  int target_type;
  int input_lengths_type;
  int target_lengths_type;
} Ctc;

// ---- optimizers.cl

enum { optimizer_sgd, optimizer_adam, optimizer_rmsprop, optimizer_adagrad, optimizer_adadelta };

// The attributes of any optimizer.
typedef struct {
  int kind;
  int decoupled;
  int nesterov;
  double weight_decay;
  double eps;
  double momentum;
  double dampening;
  double lr_decay;
  double smoothing;
  double betas[2];
} Optimizer;

// NOLINTEND(modernize-*)
