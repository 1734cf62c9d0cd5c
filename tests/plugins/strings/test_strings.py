"""The ops on strings, and strings in the ops that move data."""

import numpy as np
import onnx
import pytest

import tenon
from support import Const, Op, Text, assert_close, cli, random
from support.peers import onnxruntime_outputs

WORDS = np.array([["", "Größe", "a\0b"], ["日本語", "x" * 100, "a b"]], object)
SENTENCES = np.array(["The cat, the HAT.", "", "  Ünï-code\u00a0and\ttabs ", "a,,b,"], object)


def test_moving():
    x = WORDS
    Op("Identity", x).check(x)
    Op("Reshape", Const(x), [-1]).check(x.ravel())
    Op("Transpose", x).check(x.T)
    Op("Concat", x, Const(x), axis=1).check(np.hstack([x, x]))
    Op("Split", x, axis=0, num_outputs=2).check(x[:1], x[1:])
    Op("Slice", x, [1], [3], [1]).check(x[:, 1:])
    Op("Gather", x, [2, 0], axis=1).check(x[:, [2, 0]])
    Op("GatherND", x, [[1, 0]]).check(x[1, :1])
    Op("ScatterElements", x, [[1, 0, 1]], x[:1]).check(np.array([x[0], ["", x[1, 1], "a\0b"]], object))
    Op("Tile", x, [2, 1]).check(np.tile(x, (2, 1)))
    Op("Expand", x[:1], [4, 3]).check(x[[0] * 4])
    Op("Pad", x, [0, 1, 0, 0]).check(np.hstack([x[[0, 0], :1], x]))
    Op("Compress", x, [False, True], axis=0).check(x[1:])
    Op("Where", [True, False, True], x, "-").check(np.where([True, False, True], x, "-"))
    Op("Equal", x, x[1]).check(x == x[1])
    Op("Unique", ["b", "a", "b", ""]).check(["", "a", "b"], [3, 1, 0], [2, 1, 2, 0], [1, 1, 2])
    Op("Constant", value_strings=["a", "é"]).check(["a", "é"])
    Op("ScatterElements", x, [[0, 0, 0]], x[:1], reduction="add").refuses("strings", "not combined")
    Op("Add", x, x).refuses("string")


def test_strings_outlive_the_bodies_that_make_them():
    model = """g (string[N] x) => (string last, string[N] all, string[M] joined) {
        empty = Constant <value_string = ""> ()
        last, all = Scan <num_scan_inputs = 1, body = b (string sofar, string word) => (string longer, string copy) {
            longer = StringConcat(sofar, word)
            copy = StringConcat(longer, word)
        }> (empty, x)
        parts = SplitToSequence(all)
        joined = ConcatFromSequence <axis = 0> (parts)
    }"""
    x = np.array([letter * 40 for letter in "abcdefg"], object)
    Text(model, x=x).check(x.sum(), x.cumsum() + x, x.cumsum() + x)


def test_results_outlive_their_session_and_inputs():
    case = Op("Slice", WORDS, [1], [2])
    session = tenon.InferenceSession(case.model)
    first = session.run(None, case.feed)[0]
    session.run(None, case.feed | {"x0": WORDS[::-1]})
    del session
    assert_close(first, WORDS[1:])


def test_what_python_may_give():
    session = tenon.InferenceSession(Op("Identity", ["a"]).model)
    for given in (["é", "b"], np.array(["é", "b"]), np.array(["é".encode(), b"b"]), np.array(["é", "b"], "T")):
        assert_close(session.run(None, {"x0": given})[0], np.array(["é", "b"], object))
    assert session.get_inputs()[0].type == "tensor(string)"
    with pytest.raises(tenon.Error, match="'x0' holds an object of type NoneType"):
        session.run(None, {"x0": ["a", None]})
    with pytest.raises(tenon.Error, match="float32"):
        session.run(None, {"x0": np.float32([1])})


def test_a_saved_model_keeps_its_strings():
    b = tenon.Builder()
    b.output(b.StringConcat(b.input("x", str, [3]), b.constant(WORDS)))
    saved = onnx.load_from_string(b.to_bytes())
    onnx.checker.check_model(saved)
    Text(saved, x=WORDS[1]).check(WORDS[1] + WORDS)


