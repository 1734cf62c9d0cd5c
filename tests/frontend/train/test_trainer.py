import html.parser
import json
import math
import os
import pty
import subprocess

import numpy as np
import onnx
import pytest
import safetensors.numpy

import tenon
from support import assert_close, cli, random
from support.command import TENON
from support.packs import pack_of_tests
from support.training import LINEAR, Project, cut, reference, reference_sgd, weights_of, with_weights


def assert_trained(project, steps, rates=None):
    losses, weights = reference_sgd(project.weights, steps, rates or [0.1] * len(steps))
    assert_close(np.array(project.logged("loss")), losses, 1e-5)
    saved = weights_of(project.output / "model.onnx")
    assert_close([saved[name] for name in weights], list(weights.values()))
    return weights


def alone(batches):
    return [[batch] for batch in batches]


def test_epochs_and_validation(project):
    project.train("train.epochs=2")
    weights = assert_trained(project, alone(cut(project.samples, 4)) * 2)
    loss, accuracy, _ = reference(weights, **project.validation)
    assert project.logged("epoch") == [1, 2]
    assert project.logged("val_loss")[-1] == pytest.approx(loss, 1e-5)
    assert project.logged("val_accuracy")[-1] == pytest.approx(accuracy)


def test_steps_run_on_across_epochs(project):
    project.train("train.steps=8", "data.drop_last=yes")
    assert_trained(project, (alone(cut(project.samples, 4)[:5]) * 2)[:8])
    assert project.logged("step") == [1, 2, 3, 4, 5, 5, 6, 7, 8, 8]


def test_an_epochs_last_step_takes_what_is_left(project):
    project.train("train.accumulate=4", "train.epochs=2")
    batches = cut(project.samples, 4)
    assert_trained(project, [batches[:4], batches[4:]] * 2)


def test_without_a_batch_size_each_step_gets_all(project):
    project.train("data.batch_size=", "train.epochs=3")
    assert_trained(project, [[project.samples]] * 3)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("{warmup_steps: 2}", [0, 0.5, 1, 1, 1, 1]),
        ("{type: linear, warmup_steps: 2}", [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("Cosine", [(1 + math.cos(math.pi * t / 6)) / 2 for t in range(6)]),
        ("{type: step, step_size: 2, warmup_steps: 1}", [0, 1, 1, 0.1, 0.1, 0.01]),
    ],
)
def test_schedules(project, schedule, factors):
    project.train(f"train.schedule={schedule}")
    rates = [0.1 * factor for factor in factors]
    assert_trained(project, alone(cut(project.samples, 4)), rates)
    assert project.logged("lr") == pytest.approx(rates)


def test_shuffling_visits_each_sample_once_in_a_new_order(project):
    def epochs(*more):
        project.train("data.batch_size=1", "train.optimizer.lr=0", "train.epochs=2", *more)
        return project.logged("loss")[:22], project.logged("loss")[22:]

    plain, _ = epochs()
    first, second = epochs("data.shuffle=true")
    assert sorted(first) == sorted(second) == sorted(plain)
    assert plain != first != second
    assert epochs("data.shuffle=true") == (first, second) != epochs("data.shuffle=true", "seed=1")


def test_batch_axis(tmp_path):
    project = Project(tmp_path, "g (float[5, N] x) => (float[N, 3] y) { y = Gemm<transA=1>(x, w, b) }")
    project.train("data.batch_axis={x: 1}")
    assert_trained(project, alone(cut(project.samples, 4)))
    assert "batch_axis" in project.train(status=1).stderr
    assert "batch_axis.x" in project.train("data.batch_axis={x: 2}", status=1).stderr


def test_separate_files_of_other_types_and_unused_arrays(project):
    np.save(project.folder / "x.npy", project.samples["x"].astype(np.float64))
    np.savez(project.folder / "rest.npz", label=project.samples["label"].astype(np.uint8), notes=np.array([None]))
    project.train("data.train={x: x.npy, label: rest.npz}", cwd=project.folder)
    assert_trained(project, alone(cut(project.samples, 4)))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "float32", "float64"])
def test_large_batches_of_each_type(project, dtype):
    project.samples = {"x": random(9000, 5, low=0, high=4).astype(dtype), "label": np.arange(9000) % 3}
    np.savez(project.folder / "train.npz", **project.samples)
    project.train("data.batch_size=4001", "threads=2")
    assert_trained(project, alone(cut(project.samples, 4001)))


