import numpy as np
import pytest
from onnx import TensorProto

from support import Const, assert_close, random
from support.microsoft import Microsoft

BATCH, LENGTH, HEADS, SIZE = 2, 3, 2, 4
WIDTH = HEADS * SIZE


def masks(keys):
    """Every form, none of which hides a query's first key that it could see."""
    full = random(BATCH, LENGTH, keys, dtype=np.int32, low=0, high=2)
    full[..., 0] = 1
    return {
        "none": None,
        "ends": np.int32([keys, 2]),
        "ends and starts": np.int32([keys, keys - 1, 1, 0]),
        "keys": full[:, 0],
        "queries and keys": full,
    }


def projection(columns=3 * WIDTH):
    return random(BATCH, LENGTH, 5), Const(random(5, columns) / 2), Const(random(columns))


@pytest.mark.parametrize("mask", masks(3))
@pytest.mark.parametrize("past", [0, 2])
def test_attention_masks(mask, past):
    operands = masks(LENGTH + past)[mask], random(2, BATCH, HEADS, past, SIZE) if past else None
    Microsoft("Attention", *projection(), *operands, num_heads=HEADS, outputs=2 if past else 1).agrees()


@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize("fixed", [False, True])
def test_unidirectional_attention_with_a_past_or_a_bias(past, fixed):
    keys = LENGTH + past
    operands = (
        masks(keys)["keys"],
        random(2, BATCH, HEADS, past, SIZE) if past else None,
        None if past else random(1, HEADS, LENGTH, keys),
    )
    attributes = {"num_heads": HEADS, "unidirectional": 1, "scale": 0.3, "outputs": 2, "fixed": fixed}
    Microsoft("Attention", *projection(), *operands, **attributes).agrees()


def test_attention_with_wider_values_and_a_mild_mask():
    attributes = {"num_heads": HEADS, "qkv_hidden_sizes": [WIDTH, WIDTH, 12], "mask_filter_value": -1.0}
    Microsoft("Attention", *projection(2 * WIDTH + 12), masks(LENGTH)["keys"], **attributes).agrees()


# ONNX Runtime has the next three only on GPUs, so each is held to another spelling that its CPU kernels run.


def test_attention_with_a_shared_buffer():
    operands, buffer = projection(), random(2, BATCH, HEADS, 7, SIZE)
    attributes = {"num_heads": HEADS, "unidirectional": 1, "outputs": 2}
    y, present = Microsoft("Attention", *operands, None, buffer[:, :, :, :2], **attributes).reference()
    shared = Microsoft(
        "Attention", *operands, None, buffer, None, np.int32(2), past_present_share_buffer=1, **attributes
    )
    shared.check(y, np.concatenate([present, buffer[:, :, :, 5:]], 3))


def test_attention_with_a_mask_for_the_longest_sequence():
    operands, past = projection(), random(2, BATCH, HEADS, 2, SIZE)
    mask = np.tril(np.ones((BATCH, 1, 8, 8), np.int32))
    expected = Microsoft("Attention", *operands, mask[:, 0, 2:5, :5], past, num_heads=HEADS, outputs=2).reference()
    Microsoft("Attention", *operands, mask, past, num_heads=HEADS).check(*expected)


def test_rotary_attention():
    x, w, b = projection()
    q, k, v = np.split(x @ w.value + b.value, 3, -1)
    angles = np.arange(LENGTH, dtype=np.float32)[:, None] / np.float32([1, 100])
    q, k = (Microsoft("RotaryEmbedding", part, [0], np.cos(angles), np.sin(angles)).reference()[0] for part in (q, k))
    expected = Microsoft("MultiHeadAttention", q, k, v, num_heads=HEADS).reference()
    Microsoft("Attention", x, w, b, num_heads=HEADS, do_rotary=1).check(*expected)


