// Matrix products that are too small for a BLAS, or whose batches it cannot describe.

// A group makes a square of c [batch, m, n] from squares of a and b in shared memory. Operands 0 and 1 of `batch` are
// their matrices. An operand is read along its rows as they are stored, and transposed on the way if need be.
KERNEL product(UNIFORM Layout batch, int m, int n, int k, int a_transposed, int a_stride, int b_transposed,
               int b_stride, GLOBAL const T* a, GLOBAL const T* b, GLOBAL T* c) {
  SHARED T left[TILE][TILE + 1];
  SHARED T right[TILE][TILE + 1];
  const int across = (n + TILE - 1) / TILE;
  const int down = (m + TILE - 1) / TILE;
  const int matrix = GROUP_ID / (across * down);
  const Offsets at = locate(&batch, matrix);
  const int row = GROUP_ID / across % down * TILE;
  const int column = GROUP_ID % across * TILE;
  const int slow = LOCAL_ID / TILE;
  const int fast = LOCAL_ID % TILE;

  T sum = 0;
  for (int depth = 0; depth < k; depth += TILE) {
    if (a_transposed) {
      left[fast][slow] = row + fast < m && depth + slow < k ? a[at.of[0] + (depth + slow) * a_stride + row + fast] : 0;
    } else {
      left[slow][fast] = row + slow < m && depth + fast < k ? a[at.of[0] + (row + slow) * a_stride + depth + fast] : 0;
    }
    if (b_transposed) {
      right[fast][slow] =
          column + slow < n && depth + fast < k ? b[at.of[1] + (column + slow) * b_stride + depth + fast] : 0;
    } else {
      right[slow][fast] =
          column + fast < n && depth + slow < k ? b[at.of[1] + (depth + slow) * b_stride + column + fast] : 0;
    }
    BARRIER();
    for (int i = 0; i < TILE; ++i) sum += left[slow][i] * right[i][fast];
    BARRIER();
  }
  if (row + slow < m && column + fast < n) c[(matrix * m + row + slow) * n + column + fast] = sum;
}
