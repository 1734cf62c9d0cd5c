"""A motif adds a few nodes to a Generator `g`, or raises Unfit. Each file's MOTIFS says how often its own are drawn."""

from support.random_graphs.motifs import control, elementwise, images, indexing, layers, movement

FAMILIES = (control, elementwise, images, indexing, layers, movement)
MOTIFS = [motif for family in FAMILIES for motif, share in family.MOTIFS.items() for _ in range(share)]
