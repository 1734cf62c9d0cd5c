import pytest
import yaml

from support import cli

PLAIN = """model: model.onnx
data:
  train: train.npz
  batch_size: 4
  shuffle: false
train:
  loss: {type: cross_entropy, output: y, target: label}
  optimizer: {type: sgd, lr: 0.1}
  epochs: 2
output: out
"""

SAME_MEANING = {
    "windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "carriage returns": PLAIN.replace("\n", "\r").encode(),
    "utf-16": PLAIN.encode("utf-16"),
    "markers": f"# note\n---\n{PLAIN}...\n---\n".encode(),
    "no last newline": PLAIN.strip().encode(),
    "spellings": PLAIN.replace("false", "No").replace("0.1", "'1e-1'").replace("sgd", "SGD").encode(),
    "merge key": PLAIN.replace("{type: sgd, lr: 0.1}", "{lr: 0.1, <<: {type: sgd, lr: 7}}").encode(),
    "empty values": f"{PLAIN}plugins:\ndevice: ~\n".encode(),
    "list of files": PLAIN.replace("train.npz", "[train.npz]").encode(),
    "json": yaml.safe_dump(yaml.safe_load(PLAIN), default_flow_style=True).encode(),
}


def losses(project, content, *more):
    project.file.write_bytes(content)
    project.train(*more)
    return project.logged("loss")


@pytest.mark.parametrize("form", SAME_MEANING)
def test_forms_of_one_file(project, form):
    assert losses(project, SAME_MEANING[form]) == losses(project, PLAIN.encode())


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(100))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PLAIN.replace("optimizer", "optimiser"), ["session.yaml:8", "optimiser", "'optimizer'"]),
        (PLAIN.replace("lr", "lrr"), ["session.yaml:8", "lrr", "'lr'"]),
        (PLAIN + "model: other.onnx\n", ["session.yaml:11", "model", "duplicate"]),
        (PLAIN.replace("  batch_size", "\tbatch_size"), ["session.yaml:4", "tab"]),
        (PLAIN.replace("  train", "\ttrain"), ["session.yaml:3", "tab"]),
        (PLAIN.replace("size: 4", "size:\u00a04"), ["session.yaml:4", "no-break space"]),
        (PLAIN.replace("size: 4", "size: 0"), ["session.yaml:4", "data.batch_size", "at least 1"]),
        (PLAIN.replace("epochs: 2", "epochs: 2.5"), ["session.yaml:9", "train.epochs", "2.5"]),
        (PLAIN.replace("epochs: 2", "epochs: [2]"), ["session.yaml:9", "train.epochs"]),
        (PLAIN.replace("epochs: 2", "epochs: 2\n  steps: 3"), ["session.yaml:10", "steps", "epochs"]),
        (PLAIN.replace("epochs: 2", "schedule: cosin"), ["session.yaml:9", "'cosine'"]),
        (PLAIN.replace("epochs: 2", "schedule: step"), ["step_size"]),
        (PLAIN.replace("epochs: 2", "schedule: {type: cosine, gamma: 0.5}"), ["gamma", "'step'"]),
        (PLAIN.replace("epochs: 2", "best: val_accuracy"), ["val_accuracy", "val_loss"]),
        (PLAIN.replace("epochs: 2", "early_stopping: 3"), ["data.validation"]),
        (PLAIN.replace("epochs: 2", "freeze: [*.bias]"), ["session.yaml:9", "quotes"]),
        (PLAIN.replace("train.npz", "!include train.npz"), ["session.yaml:3", "!include"]),
        (PLAIN.replace("model: model.onnx\n", ""), ["'model'", "missing"]),
        (PLAIN.replace("type: cross_entropy", "type: "), ["train.loss", "'type' is missing"]),
        (PLAIN + "threads: 100000\n", ["threads", "at most"]),
        (PLAIN + "precision: fp8\n", ["precision", "fp8"]),
        (PLAIN + "---\nseed: 1\n", ["second document"]),
        ("", ["session.yaml", "empty"]),
        (",", ["session.yaml"]),
        ("a: &a [*a]", ["alias"]),
        ("a: " + "[" * 5000, ["session.yaml"]),
        (BOMB, ["aliases", "limit"]),
        (CHAIN, ["nested", "limit"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_mistakes_are_named(project, content, words):
    project.file.write_text(content)
    message = project.train(status=1, timeout=60).stderr
    assert all(word in message for word in words), message
    assert not project.output.exists()


def test_set_overrides_and_adds(project):
    edited = PLAIN.replace("epochs: 2", "steps: 3\n  schedule: {type: linear}").replace("0.1", "0.3")
    overrides = "train.steps=3", "train.optimizer.lr=0.3", "train.schedule={type: linear}"
    assert losses(project, PLAIN.encode(), *overrides) == losses(project, edited.encode())


def test_set_can_remove_a_key(project):
    assert len(losses(project, PLAIN.encode(), "data.batch_size=")) == 2


def test_set_is_checked(project):
    message = project.train("data.batchsize=16", status=1).stderr
    assert "--set" in message and "'batch_size'" in message
    assert "model has no keys" in project.train("model.name=x", status=1).stderr
    project.train("--set", "seed", status=2)


def test_paths_follow_the_file_and_the_command_line_the_current_folder(project):
    here = project.folder / "elsewhere"
    here.mkdir()
    project.file.write_text(PLAIN.replace("output: out\n", ""))
    cli("train", "../session.yaml", cwd=here)
    cli("train", "../session.yaml", "--set", "output=chosen", cwd=here)
    assert (here / "runs/session/model.onnx").exists() and (here / "chosen/model.onnx").exists()
