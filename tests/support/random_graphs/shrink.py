"""Finds a smaller graph with the same kind of fault."""

import dataclasses

import numpy as np
import onnx

from support.random_graphs.case import WORLDS
from support.random_graphs.checks import find_fault, largest
from support.random_graphs.generator import Value, is_fixed
from support.random_graphs.interpreter import run_nodes


def simpler_cases(case):
    replace = dataclasses.replace
    values = [run_nodes(case.nodes, case.start(world)) for world in range(WORLDS)]
    made = [name for node in case.nodes for name in node.outputs]
    for outputs in [[name] for name in made] + [[y for y in case.outputs if y != name] for name in case.outputs]:
        if (
            outputs
            and outputs != case.outputs
            and all(values[0][y].dtype == float and largest(values[0][y]) < 300 for y in outputs)
        ):
            yield replace(case, outputs=outputs).pruned()
    for node in reversed(case.nodes):  # its results become inputs, or constants
        if set(node.outputs) & set(case.outputs) or node.attributes.get("to") == onnx.TensorProto.DOUBLE:
            continue
        cut = {y: [case.narrow(world[y]).astype(world[y].dtype) for world in values] for y in node.outputs}
        rest = replace(case, nodes=[other for other in case.nodes if other is not node])
        reals = [y for y in cut if cut[y][0].dtype == float and all(largest(x) < 300 for x in cut[y])]
        if all(np.array_equal(x, arrays[0]) for arrays in cut.values() for x in arrays):
            yield replace(rest, constants=case.constants | {y: arrays[0] for y, arrays in cut.items()}).pruned()
        dims = {y: Value(y, arrays).dims for y, arrays in cut.items()}
        declared = {y: [d[0] if is_fixed(d) else "n" + "_".join(map(str, d)) for d in dims[y]] for y in cut}
        yield replace(
            rest, inputs=case.inputs | cut, declared=case.declared | declared, variables=case.variables + reals
        ).pruned()
    for world in case.worlds if len(case.worlds) > 1 else ():
        yield replace(case, worlds=tuple(other for other in case.worlds if other != world))
    for name in case.variables if len(case.variables) > 1 else ():
        yield replace(case, variables=[other for other in case.variables if other != name])


def shrink(case, fault):
    def size(case):
        return len(case.nodes), len(case.outputs), len(case.worlds), len(case.variables)

    while True:
        for simpler in simpler_cases(case):
            if size(simpler) < size(case):
                found = find_fault(simpler)
                if found and found.split(": ")[:2] == fault.split(": ")[:2]:
                    case, fault = simpler, found
                    break
        else:
            return case, fault