@pytest.mark.unsanitized("the sanitizer cannot start under a limit on memory")
def test_npy_data_is_not_read_whole(project):
    """Of a sparse file of 4 GB, under a limit of 1 GB on the heap."""
    np.lib.format.open_memmap(project.folder / "x.npy", "w+", np.float32, (1_000_000, 1000))
    np.save(project.folder / "label.npy", np.zeros(1_000_000, np.int64))
    onnx.save(with_weights(LINEAR.replace("5", "1000"), w=random(1000, 3), b=random(3)), project.folder / "model.onnx")
    arguments = project.arguments("train", "data={train: {x: x.npy, label: label.npy}, batch_size: 4}", "train.steps=3")
    subprocess.run(["prlimit", f"--data={1 << 30}", TENON, *arguments], cwd=project.folder, check=True)
    assert len(project.logged("loss")) == 3


@pytest.mark.parametrize(
    "text",
    [
        LINEAR.replace("N", "4"),
        "g (float[N, 5] x) => (float[N, 3] y) <int64[2] s = {4, 5}> { r = Reshape(x, s) y = Gemm(r, w, b) }",
    ],
    ids=["in the input", "in a node"],
)
def test_a_baked_in_batch_size_is_reported_before_the_first_step(tmp_path, text):
    project = Project(tmp_path, text)
    assert "drop_last" in project.train(status=1).stderr
    message = project.train("data.batch_size=2", status=1).stderr
    assert "batch size is fixed" in message and "dynamic_shapes" in message
    assert not project.output.exists()
    assert "last 1 samples of data.validation" in project.train("data.drop_last=true").stderr
    assert_trained(project, alone(cut(project.samples, 4)[:5]))


def test_the_best_model_is_kept_and_training_stops_early(project):
    misleading = project.validation | {"label": (project.validation["label"] + 1) % 3}
    np.savez(project.folder / "validation.npz", **misleading)
    project.train("train.epochs=200", "train.early_stopping={patience: 3}")
    losses = project.logged("val_loss")
    assert len(losses) < 200 and np.argmin(losses) == len(losses) - 4
    best_loss, _, _ = reference(weights_of(project.output / "best.onnx"), **misleading)
    assert best_loss == pytest.approx(min(losses), 1e-5)
    project.train("train.epochs=200", "train.early_stopping={patience: 3}", "--resume")
    assert project.logged("val_loss") == losses


def test_the_best_accuracy_is_the_highest(project):
    project.train("train.epochs=5", "train.best=val_accuracy", "train.validate_every=2")
    accuracies = project.logged("val_accuracy")
    assert len(accuracies) == 15 and min(accuracies) < max(accuracies)
    assert reference(weights_of(project.output / "best.onnx"), **project.validation)[1] == pytest.approx(
        max(accuracies)
    )


@pytest.mark.parametrize(
    ("best", "choose"),
    [
        ("val_quartic_error", min),
        ("val_quartic_score", max),
        ("{metric: val_quartic_error, mode: max}", max),
        ("{metric: val_quartic_score, mode: min}", min),
    ],
)
def test_a_pack_gives_its_metrics_their_directions(project, best, choose):
    """The two metrics are one op, and only the first is declared as minimized."""
    np.savez(project.folder / "data.npz", x=project.samples["x"], t=random(22, 3))
    settings = [f"plugins=[{pack_of_tests('recipes')}]", "data={train: data.npz, validation: data.npz}"]
    settings += ["train.loss={type: quartic, output: y, target: t}", "train.metrics=[quartic_error, quartic_score]"]
    project.train(*settings, "train.optimizer.lr=1e-4", "train.epochs=4", f"train.best={best}", cwd=project.folder)
    results = project.logged("val_quartic_error")
    data, weights = np.load(project.folder / "data.npz"), weights_of(project.output / "best.onnx")
    assert min(results) < 0.999 * max(results)
    assert np.mean((data["x"] @ weights["w"] + weights["b"] - data["t"]) ** 4) == pytest.approx(choose(results), 1e-5)


def test_training_goes_on_while_an_error_rate_falls(tmp_path):
    x = np.eye(4, dtype=np.float32)[[[1, 2, 3], [3, 1, 2]]]
    data = {"x": x, "label": x.argmax(2), "steps": np.full(2, 3), "lengths": np.full(2, 3)}
    loss = {"type": "ctc", "output": "y", "target": "label", "input_lengths": "steps", "target_lengths": "lengths"}
    model = with_weights("g (float[N, 3, 4] x) => (float[N, 3, 4] y) { y = MatMul(x, w) }", w=-2 * np.eye(4, dtype="f"))
    trainer = tenon.TrainingSession(model, loss=loss, optimizer={"type": "adam", "lr": 0.3}, metrics="label_error_rate")
    trainer.fit(data, data, epochs=50, best="val_label_error_rate", early_stopping=8, output=tmp_path, progress=False)
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    rates = [record["val_label_error_rate"] for record in records if "epoch" in record]
    assert rates[0] > 0 and rates.index(0) == len(rates) - 9
    assert ((x @ weights_of(tmp_path / "best.onnx")["w"]).argmax(2) == data["label"]).all()


