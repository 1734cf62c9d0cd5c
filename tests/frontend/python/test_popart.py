"""Programs in PopART's words, against NumPy."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from support import BUILD, assert_close, random
from tenon import popart

DEVICE = popart.DeviceManager().createCpuDevice()


def run(session, **inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def infer(builder, output, **inputs):
    builder.addOutputTensor(output)
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [output]), DEVICE)
    session.prepareDevice()
    return run(session, **inputs)[output]


def declare(builder, name, array):
    return builder.addInputTensor(
        popart.TensorInfo(array.dtype.name.upper().replace("FLOAT32", "FLOAT"), array.shape), name
    )


def options_with(**fields):
    options = popart.SessionOptions()
    for name, value in fields.items():
        setattr(options, name, value)
    return options


class Regression:
    """The loss is the sum of (x w)^2 over a micro-batch x of [2, 3]."""

    def __init__(self, optimizer, batches=1, anchors=lambda ids: {}, **options):
        builder, self.start = popart.Builder(), random(3, 1)
        x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 3]), "x")
        self.w = builder.addInitializedInputTensor(self.start, "w")
        self.y = builder.aiOnnx.matmul([x, self.w])
        self.loss = builder.aiGraphcore.identityloss([builder.aiOnnx.mul([self.y, self.y])], popart.ReductionType.Sum)
        self.session = popart.TrainingSession(
            fnModel=builder.getModelProto(),
            dataFlow=popart.DataFlow(batches, anchors(self)),
            loss=self.loss,
            optimizer=optimizer,
            deviceInfo=DEVICE,
            userOptions=options_with(**options),
        )
        self.session.prepareDevice()
        self.session.weightsFromHost()

    def weight(self):
        found = np.empty_like(self.start)
        self.session.weightsToHost()
        self.session.readWeights(popart.PyWeightsIO({self.w: found}))
        return found


def slope(x, w):
    rows = x.reshape(-1, 3).astype(float)
    return 2 * rows.T @ (rows @ w)


def test_arguments_come_in_poparts_order():
    builder, x, w = popart.Builder(), random(1, 2, 5, 5), random(3, 2, 1, 1)
    operands = [declare(builder, "x", x), builder.addInitializedInputTensor(w)]
    with builder.nameScope("block"), builder.virtualGraph(1):
        y = builder.aiOnnx.conv(operands, [1, 1], 1, [1, 1], [0, 0, 0, 0], [2, 2])
    assert y.startswith("block/") and builder.getTensorShape(y) == [1, 3, 3, 3] and builder.getVirtualGraph(y) == 1
    expected = 0.5 * np.einsum("nchw,fc->nfhw", x[:, :, ::2, ::2], w[:, :, 0, 0])
    assert_close(infer(builder, builder.aiGraphcore.scale([y], 0.5), x=x), expected)


@pytest.mark.parametrize(
    "opset, op, formula",
    [
        ("aiOnnx", "reducesum", np.positive),
        ("aiOnnx", "reducel2", np.abs),
        ("aiGraphcore", "reducemedian", np.positive),
    ],
)
def test_an_empty_list_of_axes_reduces_nothing(opset, op, formula):
    builder, x = popart.Builder(), random(2, 3)
    y = getattr(getattr(builder, opset), op)([declare(builder, "x", x)], axes=[], keepdims=0)
    assert_close(infer(builder, y if isinstance(y, str) else y[0], x=x), formula(x))


@pytest.mark.parametrize("spatial", [0, 1])
def test_the_running_variance_is_unbiased_and_keeps_its_type(spatial):
    builder, x, shape = popart.Builder(opsets={"ai.onnx": 7}), random(4, 3, 2), (3,) if spatial else (3, 2)
    dtypes = np.float16, np.float32, np.float16, np.float32
    parameters = [builder.addInitializedInputTensor(np.ones(shape, dtype)) for dtype in dtypes]
    outputs = builder.aiOnnx.batchnormalization([declare(builder, "x", x), *parameters], 5, 1e-5, 0.5, spatial)
    assert_close(infer(builder, outputs[2], x=x), 0.5 + 0.5 * x.var((0, 2) if spatial else 0, ddof=1))


def test_a_custom_op_needs_no_pack_until_a_session():
    builder = popart.Builder()
    (y,) = builder.customOp("Cube", 1, "com.absent", [declare(builder, "x", random(2))], {"power": 3})
    assert onnx.load_from_string(builder.getModelProto()).graph.node[0].domain == "com.absent"
    with pytest.raises(popart.popart_exception, match="com.absent"):
        infer(builder, y, x=random(2))


@pytest.mark.parametrize("condition", [True, False])
def test_branches_take_their_parents_tensors(condition):
    builder, x = popart.Builder(), random(3)
    inputs, branches = [declare(builder, "c", np.array(condition)), declare(builder, "x", x)], []
    for op in ("exp", "neg"):
        branch = builder.createSubgraphBuilder()
        branch.addInputTensorFromParentGraph(inputs[1])
        branch.addOutputTensor(getattr(branch.aiOnnx, op)([inputs[1]]))
        branches.append(branch)
    (y,) = builder.aiOnnx.logical_if([inputs[0]], 1, branches[1], branches[0])
    assert_close(infer(builder, y, c=np.array(condition), x=x), np.exp(x) if condition else -x)


@pytest.mark.parametrize(
    "kind, pick",
    [
        (("All",), lambda y: y),
        (("Final",), lambda y: y[-1]),
        (("Sum",), lambda y: y.sum(axis=0)),
        (("EveryN", 2), lambda y: y[1::2]),
    ],
)
def test_anchor_return_types(kind, pick):
    model = Regression(popart.ConstSGD(0.0), 4, lambda ids: {ids.y: popart.AnchorReturnType(*kind)})
    x = random(4, 2, 3)
    assert_close(run(model.session, x=x)[model.y], pick(x @ model.start))


@pytest.mark.parametrize("reduction, divisor", [(popart.ReductionType.Sum, 1), (popart.ReductionType.Mean, 6)])
def test_accumulation_and_replication(reduction, divisor):
    model = Regression(
        popart.ConstSGD(0.01),
        2,
        lambda ids: [ids.y],
        enableGradientAccumulation=True,
        accumulationFactor=3,
        enableReplicatedGraphs=True,
        replicatedGraphCount=2,
        accumulationAndReplicationReductionType=reduction,
    )
    x, w = random(2, 3, 2, 2, 3), model.start
    for batch, y in zip(x, run(model.session, x=x)[model.y], strict=True):
        assert_close(y, batch @ w)
        w = w - 0.01 * slope(batch, w) / divisor
    assert_close(model.weight(), w)


def test_the_gradient_of_any_tensor_is_an_anchor():
    prefix = popart.reservedGradientPrefix()
    model = Regression(popart.ConstSGD(0.1), 1, lambda ids: [prefix + id for id in ("x", ids.w, ids.y)])
    x = random(2, 3)
    anchors, dy = run(model.session, x=x), 2 * x @ model.start
    assert_close([anchors[prefix + id] for id in (model.y, model.w, "x")], [dy, x.T @ dy, dy @ model.start.T])


def sgd(w, g, state, step):
    state["v"] = 0.8 * state.get("v", 0) + (1 - 0.3) * (g + 0.1 * w)
    return state["v"]


def adam(w, g, state, step):
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g**2
    return state["m"] / (1 - 0.9**step) / (np.sqrt(state["v"] / (1 - 0.999**step)) + 1e-6) + 0.1 * w


def lamb(w, g, state, step):
    direction = adam(w, g, state, step)
    return direction * min(np.linalg.norm(w), 10) / np.linalg.norm(direction)


def rmsprop(w, g, state, step):
    state["a"] = 0.99 * state.get("a", 0) + 0.01 * g**2
    return g / (np.sqrt(state["a"]) + 1e-6) + 0.1 * w


MOMENTUM = {"defaultMomentum": (0.8, True), "defaultDampening": (0.3, True), "lossScaling": (4.0, True)}
OPTIMIZERS = {
    sgd: lambda values: popart.SGD(values | MOMENTUM),
    adam: popart.Adam,
    lamb: lambda values: popart.Adam(values, popart.AdamMode.Lamb),
    rmsprop: popart.Adaptive,
}


@pytest.mark.parametrize("formula", OPTIMIZERS)
def test_optimizers_change_during_a_run(formula):
    def optimizer(rate):
        return OPTIMIZERS[formula]({"defaultLearningRate": (rate, False), "defaultWeightDecay": (0.1, True)})

    model = Regression(optimizer(0.05))
    w, state = model.start, {}
    for step, rate in enumerate([0.05, 0.05, 0.01], 1):
        model.session.updateOptimizerFromHost(optimizer(rate))
        run(model.session, x=(x := random(2, 3)))
        w = w - rate * formula(w, slope(x, w), state, step)
    assert_close(model.weight(), w)


def test_a_constant_value_cannot_change():
    with pytest.raises(popart.popart_exception, match="declared constant"):
        Regression(popart.ConstSGD(0.1)).session.updateOptimizerFromHost(popart.ConstSGD(0.2))


def test_weights_go_through_the_host(tmp_path):
    model, w, x = Regression(popart.ConstSGD(0.1)), random(3, 1), random(2, 3)
    model.session.writeWeights(popart.PyWeightsIO({model.w: w}))
    model.session.weightsFromHost()
    run(model.session, x=x)
    model.session.modelToHost(tmp_path / "trained.onnx")
    (saved,) = onnx.load(tmp_path / "trained.onnx").graph.initializer
    assert_close(onnx.numpy_helper.to_array(saved), w - 0.1 * slope(x, w))


def test_options_are_kept_or_refused_by_name():
    Regression(popart.ConstSGD(0.1), enableOutlining=False, engineOptions={"debug.instrument": "true"})
    with pytest.raises(popart.popart_exception, match="enableDistributedReplicatedGraphs"):
        Regression(popart.ConstSGD(0.1), enableDistributedReplicatedGraphs=True)
    with pytest.raises(AttributeError, match="enableOutline"):
        options_with(enableOutline=True)


def test_an_array_of_the_wrong_size_is_named():
    with pytest.raises(popart.popart_exception, match=r"'x' is float32\[2, 3\], but 4 times"):
        run(Regression(popart.ConstSGD(0.1), 4).session, x=random(2, 3))


def test_install():
    code = f"""import sys; sys.path.insert(0, {str(BUILD / "python")!r})
import tenon.popart; tenon.popart.install()
import popart; assert popart.Builder is tenon.popart.Builder"""
    subprocess.run([sys.executable, "-c", code], check=True)
