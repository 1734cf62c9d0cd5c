"""Each kernel against the CPU, with no fallback, on shapes that span several work-groups and fill none exactly.

The ops' own tests, which run on the device too, have the independent references and the odd attributes.
"""

import ctypes.util

import numpy as np
import pytest

import tenon
from support import BUILD, Const, Op, Text, assert_close, parse, random
from support.training import CROSS_ENTROPY, LINEAR, samples, with_weights


@pytest.fixture
def device(request):
    return {"device": request.config.getoption("device") or "opencl", "fallback": "error"}


def indices(*shape, size):
    return random(*shape, dtype=np.int64, low=-size, high=size)


def labels(*shape, low=0, high):
    return random(*shape, dtype=np.int64, low=low, high=high)


def recurrent(op, gates, *more, **attributes):
    steps, batch, inputs, hidden = 5, 11, 7, 37
    weights = [0.2 * random(2, gates * hidden, size) for size in (inputs, hidden)]
    lengths = random(batch, dtype=np.int32, low=0, high=steps + 1)
    operands = [
        random(steps, batch, inputs),
        *weights,
        random(2, 2 * gates * hidden),
        lengths,
        random(2, batch, hidden),
    ]
    operands += [random(*shape) for shape in more]
    return Op(op, *operands, outputs=2, direction="bidirectional", hidden_size=hidden, **attributes)


def ctc():
    lengths = np.array([300, 250, 9, 4]), np.array([140, 30, 0, 5])
    scores, targets = random(300, 4, 6), labels(4, 140, low=1, high=6)
    return Op("ai.tenon.CtcLosses", scores, targets, *lengths, softmax=1, zero_infinity=1)


def images():
    return random(2, 6, 13, 17)


