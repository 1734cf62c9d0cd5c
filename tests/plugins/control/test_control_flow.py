"""If, Loop and Scan."""

import numpy as np
import pytest

import tenon
from support import Text, parse, random

BRANCH = """g (bool c, float[N] x, float[N] w) => (float[?] y) {
    y = If <then_branch = a () => (float[?] t) { t = Mul(x, w) },
            else_branch = b () => (float[?] e) { e = Concat <axis = 0> (x, x) }> (c)
}"""


@pytest.mark.parametrize("taken", [True, False])
def test_if(taken):
    x, w = random(3), random(3)
    Text(BRANCH, c=taken, x=x, w=w).check(x * w if taken else np.tile(x, 2))


def test_one_session_takes_either_branch():
    session, x = tenon.InferenceSession(parse(BRANCH)), random(2)
    sizes = [session.run(None, {"c": np.array(c), "x": x, "w": x})[0].size for c in (True, False, True)]
    assert sizes == [2, 4, 2]


def test_a_branch_need_not_suit_the_shapes_unless_it_is_taken():
    model = """g (bool c, float[N] x) => (float y) <int64[1] zero = {0}> {
        y = If <then_branch = a () => (float t) { t = Squeeze(x, zero) },
                else_branch = b () => (float e) { e = ReduceSum <keepdims = 0> (x) }> (c)
    }"""
    Text(model, c=False, x=[1.0, 2.0]).check_values(3.0)
    Text(model, c=True, x=[1.0, 2.0]).refuses("Squeeze", "[2]")


RECURRENCE = """g (int64 n, float[2] h0, float[2] w, float[T, 2] x) => (float[2] h, float[?, 2] all) {
    h, all = Loop <body = step (int64 i, bool go, float[2] old) => (bool more, float[2] new, float[2] kept) {
        more = Identity(go)
        row = Gather(x, i)
        scaled = Mul(old, w)
        sum = Add(scaled, row)
        new = Tanh(sum)
        kept = Mul(new, old)
    }> (n, "", h0)
}"""


@pytest.mark.parametrize("trips", [-1, 0, 1, 4])
def test_counted_loop(trips):
    h0, w, x = random(2), random(2), random(4, 2)
    states = [h0]
    for row in x[: max(trips, 0)]:
        states.append(np.tanh(states[-1] * w + row))
    Text(RECURRENCE, n=trips, h0=h0, w=w, x=x).check(states[-1], np.array(states)[1:] * np.array(states)[:-1])


@pytest.mark.parametrize("trips", [0, 2])
def test_a_stack_has_the_sizes_of_its_slices_even_without_any(trips):
    model = """g (int64 n, float[N] x) => (float[?, ?] all) {
        all = Loop <body = step (int64 i, bool go) => (bool more, float[?] kept) {
            more = Identity(go)
            kept = Neg(x)
        }> (n, "")
    }"""
    x = random(3)
    Text(model, n=trips, x=x).check(np.tile(-x, (trips, 1)))


def test_an_error_in_a_trip_names_its_cause():
    Text(RECURRENCE, n=5, h0=random(2), w=random(2), x=random(4, 2)).refuses("Gather", "4", "out of range")


def test_loop_until_a_growing_state_is_long_enough():
    model = """g (bool start, float[N] x) => (float[?] y) <int64 limit = {7}> {
        y = Loop <body = step (int64 i, bool go, float[?] old) => (bool more, float[?] new) {
            squares = Mul(old, old)
            new = Concat <axis = 0> (old, squares)
            size = Size(new)
            more = Less(size, limit)
        }> ("", start, x)
    }"""
    x = random(2)
    Text(model, start=True, x=x).check(np.concatenate([x, x**2, x**2, x**4]))
    Text(model, start=False, x=x).check(x)


def test_nested_control_flow():
    model = """g (float[2] x, float[2] w) => (float[2] y) <int64 three = {3}, int64 one = {1}> {
        y = Loop <body = outer (int64 i, bool go, float[2] a) => (bool more, float[2] b) {
            more = Identity(go)
            second = Equal(i, one)
            b = If <then_branch = add () => (float[2] t) { t = Add(a, w) },
                    else_branch = repeat () => (float[2] e) {
                e = Loop <body = inner (int64 j, bool on, float[2] c) => (bool again, float[2] d) {
                    again = Identity(on)
                    d = Mul(c, w)
                }> (i, "", a)
            }> (second)
        }> (three, "", x)
    }"""
    x, w = random(2), random(2)
    Text(model, x=x, w=w).check((x + w) * w**2)


