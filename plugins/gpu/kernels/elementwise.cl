// One kernel serves all elementwise ops and casts. They wait for memory, not for the choice of formula, and so one
// compilation for each T is enough.

// Keeps NaN, and gives `high` if the bounds cross.
DEVICE T clip(T x, T low, T high) {
  const T raised = x < low ? low : x;
  return raised > high ? high : raised;
}

#if T_IS_INTEGER

DEVICE long to_integer(T x) { return x; }
DEVICE T negate(T x) { return (T)(0 - (ulong)x); }

// Rounds towards zero.
DEVICE T divide(T a, T b, GLOBAL Fault* fault) {
  if (b == 0) report(fault, fault_division, 0, a, 0);
  return b == 0 ? 0 : b == -1 ? negate(a) : a / b;
}

DEVICE T real_formula(int op, T alpha, T beta, T a, T b) { return 0; }

#else

// The nearest long to the whole part; 0 for NaN.
DEVICE long to_integer(T x) {
  const T limit = (T)LARGEST_LONG;
  return x != x ? 0 : x >= limit ? LARGEST_LONG : (long)(x < -limit ? -limit : x);
}

DEVICE T negate(T x) { return -x; }
DEVICE T divide(T a, T b, GLOBAL Fault* fault) { return a / b; }

// x times a gate that closes faster than x grows.
DEVICE T gated(T x, T gate) { return gate == 0 ? 0 : x * gate; }

// Gelu is x times the normal distribution function, or approximately times sigmoid(linear x + cubic x^3).
DEVICE T gelu(T x, int approximate, int slope) {
  const T linear = (T)1.5957691216057308;
  const T cubic = (T)0.044715 * linear;
  const T gate = approximate ? sigmoid(x * (linear + cubic * x * x)) : erfc(x * (T)-0.7071067811865476) / 2;
  if (!slope) return gated(x, gate);
  if (approximate) return gate + gated(x * (linear + 3 * cubic * x * x), gate * (1 - gate));
  return gate + gated(x, (T)0.3989422804014327 * exp(-x * x / 2));
}

DEVICE T real_formula(int op, T alpha, T beta, T a, T b) {
  switch (op) {
    case op_pow: return pow(a, b);
    case op_reciprocal: return 1 / a;
    case op_sqrt: return sqrt(a);
    case op_exp: return exp(a);
    case op_log: return log(a);
    case op_erf: return erf(a);
    case op_sin: return sin(a);
    case op_cos: return cos(a);
    case op_floor: return floor(a);
    case op_ceil: return ceil(a);
    case op_round: return rint(a);
    case op_is_nan: return a != a;
    case op_is_inf: return (alpha != 0 && a == LOWEST) || (beta != 0 && a == HIGHEST);
    case op_sigmoid: return sigmoid(a);
    case op_tanh: return saturating_tanh(a);
    case op_softplus: return softplus(a);
    case op_swish: return gated(a, sigmoid(alpha * a));
    case op_gelu:
    case op_gelu_slope: return gelu(a, alpha != 0, op == op_gelu_slope);
    case op_elu: return a > 0 ? a : alpha * expm1(a);
    case op_leaky_relu: return a < 0 ? alpha * a : a;
    case op_prelu: return a > 0 ? a : b * a;
    case op_hard_sigmoid: return clip(alpha * a + beta, 0, 1);
    case op_hard_swish: return gated(a, clip((a + 3) / 6, 0, 1));
    default: return 0;
  }
}

#endif

DEVICE T formula(int op, T alpha, T beta, T a, T b, T c, GLOBAL Fault* fault) {
  switch (op) {
    case op_cast: return a;
    case op_where: return a != 0 ? b : c;
    case op_clip: return clip(a, b, c);
    case op_add: return combine(combine_add, a, b);
    case op_sub: return combine(combine_add, a, negate(b));
    case op_mul: return combine(combine_multiply, a, b);
    case op_div: return divide(a, b, fault);
    case op_min: return combine(combine_min, a, b);
    case op_max: return combine(combine_max, a, b);
    case op_neg: return negate(a);
    case op_abs: return a > 0 ? a : a == 0 ? 0 : negate(a);
    case op_sign: return a > 0 ? 1 : a < 0 ? -1 : a;
    case op_relu: return a < 0 ? 0 : a;
    case op_equal: return a == b;
    case op_less: return a < b;
    case op_greater: return a > b;
    case op_less_or_equal: return a <= b;
    case op_greater_or_equal: return a >= b;
    case op_and: return a != 0 && b != 0;
    case op_or: return a != 0 || b != 0;
    case op_xor: return (a != 0) != (b != 0);
    case op_not: return a == 0;
    default: return real_formula(op, alpha, beta, a, b);
  }
}