CASES = {
    "broadcast": lambda: Op("Mul", random(7, 1, 130), random(9, 1)),
    "gelu": lambda: Op("Gelu", random(1000)),
    "cast": lambda: Op("Cast", 100 * random(1000), to=6),
    "dropout": lambda: Op("Dropout", random(1000), Const(0.3), Const(True), seed=5),
    "sum all": lambda: Op("ReduceSum", random(70_001)),
    "sum columns": lambda: Op("ReduceSum", random(3001, 37), Const([0])),
    "mean of apart axes": lambda: Op("ReduceMean", random(50, 3, 7, 90), Const([0, 3])),
    "max of rows": lambda: Op("ReduceMax", random(70, 45), Const([1])),
    "arg max": lambda: Op("ArgMax", random(3, 700, 2).round(), axis=1, select_last_index=1),
    "softmax": lambda: Op("Softmax", random(3, 700, 2), axis=1),
    "layer norm": lambda: Op("LayerNormalization", random(70, 300), random(300), random(300), fixed=True),
    "transpose": lambda: Op("Transpose", random(3, 37, 5, 41), perm=[2, 3, 0, 1]),
    "slice": lambda: Op("Slice", random(40, 50), *map(Const, ([38, 3], [1, 99], [0, 1], [-3, 2]))),
    "concat": lambda: Op("Concat", random(40, 7), random(40, 30), axis=1),
    "pad": lambda: Op("Pad", random(30, 20), Const([2, -3, 0, 4])),
    "small product": lambda: Op("MatMul", random(3, 1, 19, 35), random(2, 35, 21)),
    "large product": lambda: Op("Gemm", random(150, 130), random(140, 130), random(140), transB=1),
    "large batch of products": lambda: Op("MatMul", random(70, 60), random(9, 60, 65)),
    "gather": lambda: Op("Gather", random(2, 50, 9), indices(3000, size=50), axis=1),
    "gather tuples": lambda: Op("GatherND", random(9, 8, 5), indices(700, 2, size=8)),
    "scatter": lambda: Op("ScatterElements", random(40, 3), indices(900, 3, size=40), random(900, 3), reduction="add"),
    "scatter the last": lambda: Op("ScatterND", random(40, 3), indices(1500, 1, size=40), random(1500, 3)),
    "conv": lambda: Op("Conv", images(), random(8, 3, 3, 2), random(8), group=2, pads=[1] * 4, strides=[2, 1]),
    "conv 1d": lambda: Op("Conv", random(2, 4, 50), random(5, 4, 3), dilations=[2]),
    "max pool": lambda: Op("MaxPool", images().round(), kernel_shape=[3, 3], strides=[2, 1], pads=[1] * 4),
    "average pool": lambda: Op("AveragePool", images(), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    "attention": lambda: Op("Attention", *(random(2, 3, 20, 8) for _ in range(3)), is_causal=1, fixed=True),
    "cross entropy": lambda: Op(
        "SoftmaxCrossEntropyLoss", random(9, 700), labels(9, high=700), Const(1 + random(700) ** 2)
    ),
    "ctc": ctc,
    "lstm": lambda: recurrent("LSTM", 4, (2, 11, 37), (2, 3 * 37)),
    "gru": lambda: recurrent("GRU", 3),
    "linear gru": lambda: recurrent("GRU", 3, linear_before_reset=1),
    "rnn": lambda: recurrent("RNN", 1),
}


def assert_agree(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        assert_close(got, wanted, 2e-5 * max(1, np.abs(wanted).max()))


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_cpu(name, device):
    case = CASES[name]()
    expected = case.run(device="cpu")
    assert_agree(case.run(**device), expected)
    if expected[0].dtype == np.float32:
        seeds = [random(*y.shape) for y in expected]
        wrt = [name for name, value in case.feed.items() if value.dtype == np.float32]
        assert_agree(case.gradients(*seeds, wrt=wrt, **device), case.gradients(*seeds, wrt=wrt, device="cpu"))


EMBEDDING = """g (int64[N] x) => (float[N, 3] y) { rows = Gather(w, x) y = Add(rows, b) }"""
OPTIMIZERS = [
    {"type": "sgd", "momentum": 0.9, "nesterov": True},
    {"type": "adam", "amsgrad": True, "weight_decay": 0.1},
    {"type": "adamw"},
    {"type": "rmsprop", "centered": True, "momentum": 0.5},
    {"type": "adagrad", "lr_decay": 0.1},
    {"type": "adadelta"},
    {"type": "lamb"},
]


def trainer(model, optimizer, **options):
    return tenon.TrainingSession(model, loss=CROSS_ENTROPY, optimizer=optimizer | {"lr": 0.01}, **options)


def assert_train_alike(model, batches, optimizer, device, **options):
    """From the second step on, a device may replay its launches."""
    ours, theirs = trainer(model, optimizer, **device, **options), trainer(model, optimizer, **options)
    assert_close(
        np.float32([ours.step(batch) for batch in batches]), np.float32([theirs.step(batch) for batch in batches])
    )
    assert_agree(ours.weights().values(), theirs.weights().values())


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: optimizer["type"])
def test_optimizers(optimizer, device):
    model = with_weights(LINEAR, w=random(5, 3), b=random(3))
    assert_train_alike(model, [samples(size) for size in (9, 9, 9, 4, 9, 9)], optimizer, device, clip_grad_norm=0.5)


def test_updates_only_the_rows_of_an_embedding(device):
    model = with_weights(EMBEDDING, w=random(900, 3), b=random(3))
    batches = [{"x": indices(600, size=900), "label": labels(600, high=3)} for _ in range(3)]
    assert_train_alike(model, batches, {"type": "adagrad"}, device)


def test_a_bad_label_leaves_the_weights_alone(device):
    session = trainer(with_weights(LINEAR, w=random(5, 3), b=random(3)), {"type": "adam"}, **device)
    batch = samples(4)
    for _ in range(3):
        session.step(batch)
    before = session.weights()
    with pytest.raises(tenon.Error, match="the label 7 at position 2"):
        session.step(batch | {"label": np.array([0, 1, 7, 2])})
    assert_close(list(session.weights().values()), list(before.values()), 0)
    assert np.isfinite(session.step(batch))


def test_a_session_outlives_a_bad_index(device):
    case = Op("Gather", random(5), [1, 5])
    session = tenon.InferenceSession(case.model, **device)
    with pytest.raises(tenon.Error, match="Gather.*the index 5 is out of range for an axis of size 5"):
        session.run(None, case.feed)
    assert_close(session.run(None, case.feed | {"x1": np.array([1, -1])})[0], case.feed["x0"][[1, -1]])


def test_refuses_more_elements_than_kernels_count(device):
    Op("Less", random(50_000, 1), random(50_000), options=device).refuses("2500000000")


def test_names_a_device_that_is_not_there(device):
    name = device["device"].partition(":")[0]
    Op("Relu", random(2), options={"device": f"{name}:99"}).refuses(f"{name}:99", "no number 99")


@pytest.mark.skipif(not (BUILD / "lib/tenon/plugins/tenon_cuda.so").exists(), reason="built without CUDA")
@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="NVIDIA's driver is installed")
def test_says_that_the_driver_is_missing():
    Op("Relu", random(2), options={"device": "cuda"}).refuses("NVIDIA's driver is missing", "libcuda.so.1")


@pytest.mark.parametrize("batch", [(), (2,)])
def test_products_that_the_library_takes_without_copying_them(batch, device):
    """CLBlast reads such sizes in place, from a size that depends on the device: 896 on PoCL."""
    a, b = random(*batch, 896, 896), random(*batch, 896, 896)
    dims, perm = list(a.shape), [0, 2, 1] if batch else [1, 0]
    model = f"g (float{dims} a, float{dims} b) => (float[] y) {{ t = Transpose <perm = {perm}> (a)  y = MatMul(t, b) }}"
    assert_close(Text(model, a=a, b=b).run(**device)[0], a.swapaxes(-1, -2) @ b, 1e-3)


def test_a_size_that_is_copied_to_the_device_follows_the_input(device):
    model = "g (float[N] x) => (float[N] y) { n = Size(x)  f = Cast <to = 1> (n)  y = Div(x, f) }"
    session = tenon.InferenceSession(parse(model), **device)
    for size in (3, 5, 2):
        x = random(size)
        assert_close(session.run(None, {"x": x})[0], x / size)


def test_a_saturated_tanh_has_no_slope(device):
    (slopes,) = Op("Tanh", np.float32([10, -1e4, np.inf])).gradients(np.ones(3, np.float32), **device)
    assert slopes.tolist() == [0, 0, 0]
