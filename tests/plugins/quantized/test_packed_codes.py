"""Pack, Unpack and DequantizePacked."""

import numpy as np
import pytest

from support import Op, random
from support.peers import reference_outputs

# The elements and the bytes of a block
FORMATS = {"q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "q8_1": (32, 36)}
FORMATS |= {"q1_0": (128, 18), "q2_0": (64, 18), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144)}
FORMATS |= {"q5_k": (256, 176), "q6_k": (256, 210), "q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136)}
FORMATS |= {"tq1_0": (256, 54), "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36)}


@pytest.mark.parametrize("coding", [{"bits": 1}, {"bits": 3}, {"bits": 8}, {"radix": 3, "group_size": 5}])
@pytest.mark.parametrize(("axis", "word"), [(-1, 2), (0, 12), (1, 12)])
def test_codes_make_the_round_trip(coding, axis, word):
    x = random(7, 11, 19, dtype=np.uint8, low=0, high=coding.get("radix") or 2 ** coding["bits"])
    case = Op("Pack", x, opset=29, axis=axis, output_type=word, **coding)
    (words,) = reference_outputs(case)
    case.check(words)
    Op("Unpack", words, x.shape[axis], opset=29, axis=axis, **coding).check(x)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gguf_blocks(name):
    elements, size = FORMATS[name]
    x = random(12 * size, dtype=np.uint8, low=0, high=256)
    case = Op("DequantizePacked", x, opset=29, format=f"gguf:{name}", shape=[4, 3 * elements])
    case.check_values(*reference_outputs(case), tolerance=1e-6)


def test_refusals():
    x = np.zeros(18, np.uint8)
    Op("Pack", x + 4, opset=29, bits=2).refuses("code 4", "radix 4")
    Op("Unpack", x, 100, opset=29, bits=2).refuses("18 words", "100 codes take 25")
    Op("DequantizePacked", x, opset=29, format="gguf:q4_0", shape=[64]).refuses("[18]", "[36]")
    Op("DequantizePacked", x, opset=29, format="gguf:iq1_s", shape=[256]).refuses("'gguf:iq1_s' is not supported")