// Rounds to the nearest, and ties to even.
DEVICE ushort to_bfloat16(float x) {
  const uint bits = as_uint(x);
  return (ushort)(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

DEVICE void store(GLOBAL void* to, int type, int i, T value) {
  switch (type) {
    case type_float32: ((GLOBAL float*)to)[i] = (float)value; break;
    case type_float64: ((GLOBAL double*)to)[i] = (double)value; break;
    case type_float16: store_half(to, i, (float)value); break;
    case type_bfloat16: ((GLOBAL ushort*)to)[i] = to_bfloat16((float)value); break;
    case type_bool: ((GLOBAL uchar*)to)[i] = value != 0; break;
    case type_int8:
    case type_uint8: ((GLOBAL uchar*)to)[i] = (uchar)to_integer(value); break;
    case type_int16:
    case type_uint16: ((GLOBAL ushort*)to)[i] = (ushort)to_integer(value); break;
    case type_int32:
    case type_uint32: ((GLOBAL uint*)to)[i] = (uint)to_integer(value); break;
    default: ((GLOBAL long*)to)[i] = to_integer(value);
  }
}

KERNEL elementwise(UNIFORM Layout layout, UNIFORM Formula f, GLOBAL const void* a, GLOBAL const void* b,
                   GLOBAL const void* c, GLOBAL void* y, GLOBAL Fault* fault) {
  if (ITEM >= layout.count) return;
  const Offsets at = locate(&layout, ITEM);
  const T first = load(a, f.input_types[0], at.of[0]);
  const T second = b ? load(b, f.input_types[1], at.of[1]) : 0;
  const T third = c ? load(c, f.input_types[2], at.of[2]) : 0;
  store(y, f.output_type, ITEM, formula(f.op, (T)f.alpha, (T)f.beta, first, second, third, fault));
}

// Each layout places three inputs. The values are shared only because registers cannot be picked by a number.
KERNEL chain(UNIFORM Layout first, UNIFORM Layout second, UNIFORM Chain c, GLOBAL const void* x0, GLOBAL const void* x1,
             GLOBAL const void* x2, GLOBAL const void* x3, GLOBAL const void* x4, GLOBAL const void* x5, GLOBAL void* y,
             GLOBAL Fault* fault) {
  SHARED T values[CHAIN_INPUTS + CHAIN_LINKS][GROUP];
  if (ITEM >= first.count) return;
  const int own = LOCAL_ID;
  const Offsets at = locate(&first, ITEM);
  values[0][own] = load(x0, c.input_types[0], at.of[0]);
  if (x1) values[1][own] = load(x1, c.input_types[1], at.of[1]);
  if (x2) values[2][own] = load(x2, c.input_types[2], at.of[2]);
  if (x3) {
    const Offsets rest = locate(&second, ITEM);
    values[3][own] = load(x3, c.input_types[3], rest.of[0]);
    if (x4) values[4][own] = load(x4, c.input_types[4], rest.of[1]);
    if (x5) values[5][own] = load(x5, c.input_types[5], rest.of[2]);
  }
  for (int i = 0; i < c.length; ++i) {
    const Link link = c.links[i];
    values[c.inputs + i][own] = formula(link.op, (T)link.alpha, (T)link.beta, values[link.operands[0]][own],
                                        values[link.operands[1]][own], values[link.operands[2]][own], fault);
  }
  store(y, c.output_type, ITEM, values[c.inputs + c.length - 1][own]);
}

#if !T_IS_INTEGER

// SplitMix64, as on the CPU, so that a seed drops the same elements on every device.
DEVICE ulong random_bits(ulong key, ulong index) {
  ulong z = key + index * 0x9E3779B97F4A7C15UL;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9UL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBUL;
  return z ^ (z >> 31);
}

KERNEL dropout(int count, long key, long seed, long threshold, double factor, GLOBAL const T* x, GLOBAL T* y,
               GLOBAL uchar* mask) {
  if (ITEM >= count) return;
  const int kept = random_bits(random_bits(key, seed), ITEM) >= (ulong)threshold;
  y[ITEM] = x[ITEM] * (kept ? (T)factor : 0);
  if (mask) mask[ITEM] = (uchar)kept;
}

#endif