NOISY = """g (float[2] x) => (float[2] y, float[?, 2] draws) <int64 two = {2}> {
    y, draws = Loop <body = step (int64 i, bool go, float[2] old) => (bool more, float[2] new, float[2] noise) {
        more = Identity(go)
        noise = RandomUniformLike(old)
        new = Mul(old, noise)
    }> (two, "", x)
}"""


def test_each_trip_draws_its_own_numbers_and_so_has_no_gradient():
    draws = Text(NOISY, x=random(2)).run()[1]
    assert (draws[0] != draws[1]).all()
    with pytest.raises(tenon.Error, match="random"):
        Text(NOISY, x=random(2)).gradients(random(2))


def scan(attributes, inputs="start, a, b", rank=2):
    sizes = ", ".join("?" * rank)
    state = ", ".join("?" * (rank - 1))
    lengths = "int64[?] lengths, " if "lengths" in inputs else ""
    return f"""g ({lengths}float[{state}] start, float[{sizes}] a, float[{sizes}] b)
        => (float[{state}] total, float[{sizes}] sums) {{
        total, sums = Scan <num_scan_inputs = 2, {attributes},
            body = step (float[?] old, float[?] p, float[?] q) => (float[?] new, float[?] kept) {{
                product = Mul(p, q)
                new = Add(old, product)
                kept = Identity(new)
            }}> ({inputs})
    }}"""


def test_scan_with_axes_and_directions():
    start, a, b = random(2), random(3, 2), random(2, 3)
    sums = start + (a * b.T[::-1]).cumsum(0)
    axes = "scan_input_axes = [0, -1], scan_output_axes = [1]"
    model = scan(f"{axes}, scan_input_directions = [0, 1], scan_output_directions = [1]")
    Text(model, start=start, a=a, b=b).check(sums[-1], sums[::-1].T)
    Text(model, start=start, a=a, b=random(2, 4)).refuses("Scan", "[4, 2]")


def test_batched_scan_stops_at_each_length():
    start, a, b = random(2, 2), random(2, 3, 2), random(2, 3, 2)
    sums = np.zeros((2, 3, 2))
    sums[0] = start[0] + (a[0] * b[0, ::-1]).cumsum(0)
    sums[1, :2] = start[1] + (a[1, :2] * b[1, 1::-1]).cumsum(0)
    model = scan("directions = [0, 1]", "lengths, start, a, b", rank=3)
    Text(model, opset=8, lengths=[3, 2], start=start, a=a, b=b).check(sums[[0, 1], [2, 1]], sums)


@pytest.mark.parametrize("other", ["Concat <axis = 1> (x, x)", "Unsqueeze(x, first)"])
def test_what_follows_an_if_may_suit_one_branch_only(other):
    x, w = random(2, 3), random(2, 3)
    model = f"""g (bool c, float[2, 3] x, float[2, 3] w) => (float[2, 6] y) <int64[1] first = {{0}}> {{
        h = If <then_branch = a () => (float[2, 3] t) {{ t = Sin(x) }},
                else_branch = b () => (float[] e) {{ e = {other} }}> (c)
        z = Mul(h, w)
        y = Concat <axis = 1> (z, w)
    }}"""
    Text(model, c=True, x=x, w=w).check(np.hstack([np.sin(x) * w, w]))


def test_a_body_may_declare_its_counter_and_condition_as_vectors():
    model = """g (float[3, 2] x) => (float[3, 1, 2] y, bool[3, 1] went)
      <int64 n = {3}, bool on = {1}, int64[1] one = {1}> {
        y, went = Loop <body = b (int64[1] i, bool[1] go) => (bool[1] again, float[1, 2] row, bool[1] seen) {
            end = Add(i, one)  part = Slice(x, i, end)  same = Gather(x, i)  row = Mul(part, same)
            again = Identity(go)  seen = Identity(go) }> (n, on)
    }"""
    x = random(3, 2)
    Text(model, x=x).check(x[:, None] ** 2, np.ones((3, 1), bool))
