"""Text as tokens beside `tokenizers`, and the inputs that follow from them."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from support import random
from support.tables import Echo, TableProject, write_csv

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *"abcdefgh"]
RECIPE = {"type": "tokens", "column": "text", "tokenizer": "tokenizer.json", "mask": "attention_mask"}


@pytest.fixture(autouse=True)
def tokenizer(tmp_path):
    made = tokenizers.Tokenizer(models.WordPiece({word: i for i, word in enumerate(WORDS)}, unk_token="[UNK]"))
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.add_special_tokens(WORDS[:4])
    made.save(str(tmp_path / "tokenizer.json"))
    return made


def test_tokens_are_cut_and_padded_as_by_tokenizers(tmp_path, tokenizer):
    texts = ["a b", 'c, "d"\ne', "a b c d e f g h a b c d", "h"]
    write_csv(tmp_path / "t.csv", [["text"], *([text] for text in texts)])
    names = ["input_ids", "attention_mask", "position_ids", "token_type_ids"]
    inputs = dict.fromkeys(names, "int64[N, T]") | {"n": "int64[N]"}
    echo = Echo(tmp_path, inputs, arrays={"input_ids": RECIPE | {"max_length": 9, "lengths": "n"}})
    found = echo.arrays("t.csv")
    tokenizer.enable_truncation(9)
    tokenizer.enable_padding(pad_id=3)
    expected = tokenizer.encode_batch(texts)
    assert found["input_ids"].tolist() == [each.ids for each in expected]
    assert found["attention_mask"].tolist() == [each.attention_mask for each in expected]
    assert found["n"].tolist() == [4, 8, 9, 3]
    assert found["position_ids"].tolist() == [list(range(9))] * 4 and not found["token_type_ids"].any()
    assert "`mask: attention_mask`" in echo.error("t.csv", "data.arrays.input_ids.mask=")


def test_buckets_pad_less_and_keep_every_sample(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 60, 203)
    write_csv(tmp_path / "t.csv", [["text"], *(["a " * length] for length in lengths)])
    # The loss is 1000 times the padded tokens, and the real ones.
    text = """g (int64[N, T] input_ids, float[N, T] attention_mask) => (float loss) <float big = {1000}> {
        size = Size(input_ids) padded = Cast<to = 1>(size) scaled = Mul(padded, big)
        weighted = Mul(attention_mask, w) real = ReduceSum<keepdims = 0>(weighted) loss = Add(scaled, real)
    }"""
    data = {"train": "t.csv", "arrays": {"input_ids": RECIPE}, "batch_size": 4}
    train = {"loss": {"output": "loss"}, "optimizer": {"type": "sgd", "lr": 0}, "epochs": 2, "trainable": ["w"]}
    project = TableProject(tmp_path, text, data, train, w=np.ones(1, np.float32))

    def tokens(*more):
        project("train", *more)
        return np.divmod(np.reshape(project.logged("loss"), (2, -1)), 1000)

    total = (lengths + 2).sum()
    padded, real = tokens()
    assert real.sum(axis=1).tolist() == [total, total] and padded[0].sum() > 1.4 * total
    padded, real = tokens("data.bucket=true")
    assert real.sum(axis=1).tolist() == [total, total] and padded[0].sum() < 1.1 * total
    assert padded[0].tolist() != padded[1].tolist() and padded[0, :32].tolist() != sorted(padded[0, :32])


def test_a_prompt_is_read_but_not_scored(tmp_path):
    pairs = [("a b c", "d e"), ("f", "g h a b"), ("", "c")]
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"q": q, "text": a}) + "\n" for q, a in pairs))
    text = """g (int64[N, T] input_ids, float[N, 2, P, 4] "past_key_values.0.key") => (float[N, T, 12] logits) {
        rows = Gather(table, input_ids) past = ReduceSum<keepdims = 0>("past_key_values.0.key") logits = Add(rows, past)
    }"""
    data = {"train": "t.jsonl", "arrays": {"input_ids": RECIPE | {"prompt_column": "q"}}, "batch_size": 3}
    loss = {"type": "next_token", "output": "logits", "target": "input_ids", "mask": "attention_mask"}
    table = random(12, 12)
    project = TableProject(tmp_path, text, data, {"loss": loss, "optimizer": "sgd"}, table=table)
    project("train")
    surprise = np.log(np.exp(table).sum(axis=1, keepdims=True)) - table
    terms = []
    for prompt, answer in pairs:
        ids = [WORDS.index(word) for word in ["[CLS]", *prompt.split(), *answer.split(), "[SEP]"]]
        terms += [surprise[ids[i - 1], ids[i]] for i in range(1 + len(prompt.split()), len(ids))]
    assert project.logged("loss") == pytest.approx([np.mean(terms)], 1e-5)