@pytest.mark.parametrize("dtype, columns", [(np.uint8, ()), (np.int8, (3 * WIDTH,))])
@pytest.mark.parametrize("has_options", [False, True])
def test_quantized_attention(dtype, columns, has_options):
    x = random(BATCH, LENGTH, 5, dtype=np.uint8, low=0, high=256)
    w, scale = random(5, 3 * WIDTH, dtype=dtype, low=0, high=64), random(*columns, low=0.005, high=0.01)
    operands = [x, Const(w), random(3 * WIDTH), np.float32(0.01), Const(scale)]
    if has_options:
        zero_points = np.uint8(120), Const(random(*columns, dtype=dtype, low=20, high=40))
        operands += [np.int32([5, 4]), *zero_points, random(2, BATCH, HEADS, 2, SIZE)]
    attributes = {"num_heads": HEADS, "unidirectional": int(has_options), "outputs": 1 + has_options}
    Microsoft("QAttention", *operands, **attributes).agrees(wrt=[2])


def cross(keys=5, value_width=WIDTH):
    return random(BATCH, LENGTH, WIDTH), random(BATCH, keys, WIDTH), random(BATCH, keys, value_width)


@pytest.mark.parametrize("mask", ["none", "ends", "keys", "queries and keys"])
def test_multi_head_attention(mask):
    operands = *cross(5, 6), random(2 * WIDTH + 6), masks(5)[mask], random(BATCH, 1, LENGTH, 5)
    Microsoft("MultiHeadAttention", *operands, num_heads=HEADS, scale=0.4).agrees()


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("past", [None, 0, 4])
def test_multi_head_attention_with_a_past(unidirectional, past):
    cache = [] if past is None else list(random(2, BATCH, HEADS, past, SIZE))
    attributes = {"num_heads": HEADS, "unidirectional": unidirectional, "outputs": 3}
    Microsoft("MultiHeadAttention", *cross(LENGTH), None, None, None, *cache, **attributes).agrees()


def test_multi_head_attention_shows_its_scores():
    operands = *cross(LENGTH), None, None, random(1, 1, LENGTH, 5), *random(2, BATCH, HEADS, 2, SIZE)
    case = Microsoft("MultiHeadAttention", *operands, num_heads=HEADS, outputs=4)
    case.model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    case.agrees()


def test_multi_head_attention_on_keys_that_have_their_heads():
    q, (k, v) = random(BATCH, LENGTH, WIDTH), random(2, BATCH, HEADS, 5, SIZE)
    Microsoft("MultiHeadAttention", q, k, v, random(3 * WIDTH), num_heads=HEADS).agrees()


def test_multi_head_attention_on_packed_inputs():
    q, k, v = cross(LENGTH)
    expected = Microsoft("MultiHeadAttention", q, k, v, np.zeros(3 * WIDTH, np.float32), num_heads=HEADS).reference()
    packed = np.stack([part.reshape(BATCH, LENGTH, HEADS, SIZE) for part in (q, k, v)], 3)
    Microsoft("MultiHeadAttention", packed, num_heads=HEADS).check(*expected)
    Microsoft("MultiHeadAttention", q, packed[:, :, :, 1:], num_heads=HEADS).check(*expected)


def test_multi_head_attention_follows_beams():
    (q, k, v), past = random(3, 4, 1, WIDTH), random(2, 4, HEADS, 6, SIZE)
    sources = random(2, 2, 6, dtype=np.int32, low=0, high=2)
    case = Microsoft("MultiHeadAttention", q, k, v, None, None, None, *past, np.int32([3]), sources, num_heads=HEADS)
    beams = (sources + [[[0]], [[2]]]).reshape(4, 1, 6, 1)
    followed = [np.take_along_axis(part, beams, 0)[:, :, :3] for part in past]
    plain = Microsoft("MultiHeadAttention", q, k, v, None, None, None, *followed, num_heads=HEADS, outputs=3)
    case.check(plain.reference()[0])


