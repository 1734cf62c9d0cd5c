"""Ops that are written in Python."""

import re
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from onnx import numpy_helper

import tenon
from support import ROOT, Const, Op, Text, assert_close, parse, random

HEADER = '<ir_version: 10, opset_import: ["": 18, "com.py": 1]>\n'
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module", autouse=True)
def manual():
    """The manual's ops, in the domain com.py, since other tests expect no com.acme."""
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-ops.md").read_text(), re.S):
        exec(code.replace("com.acme", "com.py"), names)
    return names


def check_first_derivatives(case, *expected):
    """A gradient in NumPy has no gradient of its own."""
    with mock.patch("support.ops.MAX_SECOND_ELEMENTS", -1):
        case.check(*expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_values_and_a_gradient_in_numpy(dtype, shape):
    x = random(*shape, dtype=dtype)
    check_first_derivatives(Op("com.py.Cube", x, scale=0.5), 0.5 * x.astype(float) ** 3)


def test_a_gradient_in_ops_has_a_gradient_too():
    x = random(2, 3)
    Op("com.py.Snake", x).check(x + np.sin(x) ** 2)


def test_several_outputs_of_other_shapes_and_types():
    x = random(3, 6)
    check_first_derivatives(Op("com.py.Largest", x, k=2), np.sort(x)[:, :-3:-1], np.argsort(x)[:, :-3:-1])
    Op("com.py.Largest", x).refuses("Largest", "'k'")


def test_it_is_still_the_function(manual):
    assert manual["cube"](2.0, scale=3) == 24 and manual["cube"].__name__ == "cube"


@pytest.mark.parametrize("in_ops", [False, True])
def test_optional_operands(in_ops):
    @tenon.op("com.py.Affine", outputs=["y", "square"])
    def affine(x, bias=None, factor=None):
        y = x * (1 if factor is None else factor) + (0 if bias is None else bias)
        return y, y * y

    def gradient(x, factor, y, dy, dsquare):
        total = dy if dsquare is None else dy + 2 * y * dsquare
        return total if factor is None else total * factor, total, total * x

    (affine.gradient_rule if in_ops else affine.gradient)(gradient)
    x, b, f = random(3), random(3), random(3)
    check_first_derivatives(Op("com.py.Affine", x), x)
    check_first_derivatives(Op("com.py.Affine", x, None, Const(f)), x * f, (x * f) ** 2)
    check_first_derivatives(Op("com.py.Affine", x, b, f), x * f + b, (x * f + b) ** 2)
    (dx,) = Op("com.py.Affine", x, outputs=2).gradients(None, np.ones(3, np.float32))
    assert_close(dx, 2 * x)


def test_attributes_of_each_type():
    seen = {}

    @tenon.op("com.py.Watch")
    def watch(x, *, a=1, b: float = 2, c="c", d=(1, 2), e=(0.5,), f: list[str], g: int | None = None):
        seen.update(a=a, b=b, c=c, d=d, e=e, f=f, g=g)
        return x

    Op("com.py.Watch", [1.0], f=["u", "v"], b=0.25).run()
    assert seen == {"a": 1, "b": 0.25, "c": "c", "d": [1, 2], "e": [0.5], "f": ["u", "v"], "g": None}
    Op("com.py.Watch", [1.0], f=["u"], h=1).refuses("'h'")


def test_sizes_that_are_unknown_or_depend_on_the_data():
    def joined(a, b):
        assert a[1] == b[1], "the widths differ"
        return a[0] + b[0], a[1]

    tenon.op("com.py.Join", shape=joined)(lambda a, b: np.vstack([a, b]))
    tenon.op("com.py.Kept", shape=lambda: (None,), types={"mask": bool})(lambda x, mask: x[mask])
    a, b = random(2, 3), random(4, 3)
    Op("com.py.Join", a, b).check_values(np.concatenate([a, b]))
    Op("com.py.Join", a, b.T).refuses("Join", "the widths differ")
    Op("com.py.Kept", a, a > 0).check_values(a[a > 0])
    model = parse(HEADER + "g (float[N, 3] a) => (y) { y = com.py.Join(a, a) }")
    assert tenon.InferenceSession(model).get_outputs()[0].shape == [None, 3]


LAYER = "g (float[N, 5] x) => (float[N, 3] y) {{ h = MatMul(x, w)  {} }}"


def trainer_of(nodes, w):
    model = parse(HEADER + LAYER.format(nodes))
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    loss = {"type": "mse", "output": "y", "target": "t"}
    return tenon.TrainingSession(model, loss=loss, optimizer={"type": "adam", "lr": 0.02})


@pytest.mark.parametrize(
    ("nodes", "standard"),
    [
        ("y = com.py.Cube(h)", "s = Mul(h, h)  y = Mul(s, h)"),
        ("y = com.py.Snake(h)", "s = Sin(h)  q = Mul(s, s)  y = Add(h, q)"),
    ],
)
def test_it_trains_as_standard_ops_do(nodes, standard):
    w, data = 0.3 * random(5, 3), {"x": random(32, 5), "t": random(32, 3)}
    trainers = [trainer_of(text, w) for text in (nodes, standard)]
    for trainer in trainers:
        trainer.fit(data, batch_size=8, epochs=5, progress=False)
    assert np.abs(trainers[0].weights()["w"] - w).max() > 0.1
    assert_close(trainers[0].weights()["w"], trainers[1].weights()["w"], 1e-4)


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_has_its_traceback_and_leaves_the_session_usable(place, kind):
    failing = set()

    def deep_inside(now, result):
        if now in failing:
            raise kind("no luck")
        return result

    tenon.op("com.py.Moody")(lambda x: deep_inside("forward", x)).gradient(lambda dy: deep_inside("backward", dy))
    w, batch = random(5, 3), {"x": random(4, 5), "t": random(4, 3)}
    trainer, reference = trainer_of("y = com.py.Moody(h)", w), trainer_of("y = Identity(h)", w)
    failing.add(place)
    for attempt in (trainer.step, lambda data: trainer.fit(data, batch_size=2, progress=False)):
        with pytest.raises(tenon.Error if kind is ZeroDivisionError else kind) as caught:
            attempt(batch)
        cause = caught.value.__cause__ or caught.value
        assert type(cause) is kind and traceback.extract_tb(cause.__traceback__)[-1].name == "deep_inside"
        assert kind is KeyboardInterrupt or re.search("Moody.*ZeroDivisionError: no luck", str(caught.value))
    with pytest.raises(tenon.Error) as caught:
        trainer.step({})
    assert caught.value.__cause__ is None
    failing.clear()
    assert trainer.step(batch) == pytest.approx(reference.step(batch))
    assert_close(trainer.weights()["w"], reference.weights()["w"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: None, "returns None"),
        (lambda x: x[:1], "y has the shape (1,); expected (2,)"),
        (lambda x: x * 1j, "y is complex64; expected float32"),
    ],
)
def test_a_wrong_result(function, message):
    tenon.op("com.py.Wrong")(function)
    Op("com.py.Wrong", [1.0, 2.0]).refuses("Wrong", message)


