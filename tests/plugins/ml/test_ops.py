"""The ops of ai.onnx.ml, in the forms that scikit-learn's exports do not have."""

import numpy as np
import pytest

from support import Op, random
from support.peers import onnxruntime_outputs

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
SPLITS = np.array([-np.inf, -1, 0, 0.1, 1, 2, np.inf])


def ml(op, *inputs, opset=1, **attributes):
    return Op(f"ai.onnx.ml.{op}", *inputs, opset=opset, **attributes)


def check_as_onnxruntime(op, *inputs, wrt=(), **attributes):
    case = ml(op, *inputs, **attributes)
    case.check(*onnxruntime_outputs(case), wrt=wrt)


def draw(count):
    return int(random(dtype=np.int64, low=0, high=count))


def random_trees(count, modes, targets):
    """The attributes of a regressor, and a function from a row to its leaves' votes."""
    nodes, votes = [], []

    def grow(tree, depth):
        node = {"treeids": tree, "nodeids": len(nodes), "modes": "LEAF", "featureids": draw(3)}
        node |= {"values": SPLITS[draw(7)], "missing_value_tracks_true": draw(2), "truenodeids": 0, "falsenodeids": 0}
        nodes.append(node)
        if depth < 5 and draw(5) > 0:
            node["modes"] = modes[draw(len(modes))]
            node |= {"truenodeids": grow(tree, depth + 1), "falsenodeids": grow(tree, depth + 1)}
        else:
            for target in {draw(targets) for _ in range(draw(3))}:
                votes.append({"treeids": tree, "nodeids": node["nodeids"], "ids": target, "weights": draw(9) - 4.0})
        return node["nodeids"]

    def leaf_of(node, row):
        while node["modes"] != "LEAF":
            x, split = float(row[node["featureids"]]), node["values"]
            holds = [x <= split, x < split, x >= split, x > split, x == split, x != split][MODES.index(node["modes"])]
            node = nodes[
                node["truenodeids" if holds or (x != x and node["missing_value_tracks_true"]) else "falsenodeids"]
            ]
        return node["nodeids"]

    def votes_for(row, target):
        leaves = [leaf_of(nodes[root], row) for root in roots]
        return [vote["weights"] for vote in votes if vote["nodeids"] in leaves and vote["ids"] == target]

    roots = [grow(tree, 0) for tree in range(count)]
    attributes = {f"nodes_{key}": [node[key] for node in nodes] for key in nodes[0]}
    attributes |= {f"target_{key}": [vote[key] for vote in votes] for key in votes[0]}
    attributes["nodes_values_as_tensor"] = np.array(attributes.pop("nodes_values"))
    return attributes | {"n_targets": targets}, votes_for


@pytest.mark.parametrize("modes", [MODES[:4], MODES], ids=["ordered", "sets"])
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_comparison_at_its_threshold_and_at_nan(modes, aggregate, dtype):
    attributes, votes_for = random_trees(11, modes, 3)
    edges = SPLITS.astype(dtype)
    points = np.concatenate([edges, np.nextafter(edges, dtype(9)), np.nextafter(edges, dtype(-9)), [np.nan, -0.0] * 2])
    x = points.astype(dtype)[random(301, 3, dtype=np.int64, low=0, high=len(points))]
    combine = {"SUM": sum, "AVERAGE": lambda votes: sum(votes) / 11, "MIN": min, "MAX": max}[aggregate]
    expected = np.array([[combine(votes_for(row, target) or [0]) for target in range(3)] for row in x]) + [1, 2, 3]
    case = ml("TreeEnsembleRegressor", x, aggregate_function=aggregate, base_values=[1.0, 2.0, 3.0], **attributes)
    case.check_values(expected)


