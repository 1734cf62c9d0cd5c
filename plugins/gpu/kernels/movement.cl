// Copies of elements of any type.

// Operand 0 of the layout is the destination, and operand 1 the source, without which it writes zeros.
KERNEL copy_box(UNIFORM Layout layout, int bytes, GLOBAL const void* from, GLOBAL void* to) {
  if (ITEM >= layout.count) return;
  const Offsets at = locate(&layout, ITEM);
  move(to, at.of[0], from, at.of[1], bytes);
}

// For 4-byte elements whose source runs along another axis than their destination. A group passes a tile through
// shared memory, so that both sides are coalesced. `rest` has the other axes.
KERNEL copy_transposed(UNIFORM Layout rest, int rows, int columns, int from_stride, int to_stride,
                       GLOBAL const uint* from, GLOBAL uint* to) {
  SHARED uint tile[TILE][TILE + 1];  // the spare column spreads a column over the memory banks
  const int across = (columns + TILE - 1) / TILE;
  const int down = (rows + TILE - 1) / TILE;
  const Offsets at = locate(&rest, GROUP_ID / (across * down));
  const int row = GROUP_ID / across % down * TILE;
  const int column = GROUP_ID % across * TILE;
  const int slow = LOCAL_ID / TILE;
  const int fast = LOCAL_ID % TILE;
  if (row + slow < rows && column + fast < columns) {
    tile[slow][fast] = from[at.of[1] + (row + slow) * from_stride + column + fast];
  }
  BARRIER();
  if (row + fast < rows && column + slow < columns) {
    to[at.of[0] + (column + slow) * to_stride + row + fast] = tile[fast][slow];
  }
}

DEVICE int modulo(int i, int period) { return (i % period + period) % period; }

// The element that stands for position i of an axis; -1 for the constant.
DEVICE int pad_source(int mode, int i, int size) {
  if (i >= 0 && i < size) return i;
  if (mode == pad_constant) return -1;
  if (mode == pad_wrap) return modulo(i, size);
  if (mode == pad_edge || size == 1) return i < 0 ? 0 : size - 1;
  const int phase = modulo(i, 2 * (size - 1));
  return phase < size ? phase : 2 * (size - 1) - phase;
}

KERNEL pad(int count, UNIFORM Padding padding, int bytes, GLOBAL const void* x, GLOBAL const void* filler,
           GLOBAL void* y) {
  if (ITEM >= count) return;
  int rest = ITEM;
  int source = 0;
  int inside = 1;
  for (int axis = 0; axis < padding.rank; ++axis) {
    const int i = pad_source(padding.mode, rest % padding.size[axis] - padding.before[axis], padding.kept[axis]);
    inside = inside && i >= 0;
    source += i * padding.stride[axis];
    rest /= padding.size[axis];
  }
  move(y, ITEM, inside ? x : filler, inside ? source : 0, bytes);
}
