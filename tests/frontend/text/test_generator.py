"""tenon.Generator and `tenon generate`, on decoders that are small enough to work out in NumPy."""

import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tokenizers
from onnx import numpy_helper
from tokenizers import decoders, models, pre_tokenizers

import tenon
from support import assert_close, cli, random
from support.microsoft import run_in_onnxruntime

WORDS, WIDTH, CONTEXT, END = 257, 8, 400, 256
chance = np.random.default_rng(0)
WEIGHTS = {
    "words": chance.normal(size=(WORDS, WIDTH)).astype(np.float32),
    "places": chance.normal(size=(CONTEXT, WIDTH)).astype(np.float32),
    "head": chance.normal(size=(WIDTH, WORDS)).astype(np.float32),
}


def reference_logits(tokens):
    x = WEIGHTS["words"][tokens] + WEIGHTS["places"][: len(tokens)]
    weights = np.exp(x.astype(float) @ x[-1] * 0.125)
    return ((x[-1] + weights / weights.sum() @ x) @ WEIGHTS["head"]).astype(np.float32)


def reference_tokens(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(tokens).argmax()))
    return tokens[len(prompt) :]


JOINS = {
    "cache": "keys = Concat <axis = 1> (past, x)",
    "none": "keys = Identity(x)",
    "merged": """keys = If (use_cache_branch) <
        then_branch = later () => (float[B, T, 8] joined) { joined = Concat <axis = 1> (past, x) },
        else_branch = first () => (float[B, T, 8] alone) { alone = Identity(x) }>""",
}


