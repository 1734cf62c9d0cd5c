"""Runs a list of nodes on the reference ops."""

# ruff: noqa: B905

import collections

import numpy as np

from support.random_graphs.reference import ABSOLUTE, OPS, RELATIVE

Node = collections.namedtuple("Node", "op inputs outputs attributes")
Body = collections.namedtuple("Body", "inputs nodes outputs")  # inputs and outputs are (name, example array)


def names_read(node):
    yield from filter(None, node.inputs)
    for body in node.attributes.values():
        if isinstance(body, Body):
            yield from (name for inner in body.nodes for name in names_read(inner))


def run_body(body, arguments, outer, noise):
    values = outer | {name: np.asarray(x) for (name, _), x in zip(body.inputs, arguments)}
    run_nodes(body.nodes, values, noise)
    return [values[name] for name, _ in body.outputs]


def run_loop(body, trips, carried, values, noise):
    stacks, going = [[] for _ in body.outputs[1 + len(carried) :]], True
    for trip in range(trips):
        if going:
            going, *results = run_body(body, [trip, going, *carried], values, noise)
            carried = results[: len(carried)]
            for stack, item in zip(stacks, results[len(carried) :]):
                stack.append(item)
    return [*carried, *map(np.stack, stacks)]


def run_scan(state, x, values, noise, body, num_scan_inputs, **layout):
    rows, stack = np.moveaxis(x, layout["scan_input_axes"][0], 0), []
    for row in rows[:: 1 - 2 * layout["scan_input_directions"][0]]:
        state, item = run_body(body, [state, row], values, noise)
        stack.append(item)
    return [state, np.stack(stack[:: 1 - 2 * layout["scan_output_directions"][0]], layout["scan_output_axes"][0])]


def run_nodes(nodes, values, noise=None):
    """`noise(shape)` gives the relative errors to add after each op that rounds."""
    for op, inputs, outputs, attributes in nodes:
        xs = [values[name] if name else None for name in inputs]
        if op == "If":
            ys = run_body(attributes["then_branch" if xs[0] else "else_branch"], [], values, noise)
        elif op == "Loop":
            ys = run_loop(attributes["body"], xs[0], xs[2:], values, noise)
        elif op == "Scan":
            ys = run_scan(*xs, values, noise, **attributes)
        else:
            ys = OPS[op](*xs, **attributes)
        for name, y in zip(outputs, ys if isinstance(ys, list) else [ys]):
            y = np.asarray(y)
            if noise and y.dtype == float and op in RELATIVE:
                y = np.asarray(y * (1 + noise(y.shape)))
            elif noise and y.dtype == float and op in ABSOLUTE:
                y = np.asarray(y + noise(y.shape) * max(np.abs(y).max(initial=0), 0.1))
            values[name] = y
    return values
