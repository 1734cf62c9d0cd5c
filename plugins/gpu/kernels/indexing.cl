// Gathers and scatters. A scatter sorts its rows by destination instead of using atomics, so that its result is the
// same in every run. A key holds a destination in its upper half, and a row of the list in its lower.

#define NO_KEY LARGEST_LONG

DEVICE int destination(long key) { return (int)(key >> 32); }
DEVICE int origin(long key) { return (int)(key & 0x7fffffff); }

// The table's row for a row of the list; -1 if an index is out of range.
DEVICE int find_row(const Lookup* lookup, GLOBAL const void* indices, int i, GLOBAL Fault* fault) {
  const Offsets at = locate(&lookup->places, i);
  int row = at.of[1];
  for (int k = 0; k < lookup->tuple.rank; ++k) {
    const long index = load_integer(indices, lookup->index_type, at.of[0] + k);
    const int size = lookup->tuple.size[k];
    if (index < -size || index >= size) {
      report(fault, fault_index, i, index, size);
      return -1;
    }
    row += (int)(index < 0 ? index + size : index) * lookup->tuple.stride[0][k];
  }
  return row;
}

KERNEL check_range(int count, int subject, int type, GLOBAL const void* values, GLOBAL const long* limit,
                   GLOBAL long* checked, GLOBAL Fault* fault) {
  if (ITEM >= count) return;
  const long value = load_integer(values, type, ITEM);
  const int fits = value >= 0 && value < *limit;
  if (!fits) report(fault, fault_range, subject, value, *limit);
  checked[ITEM] = fits ? value : 0;
}

// An element of the list.
typedef struct {
  int outer;
  int row;
  int column;
} Element;

DEVICE Element element_at(const Lookup* lookup, int i) {
  const int rows = i / lookup->width;
  const Element element = {rows / lookup->places.count, rows % lookup->places.count, i % lookup->width};
  return element;
}

DEVICE int in_table(const Lookup* lookup, Element e, int row) {
  return (e.outer * lookup->rows + row) * lookup->width + e.column;
}

DEVICE int in_list(const Lookup* lookup, Element e, int row) {
  return (e.outer * lookup->places.count + row) * lookup->width + e.column;
}

KERNEL gather(int count, UNIFORM Lookup lookup, int bytes, GLOBAL const void* table, GLOBAL const void* indices,
              GLOBAL void* list, GLOBAL Fault* fault) {
  if (ITEM >= count) return;
  const Element e = element_at(&lookup, ITEM);
  const int row = find_row(&lookup, indices, e.row, fault);
  move(list, ITEM, row >= 0 ? table : 0, in_table(&lookup, e, row), bytes);
}

// There is an item for each key, and their number is a power of two.
KERNEL make_keys(UNIFORM Lookup lookup, GLOBAL const void* indices, GLOBAL long* keys, GLOBAL Fault* fault) {
  const int row = ITEM < lookup.places.count ? find_row(&lookup, indices, ITEM, fault) : -1;
  keys[ITEM] = row < 0 ? NO_KEY : (long)row << 32 | ITEM;
}

// Batcher's bitonic sort makes sorted runs, rising and falling by turns, out of runs of half their length. Each pass
// orders the pairs that lie `gap` apart, for ever smaller gaps. There is an item for each pair.

DEVICE int first_of_pair(int pair, int gap) { return 2 * pair - (pair & (gap - 1)); }

KERNEL sort_far(int run, int gap, GLOBAL long* keys) {
  const int i = first_of_pair(ITEM, gap);
  const long a = keys[i];
  const long b = keys[i + gap];
  if ((a > b) == ((i & run) == 0)) {
    keys[i] = b;
    keys[i + gap] = a;
  }
}

// All the passes that stay within a group's 2 GROUP keys, for runs from `first_run` to `last_run`.
KERNEL sort_near(int first_run, int last_run, GLOBAL long* keys) {
  SHARED long shared[2 * GROUP];
  const int start = 2 * GROUP * GROUP_ID;
  for (int i = LOCAL_ID; i < 2 * GROUP; i += GROUP) shared[i] = keys[start + i];
  for (long run = first_run; run <= last_run; run *= 2) {
    for (int gap = run < 2 * GROUP ? (int)run / 2 : GROUP; gap > 0; gap /= 2) {
      BARRIER();
      const int i = first_of_pair(LOCAL_ID, gap);
      const long a = shared[i];
      const long b = shared[i + gap];
      const int swaps = (a > b) == (((start + i) & run) == 0);
      shared[i] = swaps ? b : a;
      shared[i + gap] = swaps ? a : b;
    }
  }
  BARRIER();
  for (int i = LOCAL_ID; i < 2 * GROUP; i += GROUP) keys[start + i] = shared[i];
}

