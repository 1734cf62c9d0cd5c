"""Training on tables and folders, and predicting from what a run learned."""

import json

import numpy as np
import pytest
from PIL import Image

import tenon
from support import assert_close, random
from support.tables import TableProject, read_csv, write_csv
from support.training import CROSS_ENTROPY, LINEAR, cut, reference, reference_sgd, weights_of

COLUMNS = list("abcde")
NAMES = ["=1+1", 'a, "b"', "été"]
ARRAYS = {
    "x": {"type": "numbers", "columns": COLUMNS, "standardize": True},
    "label": {"type": "classes", "column": "kind"},
}
SGD = {"type": "sgd", "lr": 0.1}


@pytest.fixture
def classifier(tmp_path):
    data = {"train": "train.csv", "validation": "test.csv", "arrays": ARRAYS, "batch_size": 4, "shuffle": False}
    weights = {"w": random(5, 3), "b": random(3)}
    train = {"loss": CROSS_ENTROPY, "optimizer": SGD, "metrics": ["accuracy"]}
    project = TableProject(tmp_path, LINEAR, data, train, **weights)
    raw = random(31, 5).astype(float) * [1, 10, 100, 0.1, 1] + 50
    label = np.arange(31)[::-1] % 3
    for name, part in (("train.csv", slice(22)), ("test.csv", slice(22, None))):
        write_csv(
            tmp_path / name,
            [[*COLUMNS, "kind"], *([*x, NAMES[i]] for x, i in zip(raw[part], label[part], strict=True))],
        )
    x = (raw - raw[:22].mean(axis=0)) / raw[:22].std(axis=0)
    project.weights, project.raw = weights, raw
    project.samples, project.validation = {"x": x[:22], "label": label[:22]}, {"x": x[22:], "label": label[22:]}
    return project


def test_a_table_trains_and_later_rows_are_treated_alike(classifier):
    classifier("train")
    losses, weights = reference_sgd(classifier.weights, [[batch] for batch in cut(classifier.samples, 4)], [0.1] * 6)
    assert_close(np.array(classifier.logged("loss")), losses, 1e-5)
    loss, accuracy, _ = reference(weights, **classifier.validation)
    assert classifier.logged("val_loss") == pytest.approx([loss], 1e-5)

    (classifier.folder / "train.csv").unlink()
    assert json.loads(classifier("eval", "--json").stdout) == pytest.approx(
        {"val_loss": loss, "val_accuracy": accuracy}, 1e-5
    )
    write_csv(classifier.folder / "new.csv", [COLUMNS, *classifier.raw[22:]])
    classifier("run", "-i", "new.csv", "-o", "said.csv")
    said = read_csv((classifier.folder / "said.csv").read_text("utf-8-sig"))
    odds = np.exp(classifier.validation["x"] @ weights["w"] + weights["b"])
    assert [row["line"] for row in said] == [str(line) for line in range(2, 11)]
    assert [row["kind"] for row in said] == [["'=1+1", *NAMES[1:]][i] for i in odds.argmax(axis=1)]
    assert [float(row["kind_probability"]) for row in said] == pytest.approx(odds.max(axis=1) / odds.sum(axis=1), 1e-4)
    assert "would replace" in classifier("run", "-i", "new.csv", "-o", "./new.csv", status=1).stderr


@pytest.mark.parametrize(
    ("name", "written"),
    [("=A1", "'=A1"), ("+x", "'+x"), ("-1+2", "'-1+2"), ("@a", "'@a"), ("-1", "-1"), ("a;=b", '"a;=b"'), ("é", "é")],
)
def test_names_stay_text_in_a_spreadsheet(tmp_path, name, written):
    arrays = {
        "x": {"type": "numbers", "columns": ["a", "a"]},
        "y": {"type": "classes", "column": "c", "names": [name, "z"]},
    }
    project = TableProject(tmp_path, "g (float[3, 2] x) => (float[3, 2] y) { y = Identity(x) }", {"arrays": arrays})
    write_csv(tmp_path / "t.csv", [["a"], [1]])
    project("run", "-i", "t.csv", "-o", "said.csv")
    assert (tmp_path / "said.csv").read_text() == ("" if name.isascii() else "\ufeff") + f"line,c\n2,{written}\n"


def test_faults_come_before_the_first_step(classifier):
    with open(classifier.folder / "test.csv", "a") as table:
        table.write("1,2,3,4,5,bird\n")
    assert "test.csv:11: column 'kind': the class 'bird' is unknown" in classifier("train", status=1).stderr
    assert "4 classes" in classifier("train", "data.train=test.csv", status=1).stderr
    assert "absent.csv" in classifier("train", "data.train=absent.csv", status=1).stderr
    assert "data.arrays must say" in classifier("train", "data.arrays=", status=1).stderr
    assert not classifier.output.exists()


def test_a_share_is_held_back_from_tables_and_from_shards_of_arrays(classifier):
    def losses(*more):
        """Of single samples, under weights that stay."""
        classifier("train", "data.batch_size=1", "train.optimizer.lr=0", "data.arrays.x.standardize=no", *more)
        return classifier.logged("loss"), classifier.logged("val_loss")

    every, _ = losses("data.train=[train.csv, test.csv]", "data.validation=")
    kept, (held,) = losses("data.train=[train.csv, test.csv]", "data.validation=0.2")
    assert len(every) == 31 and len(kept) == 25 and set(kept) < set(every) and kept != every[:25]
    assert held == pytest.approx((sum(every) - sum(kept)) / 6, 1e-5)
    assert json.loads(
        classifier(
            "eval", "--json", "data.train=[train.csv, test.csv]", "data.validation=0.2", "data.arrays.x.standardize=no"
        ).stdout
    )["val_loss"] == pytest.approx(held, 1e-5)
    assert losses("data.train=[train.csv, test.csv]", "data.validation=0.2", "seed=1")[0] != kept

    np.savez(classifier.folder / "1.npz", x=classifier.raw[:22], label=classifier.samples["label"])
    np.savez(classifier.folder / "2.npz", x=classifier.raw[22:], label=classifier.validation["label"])
    assert losses("data.train=[1.npz, 2.npz]", "data.validation=0.2", "data.arrays=") == (kept, [held])


