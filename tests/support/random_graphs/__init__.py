"""Seeded random ONNX graphs, with a reference for their values and gradients.

A graph is built for three sets of input shapes, its worlds, at once. So a size is a tuple with an entry per world.
"""

from support.random_graphs.generator import Generator
from support.random_graphs.motifs import MOTIFS


def random_graph(seed):
    """A seed whose graph comes out without outputs takes another."""
    case = Generator(seed, MOTIFS).generate()
    return case if case.outputs else random_graph(seed + 2**32)
