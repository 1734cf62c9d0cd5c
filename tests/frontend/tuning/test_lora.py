"""LoRA and a new head on a classifier of two layers, against NumPy."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from safetensors.numpy import load_file, save_file

import tenon
from support import assert_close, cli, parse, random
from support.training import CROSS_ENTROPY, weights_of

NETWORK = """g (float[N, 32] x) => (float[N, 3] y) {
    inner = MatMul(x, "up.weight")
    hidden = Tanh(inner)
    y = Gemm <transB = 1> (hidden, "out.weight", "out.bias")
}"""
SGD = {"type": "sgd", "lr": 0.1}
SCALE = 3  # alpha / rank


def key(module, matrix):
    return f"base_model.model.{module}.lora_{matrix}.weight"


class Case:
    """model.onnx, and in `start` an adapter of both layers as PEFT writes it."""

    def __init__(self, folder):
        self.folder, self.file, self.start = folder, folder / "model.onnx", folder / "start"
        self.weights = {"up.weight": random(32, 16) / 6, "out.weight": random(3, 16) / 4, "out.bias": random(3)}
        model = parse(NETWORK, opset=21)
        model.ir_version = 10
        model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in self.weights.items())
        onnx.save(model, self.file)
        sizes = {("up", "A"): (2, 32), ("up", "B"): (16, 2), ("out", "A"): (2, 16), ("out", "B"): (3, 2)}
        self.matrices = {key(*name): random(*size) / 8 for name, size in sizes.items()}
        self.batch = {"x": random(10, 32), "label": random(10, dtype=np.int64, low=0, high=3)}
        self.start.mkdir()
        self.write_adapter()

    def write_adapter(self, **config):
        save_file(self.matrices, self.start / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["up", "out"]} | config
        (self.start / "adapter_config.json").write_text(json.dumps(config))

    def trainer(self, file=None, **keywords):
        keywords = keywords or {"lora": {"from": self.start}}
        return tenon.TrainingSession(file or self.file, loss=CROSS_ENTROPY, optimizer=SGD, **keywords)

    def forward(self, matrices):
        """The hidden values, the second layer's weight and the logits."""

        def change(module):
            return SCALE * matrices[key(module, "B")].astype(float) @ matrices[key(module, "A")]

        hidden = np.tanh(self.batch["x"] @ (self.weights["up.weight"] + change("up").T))
        out = self.weights["out.weight"] + change("out")
        return hidden, out, hidden @ out.T + self.weights["out.bias"]

    def sgd(self, steps):
        """The losses, and the adapter after them."""
        losses, m = [], self.matrices
        for _ in range(steps):
            hidden, out, logits = self.forward(m)
            shares = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
            losses.append(-np.log(shares[np.arange(10), self.batch["label"]]).mean())
            dy = (shares - np.eye(3)[self.batch["label"]]) / 10
            slopes = {"out": dy.T @ hidden, "up": (dy @ out * (1 - hidden**2)).T @ self.batch["x"]}
            changes = {key(name, "A"): m[key(name, "B")].T @ slope for name, slope in slopes.items()}
            changes |= {key(name, "B"): slope @ m[key(name, "A")].T for name, slope in slopes.items()}
            m = {name: m[name] - 0.1 * SCALE * changes[name] for name in m}
        return losses, m

    def in_onnxruntime(self, file):
        return onnxruntime.InferenceSession(file).run(None, {"x": self.batch["x"]})[0]

    def in_tenon(self, file, **keywords):
        return tenon.InferenceSession(file, **keywords).run(None, {"x": self.batch["x"]})[0]


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)