def test_it_says_how_much_trains(project):
    assert "training 2 weights with 18 elements" in project.train().stderr
    assert "training 1 weight with 3 elements" in project.train("train.freeze=[w]").stderr


def test_eval_takes_the_trained_weights_and_does_not_refill_them(project):
    def evaluate(*more):
        return json.loads(cli(*project.arguments("eval", "--json", "train.init={w: {type: normal}}", *more)).stdout)

    untrained = pytest.approx(reference(project.weights, **project.validation)[0], 1e-5)
    assert evaluate()["val_loss"] == untrained
    project.train()
    trained = {key: project.logged(key)[-1] for key in ("val_loss", "val_accuracy")}
    assert evaluate() == evaluate("--checkpoint", project.output / "checkpoints/step-6.safetensors") == trained
    assert evaluate(f"model={project.folder}/model.onnx")["val_loss"] == untrained


def test_an_earlier_run_is_moved_aside(project):
    for rate in (0.1, 0.2, 0.3):
        project.train(f"train.optimizer.lr={rate}")
    for folder, rate in {"out.1": 0.1, "out.2": 0.2, "out": 0.3}.items():
        assert project.logged("lr", project.folder / folder)[0] == pytest.approx(rate)
        assert (project.folder / folder / "model.onnx").exists()


def test_the_users_files_in_the_output_folder_stay(project):
    names = ["notes.txt", "checkpoints/epoch-3.pt", "checkpoints/step-1/optimizer.pt", "step-2.zip.partial"]
    for name in names:
        (project.output / name).parent.mkdir(parents=True, exist_ok=True)
        (project.output / name).write_text(name)
    for _ in range(2):
        project.train("output=.", "train.checkpoint={every: 2, keep: 1}", cwd=project.output)
    assert [(project.output / name).read_text() for name in names] == names
    moved = {str(file.relative_to(project.folder / "out.1")) for file in project.folder.glob("out.*/**/*.*")}
    assert moved == {"checkpoints/step-6.safetensors", "model.onnx", "metrics.jsonl", "report.html"}


@pytest.mark.parametrize("more", [[], ["--resume"]])
@pytest.mark.parametrize(
    "name", ["model.onnx", "best.onnx", "metrics.jsonl", "report.html", "checkpoints", "checkpoints/step-6.safetensors"]
)
def test_a_users_file_under_a_name_that_a_run_needs_is_refused(project, name, more):
    content = safetensors.numpy.save({"w": random(2)}) if "step" in name else b'{"step": 1, "reward": 2}\n'
    file = project.output / name
    file.parent.mkdir(parents=True)
    file.write_bytes(content)
    assert f"{name} is in the output folder, but no run of Tenon wrote it" in project.train(*more, status=1).stderr
    assert file.read_bytes() == content and not (project.folder / "out.1").exists()


def test_the_input_model_is_never_replaced(project):
    assert "output folder" in project.train(f"output={project.folder}", status=1).stderr
    assert onnx.load(project.folder / "model.onnx") == project.model


def test_a_loss_that_is_not_finite_stops_training(project):
    project.samples["x"][9] = np.nan
    np.savez(project.folder / "train.npz", **project.samples)
    assert "step 3" in project.train(status=1).stderr
    assert len(project.logged("loss")) == 2 and not (project.output / "model.onnx").exists()


def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(project):
    piped = project.train()
    assert piped.stdout == "" and "step 6/6" in piped.stderr and "\033" not in piped.stderr
    ours, theirs = pty.openpty()
    subprocess.run([TENON, *project.arguments("train")], stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(65536).decode()
    assert "\r[====" in shown and "samples/s" in shown and "left" in shown


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_plots_the_run_and_keeps_names_as_text(project):
    name = "<script>alert('&')<"
    project.train(f"output={project.folder / name}", "train.steps=1000", "train.validate_every=100")
    page = Page(project.folder / name / "report.html")
    assert name in page.text and "cross_entropy" in page.text
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in page.tags)
    lines = [attributes["points"].split() for tag, attributes in page.tags if tag == "polyline"]
    assert [len(points) for points in lines] == [250, 10, 10, 250, 250]
    heights = [float(point.split(",")[1]) for point in lines[1]]
    assert np.corrcoef(heights, project.logged("val_loss", project.folder / name))[0, 1] == pytest.approx(-1, 1e-4)