@pytest.mark.parametrize("shape", [(BATCH, LENGTH, 16), (BATCH, 2, LENGTH, 8)])
@pytest.mark.parametrize("positions", [[2], [[0, 1, 2], [6, 4, 4]]])
@pytest.mark.parametrize("interleaved, rotated", [(0, None), (1, None), (0, 4), (1, 4)])
def test_rotary_embedding(shape, positions, interleaved, rotated):
    tables = [Const(table) for table in random(2, 7, (rotated or 8) // 2)]
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotated, "num_heads": rotated and 2}
    Microsoft("RotaryEmbedding", random(*shape), positions, *tables, **attributes).agrees(wrt=[0])


GROUP_INPUTS = (
    "q k v past_key past_value seqlens total cos sin positions bias sink k_scale v_scale q_norm k_norm counts"
)


def grouped(lengths, new, past=None, size=16, packed=False, **keywords):
    """Four heads of queries share two. `lengths` count the past and the `new` tokens."""
    batch = len(lengths)
    operands = {"q": random(batch, new, 4 * size), "k": random(batch, new, 2 * size), "v": random(batch, new, 2 * size)}
    if packed:
        operands = {"q": np.concatenate(list(operands.values()), -1)}
    if past is not None:
        operands["past_key"], operands["past_value"] = random(2, batch, 2, past, size)
    operands |= {"seqlens": np.int32(lengths) - 1, "total": np.int32(max(lengths))}
    inputs = [keywords.pop(name, operands.get(name)) for name in GROUP_INPUTS.split()]
    while inputs[-1] is None:
        inputs.pop()
    return Microsoft("GroupQueryAttention", *inputs, **{"num_heads": 4, "kv_num_heads": 2, "outputs": 3} | keywords)


def assert_valid_rows_agree(case, queries, cached):
    """The rest of the results is unspecified."""
    expected = case.reference()
    for optimize in (False, True):
        got = case.run(optimize=optimize)
        assert [x.shape for x in got] == [x.shape for x in expected]
        for i, (rows, tokens) in enumerate(zip(queries, cached, strict=True)):
            assert_close(got[0][i, :rows], expected[0][i, :rows])
            assert_close([x[i, :, :tokens] for x in got[1:]], [x[i, :, :tokens] for x in expected[1:]])


STEPS = {"prompt": ([5, 5], 5, None), "empty past": ([4], 4, 0), "token": ([6, 6], 1, 5), "chunk": ([7], 3, 4)}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "fixed": True, "scale": 0.3},
        {"local_window_size": 2},
        {"softcap": 1.5},
        {"smooth_softmax": 1},
        {"causal": 0},
    ],
    ids=str,
)
def test_group_query_attention(step, options):
    grouped(*STEPS[step], **options).agrees()


def test_an_empty_past_need_not_know_the_size_of_its_heads():
    case = grouped(*STEPS["empty past"])
    expected = case.reference()
    case.feed["x3"] = case.feed["x4"] = random(1, 2, 0, 0)
    case.check(*expected, wrt=[0, 1, 2])


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("interleaved, size, has_positions", [(0, 16, False), (1, 32, False), (0, 16, True)])
def test_group_query_attention_rotates(step, interleaved, size, has_positions):
    lengths, new, past = STEPS[step]
    options = {"cos": Const(random(12, 8)), "sin": Const(random(12, 8)), "rotary_interleaved": interleaved}
    if has_positions:
        options["positions"] = random(len(lengths), new, dtype=np.int64, low=0, high=12)
    grouped(lengths, new, past, size, do_rotary=1, **options).agrees(wrt=[0, 1, 2])


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("qk_output", [1, 2])
def test_group_query_attention_with_a_bias_and_sinks(step, qk_output):
    lengths, new, past = STEPS[step]
    options = {"bias": random(1, 4, new, lengths[0]), "sink": random(4), "softcap": 2.0}
    grouped(lengths, new, past, qk_output=qk_output, outputs=4, **options).agrees()