def test_the_adapter_trains_and_is_saved_and_merged(case, tmp_path):
    trainer = case.trainer()
    losses, matrices = case.sgd(4)
    assert [trainer.step(case.batch) for _ in range(4)] == pytest.approx(losses, 1e-5)

    trainer.save_adapter(tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert saved.keys() == matrices.keys()
    assert_close([saved[name] for name in matrices], list(matrices.values()))
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (2, 6, ["out", "up"])
    assert_close(case.in_tenon(case.file, adapter=tmp_path / "adapter"), case.forward(matrices)[2])

    trainer.save(tmp_path / "merged.onnx")
    assert weights_of(tmp_path / "merged.onnx").keys() == case.weights.keys()
    assert_close(case.in_onnxruntime(tmp_path / "merged.onnx"), case.forward(matrices)[2])


def test_a_new_adapter_starts_as_the_model_and_a_checkpoint_holds_only_it(case, tmp_path):
    trainer = case.trainer(lora={"weights": ["up"], "rank": 4})
    assert {name: w.shape for name, w in trainer.weights().items()} == {
        "up.lora_A.weight": (4, 32),
        "up.lora_B.weight": (16, 4),
    }
    assert_close(trainer.run(["y"], {"x": case.batch["x"]})[0], case.in_onnxruntime(case.file))
    trainer.step(case.batch)
    trainer.save_checkpoint(tmp_path / "step.safetensors")
    assert not [name for name in load_file(tmp_path / "step.safetensors") if name.endswith(tuple(case.weights))]


def test_dropout_acts_only_in_training(case):
    trainer = case.trainer(lora={"from": case.start, "dropout": 0.5})
    (plain,), _ = case.sgd(1)
    assert trainer.evaluate(case.batch)["val_loss"] == pytest.approx(plain, 1e-5)
    assert trainer.step(case.batch) != pytest.approx(plain, 1e-4)


def to_four_bits(source, target):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


@pytest.mark.parametrize("quantize, error", [(to_four_bits, 0.1), (quantization.quantize_dynamic, 0.02)])
def test_quantized_weights_get_the_adapter_beside_them(quantize, error, case, tmp_path):
    quantize(case.file, tmp_path / "small.onnx")
    trainer = case.trainer(tmp_path / "small.onnx")
    assert [trainer.step(case.batch) for _ in range(4)] == pytest.approx(case.sgd(4)[0], abs=error)
    trainer.save(tmp_path / "tuned.onnx")
    assert "up.lora_A.weight" in weights_of(tmp_path / "tuned.onnx")
    assert_close(case.in_onnxruntime(tmp_path / "tuned.onnx"), trainer.run(["y"], {"x": case.batch["x"]})[0], error)


def test_a_new_head_has_other_classes_and_goes_into_the_adapter(case, tmp_path):
    trainer = case.trainer(head={"output": "y", "classes": 5}, lora={"weights": ["*"]})
    assert sorted(trainer.weights()) == ["out.bias", "out.weight", "up.lora_A.weight", "up.lora_B.weight"]
    w, b = trainer.weights()["out.weight"], trainer.weights()["out.bias"]
    hidden = np.tanh(case.batch["x"] @ case.weights["up.weight"])
    assert w.shape == (5, 16) and np.abs(w).max() <= 1 / 4
    assert_close(trainer.run(["y"], {"x": case.batch["x"]})[0], hidden @ w.T + b)

    trainer.step(case.batch)
    trainer.save_adapter(tmp_path / "adapter")
    trainer.save(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["modules_to_save"] == ["out"]
    assert_close(case.in_tenon(case.file, adapter=tmp_path / "adapter"), case.in_onnxruntime(tmp_path / "tuned.onnx"))


def test_the_command_resumes_exactly(case, tmp_path):
    np.savez(tmp_path / "train.npz", **case.batch)
    train = {"loss": CROSS_ENTROPY, "optimizer": SGD, "lora": {"from": "start"}}
    settings = {"model": "model.onnx", "data": {"train": "train.npz"}, "train": train, "output": "out"}
    (tmp_path / "tune.yaml").write_text(json.dumps(settings))
    cli("train", tmp_path / "tune.yaml", "--set=train.steps=2")
    cli("train", tmp_path / "tune.yaml", "--set=train.steps=4", "--resume")
    expected = case.forward(case.sgd(4)[1])[2]
    assert_close(case.in_tenon(case.file, adapter=tmp_path / "out/adapter"), expected)
    assert_close(case.in_onnxruntime(tmp_path / "out/model.onnx"), expected)


@pytest.mark.parametrize(
    "keywords, words",
    [
        ({"lora": {"weights": ["q_proj"]}}, "'q_proj' matches no linear layer"),
        ({"lora": {"weights": ["up"], "rank": 0}}, "expected 1 to"),
        ({"lora": {"weights": ["up"], "dropout": 1}}, "the dropout is 1"),
        ({"lora": {"from": "nowhere"}}, "adapter_config.json"),
        ({"head": {"output": "z", "classes": 2}}, "no node of the model makes 'z'"),
        ({"head": {"output": "y"}}, "'classes' is missing"),
    ],
)
def test_mistakes_are_named(keywords, words, case):
    with pytest.raises(tenon.Error, match=words):
        case.trainer(**keywords)


def test_variants_are_refused_by_name(case):
    variants = [("use_dora", True), ("use_bdlora", {"nblocks": 2}), ("kasa_config", {"beta": 1}), ("lora_bias", True)]
    for name, value in [*variants, *(("init_lora_weights", start) for start in ("pissa_niter_4", "lora_ga", "astra"))]:
        case.write_adapter(**{name: value})
        with pytest.raises(tenon.Error, match=f"{name}.*(not supported|changed the base)"):
            case.in_tenon(case.file, adapter=case.start)
    case.write_adapter(init_lora_weights="eva", eva_config={"rho": 2}, kasa_config=None, use_dora=False)
    case.in_tenon(case.file, adapter=case.start)


def test_an_adapter_that_does_not_fit_is_refused(case):
    case.write_adapter(padding=" " * 2**24)
    with pytest.raises(tenon.Error, match="over the limit"):
        case.in_tenon(case.file, adapter=case.start)
    case.matrices[key("up", "A")] = random(2, 31)
    case.write_adapter()
    with pytest.raises(tenon.Error, match="'up' has 31 inputs and 16 outputs, but the model's has 32 and 16"):
        case.in_tenon(case.file, adapter=case.start)
