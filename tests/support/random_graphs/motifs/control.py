"""If, Scan and Loop."""

# ruff: noqa: B905

import numpy as np

from support.random_graphs.case import WORLDS
from support.random_graphs.generator import Unfit, Value, fixed
from support.random_graphs.interpreter import Body
from support.random_graphs.motifs.movement import computed_size


def subgraph(g, inputs, finish):
    """Grows a subgraph, which may read outer values. `finish` chooses its outputs."""
    if g.depth == 2:
        raise Unfit
    outer = g.nodes, g.pool
    g.nodes, g.pool, g.depth = [], g.pool + [x for x in inputs if x.is_real], g.depth + 1
    try:
        g.grow(g.between(1, 5))
        outputs = [g.op("Identity", y) for y in finish()]
        return Body([(x.name, x.arrays[0]) for x in inputs], g.nodes, [(y.name, y.arrays[0]) for y in outputs])
    finally:
        (g.nodes, g.pool), g.depth = outer, g.depth - 1


def shaped_like(g, x):
    """A value of x's sizes that depends on the latest one."""
    y = g.pool[-1]
    return y if y.dims == x.dims else g.op("Add", x, g.op("Tanh", g.reduce("ReduceSum", y, None, 0)))


def branch(g):
    x = g.pick()
    test = g.flags([]) if g.chance(0.7) else g.op("Greater", g.reduce("ReduceSum", x, None, 0), g.constant(0.1))
    if x.rank and g.chance(0.25):
        test = g.op(
            "Greater",
            g.op("Squeeze", computed_size(g, x, g.axis(x)), g.ints([0])),
            g.ints(g.between(0, 4)),
        )
    free, count = g.chance(0.4), g.between(1, 2)

    def finish():
        return [g.pick(x.rank) if free else shaped_like(g, x), g.like(x.dims)][:count]

    def make(taken):
        """The branch need only be valid in the worlds that take it, as where the test guards a shape."""
        worlds = [world for world in range(WORLDS) if test.arrays[world] == taken]
        if not worlds or not free or g.depth:
            return subgraph(g, [], finish)
        worlds = [world if world in worlds else worlds[0] for world in range(WORLDS)]
        values, pool = g.values, g.pool
        g.values = [dict(values[world]) for world in worlds]
        g.pool = [Value(y.name, [y.arrays[world] for world in worlds]) for y in pool]
        try:
            return subgraph(g, [], finish)
        finally:
            g.values, g.pool = [inner | outer for inner, outer in zip(g.values, values)], pool

    g.op("If", test, then_branch=make(True), else_branch=make(False), outputs=count)


def scan(g):
    x, start = g.tensor(), g.pick()
    axis = g.between(0, x.rank - 1)
    if min(x.dims[axis]) == 0 or max(x.dims[axis]) > 9:
        raise Unfit
    row, state = g.value("s", [array.take(0, axis) for array in x.arrays]), g.value("s", start.arrays)

    def finish():
        item = g.pick()
        return [shaped_like(g, state), item]

    ways = {f"scan_{side}_directions": [g.between(0, 1)] for side in ("input", "output")}
    layout = ways | {"scan_input_axes": [axis], "scan_output_axes": [g.one_of([0, -1])]}
    g.op("Scan", start, x, body=subgraph(g, [state, row], finish), num_scan_inputs=1, outputs=2, **layout)


def loop(g):
    starts = [g.pick() for _ in range(g.between(1, 2))]
    stacks = g.chance(0.4)
    trips = g.filled([], lambda shape, _: np.array(g.between(int(stacks), 3)))
    trip, going = g.value("i", [0] * WORLDS), g.value("c", [True] * WORLDS)
    carried = [g.value("s", x.arrays) for x in starts]

    def finish():
        results = [shaped_like(g, carried[0])] + [g.one_of([x, g.like(x.dims)]) for x in carried[1:]]
        stacked = [g.pick()] * stacks
        if g.chance(0.3):
            results[0] = g.add(results[0], g.to_real(trip))
        elif g.chance(0.4):
            results[0] = g.mul(results[0], g.op("Gather", g.like(fixed(3) + results[0].dims), trip))
        if len(carried) == 2 and carried[0].dims == carried[1].dims and g.chance(0.5):
            results = [carried[1], results[0]]
        elif results[0].rank and g.chance(0.2):
            results[0] = g.op("Concat", carried[0], results[0], axis=0)
        return [g.op("Less", trip, g.ints(1)) if g.chance(0.2) else going, *results, *stacked]

    body = subgraph(g, [trip, going, *carried], finish)
    ranks = [x.ndim for _, x in body.outputs[1 : 1 + len(starts)]]
    if ranks != [x.rank for x in starts]:
        raise Unfit
    g.op("Loop", trips, g.constant(True), *starts, body=body, outputs=len(starts) + stacks)


MOTIFS = {branch: 2, scan: 1, loop: 1}
