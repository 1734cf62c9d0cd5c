"""Sequences and optionals."""

import numpy as np
import pytest

from support import Op, Text, random


@pytest.mark.parametrize("position", [None, 0, 1, -1, -2])
def test_editing_a_sequence(position):
    items, extra = [random(2), random(3)], random(1)
    inserted, erased = list(items), list(items)
    inserted.insert(2 if position is None else position, extra)
    taken = erased.pop(-1 if position is None else position)
    Op("SequenceInsert", items, extra, position).check_values(inserted)
    Op("SequenceErase", items, position).check_values(erased)
    Op("SequenceAt", items, -1 if position is None else position).check_values(taken)
    Op("SequenceLength", items).check_values(np.int64(2))


def test_positions_are_checked():
    items = [random(2), random(3)]
    Op("SequenceAt", items, 2).refuses("position 2", "sequence of 2")
    Op("SequenceErase", items, -3).refuses("position -3")
    Op("SequenceInsert", items, random(1), 3).refuses("position 3")


@pytest.mark.parametrize("position", [0, 1, -1, -2])
def test_gradient_through_edits(position):
    model = """g (float[?] a, float[?] b, float[?] c, int64 at) => (float[?] joined, float[?] item) {
        pair = SequenceConstruct(a, b)
        three = SequenceInsert(pair, c, at)
        two = SequenceErase(three, at)
        joined = ConcatFromSequence <axis = 0> (two)
        item = SequenceAt(three, at)
    }"""
    a, b, c = random(1), random(2), random(3)
    items = [a, b]
    items.insert(position, c)
    item = items.pop(position)
    Text(model, a=a, b=b, c=c, at=position).check(np.concatenate(items), item)


@pytest.mark.parametrize(("split", "cuts"), [(None, 5), (2, [2, 4]), ([1, 0, 4], [1, 1])])
def test_split_and_join(split, cuts):
    x = random(2, 5)
    Op("SplitToSequence", x, split, axis=-1).check_values(np.split(x, cuts, -1))
    Op("ConcatFromSequence", np.split(x, cuts, -1), axis=1).check_values(x)


def test_unstack_and_stack():
    model = """g (float[?, ?] x) => (float[?, ?] y) {
        columns = SplitToSequence <axis = 1, keepdims = 0> (x)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (columns)
    }"""
    x = random(2, 3)
    Text(model, x=x).check(x.T)


def test_split_and_join_refusals():
    Op("SplitToSequence", random(5), [2, 2]).refuses("[2, 2]", "5")
    Op("SplitToSequence", random(5), 0).refuses("positive")
    Op("ConcatFromSequence", [random(2, 3), random(2, 4)], axis=0).refuses("[2, 3]", "[2, 4]")


def test_a_loop_that_appends_to_a_list():
    model = """g (float[2] x, float[2, 2] w) => (float[?, ?] y) <int64 three = {3}> {
        empty = SequenceEmpty <dtype = 1> ()
        last, list = Loop <body = step (int64 i, bool go, float[2] old, seq(float[2]) before)
            => (bool more, float[2] new, seq(float[2]) after) {
            more = Identity(go)
            new = Mul(old, x)
            after = SequenceInsert(before, new)
        }> (three, "", x, empty)
        stack = ConcatFromSequence <axis = 0, new_axis = 1> (list)
        y = MatMul(stack, w)
    }"""
    x, w = random(2), random(2, 2)
    Text(model, x=x, w=w).check(np.stack([x**2, x**3, x**4]) @ w)


def test_sequence_map():
    model = """g (float[?] x, float w, int64[?] first, int64[?] second) => (float[?] y) {
        a = SplitToSequence(x, first)
        b = SplitToSequence(x, second)
        mapped = SequenceMap <body = f (float[?] p, float[?] q, float scale) => (float[?] r) {
            product = Mul(p, q)
            r = Mul(product, scale)
        }> (a, b, w)
        y = ConcatFromSequence <axis = 0> (mapped)
    }"""
    x = random(5)
    Text(model, x=x, w=3.0, first=[2, 3], second=[2, 3]).check(3 * x * x)
    Text(model, x=x, w=3.0, first=[2, 3], second=[2, 3, 0]).refuses("SequenceMap", "position 2")


def test_optionals():
    model = """g (float[2] x) => (bool has, float[2] y) {
        held = Optional(x)
        has = OptionalHasElement(held)
        y = OptionalGetElement(held)
    }"""
    x = random(2)
    Text(model, x=x).check(True, x)
    Op("OptionalHasElement", None).check_values(False)


def test_an_empty_optional():
    model = "g (optional(float[2]) x) => ({} y) {{ y = {}(x) }}"
    Text(model.format("bool", "OptionalHasElement"), x=None).check_values(False)
    Text(model.format("float[2]", "OptionalGetElement"), x=None).refuses("holds nothing")
