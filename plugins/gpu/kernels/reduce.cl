// Reductions. Their order is fixed by the shapes, and so is their result.

// Writes [parts, kept.count] results, each of a share of `reduced`. In a group, `lanes` items work on one result.
// They are neighbours if `along` says that the reduced elements are; either way, neighbours read adjacent memory.
KERNEL reduce(UNIFORM Layout kept, UNIFORM Layout reduced, int how, int lanes, int along, int parts, long divisor,
              GLOBAL const T* x, GLOBAL T* y) {
  SHARED T shared[GROUP];
  const int columns = GROUP / lanes;
  const int lane = along ? LOCAL_ID % lanes : LOCAL_ID / columns;
  const int result = GROUP_ID / parts * columns + (along ? LOCAL_ID / lanes : LOCAL_ID % columns);
  const int part = GROUP_ID % parts;

  T value = how == combine_min ? HIGHEST : how == combine_max ? LOWEST : how == combine_multiply ? 1 : 0;
  if (result < kept.count) {
    const int start = locate(&kept, result).of[0];
    for (long i = part * lanes + lane; i < reduced.count; i += parts * lanes) {
      value = combine(how, value, x[start + locate(&reduced, (int)i).of[0]]);
    }
  }
  shared[LOCAL_ID] = value;
  for (int gap = lanes / 2; gap > 0; gap /= 2) {
    BARRIER();
    if (lane < gap) shared[LOCAL_ID] = combine(how, shared[LOCAL_ID], shared[LOCAL_ID + gap * (along ? 1 : columns)]);
  }
  BARRIER();
  if (lane == 0 && result < kept.count) y[part * kept.count + result] = shared[LOCAL_ID] / (T)divisor;
}

// Whether element i comes before element j as an extreme. NaN beats all numbers.
DEVICE int beats(GLOBAL const T* line, int stride, int i, int j, int greatest, int last) {
  const T a = line[i * stride];
  const T b = line[j * stride];
  if (a == b || (a != a && b != b)) return last ? i > j : i < j;
  return a != a || (greatest ? a > b : a < b);
}

// A group for each line of [outer, size, inner].
KERNEL find_extreme(int size, int inner, int greatest, int last, GLOBAL const T* x, GLOBAL long* y) {
  SHARED int shared[GROUP];
  GLOBAL const T* line = x + GROUP_ID / inner * size * inner + GROUP_ID % inner;
  int best = 0;
  for (int i = LOCAL_ID; i < size; i += GROUP) best = beats(line, inner, i, best, greatest, last) ? i : best;
  shared[LOCAL_ID] = best;
  for (int gap = GROUP / 2; gap > 0; gap /= 2) {
    BARRIER();
    if (LOCAL_ID < gap && beats(line, inner, shared[LOCAL_ID + gap], shared[LOCAL_ID], greatest, last)) {
      shared[LOCAL_ID] = shared[LOCAL_ID + gap];
    }
  }
  BARRIER();
  if (LOCAL_ID == 0) y[GROUP_ID] = shared[0];
}
