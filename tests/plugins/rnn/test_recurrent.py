"""LSTM, GRU and RNN against ONNX's equations in NumPy, one sequence at a time."""

import numpy as np
import pytest

from support import Const, Op, assert_close, random

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each with the defaults of the parameters that it takes.
ACTIVATIONS = {
    "Sigmoid": (lambda x: 0.5 + 0.5 * np.tanh(x / 2), []),
    "Tanh": (np.tanh, []),
    "Relu": (lambda x: x.clip(0), []),
    "Affine": (lambda x, a, b: a * x + b, [1, 0]),
    "LeakyRelu": (lambda x, a: np.where(x >= 0, x, a * x), [0.01]),
    "ThresholdedRelu": (lambda x, a: np.where(x >= a, x, 0), [1]),
    "ScaledTanh": (lambda x, a, b: a * np.tanh(b * x), [1, 1]),
    "HardSigmoid": (lambda x, a, b: (a * x + b).clip(0, 1), [0.2, 0.5]),
    "Elu": (lambda x, a: np.where(x >= 0, x, a * np.expm1(x)), [1]),
    "Softsign": (lambda x: x / (1 + abs(x)), []),
    "Softplus": (lambda x: np.logaddexp(0, x), []),
}
CELLS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
each_cell = pytest.mark.parametrize("op, variant", CELLS, ids=["rnn", "gru", "gru_linear", "lstm"])


def functions_of(op, directions, attributes):
    queues = [list(attributes.get(name, [])) for name in ("activation_alpha", "activation_beta")]

    def bind(name):
        function, defaults = ACTIVATIONS[name]
        parameters = [queue.pop(0) if queue else value for queue, value in zip(queues, defaults, strict=False)]
        return lambda x: function(x, *parameters)

    return np.reshape(
        [bind(name) for name in attributes.get("activations", DEFAULT_ACTIVATIONS[op] * directions)], (directions, -1)
    )


def step(op, functions, attributes, from_x, r, r_bias, p, h, c):
    """The arguments have a leading axis for the gates."""
    limit = attributes.get("clip", np.inf)
    f, g = ((lambda x, function=function: function(x.clip(-limit, limit))) for function in (*functions, None)[:2])
    from_h = r @ h + r_bias
    z = from_x + from_h
    if op == "RNN":
        return f(z[0]), c
    if op == "GRU":
        update, reset = f(z[0]), f(z[1])
        recurrent = reset * from_h[2] if attributes.get("linear_before_reset") else r[2] @ (reset * h) + r_bias[2]
        return (1 - update) * g(from_x[2] + recurrent) + update * h, c
    i = f(z[0] + p[0] * c)
    forget = 1 - i if attributes.get("input_forget") else f(z[2] + p[2] * c)
    c = forget * c + i * g(z[3])
    return f(z[1] + p[1] * c) * functions[2](c), c


def reference(op, x, w, r, b=None, lengths=None, h=None, c=None, p=None, **attributes):
    if attributes.get("layout"):
        x, h, c = (None if value is None else value.swapaxes(0, 1) for value in (x, h, c))
    (steps, batch, _), (directions, _, hidden), gates = x.shape, r.shape, GATES[op]
    h, c = (np.zeros((directions, batch, hidden)) + (0 if state is None else state) for state in (h, c))
    b = np.zeros((directions, 2, gates, hidden)) if b is None else b.reshape(directions, 2, gates, hidden)
    p = np.zeros((directions, 3, hidden)) if p is None else p.reshape(directions, 3, hidden)
    y = np.zeros((steps, directions, batch, hidden))
    for d, functions in enumerate(functions_of(op, directions, attributes)):
        from_x = (x.astype(float) @ w[d].T).reshape(steps, batch, gates, hidden) + b[d, 0]
        by_gate = r[d].reshape(gates, hidden, hidden).astype(float)
        for n in range(batch):
            times = range(steps if lengths is None else lengths[n])
            for t in reversed(times) if d == 1 or attributes.get("direction") == "reverse" else times:
                h[d, n], c[d, n] = step(
                    op, functions, attributes, from_x[t, n], by_gate, b[d, 1], p[d], h[d, n], c[d, n]
                )
                y[t, d, n] = h[d, n]
    results = [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)] if attributes.get("layout") else [y, h, c]
    return results if op == "LSTM" else results[:2]