def test_a_wrong_gradient():
    wrong = tenon.op("com.py.Wrong")(lambda x: x)
    case, kept = Op("com.py.Wrong", [1.0, 2.0]), []

    def refusal():
        with pytest.raises(tenon.Error) as caught:
            case.gradients(np.float32([1, 1]))
        return str(caught.value)

    assert "gradient" in refusal()
    wrong.gradient(lambda dy: dy.sum())
    assert "the gradient of x has the shape (); expected (2,)" in refusal()
    wrong.gradient_rule(lambda dy: kept.append(dy) or (dy if dy > 0 else -dy))
    assert "no elements to test" in refusal()
    wrong.gradient_rule(lambda dy: tenon.emit("Tan h", dy))
    assert "Tan h" in refusal()
    wrong.gradient_rule(lambda dy: kept[0])
    assert "outside the gradient rule" in refusal()
    with pytest.raises(tenon.Error, match="outside the gradient rule"):
        kept[0] * 2
    with pytest.raises(tenon.Error, match="the parameter 'dz'; expected any of x, y, dy"):
        wrong.gradient(lambda dz: dz)


@pytest.mark.parametrize(
    ("name", "options", "function", "message"),
    [
        ("Bad", {}, lambda x: x, "expected a domain"),
        ("com.py.Bad", {}, lambda *xs: xs, "expected inputs such as"),
        ("com.py.Bad", {}, lambda x, scale=2: x, "then attributes"),
        ("com.py.Bad", {}, lambda x, *, scale: x, "needs a default"),
        ("com.py.Bad", {}, lambda x, y: x, "two meanings for 'y'"),
        ("com.py.Bad", {"types": {"z": int}}, lambda x: x, "names 'z'"),
        ("com.py.Bad", {"types": {"x": int}}, lambda x: x, "which float type 'y' has"),
    ],
)
def test_a_bad_definition(name, options, function, message):
    with pytest.raises(tenon.Error, match=message):
        tenon.op(name, **options)(function)


def test_the_function_owns_its_arrays_and_a_session_keeps_its_definition():
    def spoil(x):
        x *= 2
        return x

    tenon.op("com.py.Again")(spoil)
    model = HEADER + "g (float[N] x) => (float[N] y) { h = com.py.Again(x)  y = Add(h, x) }"
    first = tenon.InferenceSession(parse(model))
    tenon.op("com.py.Again")(lambda x: -x)
    x = random(4)
    assert_close(first.run(None, {"x": x})[0], 3 * x)
    Text(model, x=x).check_values(0 * x)


def test_threads_share_a_session():
    session = tenon.InferenceSession(parse(HEADER + "g (float[N] x) => (float[N] y) { y = com.py.Cube(x) }"))
    xs = [random(1 + i % 7) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(xs, pool.map(lambda x: session.run(None, {"x": x}), xs), strict=True):
            assert_close(y, x**3)


def test_the_builder_knows_it():
    builder = tenon.Builder()
    x = builder.input("x", np.float32, ["N", 4])
    builder.output(builder.domain("com.py").Cube(x, scale=2.0))
    data = random(3, 4)
    assert_close(tenon.InferenceSession(builder).run(None, {"x": data})[0], 2 * data**3)
