"""State between calls, in inference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tenon
from support import assert_close, random
from support.training import with_weights

LSTM = """g (float[T, N, 5] x, float[1, N, 7] h, float[1, N, 7] c) => (y, next_h, next_c) {
    y, next_h, next_c = LSTM <hidden_size = 7> (x, W, R, , , h, c) }"""

DECODER = """g (float[N, 2, T, 4] q, float[N, 2, P, 4] past_k, float[N, 2, P, 4] past_v) => (y, now_k, now_v) {
    k = Tanh(q)
    v = Neg(q)
    now_k = Concat <axis = -2> (past_k, k)
    now_v = Concat <axis = 2> (past_v, v)
    keys = Transpose <perm = [0, 1, 3, 2]> (now_k)
    scores = MatMul(q, keys)
    shares = Softmax(scores)
    y = MatMul(shares, now_v)
}"""


def attend(q, seen):
    scores = np.exp(q.astype(float) @ np.tanh(seen).swapaxes(2, 3))
    return scores / scores.sum(-1, keepdims=True) @ -seen


def test_a_streaming_lstm_equals_the_whole_sequence():
    reference = torch.nn.LSTM(5, 7, bias=False)
    gates = np.r_[0:7, 21:28, 7:21]
    w, r = (weight.detach().numpy()[None, gates] for weight in reference.parameters())
    x = random(12, 3, 5)
    whole, (h, c) = reference(torch.from_numpy(x))
    talk = tenon.InferenceSession(with_weights(LSTM, W=w, R=r)).with_state({"h": "next_h", "c": "next_c"})
    assert [value.name for value in talk.get_inputs()] == ["x"]
    for _ in range(2):
        pieces = [talk.run(["y"], {"x": piece})[0] for piece in np.split(x, [1, 2, 7])]
        assert_close([np.concatenate(pieces)[:, 0]], [whole.detach().numpy()])
        assert_close([talk.state()["h"], talk.state()["c"]], [h.detach().numpy(), c.detach().numpy()])
        talk.reset()


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"device": "opencl"}])
def test_a_cache_grows_past_its_room_and_can_be_saved_and_restored(options):
    talk = tenon.InferenceSession(with_weights(DECODER), state={"past_*": "now_*"}, **options).with_state()
    assert talk.state() == {}
    tokens = random(2, 2, 200, 4)
    for begin, end in [(0, 9), *((i, i + 1) for i in range(9, 120)), (120, 120), (120, 199)]:
        q = tokens[:, :, begin:end]
        assert_close(talk.run(None, {"q": q}), [attend(q, tokens[:, :, :end])])
    saved, last = talk.state(), tokens[:, :, 199:]
    assert_close([saved["past_v"]], [-tokens[:, :, :199]], tolerance=0)
    talk.run(None, {"q": random(2, 2, 3, 4)})
    talk.set_state(saved)
    assert_close(talk.run(["y", "now_k"], {"q": last}), [attend(last, tokens), np.tanh(tokens)])


def test_series_on_several_threads_outlive_their_session():
    session = tenon.InferenceSession(with_weights(DECODER))
    talks = [(session.with_state({"past_*": "now_*"}), random(1, 2, 80, 4)) for _ in range(4)]
    del session

    def converse(job):
        talk, tokens = job
        answers = [talk.run(["y"], {"q": q})[0] for q in np.split(tokens, 80, axis=2)]
        assert_close(answers[-1:], [attend(tokens[:, :, -1:], tokens)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, talks))


def test_an_output_that_is_state_is_the_callers_own():
    talk = tenon.InferenceSession(with_weights("g (float[2] x, float[2] h) => (y) { y = Add(x, h) }")).with_state(
        {"h": "y"}
    )
    talk.run(None, {"x": [1, 2]})[0][:] = 99
    assert talk.run(None, {"x": [1, 2]})[0].tolist() == [2, 4]


def test_a_failed_call_leaves_the_state():
    text = """g (int64[1] i, float[P] h) => (y, next) {
        x = Gather(w, i)  next = Concat <axis = 0> (h, x)  y = Gather(next, i) }"""
    talk = tenon.InferenceSession(with_weights(text, w=np.float32([5, 6, 7]))).with_state({"h": "next"})
    talk.run(None, {"i": [0]})
    with pytest.raises(tenon.Error, match="Gather"):
        talk.run(None, {"i": [2]})
    assert talk.run(["next"], {"i": [1]})[0].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({}, "there is no state"),
        ({"hh": "y"}, "no input 'hh'.*did you mean 'h'"),
        ({"h": "yy"}, "no output 'yy'"),
        ({"h": "wide"}, r"the state 'h' is float32\[2\], but its value from 'wide' is float32\[4\]"),
        ({"h": "whole"}, "the state 'h' is float32.*'whole' is int64"),
        ({"h*": "y"}, r"needs a \*"),
    ],
)
def test_pairs_that_do_not_fit_are_refused_by_name(pairs, message):
    text = (
        "g (float[2] h) => (y, wide, whole) { y = Neg(h)  wide = Concat <axis = 0> (h, h)  whole = Cast <to = 7> (h) }"
    )
    with pytest.raises(tenon.Error, match=message):
        tenon.InferenceSession(with_weights(text)).with_state(pairs)


def test_sizes_that_do_not_fit_are_refused_by_name():
    talk = tenon.InferenceSession(with_weights("g (float[N] x, float[N] h) => (y) { y = Add(x, h) }")).with_state(
        {"h": "y"}
    )
    talk.run(None, {"x": [1]})
    with pytest.raises(tenon.Error, match=r"the state 'h' is float32\[1\], but these inputs need the shape \[3\]"):
        talk.run(None, {"x": [1, 2, 3]})
    with pytest.raises(tenon.Error, match="the state 'h' is float32.2, 2."):
        talk.set_state({"h": random(2, 2)})
    text = "g (float[N] x, float[1] h) => (y) { y = Add(x, h) }"
    with pytest.raises(tenon.Error, match=r"the state 'h' is float32\[1\], but its value from 'y' is float32\[3\]"):
        tenon.InferenceSession(with_weights(text)).with_state({"h": "y"}).run(None, {"x": [1, 2, 3]})
