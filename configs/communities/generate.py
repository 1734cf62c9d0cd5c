"""Writes the graph that configs/graph_gcn.yaml trains on: four communities, whose nodes have noisy features."""

from pathlib import Path

import numpy as np

NODES, COMMUNITIES, FEATURES, LABELLED = 600, 4, 16, 80
IGNORED = -100


def main() -> None:
    random = np.random.default_rng(0)
    community = np.arange(NODES) % COMMUNITIES
    chance = np.where(community[:, None] == community, 0.04, 0.003)
    linked = np.triu(random.random((NODES, NODES)) < chance, 1)
    source, target = np.nonzero(linked | linked.T | np.eye(NODES, dtype=bool))
    features = 0.3 * random.standard_normal((COMMUNITIES, FEATURES))[community] + random.standard_normal(
        (NODES, FEATURES)
    )
    graph = {
        "features": features.astype(np.float16),
        "source": source.astype(np.int16),
        "target": target.astype(np.int16),
    }

    known = np.arange(NODES) < LABELLED
    for name, shown in (("train", known), ("validation", ~known)):
        label = np.where(shown, community, IGNORED).astype(np.int8)
        np.savez_compressed(Path(__file__).with_name(f"{name}.npz"), **graph, label=label)


if __name__ == "__main__":
    main()
