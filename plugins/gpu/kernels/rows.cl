// Softmax and layer normalization, with a group for each row.

DEVICE int line_start(int size, int inner) { return GROUP_ID / inner * size * inner + GROUP_ID % inner; }

KERNEL softmax(int size, int inner, int logarithm, GLOBAL const T* x, GLOBAL T* y) {
  SHARED T shared[GROUP];
  const int start = line_start(size, inner);
  const Normalizer normalizer = normalize_scores(x + start, size, inner, shared);
  for (int i = LOCAL_ID; i < size; i += GROUP) {
    const T value = log_probability(normalizer, x[start + i * inner]);
    y[start + i * inner] = logarithm ? value : exp(value);
  }
}

// y (dy - sum of y dy), or for the logarithm dy - exp(y) (sum of dy)
KERNEL softmax_gradient(int size, int inner, int logarithm, GLOBAL const T* y, GLOBAL const T* dy, GLOBAL T* dx) {
  SHARED T shared[GROUP];
  const int start = line_start(size, inner);
  T sum = 0;
  for (int i = LOCAL_ID; i < size; i += GROUP) sum += dy[start + i * inner] * (logarithm ? 1 : y[start + i * inner]);
  sum = across_group(combine_add, sum, shared);
  for (int i = LOCAL_ID; i < size; i += GROUP) {
    const int at = start + i * inner;
    const T found = logarithm ? dy[at] - exp(y[at]) * sum : y[at] * (dy[at] - sum);
    const int is_unused = y[at] != y[at] && dy[at] == 0;  // a line of NaN that the model has replaced
    dx[at] = is_unused ? 0 : found;
  }
}

// An element's normal form is ((x - rough_mean) - correction) * gain. The correction is what rounding took from the
// mean, which matters where that is far larger than the spread.
typedef struct {
  T rough_mean;
  T correction;
  T gain;
} Moments;

DEVICE T normal_form(Moments moments, T x) { return ((x - moments.rough_mean) - moments.correction) * moments.gain; }

DEVICE Moments find_moments(GLOBAL const T* row, int size, int centered, T epsilon, LOCAL T* shared) {
  T sum = 0;
  for (int i = LOCAL_ID; i < size && centered; i += GROUP) sum += row[i];
  const T rough_mean = across_group(combine_add, sum, shared) / size;
  T rest = 0;
  T squares = 0;
  for (int i = LOCAL_ID; i < size; i += GROUP) {
    const T deviation = row[i] - rough_mean;
    rest += centered ? deviation : 0;
    squares += deviation * deviation;
  }
  const T correction = across_group(combine_add, rest, shared) / size;
  const T variance = across_group(combine_add, squares, shared) / size - correction * correction;
  const Moments moments = {rough_mean, correction, 1 / sqrt((variance < 0 ? 0 : variance) + epsilon)};
  return moments;
}

KERNEL normalize_rows(int size, int centered, double epsilon, GLOBAL const T* x, GLOBAL const T* scale,
                      GLOBAL const T* bias, GLOBAL T* y) {
  SHARED T shared[GROUP];
  const int start = GROUP_ID * size;
  const Moments moments = find_moments(x + start, size, centered, (T)epsilon, shared);
  for (int i = LOCAL_ID; i < size; i += GROUP) {
    y[start + i] = normal_form(moments, x[start + i]) * (scale ? scale[i] : 1) + (bias ? bias[i] : 0);
  }
}

// With g = dy scale and the normal form n: gain (g - mean of g - n (mean of g n)). The scale's gradient sums dy n.
KERNEL normalize_rows_gradient(int size, int centered, double epsilon, GLOBAL const T* x, GLOBAL const T* scale,
                               GLOBAL const T* dy, GLOBAL T* dx, GLOBAL T* scale_terms) {
  SHARED T shared[GROUP];
  const int start = GROUP_ID * size;
  const Moments moments = find_moments(x + start, size, centered, (T)epsilon, shared);
  T shift = 0;
  T slope = 0;
  for (int i = LOCAL_ID; i < size; i += GROUP) {
    const T g = dy[start + i] * (scale ? scale[i] : 1);
    shift += centered ? g : 0;
    slope += g * normal_form(moments, x[start + i]);
  }
  shift = across_group(combine_add, shift, shared) / size;
  slope = across_group(combine_add, slope, shared) / size;
  for (int i = LOCAL_ID; i < size; i += GROUP) {
    const T normal = normal_form(moments, x[start + i]);
    dx[start + i] = moments.gain * (dy[start + i] * (scale ? scale[i] : 1) - shift - normal * slope);
    if (scale_terms) scale_terms[start + i] = dy[start + i] * normal;
  }
}