@pytest.mark.parametrize("lengths, new, past", [([5, 2], 5, None), ([6, 3], 1, 5), ([4, 6], 1, 9), ([3, 2], 3, 9)])
def test_group_query_attention_on_sequences_of_unequal_length(lengths, new, past):
    case = grouped(lengths, new, past, cos=Const(random(9, 8)), sin=Const(random(9, 8)), do_rotary=1)
    assert_valid_rows_agree(case, np.minimum(lengths, new), lengths)
    case.check_gradient([0, 1, 2])


def test_group_query_attention_on_padded_chunks():
    counts, lengths = np.int32([3, 1, 0]), [7, 2, 4]
    options = {"cos": Const(random(9, 8)), "sin": Const(random(9, 8)), "do_rotary": 1, "local_window_size": 3}
    assert_valid_rows_agree(grouped(lengths, 3, 9, counts=counts, total=np.int32(9), **options), counts, lengths)


@pytest.mark.parametrize("lengths, new", [([3], 3), ([9], 9), ([6, 12], 1), ([7, 8], 1), ([13], 4)])
def test_group_query_attention_with_a_sliding_cache(lengths, new):
    bias = random(1, 1, new, max(lengths))
    case = grouped(lengths, new, 5, local_window_size=3, sliding_window_cache=1, bias=bias)
    kept = [length if length <= 5 else length - 3 * -((5 - length) // 3) for length in lengths]
    assert_valid_rows_agree(case, [new] * len(lengths), kept)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("granularity, scale_shape", [("PER_TENSOR", (1,)), ("PER_CHANNEL", (1, 2, 1, 16))])
@pytest.mark.parametrize("lengths, new, past", [([6], 1, 5), ([7], 3, 4), ([4], 4, 0)])
def test_group_query_attention_with_a_quantized_cache(bits, granularity, scale_shape, lengths, new, past):
    cache = random(2, 1, 2, past, 2 * bits, dtype=np.uint8, low=0, high=256).view(np.uint8 if bits == 4 else np.int8)
    scales = random(2, *scale_shape, low=1, high=2) / 2 ** (bits - 1)
    options = {"past_key": cache[0], "past_value": cache[1], "k_scale": scales[0], "v_scale": scales[1]}
    options |= {"k_quant_type": granularity, "v_quant_type": granularity, "kv_cache_bit_width": bits}
    case = grouped(lengths, new, past, **options)
    case.check_values(*case.reference())


def test_group_query_attention_normalizes_heads():
    def normalized(x, gain, epsilon):
        heads = x.reshape(1, 4, -1, 16)
        return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + np.float32(epsilon)) * gain).reshape(x.shape)

    q, (k, v), (q_norm, k_norm) = random(1, 4, 64), random(2, 1, 4, 32), random(2, 16)
    expected = grouped([4], 4, q=normalized(q, q_norm, 0.5), k=normalized(k, k_norm, 0.25), v=v).reference()
    epsilons = {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    grouped([4], 4, q=q, k=k, v=v, q_norm=q_norm, k_norm=k_norm, **epsilons).check(*expected)


def test_operands_that_do_not_fit_are_named():
    Microsoft("Attention", *projection(25), num_heads=HEADS).refuses("Attention", "25 columns")
    Microsoft("Attention", *projection(), np.int32([1, 2, 3]), num_heads=2, fixed=True).refuses("mask", "3 numbers")
    Microsoft("MultiHeadAttention", *cross(), num_heads=3, fixed=True).refuses("8", "3 groups")
    grouped([4], 4, kv_num_heads=3).refuses("num_heads", "kv_num_heads")
    grouped([4], 4, do_rotary=1).refuses("cos_cache")
    grouped([9], 1, 5, total=np.int32(6)).refuses("GroupQueryAttention")
