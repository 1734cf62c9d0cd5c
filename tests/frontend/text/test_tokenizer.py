"""tenon.Tokenizer gives what the `tokenizers` package gives."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

import tenon
from support import ROOT

PUBLISHED = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
]
FRAGMENTS = [
    *"Hello world unbelievable I'm don't WE'LL it's 3.14 2024 1234567 a_b x+y=$5 ... ?! -- ## ##ing (a) ~^`|".split(),
    *"naïve Ångström İstanbul ΟΔΟΣ straße ǅ ﬁne ½ ² Ⅷ ٣٤ ｆｕｌｌ ｶﾞ ㍿ ﷺ ™ “quoted” — ¿ 。 привет שלום مرحبا".split(),
    *"你好世界 𠀀 豈 こんにちは 한국어 हिन्दी ภาษาไทย 😀 👍🏽 🇩🇪🇫🇷 ▁ ▁▁a Ġ".split(),
    *"<|endoftext|> <|im_start|> <|im_ [MASK] [mask] [UNK] <mask> <s> </s> <unk> <extra_id_1> <extra_id_10>".split(),
    *" \t\n\r\0\x01\x0b\x1c\x7f\x85\xa0\xad\u180e\u2003\u200b\u200d\u2028\u3000\ufeff\ufffd\ue000\u0301\U0010ffff",
    *[
        "  ",
        "     ",
        "\r\n",
        " \n\n ",
        "e\u0301",
        "a\u0307\u0323",
        "\u1112\u1161\u11ab",
        "👩\u200d👩\u200d👧",
        "❤\ufe0f",
    ],
    "x" * 101,
    *[" "] * 30,
]


def awkward_texts(count, extra=()):
    chance = random.Random(0)
    pool = [*FRAGMENTS, *extra]
    return ["", *pool, *("".join(chance.choices(pool, k=chance.randint(2, 12))) for _ in range(count))]


def assert_same(file, texts, tmp_path):
    assert_same_as_version_1(file, texts)
    assert_same_as_version_2(file, texts, tmp_path)


def assert_same_as_version_2(file, texts, tmp_path):
    """The newest `tokenizers` saves the file again. It is in another process, since the older one makes the files."""
    rewritten = tmp_path / "version-2.json"
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("newest_tokenizers.py"), file, rewritten],
        input=json.dumps(texts),
        env={"PYTHONPATH": ROOT / "build/venv/apart"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert json.loads(rewritten.read_text())["version"] == "2.0"
    ours = tenon.Tokenizer(rewritten)
    for text, (ids, decoded) in zip(texts, json.loads(done.stdout), strict=True):
        assert ours.encode(text) == ids, ascii(text[:200])
        assert ours.decode(ids) == decoded, ids


def assert_same_as_version_1(file, texts):
    ours, theirs = tenon.Tokenizer(file), tokenizers.Tokenizer.from_file(str(file))
    assert len(ours) == theirs.get_vocab_size()
    chance = random.Random(1)
    for text in texts:
        ids = theirs.encode(text).ids
        assert ours.encode(text) == ids, ascii(text[:200])
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False).ids
        # Part of a text's tokens makes broken characters.
        for some in (ids, [one for one in ids if chance.random() < 0.7]):
            assert ours.decode(some) == theirs.decode(some), some
            assert ours.decode(some, skip_special_tokens=False) == theirs.decode(some, skip_special_tokens=False), some


@pytest.mark.published
@pytest.mark.parametrize("name", PUBLISHED)
def test_published(name, tmp_path):
    # Quadratic time would not get through the long ones.
    long = [unit * 20_000 for unit in ("ab", " ", "\u0301\u0323")]
    assert_same(hf_hub_download(name, "tokenizer.json"), [*awkward_texts(400), *long], tmp_path)


def trained(model=None, trainer=None, **parts):
    tokenizer = tokenizers.Tokenizer(model or models.BPE(unk_token="<unk>"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    trainer = trainer or trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator(awkward_texts(100), trainer)
    return tokenizer


def saved(tokenizer, folder, change=lambda tree: None):
    tree = json.loads(tokenizer.to_str())
    change(tree)
    (folder / "tokenizer.json").write_text(json.dumps(tree))
    return folder / "tokenizer.json"


LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
LLAMA_3 += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
PARTS = [
    *({"normalizer": getattr(normalizers, name)()} for name in "NFC NFD NFKC NFKD Lowercase StripAccents".split()),
    {"normalizer": normalizers.Sequence([normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), "▁")])},
    {"normalizer": normalizers.BertNormalizer(lowercase=False)},
    {"normalizer": normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=False)},
    *(
        {"pre_tokenizer": pre_tokenizers.Split(pattern, behavior, invert)}
        for pattern, invert in ((" ", False), (Regex(r"[\da-e]"), True), (Regex("l*"), False))
        for behavior in BEHAVIORS
    ),
    {"pre_tokenizer": pre_tokenizers.Whitespace()},
    {"pre_tokenizer": pre_tokenizers.Digits()},
    {"pre_tokenizer": pre_tokenizers.Punctuation("contiguous")},
    {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True), "decoder": decoders.ByteLevel()},
    {
        "pre_tokenizer": pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(LLAMA_3), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        ),
        "post_processor": processors.Sequence([processors.ByteLevel(), processors.BertProcessing(("b", 2), ("a", 1))]),
    },
    *(
        {
            "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme=scheme, split=scheme != "first"),
            "decoder": decoders.Metaspace(prepend_scheme=scheme),
        }
        for scheme in ("always", "first", "never")
    ),
]


@pytest.mark.parametrize("parts", PARTS)
def test_parts(parts, tmp_path):
    # Its merges come from text that was not divided, so a boundary that is missed shows.
    tokenizer = trained(**{name: part for name, part in parts.items() if "Byte" in repr(part) or name == "normalizer"})
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    assert_same(saved(tokenizer, tmp_path), awkward_texts(150), tmp_path)


@pytest.mark.parametrize(
    "options", [{"byte_fallback": True}, {"fuse_unk": True, "ignore_merges": True}, {"unk_token": None}]
)
def test_metaspace_pairs_as_in_llama_2(options, tmp_path):
    specials = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = trained(
        trainer=trainers.BpeTrainer(vocab_size=500, limit_alphabet=60, special_tokens=specials, show_progress=False),
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        decoder=decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        ),
    )

    def change(tree):
        tree["model"].update(options)
        del tree["added_tokens"][1:]

    assert_same(saved(tokenizer, tmp_path, change), awkward_texts(150), tmp_path)


def test_pairs_with_a_prefix_and_a_suffix(tmp_path):
    marks = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>"], show_progress=False, **marks)
    tokenizer = trained(trainer=trainer, pre_tokenizer=pre_tokenizers.WhitespaceSplit())
    assert_same(saved(tokenizer, tmp_path), awkward_texts(150), tmp_path)


def test_unigram_that_spells_bytes(tmp_path):
    pieces = [("<unk>", 0.0), ("l", -3.0), ("ll", -4.0), ("o", -2.0), ("lo", -5.0), ("He", -1.0), ("世界", -2.0)]
    pieces += [(f"<0x{byte:02X}>", 0.0) for byte in range(0xF0)]
    assert_same(saved(tokenizers.Tokenizer(models.Unigram(pieces, 0, True)), tmp_path), awkward_texts(150), tmp_path)


def test_added_tokens(tmp_path):
    tokenizer = trained(normalizer=normalizers.Lowercase())
    tokenizer.add_tokens([AddedToken("WORD", single_word=True), AddedToken("<l>", lstrip=True), "pre", "prefix"])
    tokenizer.add_special_tokens([AddedToken("<R>", rstrip=True), AddedToken("<B>", lstrip=True, rstrip=True)])
    extra = ["word", "WORD", "<l>", "<L>", "<R>", "<r>", "<B>", "pre", "PREFIX"] * 8
    assert_same(saved(tokenizer, tmp_path), awkward_texts(400, extra), tmp_path)


@pytest.mark.parametrize("prepend", ["always", "first", "never"])
@pytest.mark.parametrize("spaces", ["only_space", "any_unicode"])
def test_parts_that_only_version_2_has(prepend, spaces, tmp_path):
    ends = {"Regex": {"pattern": r"^\s|\s$", "syntax": "fancy_regex"}}
    parts = {
        "version": "2.0",
        "normalizer": {"type": "Replace", "pattern": ends, "content": ""},
        "piece_normalizer": {"type": "Metaspace", "replacement": "▁", "prepend": prepend, "whitespace_match": spaces},
    }
    file = saved(trained(), tmp_path, lambda tree: tree.update(parts))
    assert_same_as_version_2(file, awkward_texts(150), tmp_path)


def split_by(pattern):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Nmt"}]}}, "normalizer.*'Nmt' is not supported"),
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "pre_tokenizer.*'UnicodeScripts' is not supported"),
        ({"post_processor": {"type": "Other"}}, "post_processor.*'Other' is not supported"),
        ({"decoder": {"type": "CTC"}}, "decoder.*'CTC' is not supported"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "/////w=="}}, "damaged"),
        ({"normalizer": {"type": "Prepend"}}, "'prepend' is missing"),
        (split_by(r"\h+"), r"'\\h' in a pattern is not supported"),
        (split_by({"pattern": r"\<a", "syntax": "fancy_regex"}), r"'\\<' in a pattern is not supported"),
        (split_by({"pattern": "a", "syntax": "posix"}), "the syntax 'posix' is not supported"),
        ({"piece_normalizer": {"type": "Other"}}, "piece_normalizer.*'Other' is not supported"),
        ({"version": "3.0"}, "its version is '3.0'"),
        (split_by("(a"), "is not valid"),
        ({"model": None}, "no 'model'"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}}}, "'WordLevel' is not supported"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "dropout": 0.1}}, "dropout is not supported"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a a"]}}, "lacks 'aa'"),
        ({"model": {"type": "BPE", "vocab": {"a": 0, "b": 0}}}, "both have the id 0"),
        ({"model": {"type": "BPE", "vocab": {"a": 2**40}}}, "ids are from 0 to"),
        ({"model": {"type": "BPE", "vocab": {"a" * 5000: 0}}}, "the limit is 4096"),
        ({"model": {"type": "Unigram", "vocab": [["a", "b"]]}}, "a number is expected"),
        ({"added_tokens": [{"id": 0, "content": "b"}]}, "which is that of 'a'"),
    ],
)
def test_refuses_a_file(change, message, tmp_path):
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}} | change))
    with pytest.raises(tenon.Error, match=f"tokenizer.json: .*{message}"):
        tenon.Tokenizer(file)


def test_refuses_an_id(tmp_path):
    tokenizer = tenon.Tokenizer(saved(tokenizers.Tokenizer(models.BPE({"a": 0}, [])), tmp_path))
    with pytest.raises(tenon.Error, match="there is no token 1"):
        tokenizer.decode([0, 1])
