// Helpers for all programs.

#define ITEM (GROUP_ID * GROUP + LOCAL_ID)
#define LARGEST_LONG 0x7fffffffffffffffL

#if T_IS_INTEGER
#define HIGHEST LARGEST_LONG
#define LOWEST (-LARGEST_LONG - 1)
#else
#define HIGHEST ((T)INFINITY)
#define LOWEST (-HIGHEST)
#endif

DEVICE void report(GLOBAL Fault* fault, int kind, int position, long value, long limit) {
  if (atomic_cmpxchg(&fault->kind, (int)fault_none, kind) != fault_none) return;
  fault->position = position;
  fault->value = value;
  fault->limit = limit;
}

// ---- Positions

typedef struct {
  int of[3];
} Offsets;

DEVICE Offsets locate(const Layout* layout, int position) {
  Offsets at = {{0, 0, 0}};
  for (int axis = 0; axis < layout->rank; ++axis) {
    const int rest = axis + 1 < layout->rank ? position / layout->size[axis] : 0;
    const int index = position - rest * layout->size[axis];
    for (int k = 0; k < 3; ++k) at.of[k] += index * layout->stride[k][axis];
    position = rest;
  }
  return at;
}

// ---- Elements whose type is an argument. All items take the same branch, which costs a GPU next to nothing.

// Copies an element of `bytes` bytes, or without a source writes zero.
DEVICE void move(GLOBAL void* to, int i, GLOBAL const void* from, int j, int bytes) {
  if (bytes == 4) {
    ((GLOBAL uint*)to)[i] = from ? ((GLOBAL const uint*)from)[j] : 0;
  } else if (bytes == 8) {
    ((GLOBAL ulong*)to)[i] = from ? ((GLOBAL const ulong*)from)[j] : 0;
  } else if (bytes == 2) {
    ((GLOBAL ushort*)to)[i] = from ? ((GLOBAL const ushort*)from)[j] : 0;
  } else {
    ((GLOBAL uchar*)to)[i] = from ? ((GLOBAL const uchar*)from)[j] : 0;
  }
}

DEVICE long load_integer(GLOBAL const void* from, int type, int i) {
  switch (type) {
    case type_bool:
    case type_uint8: return ((GLOBAL const uchar*)from)[i];
    case type_int8: return ((GLOBAL const signed char*)from)[i];
    case type_uint16: return ((GLOBAL const ushort*)from)[i];
    case type_int16: return ((GLOBAL const short*)from)[i];
    case type_uint32: return ((GLOBAL const uint*)from)[i];
    case type_int32: return ((GLOBAL const int*)from)[i];
    default: return ((GLOBAL const long*)from)[i];
  }
}

DEVICE T load(GLOBAL const void* from, int type, int i) {
  if (type == type_float32) return (T)((GLOBAL const float*)from)[i];
  if (type == type_float64) return (T)((GLOBAL const double*)from)[i];
  if (type == type_float16) return (T)load_half(from, i);
  if (type == type_bfloat16) return (T)as_float((uint)((GLOBAL const ushort*)from)[i] << 16);
  return (T)load_integer(from, type, i);
}

// A length, which must be from 0 to `limit`; 0 if it is not.
DEVICE int load_length(GLOBAL const void* lengths, int type, int i, int limit, int kind, GLOBAL Fault* fault) {
  const long given = load_integer(lengths, type, i);
  if (given >= 0 && given <= limit) return (int)given;
  report(fault, kind, i, given, limit);
  return 0;
}

// ---- Combining

// NaN wins a minimum or a maximum, and integers wrap.
DEVICE T combine(int how, T a, T b) {
  switch (how) {
#if T_IS_INTEGER
    case combine_add: return (T)((ulong)a + (ulong)b);
    case combine_multiply: return (T)((ulong)a * (ulong)b);
#else
    case combine_add: return a + b;
    case combine_multiply: return a * b;
#endif
    case combine_min: return b < a || b != b ? b : a;
    case combine_max: return b > a || b != b ? b : a;
    default: return b;
  }
}

// Combines the values of all items of a group, in a fixed order, and gives each the result.
DEVICE T across_group(int how, T value, LOCAL T* shared) {
  shared[LOCAL_ID] = value;
  BARRIER();
  if (LOCAL_ID < TILE) {
    for (int i = LOCAL_ID + TILE; i < GROUP; i += TILE) value = combine(how, value, shared[i]);
    shared[LOCAL_ID] = value;
  }
  BARRIER();
  if (LOCAL_ID == 0) {
    for (int i = 1; i < TILE; ++i) value = combine(how, value, shared[i]);
    shared[0] = value;
  }
  BARRIER();
  const T result = shared[0];
  BARRIER();
  return result;
}

#if !T_IS_INTEGER

DEVICE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
// A driver's tanh may stay one unit short of 1, and the slope 1 - y^2 would then never vanish.
DEVICE T saturating_tanh(T x) {
  const T rounds_to_one = sizeof(T) == 4 ? 9.1F : 19.1F;
  return x > rounds_to_one ? 1 : x < -rounds_to_one ? -1 : tanh(x);
}
DEVICE T softplus(T x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }

// The log probability of a score is (score - peak) - log_sum. Kept apart, the two lose nothing to a large peak.
typedef struct {
  T peak;
  T log_sum;
} Normalizer;

DEVICE T log_probability(Normalizer normalizer, T score) { return (score - normalizer.peak) - normalizer.log_sum; }

// All items of a group call this for one row of scores.
DEVICE Normalizer normalize_scores(GLOBAL const T* scores, int count, int stride, LOCAL T* shared) {
  T peak = LOWEST;
  for (int i = LOCAL_ID; i < count; i += GROUP) peak = combine(combine_max, peak, scores[i * stride]);
  peak = across_group(combine_max, peak, shared);
  T sum = 0;
  for (int i = LOCAL_ID; i < count; i += GROUP) sum += exp(scores[i * stride] - peak);
  const Normalizer normalizer = {peak, log(across_group(combine_add, sum, shared))};
  return normalizer;
}

#endif