def stump(**changes):
    attributes = {"nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"]}
    attributes |= {"nodes_featureids": [1, 0, 0], "nodes_values": [0.0] * 3, "n_targets": 1}
    attributes |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0], "target_treeids": [0, 0]}
    attributes |= {"target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [1.0, 2.0]}
    return ml("TreeEnsembleRegressor", np.int64([[0, 0], [0, 1]]), **attributes | changes)


def test_broken_trees():
    stump().check_values([[1], [2]])
    stump(nodes_truenodeids=[0, 0, 0]).refuses("cycle")
    stump(nodes_truenodeids=[7, 0, 0]).refuses("tree 0 has no node 7")
    stump(nodes_nodeids=[0, 1, 1]).refuses("node 1 twice")
    stump(nodes_featureids=[2, 0, 0]).refuses("2 features", "read 3")
    stump(nodes_featureids=[-1, 0, 0]).refuses("no feature -1")
    stump(nodes_values=[0.0]).refuses("nodes_values has 1 entries")
    stump(nodes_modes=["BRANCH", "LEAF", "LEAF"]).refuses("'BRANCH'")
    stump(target_ids=[0, 1]).refuses("target 1")
    stump(base_values=[1.0, 2.0]).refuses("2 base values")


def test_a_node_with_two_parents_is_stored_once():
    depth = 200
    onward = [*range(1, depth), 0]
    ends = [0] * (depth - 1) + [1]
    attributes = {"nodes_truenodeids": onward, "nodes_falsenodeids": onward[:-1] + [1], "tree_roots": [0]}
    attributes |= {"nodes_trueleafs": ends, "nodes_falseleafs": ends, "nodes_featureids": [0] * depth}
    attributes |= {"nodes_modes": np.zeros(depth, np.uint8), "nodes_splits": np.zeros(depth, np.float32)}
    attributes |= {"leaf_targetids": [0, 1], "leaf_weights": np.float32([1, 1]), "n_targets": 2}
    share = 1 / (1 + np.exp(-1))
    case = ml("TreeEnsemble", np.float32([[-1], [1]]), opset=5, post_transform=1, **attributes)
    case.check_values([[share, 1 - share], [1 - share, share]])


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_linear_classifier(transform):
    weights = [0.1, 0.2, 0.0, 0.0, 0.3, 0.05]
    attributes = {"coefficients": weights, "intercepts": [0.1, 0.0, 0.2], "classlabels_strings": ["a", "b", "c"]}
    if transform == "PROBIT":
        attributes["intercepts"][1] = 0.9
    case = ml("LinearClassifier", random(9, 2, low=0, high=0.5), outputs=2, post_transform=transform, **attributes)
    case.check_values(*onnxruntime_outputs(case), tolerance=1e-4)


def test_gradients_pass_the_smooth_ops():
    x = random(4, 3)
    for case in (
        ml("Scaler", x, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.0]),
        ml("LinearRegressor", x, coefficients=[0.5, 2.0, 1.0], intercepts=[1.0]),
    ):
        (dx,) = case.gradients(np.ones_like(case.run()[0]))
        np.testing.assert_allclose(dx, np.tile([0.5, 2, 1], (4, 1)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_preprocessing(dtype):
    x = random(4, 3, dtype=dtype, low=-3, high=4)
    x[0] = 0
    check_as_onnxruntime("Scaler", x, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.0])
    for norm in ("MAX", "L1", "L2"):
        check_as_onnxruntime("Normalizer", x, norm=norm)
    check_as_onnxruntime("ArrayFeatureExtractor", x, [[2], [0]])
    check_as_onnxruntime("ArrayFeatureExtractor", x[1], [2, 0])
    check_as_onnxruntime("FeatureVectorizer", x, x, inputdimensions=[2, 5])
    check_as_onnxruntime("OneHotEncoder", x, cats_int64s=[1, -2, 0])
    ml("Binarizer", x, threshold=-0.5).check_values((x > -0.5).astype(dtype))
    imputer = ml("Imputer", x, imputed_value_floats=[7.0, 8.0, 9.0], imputed_value_int64s=[7, 8, 9])
    imputer.check_values(np.where(x == 0, dtype([7, 8, 9]), x))


def test_distances():
    a, b = random(3, 5) + 100, random(4, 5) + 100
    squared = ((a[:, None].astype(float) - b) ** 2).sum(-1)
    Op("com.microsoft.CDist", a, b).check_values(squared)
    Op("com.microsoft.CDist", a - 100, b - 100, metric="euclidean").check(np.sqrt(squared))


def test_labels():
    words, codes = ["a", "?", "é"], [5, 0, 7]
    for x in (words, codes):
        check_as_onnxruntime("CategoryMapper", x, cats_strings=["é", "a"], cats_int64s=[7, 5], default_string="-")
        check_as_onnxruntime("LabelEncoder", x, classes_strings=["é", "a"], default_int64=9)
    x = np.float32([np.nan, -0.0, 1.5, 2])
    ml("LabelEncoder", x, opset=4, keys_floats=[0.0, np.nan, 1.5, 1.5], values_int64s=[1, 2, 3, 4]).check([2, 1, 4, -1])
    ml("LabelEncoder", x, opset=2, keys_floats=[0.0], values_strings=["a", "b"]).refuses("1 keys", "2 values")
    ml("LabelEncoder", x, opset=2, keys_int64s=[0], values_floats=[1.0]).refuses("keys are int64", "float32")
    ml("OneHotEncoder", words, cats_strings=["a", "é"], zeros=0).refuses("category '?'")


def test_zip_map():
    x = np.float32([[0.25, 0.75], [1, 0]])
    assert ml("ZipMap", x, classlabels_strings=["é", "a"]).run() == [[{"é": 0.25, "a": 0.75}, {"é": 1, "a": 0}]]
    assert ml("ZipMap", x[0], classlabels_int64s=[7, 3]).run() == [[{7: 0.25, 3: 0.75}]]
    assert ml("ZipMap", x[:0], classlabels_int64s=[7, 3]).run() == [[]]
    ml("ZipMap", x, classlabels_int64s=[7]).refuses("[2, 2]", "[?, 1]")


def test_what_is_missing_is_named_with_its_domain():
    ml("CastMap", [1.0]).refuses("CastMap", "ai.onnx.ml")
    ml("Scaler", [1.0], shift=[1.0]).refuses("Scaler (ai.onnx.ml, opset 1) has no attribute 'shift'")
    ml("Scaler", [1.0], opset=6).refuses("opset 6 of ai.onnx.ml", "export the model again at opset 5")
    Op("Relu", [1.0], opset=99).refuses("opset 99 of ai.onnx", "upgrade Tenon", "onnx.version_converter")
    case = Op("Relu", [1.0])
    case.model.ir_version = 99
    case.refuses("IR version 99", "upgrade Tenon")