def decoder(form="cache", ids="int64", ending="logits = MatMul(hidden, head)", logits="float"):
    inputs = (
        "" if form == "none" else ", float[B, P, 8] past" + (", bool[1] use_cache_branch" if form == "merged" else "")
    )
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18]>
        decoder ({ids}[B, S] input_ids, {ids}[B, T] attention_mask, {ids}[B, S] position_ids {inputs})
            => ({logits}[B, S, {WORDS}] logits {"" if form == "none" else ", float[B, T, 8] keys"})
            <int64 one = {{1}}, int64[1] last = {{-1}}, float scale = {{0.125}}, float low = {{-1e30}}> {{
          meanings = Gather(words, input_ids)
          offsets = Gather(places, position_ids)
          x = Add(meanings, offsets)
          {JOINS[form]}
          turned = Transpose <perm = [0, 2, 1]> (keys)
          products = MatMul(x, turned)
          scores = Mul(products, scale)
          columns = CumSum <exclusive = 1> (attention_mask, one)
          rows = Unsqueeze(position_ids, last)
          seen = LessOrEqual(columns, rows)
          masked = Where(seen, scores, low)
          shares = Softmax(masked)
          mixed = MatMul(shares, keys)
          hidden = Add(x, mixed)
          {ending}
        }}""")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    rename(model.graph, {"past": "past_key_values.0.key", "keys": "present.0.key"})
    return model


def rename(graph, names):
    for value in [*graph.input, *graph.output]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            rename(attribute.g, names)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


TOKENIZER = byte_tokenizer()
ONCE = TOKENIZER.encode("Once").ids


def expected_text(prompt, count):
    return TOKENIZER.decode(reference_tokens(TOKENIZER.encode(prompt).ids, count))


def write_json(file, **content):
    file.write_text(json.dumps(content))


@pytest.fixture
def folder(tmp_path):
    onnx.save(decoder(), tmp_path / "model.onnx")
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "config.json", max_position_embeddings=CONTEXT)
    return tmp_path


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"form": "none"},
        {"form": "merged"},
        {"ids": "int32"},
        {"ending": "wide = MatMul(hidden, head)  logits = Cast <to = 10> (wide)", "logits": "float16"},
    ],
)
def test_logits_whatever_the_parts(folder, variant):
    onnx.save(decoder(**variant), folder / "model.onnx")
    tokens = np.random.default_rng(1).integers(WORDS, size=CONTEXT).tolist()
    sequence = tenon.Generator(folder).sequence()
    for end in (3, 4, 5, 9, 300, 301):
        logits = sequence.feed(tokens[len(sequence) : end])
        assert logits.dtype == np.float32
        np.testing.assert_allclose(logits, reference_logits(tokens[:end]), atol=2e-2 if "logits" in variant else 1e-4)


def test_a_head_that_mixes_tokens_sees_them_all(folder):
    ending = "each = MatMul(hidden, head)  sums = CumSum(each, one)  logits = Add(each, sums)"
    onnx.save(decoder("none", ending=ending), folder / "model.onnx")
    each = [reference_logits(ONCE[: end + 1]) for end in range(len(ONCE))]
    assert_close(tenon.Generator(folder).sequence().feed(ONCE), sum(each) + each[-1], 1e-4)


def test_greedy_text_streams_whole_characters(folder):
    pieces = list(tenon.Generator(folder).generate("Once", max_tokens=300))
    assert "".join(pieces) == expected_text("Once", 300)
    assert 100 < len(pieces) < 300


def test_streaming_keeps_the_space_after_the_prompt(folder):
    tokenizer = tokenizers.Tokenizer(models.Unigram([(f"▁w{i}", -1.0) for i in range(WORDS)], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert list(tenon.Generator(folder).generate("w1 w2", max_tokens=5)) == [
        f" w{i}" for i in reference_tokens([1, 2], 5)
    ]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "genai_config.json"])
def test_stop_and_start_tokens(folder, file):
    tokens = reference_tokens([END], 10)
    said = {"bos_token_id": END, "eos_token_id": [END, tokens[-1]]}
    write_json(folder / file, **({"model": said} if file == "genai_config.json" else said))
    assert "".join(tenon.Generator(folder).generate("")) == TOKENIZER.decode(tokens[: tokens.index(tokens[-1])])


def test_stops_where_the_context_ends(folder):
    write_json(folder / "config.json", n_positions=10)
    assert "".join(tenon.Generator(folder).generate("Once")) == expected_text("Once", 7)


@pytest.mark.parametrize(
    "options", [{"temperature": 3}, {"top_k": 3}, {"temperature": 2, "top_p": 0.6}, {"top_k": 5, "top_p": 0.9}]
)
def test_sampling_follows_the_probabilities(folder, options):
    tokenizers.Tokenizer(models.BPE({str(i): i for i in range(WORDS)}, [])).save(str(folder / "tokenizer.json"))
    generator, draws = tenon.Generator(folder), 1500
    drawn = Counter(int(next(generator.generate(ONCE, seed=seed, **options))) for seed in range(draws))
    logits = reference_logits(ONCE).astype(float)
    order = np.argsort(-logits)[: options.get("top_k")]
    weights = np.exp(logits[order] / options.get("temperature", 1))
    weights = weights[np.cumsum(weights) - weights < options.get("top_p", 1) * weights.sum()]
    assert set(drawn) <= set(order[: len(weights)])
    for token, share in zip(order, weights / weights.sum(), strict=False):
        assert abs(drawn[token] - draws * share) < 4 * np.sqrt(draws * share) + 2


def test_a_seed_repeats_its_text(folder):
    def text(generator, **options):
        return "".join(generator.generate("Once", max_tokens=20, temperature=3, **options))

    generator = tenon.Generator(folder)
    assert text(generator, seed=1) == text(tenon.Generator(folder, seed=1)) != text(generator, seed=2)


def test_threads_give_what_each_gives_alone(folder):
    generator, prompts = tenon.Generator(folder, threads=2), ["Once", "Twice upon a time"] * 2
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(lambda prompt: "".join(generator.generate(prompt, max_tokens=100)), prompts))
    assert texts == [expected_text(prompt, 100) for prompt in prompts]


def test_a_signal_stops_a_long_run(folder):
    spin = """forever = Constant <value = int64 {1000000000000}> ()
        spun = Loop (forever, , hidden) <
          body = body (int64 i, bool go, float[B, S, 8] h) => (bool on, float[B, S, 8] t) {
            on = Identity(go)  t = Tanh(h) }>
        logits = MatMul(spun, head)"""
    onnx.save(decoder(ending=spin), folder / "model.onnx")
    sequence = tenon.Generator(folder).sequence()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            sequence.feed(ONCE)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert len(sequence) == 0


def test_chat(folder):
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.raises(tenon.Error, match="has no chat template"):
        tenon.Generator(folder).chat(messages)
    template = """{% for message in messages %}
        {% if message.role != 'user' %}{{ raise_exception('users only') }}{% endif %}
{{ message.content + eos_token }}{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"""
    write_json(folder / "tokenizer_config.json", chat_template=template, eos_token={"content": "<end>"})
    generator = tenon.Generator(folder)
    assert "".join(generator.chat(messages, max_tokens=20)) == expected_text("Hi<end>Answer:", 20)
    with pytest.raises(tenon.Error, match="users only"):
        generator.chat([{"role": "system", "content": ""}])
    (folder / "chat_template.jinja").write_text("{{ messages | tojson }}")
    assert tenon.Generator(folder).chat_prompt(messages) == json.dumps(messages)


def test_the_command(folder):
    done = cli("generate", folder, "--prompt", "-", "--max-tokens", 8, input="Once", encoding="utf-8")
    assert done.stdout.splitlines() == (expected_text("Once", 8) + "\n").splitlines()
    assert "prompt: 4 tokens" in done.stderr and "then: 7 tokens" in done.stderr
    options = {"max_tokens": 9, "temperature": 2, "top_k": 30, "top_p": 0.9, "seed": 5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    sampled = "".join(tenon.Generator(folder).generate("Once", **options))
    assert (
        cli("generate", folder, "--prompt", "Once", *flags, encoding="utf-8").stdout.splitlines()
        == (sampled + "\n").splitlines()
    )
    assert "not UTF-8" in cli("generate", folder, "--prompt", "a\udcff", status=1).stderr


def test_finding_the_decoder(folder):
    (folder / "onnx").mkdir()
    (folder / "onnx/other.onnx").write_bytes(b"")
    with pytest.raises(tenon.Error, match="several models.*model.onnx, onnx/other.onnx"):
        tenon.Generator(folder)
    assert tenon.Generator(folder, model="model.onnx").context_length == CONTEXT
    assert "did you mean 'model.onnx'" in cli("generate", folder, "--prompt=a", "--model=modl.onnx", status=1).stderr
    (folder / "model.onnx").replace(folder / "onnx/other.onnx")
    tenon.Generator(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(tenon.Error, match="has no tokenizer.json"):
        tenon.Generator(folder)
    (folder / "onnx/other.onnx").unlink()
    with pytest.raises(tenon.Error, match="has no decoder"):
        tenon.Generator(folder)


@pytest.mark.parametrize(
    ("names", "message"), [({"position_ids": "pixels"}, "input 'pixels'"), ({"logits": "y"}, "no output 'logits'")]
)
def test_refuses_another_kind_of_model(folder, names, message):
    model = decoder()
    rename(model.graph, names)
    onnx.save(model, folder / "model.onnx")
    with pytest.raises(tenon.Error, match=message):
        tenon.Generator(folder)


def test_refuses_a_vocabulary_that_does_not_fit(folder):
    tokenizers.Tokenizer(models.BPE({str(i): i for i in range(300)}, [])).save(str(folder / "tokenizer.json"))
    with pytest.raises(tenon.Error, match="300 tokens does not fit the model, which has 257"):
        tenon.Generator(folder)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a" * 401, {}, "401 tokens, but the model's context holds 400"),
        ("", {}, "the prompt is empty"),
        ([WORDS], {}, "has no token 257"),
        ([-1], {}, "has no token -1"),
        ("a", {"temperature": -1}, "temperature is -1"),
        ("a", {"top_p": 0}, "top_p is 0"),
        ("a", {"top_k": -1}, "top_k is -1"),
        ("a", {"max_tokens": -1}, "max_tokens is -1"),
    ],
)
def test_refuses_a_request(folder, prompt, options, message):
    with pytest.raises(tenon.Error, match=message):
        tenon.Generator(folder).generate(prompt, **options)


@pytest.mark.parametrize("window", [-1, 5])
def test_group_query_attention_as_genai_writes_it(folder, window):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 21, "com.microsoft" : 1]>
        decoder (int64[B, S] input_ids, int64[B, T] attention_mask, float[B, 2, P, 16] pk, float[B, 2, P, 16] pv)
            => (float[B, S, {WORDS}] logits, float[B, 2, T, 16] k, float[B, 2, T, 16] v)
            <int64[1] ones = {{1}}, int64 one = {{1}}> {{
          lengths = ReduceSum <keepdims = 0> (attention_mask, ones)
          lasts = Sub(lengths, ones)
          lasts32 = Cast <to = 6> (lasts)
          shape = Shape(attention_mask)
          total = Gather(shape, one)
          total32 = Cast <to = 6> (total)
          qkv = Gather(words, input_ids)
          y, k, v = com.microsoft.GroupQueryAttention <num_heads = 6, kv_num_heads = 2, do_rotary = 1,
              local_window_size = {window}> (qkv, , , pk, pv, lasts32, total32, cos, sin)
          logits = MatMul(y, head)
        }}""")
    weights = {"words": (WORDS, 160), "cos": (CONTEXT, 8), "sin": (CONTEXT, 8), "head": (96, WORDS)}
    model.graph.initializer.extend(numpy_helper.from_array(random(*shape) / 2, name) for name, shape in weights.items())
    caches = {"pk": "past_key_values.0.key", "pv": "past_key_values.0.value"}
    rename(model.graph, caches | {"k": "present.0.key", "v": "present.0.value"})
    onnx.save(model, folder / "model.onnx")
    ids = random(1, 302, dtype=np.int64, low=0, high=WORDS)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)} | {
        name: random(1, 2, 0, 16) for name in caches.values()
    }
    expected = run_in_onnxruntime(model, feed)[0][0]
    sequence = tenon.Generator(folder).sequence()
    for end in (1, 2, 9, 10, 300, 301, 302):
        assert_close(sequence.feed(ids[0, len(sequence) : end].tolist()), expected[end - 1], 1e-4)