DEVICE int starts_run(GLOBAL const long* keys, int i) {
  return i == 0 || destination(keys[i - 1]) != destination(keys[i]);
}

// Many rows may share a destination, as a padding token's do. So they are first combined in blocks, and those in larger
// ones. A block starts at a multiple of its span, and `blocks` keeps the largest that starts at each place.

DEVICE int is_block(const Lookup* lookup, GLOBAL const long* keys, int first, long span) {
  return (first & (span - 1)) == 0 && first + span <= lookup->places.count && keys[first] != NO_KEY &&
         destination(keys[first]) == destination(keys[first + span - 1]);
}

DEVICE int in_blocks(const Lookup* lookup, Element e, int first) {
  return (e.outer * (lookup->places.count / BLOCK_PARTS) + first / BLOCK_PARTS) * lookup->width + e.column;
}

// A sorted row, or the block of that span which starts there.
DEVICE T part_at(const Lookup* lookup, Element e, int first, int span, GLOBAL const long* keys, GLOBAL const T* list,
                 GLOBAL const T* blocks) {
  return span == 1 ? list[in_list(lookup, e, origin(keys[first]))] : blocks[in_blocks(lookup, e, first)];
}

KERNEL combine_blocks(int count, UNIFORM Lookup lookup, int how, int span, GLOBAL const long* keys,
                      GLOBAL const T* list, GLOBAL T* blocks) {
  if (ITEM >= count) return;
  const int places = lookup.places.count / span;
  const Element e = {ITEM / lookup.width / places, ITEM / lookup.width % places * span, ITEM % lookup.width};
  if (!is_block(&lookup, keys, e.row, span)) return;
  const int part = span / BLOCK_PARTS;
  T value = part_at(&lookup, e, e.row, part, keys, list, blocks);
  for (int i = e.row + part; i < e.row + span; i += part) {
    value = combine(how, value, part_at(&lookup, e, i, part, keys, list, blocks));
  }
  blocks[in_blocks(&lookup, e, e.row)] = value;
}

// Combines into `value` all the rows that go where e's key does, taking the largest block at each place.
DEVICE T combine_run(const Lookup* lookup, Element e, int how, T value, GLOBAL const long* keys, GLOBAL const T* list,
                     GLOBAL const T* blocks) {
  const int row = destination(keys[e.row]);
  for (int i = e.row; i < lookup->places.count && destination(keys[i]) == row;) {
    int span = 1;
    while (is_block(lookup, keys, i, (long)span * BLOCK_PARTS)) span *= BLOCK_PARTS;
    value = combine(how, value, part_at(lookup, e, i, span, keys, list, blocks));
    i += span;
  }
  return value;
}

// The first of the rows with one destination combines them all; or, to replace, the last is copied.
KERNEL scatter(int count, UNIFORM Lookup lookup, int how, int bytes, GLOBAL const long* keys, GLOBAL const void* list,
               GLOBAL const T* blocks, GLOBAL void* table) {
  if (ITEM >= count) return;
  const Element e = element_at(&lookup, ITEM);
  const long key = keys[e.row];
  if (key == NO_KEY) return;
  const int to = in_table(&lookup, e, destination(key));
  if (how == combine_replace) {
    const int is_last = e.row + 1 == lookup.places.count || starts_run(keys, e.row + 1);
    if (is_last) move(table, to, list, in_list(&lookup, e, origin(key)), bytes);
  } else if (starts_run(keys, e.row)) {
    GLOBAL T* element = (GLOBAL T*)table + to;
    *element = combine_run(&lookup, e, how, *element, keys, (GLOBAL const T*)list, blocks);
  }
}

// Sums the rows with one destination where the first of them stands; the others become zeros, in row -1.
KERNEL merge_rows(int count, UNIFORM Lookup lookup, GLOBAL const long* keys, GLOBAL const T* list,
                  GLOBAL const T* blocks, GLOBAL long* rows, GLOBAL T* sums) {
  if (ITEM >= count) return;
  const Element e = element_at(&lookup, ITEM);
  const long key = keys[e.row];
  if (key == NO_KEY) return;
  const int is_first = starts_run(keys, e.row);
  sums[in_list(&lookup, e, origin(key))] = is_first ? combine_run(&lookup, e, combine_add, 0, keys, list, blocks) : 0;
  if (e.column == 0) rows[origin(key)] = is_first ? destination(key) : -1;
}