def test_a_forecast_validates_on_the_last_rows_and_predicts_in_their_units(tmp_path):
    series = 500 + 20 * random(40).astype(float)
    write_csv(tmp_path / "t.csv", [["load"], *([value] for value in series)])
    numbers = {"type": "numbers", "columns": ["load"], "standardize": True}
    arrays = {"x": numbers | {"window": 4}, "target": numbers | {"window": 2, "offset": 4}}
    data = {"train": "t.csv", "validation": 0.25, "arrays": arrays, "shuffle": False}
    train = {"loss": {"type": "mse", "output": "y", "target": "target"}, "optimizer": SGD | {"lr": 0}}
    w = random(4, 2)
    project = TableProject(tmp_path, "g (float[N, 4] x) => (float[N, 2] y) { y = MatMul(x, w) }", data, train, w=w)
    project("train")
    mean, deviation = series[:30].mean(), series[:30].std()
    windows = np.lib.stride_tricks.sliding_window_view((series - mean) / deviation, 6)
    errors = (windows[:, :4] @ w - windows[:, 4:]) ** 2
    assert project.logged("loss") + project.logged("val_loss") == pytest.approx(
        [errors[:25].mean(), errors[30:].mean()], 1e-5
    )

    said = read_csv(project("run", "-i", "t.csv").stdout)
    assert [row["line"] for row in said] == [str(line) for line in range(5, 42)]
    beyond = (series[-4:] - mean) @ w + mean
    assert [float(said[-1]["load_1"]), float(said[-1]["load_2"])] == pytest.approx(beyond, 1e-6)


def test_a_resumed_run_keeps_what_it_learned(classifier):
    classifier("train")
    learned = (classifier.output / "learned.json").read_text()
    table = classifier.folder / "train.csv"
    table.write_text(table.read_text().replace(NAMES[0], NAMES[2]).replace("50.", "60."))
    assert "the data differs" in classifier("train", "--resume", "train.epochs=2").stderr
    assert (classifier.output / "learned.json").read_text() == learned
    classifier("train", "data.validation=")
    assert (
        (classifier.folder / "out.1/learned.json").read_text()
        == learned
        != (classifier.output / "learned.json").read_text()
    )


def test_pythons_fit_takes_tables(classifier):
    classifier("train")
    trainer = tenon.TrainingSession(classifier.folder / "model.onnx", loss=CROSS_ENTROPY, optimizer=SGD, arrays=ARRAYS)
    tables = classifier.folder / "train.csv", [classifier.folder / "test.csv"]
    history = trainer.fit(*tables, batch_size=4, shuffle=False, progress=False)
    assert (
        history[-1]["val_loss"]
        == classifier.logged("val_loss")[-1]
        == trainer.evaluate(tables[1], batch_size=4)["val_loss"]
    )


@pytest.fixture
def pictures(tmp_path):
    for i in range(14):
        (tmp_path / f"all/{i % 3 * 5}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(i).integers(0, 256, (9 + i, 16, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"all/{i % 3 * 5}/{i}.png")
    arrays = {
        "x": {"type": "image", "column": "file", "size": [4, 4], "augment": {"flip": True, "crop": 0.5}},
        "label": {"type": "classes", "column": "class"},
    }
    data = {"train": "all", "validation": 0.2, "arrays": arrays, "batch_size": 4}
    text = "g (float[N, 3, 4, 4] x) => (float[N, 3] y) { flat = Flatten(x) y = MatMul(flat, w) }"
    return TableProject(tmp_path, text, data, {"loss": CROSS_ENTROPY, "optimizer": SGD, "steps": 8}, w=random(48, 3))


def test_augmentation_is_new_in_each_epoch_and_only_in_training(pictures):
    still = "train.optimizer.lr=0", "data.shuffle=no"
    pictures("train", *still)
    pictures("train", *still, "data.arrays.x.augment=", "output=plain")
    assert len(set(pictures.logged("loss"))) == 8 and len(set(pictures.logged("loss", "plain"))) == 3
    assert pictures.logged("val_loss") == pictures.logged("val_loss", "plain")
    assert json.loads((pictures.output / "learned.json").read_text())["arrays"]["label"]["names"] == ["0", "5", "10"]
    assert read_csv(pictures("run", "-i", "all").stdout)[0]["file"] == "0/0.png"


def test_resuming_is_exact_with_augmentation(pictures):
    pictures("train", "output=whole")
    pictures("train", "train.steps=4")
    pictures("train", "--resume")
    assert pictures.logged("loss") == pictures.logged("loss", "whole")
    assert (pictures.output / "model.onnx").read_bytes() == (pictures.folder / "whole/model.onnx").read_bytes()


@pytest.mark.unsanitized("it starts MPI three times")
def test_replicas_see_the_same_images_and_resume_exactly(pictures):
    pictures("train", "output=alone")
    pictures("train", "replicas=2", "output=whole")
    pictures("train", "replicas=2", "train.steps=4")
    pictures("train", "replicas=2", "--resume")
    assert pictures.logged("loss") == pictures.logged("loss", "whole")
    assert_close(weights_of(pictures.output / "model.onnx")["w"], weights_of(pictures.folder / "alone/model.onnx")["w"])
