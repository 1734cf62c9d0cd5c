"""The focal and next-token losses, against NumPy."""

import numpy as np
import pytest

from support import Op, Text, assert_close, random


def surprises(logits, labels):
    logits = logits.astype(float)
    return np.log(np.exp(logits).sum(axis=-1)) - np.take_along_axis(logits, labels[..., None], -1)[..., 0]


def test_focal():
    x, labels, weight = random(6, 3), np.array([0, 2, 1, -100, 2, 0]), np.array([1.0, 2.0, 0.5])
    kept = labels >= 0
    entropy = surprises(x[kept], labels[kept])
    expected = (weight[labels[kept]] * (1 - np.exp(-entropy)) ** 2 * entropy).sum()
    Op("ai.tenon.FocalLoss", x, labels, weight=weight.tolist()).check(expected, weight[labels[kept]].sum())


def test_next_token():
    logits, ids = random(2, 5, 7), random(2, 5, dtype=np.int64, low=0, high=7)
    mask = (np.arange(5) < [[5], [3]]).astype(np.int64)
    expected = (surprises(logits[:, :-1], ids[:, 1:]) * mask[:, 1:]).sum()
    Op("ai.tenon.NextTokenLoss", logits, ids, mask).check(expected, 6.0)


HEAD = """g (float[B, T, 4] hidden, float[4, {0}] w, float[{0}] b, int64[B, T] ids, bool[B, T] mask)
    => (float sum, float count) {{
    product = MatMul(hidden, w)  logits = Add(product, b)
    sum, count = ai.tenon.NextTokenLoss(logits, ids, mask) }}"""


@pytest.mark.parametrize("words, tokens, lengths", [(7, 5, [5, 2]), (7, 3, [1, 0]), (70_000, 140, [140, 30])])
def test_next_token_makes_the_logits_in_parts(words, tokens, lengths):
    """The last vocabulary is so large that its rows make two parts."""
    hidden, w, b = random(2, tokens, 4), random(4, words), random(words)
    ids, mask = random(2, tokens, dtype=np.int64, low=0, high=words), np.arange(tokens) < np.c_[lengths]
    rows, labels = hidden[:, :-1][mask[:, 1:]], ids[:, 1:][mask[:, 1:]]
    logits = rows.astype(float) @ w + b
    slopes = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    slopes[np.arange(len(labels)), labels] -= 1
    hidden_slopes = np.zeros(hidden.shape)
    hidden_slopes[:, :-1][mask[:, 1:]] = slopes @ w.T

    case = Text(HEAD.format(words), hidden=hidden, w=w, b=b, ids=ids, mask=mask)
    total, count = case.run()
    assert (total, count) == (pytest.approx(surprises(logits, labels).sum(), 1e-5), len(labels))
    found = case.gradients(np.float32(1), wrt=["hidden", "w", "b"])
    assert_close(found, [hidden_slopes, rows.T @ slopes, slopes.sum(axis=0)], 1e-4)


def test_next_token_names_a_token_that_the_model_lacks():
    Op("ai.tenon.NextTokenLoss", random(1, 3, 7), np.array([[0, 9, 1]])).refuses("9")