def operands(op, steps=4, batch=3, inputs=5, hidden=6, lengths=None, peepholes=False, dtype=np.float32, **attributes):
    """All of the op's inputs, and the attributes."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[op] * hidden

    def weights(*shape):
        return random(*shape, dtype=dtype, low=-(hidden**-0.5), high=hidden**-0.5)

    def arranged(*shape):
        value = random(*shape, dtype=dtype)
        return value.swapaxes(0, 1).copy() if attributes.get("layout") else value

    values = [
        arranged(steps, batch, inputs),
        weights(directions, rows, inputs),
        weights(directions, rows, hidden),
        weights(directions, 2 * rows),
        None if lengths is None else np.array(lengths, np.int32),
        arranged(directions, batch, hidden),
    ]
    if op == "LSTM":
        values += [arranged(directions, batch, hidden), weights(directions, 3 * hidden) if peepholes else None]
    return values, {"hidden_size": hidden} | attributes


def check(op, **settings):
    values, attributes = operands(op, **settings)
    Op(op, *values, **attributes).check(*reference(op, *values, **attributes))


@each_cell
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("layout, lengths", [(0, None), (0, [2, 4, 1]), (1, [3, 0, 3])])
def test_directions_layouts_and_lengths(op, variant, direction, layout, lengths):
    check(op, direction=direction, layout=layout, lengths=lengths, **variant)


@each_cell
@pytest.mark.parametrize("batch, hidden", [(1, 1), (1, 250), (2, 117), (7, 64), (40, 20)])
def test_vector_edges(op, variant, batch, hidden):
    check(op, steps=9, batch=batch, inputs=hidden + 2, hidden=hidden, **variant)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("parameters", [{}, {"activation_alpha": [0.25], "activation_beta": [0.625]}])
def test_vector_activations(name, parameters):
    check("RNN", activations=[name], **parameters)


def test_only_activations_with_parameters_consume_them():
    names = ["Sigmoid", "LeakyRelu", "Affine", "HardSigmoid", "Softsign", "Elu"]
    parameters = {"activation_alpha": [0.125, 0.75, 0.25], "activation_beta": [0.5]}
    check("LSTM", direction="bidirectional", activations=names, **parameters)


@each_cell
def test_clip(op, variant):
    check(op, clip=0.5, **variant)


@pytest.mark.parametrize("more", [{}, {"input_forget": 1}, {"clip": 0.75, "lengths": [1, 4, 2]}])
def test_vector_peepholes(more):
    check("LSTM", hidden=19, peepholes=True, direction="bidirectional", **more)


@each_cell
@pytest.mark.parametrize("wrap", [np.asarray, Const])
def test_required_inputs_alone(op, variant, wrap):
    (x, w, r, *_), _ = operands(op)
    Op(op, x, wrap(w), wrap(r), **variant).check(*reference(op, x, w, r, **variant))


@each_cell
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_vector_packed_weights(op, variant, dtype):
    values, attributes = operands(op, hidden=35, dtype=dtype, direction="bidirectional", **variant)
    x, *weights, lengths, h = values[:6]
    expected = reference(op, x, *weights, lengths, h, **attributes)
    Op(op, x, *map(Const, weights), lengths, h, **attributes).check_values(*expected)


@each_cell
def test_a_state_of_zeros_still_has_a_gradient(op, variant):
    (x, w, r, b, _, h, *_), attributes = operands(op, **variant)
    Op(op, x, w, r, b, None, Const(0 * h), **attributes).check(*reference(op, x, w, r, b, **attributes))


@pytest.mark.parametrize("output", range(3))
def test_gradient_of_one_output(output):
    values, attributes = operands("LSTM", lengths=[4, 1, 3])
    case = Op("LSTM", *values, outputs=3, **attributes)
    seeds = [random(*y.shape) * (i == output) for i, y in enumerate(case.run())]
    alone = [seed if i == output else None for i, seed in enumerate(seeds)]
    assert_close(case.gradients(*alone), case.gradients(*seeds))


@pytest.mark.parametrize("sizes", [{"steps": 0}, {"batch": 0}, {"inputs": 0}, {"lengths": [0, 0, 0]}])
def test_empty_sizes(sizes):
    check("LSTM", direction="bidirectional", **sizes)


def test_vector_saturation():
    values, attributes = operands("LSTM")
    values[0] *= 1e6
    Op("LSTM", *values, **attributes).check_values(*reference("LSTM", *values, **attributes))


@pytest.mark.parametrize("y_perm", [[0, 2, 1, 3], [2, 1, 0, 3], [1, 2, 0, 3]])
def test_absorbed_transposes(y_perm):
    (x, *rest), attributes = operands("LSTM", lengths=[2, 4, 3], direction="bidirectional")
    y, h, c = reference("LSTM", x, *rest, **attributes)
    case = Op("ai.tenon.Recurrent", x.swapaxes(0, 1).copy(), *rest, x_batch_first=1, y_perm=y_perm, **attributes)
    case.check(y.transpose(y_perm), h, c)


def test_opset_6():
    (x, w, r, *_), _ = operands("GRU")
    Op("GRU", x, w, r, opset=6, hidden_size=6, output_sequence=1).check(*reference("GRU", x, w, r))


def results(case, seeds, **options):
    return case.run(**options) + case.gradients(*seeds, **options)


@each_cell
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    "batch, hidden, direction",
    [(150, 16, "forward"), (1, 400, "forward"), (3, 160, "reverse"), (30, 80, "bidirectional")],
)
def test_threads_and_recomputation_change_no_bit(op, variant, ragged, batch, hidden, direction):
    lengths = random(batch, dtype=np.int32, low=0, high=24) if ragged else None
    values, attributes = operands(op, 23, batch, 40, hidden, lengths, op == "LSTM", direction=direction, **variant)
    case = Op(op, *values, outputs=2, **attributes)
    seeds = [random(*y.shape) for y in case.run()]
    expected = results(case, seeds, threads=1)
    assert_close(expected[:2], reference(op, *values, **attributes)[:2])
    for threads, mode in [(2, "none"), (4, "cell_and_tanh"), (3, "full"), (1, "full")]:
        assert_close(results(case, seeds, threads=threads, options={"rnn": {"recompute": mode}}), expected, tolerance=0)


@each_cell
@pytest.mark.parametrize("mode", ["none", "cell_and_tanh", "full"])
def test_little_scratch_means_many_chunks(op, variant, mode):
    values, attributes = operands(op, steps=11, lengths=[11, 2, 7], direction="bidirectional", **variant)
    case = Op(
        op, *values, options={"options": {"rnn": {"recompute": mode}}}, **attributes, **{"__available_memory": 0.02}
    )
    case.check(*reference(op, *values, **attributes))


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"hidden_size": 7}, ["hidden_size", "6", "7"]),
        ({"direction": "bidirectional"}, ["W", "[1, 24, 5]", "[2, 24, 5]"]),
        ({"direction": "sideways"}, ["sideways"]),
        ({"activations": ["Tanh"]}, ["activations", "1", "3"]),
        ({"activations": ["Sigmoid", "Gelu", "Tanh"]}, ["Gelu", "Softsign"]),
        ({"clip": -1.0}, ["clip", "-1"]),
        ({"layout": 2}, ["layout", "2"]),
        ({"__available_memory": 1.5}, ["__available_memory", "1.5"]),
    ],
)
def test_bad_attributes(settings, words):
    values, attributes = operands("LSTM")
    Op("LSTM", *values, **attributes | settings).refuses("LSTM", *words)


@pytest.mark.parametrize("length", [-1, 5])
def test_length_out_of_range(length):
    values, attributes = operands("GRU", lengths=[1, length, 1])
    Op("GRU", *values, **attributes).refuses(f"sequence_lens[1] is {length}")


def test_wrong_feature_count_found_at_run_time():
    (_, w, r, *_), _ = operands("RNN")
    Op("RNN", random(4, 3, 9), Const(w), Const(r)).refuses("5", "9")


@pytest.mark.parametrize("full_sequence", [0, 1])
@pytest.mark.parametrize("optional_inputs", range(4))
def test_graphcore_lstm(full_sequence, optional_inputs):
    x, weights = random(4, 3, 5), random(4, 11, 6) / 3
    optional = [random(4, 6), random(2, 3, 6), np.array([4, 1, 2], np.int32)][:optional_inputs]
    bias, state, lengths = optional + [np.zeros((4, 6)), np.zeros((2, 3, 6)), [4] * 3][optional_inputs:]
    sigmoid = ACTIVATIONS["Sigmoid"][0]
    h, c = state.astype(float)
    y = np.zeros((4, 3, 6))
    for t in range(4):
        forget, take, candidate, show = np.hstack([x[t], h]) @ weights + bias[:, None]
        running = (t < np.array(lengths))[:, None]
        c = np.where(running, sigmoid(forget) * c + sigmoid(take) * np.tanh(candidate), c)
        h = np.where(running, sigmoid(show) * np.tanh(c), h)
        y[t] = h * running
    Op("ai.graphcore.LSTM", x, weights, *optional, output_full_sequence=full_sequence).check(
        y if full_sequence else h, c
    )


def test_graphcore_lstm_refuses_wrong_weights():
    Op("ai.graphcore.LSTM", random(4, 3, 5), random(4, 10, 6), fixed=True).refuses(
        "Weights", "[4, 10, 6]", "[4, 11, 6]"
    )
