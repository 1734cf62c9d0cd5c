// Sliding windows. Each item makes one element by gathering, and neighbours have adjacent channels.

// The pixel that a tap reads at a position, or -1 in the padding. Both are numbered across the whole batch.
DEVICE int pixel_of(const Window* w, int position, int tap) {
  int pixel = position / w->positions * w->pixels;
  for (int axis = IMAGE_AXES - 1, stride = 1; axis >= 0; stride *= w->input[axis--]) {
    const int i =
        position % w->output[axis] * w->stride[axis] - w->before[axis] + tap % w->size[axis] * w->dilation[axis];
    if (i < 0 || i >= w->input[axis]) return -1;
    pixel += i * stride;
    position /= w->output[axis];
    tap /= w->size[axis];
  }
  return pixel;
}

// The position at which a tap reads a pixel, or -1.
DEVICE int position_of(const Window* w, int pixel, int tap) {
  int position = pixel / w->pixels * w->positions;
  for (int axis = IMAGE_AXES - 1, stride = 1; axis >= 0; stride *= w->output[axis--]) {
    const int distance = pixel % w->input[axis] + w->before[axis] - tap % w->size[axis] * w->dilation[axis];
    const int i = distance / w->stride[axis];
    if (distance < 0 || i * w->stride[axis] != distance || i >= w->output[axis]) return -1;
    position += i * stride;
    pixel /= w->input[axis];
    tap /= w->size[axis];
  }
  return position;
}

KERNEL unfold(int count, UNIFORM Window w, int bytes, GLOBAL const void* x, GLOBAL void* patches) {
  if (ITEM >= count) return;
  const int row = ITEM / w.channels;
  const int pixel = pixel_of(&w, row / w.taps, row % w.taps);
  move(patches, ITEM, pixel >= 0 ? x : 0, pixel * w.channels + ITEM % w.channels, bytes);
}

KERNEL fold(int count, UNIFORM Window w, GLOBAL const T* patches, GLOBAL T* y) {
  if (ITEM >= count) return;
  T sum = 0;
  for (int tap = 0; tap < w.taps; ++tap) {
    const int position = position_of(&w, ITEM / w.channels, tap);
    if (position >= 0) sum += patches[(position * w.taps + tap) * w.channels + ITEM % w.channels];
  }
  y[ITEM] = sum;
}

// Convolution by its definition, for shapes that a library refuses. The filter is [filters, depth, taps], where `depth`
// is the channels of a group.

DEVICE int first_channel(const Window* w, int filter, int filters, int depth) {
  return filter / (filters / (w->channels / depth)) * depth;
}

KERNEL convolve(int count, UNIFORM Window w, int filters, int depth, GLOBAL const T* x, GLOBAL const T* weights,
                GLOBAL const T* bias, GLOBAL T* y) {
  if (ITEM >= count) return;
  const int filter = ITEM % filters;
  GLOBAL const T* group = x + first_channel(&w, filter, filters, depth);
  T sum = bias ? bias[filter] : 0;
  for (int tap = 0; tap < w.taps; ++tap) {
    const int pixel = pixel_of(&w, ITEM / filters, tap);
    if (pixel < 0) continue;
    for (int i = 0; i < depth; ++i) sum += group[pixel * w.channels + i] * weights[(filter * depth + i) * w.taps + tap];
  }
  y[ITEM] = sum;
}

// A group sums one weight's terms over the positions of the whole batch.
KERNEL filter_gradient(int positions, UNIFORM Window w, int filters, int depth, GLOBAL const T* x, GLOBAL const T* dy,
                       GLOBAL T* gradient) {
  SHARED T shared[GROUP];
  const int filter = GROUP_ID / w.taps / depth;
  const int channel = first_channel(&w, filter, filters, depth) + GROUP_ID / w.taps % depth;
  T sum = 0;
  for (int position = LOCAL_ID; position < positions; position += GROUP) {
    const int pixel = pixel_of(&w, position, GROUP_ID % w.taps);
    if (pixel >= 0) sum += x[pixel * w.channels + channel] * dy[position * filters + filter];
  }
  sum = across_group(combine_add, sum, shared);
  if (LOCAL_ID == 0) gradient[GROUP_ID] = sum;
}

DEVICE int divisor(const Window* w, int kind, int position) {
  if (kind == pool_max || kind == pool_sum) return 1;
  int count = 1;
  for (int axis = IMAGE_AXES - 1; axis >= 0; position /= w->output[axis--]) {
    const int low = kind == pool_mean ? 0 : -w->before[axis];
    const int high = w->input[axis] + (kind == pool_mean ? 0 : w->after[axis]);
    const int start = position % w->output[axis] * w->stride[axis] - w->before[axis];
    int inside = 0;
    for (int tap = 0; tap < w->size[axis]; ++tap) {
      inside += start + tap * w->dilation[axis] >= low && start + tap * w->dilation[axis] < high;
    }
    count *= inside;
  }
  return count > 0 ? count : 1;
}

KERNEL pool(int count, UNIFORM Window w, int kind, GLOBAL const T* x, GLOBAL T* y) {
  if (ITEM >= count) return;
  const int position = ITEM / w.channels;
  const int how = kind == pool_max ? combine_max : combine_add;
  T value = kind == pool_max ? LOWEST : 0;
  for (int tap = 0; tap < w.taps; ++tap) {
    const int pixel = pixel_of(&w, position, tap);
    if (pixel >= 0) value = combine(how, value, x[pixel * w.channels + ITEM % w.channels]);
  }
  y[ITEM] = value / divisor(&w, kind, position);
}

DEVICE int is_maximum(T value, T maximum) { return value == maximum || value != value; }

// Whether no earlier tap has the window's maximum too.
DEVICE int comes_first(const Window* w, GLOBAL const T* channel, int position, int tap, T maximum) {
  for (int earlier = 0; earlier < tap; ++earlier) {
    const int pixel = pixel_of(w, position, earlier);
    if (pixel >= 0 && is_maximum(channel[pixel * w->channels], maximum)) return 0;
  }
  return 1;
}

KERNEL pool_gradient(int count, UNIFORM Window w, int kind, GLOBAL const T* x, GLOBAL const T* dy, GLOBAL const T* y,
                     GLOBAL T* dx) {
  if (ITEM >= count) return;
  const int channel = ITEM % w.channels;
  T sum = 0;
  for (int tap = 0; tap < w.taps; ++tap) {
    const int position = position_of(&w, ITEM / w.channels, tap);
    if (position < 0) continue;
    const int at = position * w.channels + channel;
    if (kind != pool_max) {
      sum += dy[at] / divisor(&w, kind, position);
    } else if (is_maximum(x[ITEM], y[at]) && comes_first(&w, x + channel, position, tap, y[at])) {
      sum += dy[at];
    }
  }
  dx[ITEM] = sum;
}