@pytest.mark.parametrize("stored", [lambda x: x, np.asfortranarray, lambda x: x.astype(">U100"), np.char.encode])
def test_the_command_reads_and_writes_strings(tmp_path, stored):
    x = WORDS.astype(str)
    onnx.save(Op("Transpose", x).model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", stored(x))
    cli("run", "model.onnx", "-i", "x.npy", "-o", "y.npz", cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y0"], x.T)
    assert '["", "日本語"]' in cli("run", "model.onnx", "-i", "x.npy", cwd=tmp_path).stdout
    assert "string" in cli("run", "model.onnx", "-i", "x.npy", "-o", "y.safetensors", cwd=tmp_path, status=1).stderr


def test_casts():
    to = onnx.TensorProto
    numbers = np.float32([0.1, -314.15927, 3, np.inf, -np.inf, np.nan])
    Op("Cast", numbers, to=to.STRING).check(["0.1", "-314.15927", "3", "INF", "-INF", "NaN"])
    Op("Cast", np.int8([-128, 7]), to=to.STRING).check(["-128", "7"])
    Op("Cast", ["1e-5", " +2.5", "+INF", "-inf", "nan"], to=to.FLOAT).check([1e-5, 2.5, np.inf, -np.inf, np.nan])
    Op("Cast", ["9007199254740993", "100.5", "-3"], to=to.INT64).check([9007199254740993, 100, -3])
    Op("Cast", ["1.5"], to=to.FLOAT16).check(np.float16([1.5]))
    Op("Cast", ["1x"], to=to.FLOAT).refuses("'1x' is not a number")
    x = random(100, dtype=np.float64) * 10.0 ** np.arange(-300, 300, 6)
    np.testing.assert_array_equal(Op("Cast", Op("Cast", x, to=to.STRING).run()[0], to=to.DOUBLE).run()[0], x)


@pytest.mark.parametrize("delimiter", [None, ",", "he "])
@pytest.mark.parametrize("limit", [None, 0, 1])
def test_split(delimiter, limit):
    rows = [sentence.split(delimiter, -1 if limit is None else limit) for sentence in SENTENCES]
    padded = [row + [""] * (max(map(len, rows)) - len(row)) for row in rows]
    Op("StringSplit", SENTENCES, delimiter=delimiter, maxsplit=limit).check(padded, [len(row) for row in rows])


def test_normalizer():
    x = ["Über", "ÜBER", "", "Ωmega"]
    Op("StringNormalizer", x, stopwords=["über"], case_change_action="LOWER").check(["", "ωmega"])
    Op("StringNormalizer", [x], stopwords=["ÜBER"], is_case_sensitive=1).check([["Über", "", "Ωmega"]])
    Op("StringNormalizer", x[:2], stopwords=["über"]).check([""])
    Op("StringNormalizer", x, locale="tr_TR").refuses("'tr_TR'")
    Op("StringNormalizer", np.array([b"\xff"], object), case_change_action="UPPER").refuses("UTF-8")


def test_patterns():
    Op("RegexFullMatch", WORDS, pattern=r"\pL+").check([[False, True, False], [True, True, False]])
    Op("RegexFullMatch", WORDS, pattern="(a").refuses("'(a' is not valid")


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z]+", "mincharnum": 3},
        {"tokenexp": "a|an|and", "mincharnum": 1},
        {"tokenexp": ".", "mincharnum": 1},
        {"tokenexp": "absent", "mincharnum": 1},
        {"separators": [""], "mincharnum": 1},
        {"separators": [" ", "[,.]"], "mincharnum": 2},
    ],
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokenizer(attributes, mark):
    case = Op("com.microsoft.Tokenizer", SENTENCES.reshape(2, 2), mark=mark, pad_value="#", **attributes)
    case.check(*onnxruntime_outputs(case))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skip"), [(1, 1, 2), (1, 3, 0), (1, 2, 2), (2, 3, 1)])
@pytest.mark.parametrize("kind", [int, str])
def test_ngrams(mode, shortest, longest, skip, kind):
    pool = {"pool_int64s" if kind is int else "pool_strings": [*map(kind, [0, 2, 0, 1, 1, 1, 2, 0, 0, 1, 2])]}
    attributes = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skip, "mode": mode}
    attributes |= {
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [3, 0, 5, 1, 2, 4],
        "weights": np.arange(1.0, 7).tolist(),
    }
    case = Op("TfIdfVectorizer", random(5, 30, dtype=np.int64, low=0, high=4).astype(kind), **pool, **attributes)
    case.check(*onnxruntime_outputs(case))


@pytest.mark.parametrize("x", [WORDS, SENTENCES, np.int32([-1, 7]), np.int64([2**40]), np.float32([0.5])])
@pytest.mark.parametrize(("positive", "seed"), [(0, 0), (1, 42)])
def test_hashes(x, positive, seed):
    case = Op("com.microsoft.MurmurHash3", x, positive=positive, seed=seed)
    case.check(*onnxruntime_outputs(case))
