"""Grows a Case node by node, and runs each on the reference at once, so that the graph is valid in every world."""

# ruff: noqa: B905

import math
import random

import numpy as np
from onnx import helper

from support.random_graphs.case import WORLDS, Case
from support.random_graphs.interpreter import Node, names_read, run_nodes

ONE = (1,) * WORLDS
END = 2**63 - 1


class Unfit(Exception):
    """The op cannot take these operands in every world."""


class Value:
    def __init__(self, name, arrays):
        self.name, self.arrays, self.rank = name, arrays, arrays[0].ndim
        self.dims = list(zip(*(x.shape for x in arrays)))
        self.is_real = arrays[0].dtype == float


def fixed(*sizes):
    return [(size,) * WORLDS for size in sizes]


def is_fixed(*dims):
    return all(len(set(dim)) == 1 for dim in dims)


def size_of(dim):
    if not is_fixed(dim) or dim[0] == 0:
        raise Unfit
    return dim[0]


class Generator:
    def __init__(self, seed, motifs):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.one_of, self.between = self.random.choice, self.random.randint
        large = self.chance(0.1)
        real = self.one_of([np.float32] * 14 + [np.float64, np.float16])
        form = self.one_of(["plain"] * 5 + ["inferred shapes", "inferred shapes", "initializers as inputs", "no ranks"])
        training = {"recompute": self.one_of(["none", "auto"]), "accumulate": self.one_of([1, 1, 2])}
        training |= {"clip_grad_norm": 1e30} if self.chance(0.3) else {}
        self.case = Case(self.one_of([13, 17, 18, 21, 23]), real, 2 if large else 1, training, form)
        self.opset = self.case.opset
        self.sizes = [1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 16, 17] + (
            [24, 31, 32, 33, 48, 64, 65, 100, 129] if large else []
        )
        self.most_elements = 150_000 if large else 8_000
        self.free_sizes = [tuple(self.random.choices(self.sizes, k=WORLDS)) for _ in range(self.one_of([0, 1, 2, 3]))]
        if large and self.chance(0.4):  # longer than the blocks in which kernels work
            self.sizes += [528, 769]
        if self.chance(0.15):
            self.free_sizes.append((self.one_of(self.sizes), 0, 1) if self.chance(0.85) else (0, 0, 0))
        self.slip = self.one_of([0, 0, 0.03, 0.1])  # how often a pattern is spelt a little wrong
        self.values = [{} for _ in range(WORLDS)]
        self.nodes, self.pool, self.depth, self.count = self.case.nodes, [], 0, 0
        self.motifs, self.favourites = motifs, self.random.sample(motifs, 3)

    def generate(self):
        self.grow(self.between(3, 34))
        read = {name for node in self.nodes for name in names_read(node)}
        made = [x.name for x in self.pool if any(x.name in node.outputs for node in self.nodes)]
        inner = self.one_of([0, 0, 0.1, 0.3])
        if self.chance(0.5):  # the others are frozen
            self.case.variables = [name for name in self.case.variables if self.chance(0.5)]
        if any(node.op == "QuantizeLinear" for node in self.nodes):  # its gradient is not its slope
            self.case.variables.clear()
        self.case.outputs = [name for name in made if name not in read or self.chance(inner)] or made[-1:]
        return self.case.pruned()

    def grow(self, count):
        for _ in range(200):
            if len(self.nodes) >= count:
                break
            try:
                self.one_of(self.favourites if self.chance(0.4) else self.motifs)(self)
            except Unfit:
                pass

    # Values

    def chance(self, p):
        return self.random.random() < p

    def value(self, prefix, arrays):
        self.count += 1
        x = Value(f"{prefix}{self.count}", [np.asarray(array) for array in arrays])
        for values, array in zip(self.values, x.arrays):
            values[x.name] = array
        return x

    def rounded(self, x):
        return np.array(x, np.float16 if self.case.real == np.float16 else np.float32).astype(float)

    def constant(self, x):
        x = np.asarray(x)
        made = self.value("k", [self.rounded(x) if x.dtype == float else x] * WORLDS)
        self.case.constants[made.name] = made.arrays[0]
        return made

    def ints(self, items):
        return self.constant(np.array(items, np.int64))

    def input(self, arrays):
        x = self.value("x", arrays)
        symbols = ["n" + "_".join(map(str, dim)) if self.chance(0.8) else None for dim in x.dims]
        self.case.inputs[x.name] = x.arrays
        self.case.declared[x.name] = [d[0] if is_fixed(d) and self.chance(0.93) else s for d, s in zip(x.dims, symbols)]
        return x

    def filled(self, dims, fill, constant=0.5):
        """A constant or an input of fill(shape, world)."""
        shapes = [tuple(dim[world] for dim in dims) for world in range(WORLDS)]
        if max(map(math.prod, shapes)) > self.most_elements:
            raise Unfit
        if is_fixed(*dims) and self.chance(constant):
            return self.constant(fill(shapes[0], None))
        return self.input([fill(shape, world) for world, shape in enumerate(shapes)])

    def weight(self, dims, scale=1.0, constant=0.85):
        x = self.filled(dims, lambda shape, _: self.rounded(self.numbers.normal(0, scale, shape)), constant)
        self.case.variables.append(x.name)
        return x

    def positive(self, dims):
        return self.filled(dims, lambda shape, _: self.rounded(self.numbers.uniform(0.5, 2, shape)), 0.9)

    def flags(self, dims):
        return self.filled(dims, lambda shape, _: np.asarray(self.numbers.random(shape) < 0.6))

    def indices(self, dims, limit, dtype=np.int64):
        signed = self.chance(0.3)

        def fill(shape, world):
            top = min(limit) if world is None else limit[world]
            if top == 0 and math.prod(shape):
                raise Unfit
            return np.array(self.numbers.integers(-top if signed else 0, max(top, 1), shape), dtype)

        return self.filled(dims, fill, 0.3)

    def dim(self, free=0.4):
        return (
            self.one_of(self.free_sizes) if self.free_sizes and self.chance(free) else fixed(self.one_of(self.sizes))[0]
        )

    def fresh(self, dims):
        self.pool.append(self.weight(dims, constant=0))
        return self.pool[-1]

    def pick(self, *ranks):
        """Mostly the latest value, of one of these ranks."""
        found = [x for x in self.pool if x.is_real and (not ranks or x.rank in ranks)]
        if found and self.chance(0.95):
            return found[-1] if self.chance(0.7) else self.one_of(found)
        return self.fresh(
            [self.dim(0.7 if i == 0 else 0.25) for i in range(self.one_of(ranks or [1, 2, 2, 3, 3, 4, 4]))]
        )

    def tensor(self):
        return self.pick(1, 2, 2, 3, 3, 4, 4, 5)

    def like(self, dims, scale=1.0):
        """An old or a new value of these sizes."""
        found = [x for x in self.pool if x.is_real and x.dims == list(dims)]
        return self.one_of(found) if found and self.chance(0.6) else self.weight(dims, scale, 0.7)

    def broadcasting(self, dims, may_grow=True):
        """Sizes that broadcast with these, in some worlds by being 1 and in others by being equal."""
        if self.chance(0.35):
            return list(dims)
        result = []
        for dim in dims[self.between(0, len(dims)) if self.chance(0.6) else 0 :]:
            if may_grow and dim == ONE and self.chance(0.3):
                dim = self.dim()
            elif self.chance(0.3):
                dim = ONE
            elif self.chance(0.12):
                dim = tuple(self.one_of([1, size]) for size in dim)
            result.append(dim)
        return (
            [self.one_of([ONE, self.dim()]), *result]
            if may_grow and len(result) == len(dims) < 4 and self.chance(0.15)
            else result
        )

    def number(self, x):
        if self.chance(self.slip):
            x *= self.one_of([1.02, -1, 2])
        return self.constant(np.full([1] * (self.between(1, 4) if self.chance(2 * self.slip) else 0), float(x)))

    def axis(self, x):
        return self.between(-x.rank, x.rank - 1)

    def axes(self, rank):
        return [a - rank * self.chance(0.4) for a in self.random.sample(range(rank), self.between(1, min(rank, 3)))]

    # Nodes

    def op(self, op, *inputs, outputs=1, infinite=False, **attributes):
        attributes = {key: float(np.float32(x)) if isinstance(x, float) else x for key, x in attributes.items()}
        names = [f"v{self.count + 1 + i}" for i in range(outputs)]
        inputs = [x.name if x else "" for x in inputs]
        while not inputs[-1]:
            inputs.pop()
        node = Node(op, inputs, names, attributes)
        try:
            for values in self.values:
                run_nodes([node], values)
                for y in (values[name] for name in names):
                    bounded = infinite or y.dtype != float or np.abs(y).max(initial=0) < 300
                    if not bounded or y.size > self.most_elements or y.ndim > 6:
                        raise Unfit
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise Unfit from error
        if any(len({values[name].ndim for values in self.values}) > 1 for name in names):
            raise Unfit
        results = [self.value("v", [values[name] for values in self.values]) for name in names]
        self.nodes.append(node)
        self.pool += [y for y in results if y.is_real and not infinite]
        return results[0] if outputs == 1 else results

    def arithmetic(self, op, a, b):
        """Of Values or numbers, in either order where that is the same."""
        a, b = (x if isinstance(x, Value) else self.number(x) for x in (a, b))
        swap = self.chance(0.4 if op in ("Add", "Mul") else self.slip * (op == "Sub"))
        return self.op("Sub" if op == "Add" and self.chance(self.slip) else op, *((b, a) if swap else (a, b)))

    def add(self, a, b):
        return self.arithmetic("Add", a, b)

    def mul(self, a, b):
        return self.arithmetic("Mul", a, b)

    def scaled(self, x, factor):
        return self.mul(x, factor) if self.chance(0.5) else self.arithmetic("Div", x, 1 / factor)

    def or_other(self, x):
        return self.like(x.dims) if self.chance(self.slip) else x

    def reduce(self, op, x, axes, keepdims):
        if axes is None:
            return self.op(op, x, keepdims=keepdims)
        if self.opset >= 18 or op == "ReduceSum":
            return self.op(op, x, self.ints(axes), keepdims=keepdims)
        return self.op(op, x, axes=axes, keepdims=keepdims)

    def sizes_of(self, x, parts):
        """A shape as exporters compute it. A part is a size, or in a list an axis of x."""
        if all(isinstance(part, int) or is_fixed(x.dims[part[0]]) for part in parts) and self.chance(0.7):
            return self.ints([part if isinstance(part, int) else x.dims[part[0]][0] for part in parts])
        shape = self.op("Shape", x)
        items = [self.ints([p]) if isinstance(p, int) else self.op("Gather", shape, self.ints(p)) for p in parts]
        return self.op("Concat", *items, axis=0)

    def reshaped(self, x, parts, source=None):
        allow = {"allowzero": 1} if self.opset >= 14 and -1 not in parts and 0 not in parts and self.chance(0.5) else {}
        return self.op("Reshape", x, self.sizes_of(source or x, parts), **allow)

    def swapped(self, x):
        return self.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    def to_real(self, x):
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(self.case.real)))
