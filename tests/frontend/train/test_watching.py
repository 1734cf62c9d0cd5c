"""Iterables, callbacks, the plateau schedule, and what can be watched during a run."""

import re

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tenon
from support import assert_close
from support.training import cut, reference, reference_sgd, weights_of


def trainer_of(project, **keywords):
    return tenon.TrainingSession(project.file, **keywords)


def logged(history, key):
    return [record[key] for record in history if key in record]


class Refilled:
    """An iterable with no length, which fills the same float64 array again for each batch."""

    def __init__(self, samples, fails_at=None):
        self.batches, self.fails_at = cut(samples, 4), fails_at

    def __iter__(self):
        buffer = np.empty((4, 5))
        for i, batch in enumerate(self.batches):
            if i == self.fails_at:
                raise KeyError("no such sample")
            buffer[: len(batch["x"])] = batch["x"]
            yield buffer[: len(batch["x"])], batch["label"]


def test_fit_takes_iterables(project):
    trainer = trainer_of(project)
    history = trainer.fit(Refilled(project.samples), cut(project.validation, 4), epochs=2, accumulate=4, progress=False)
    batches = cut(project.samples, 4)
    losses, weights = reference_sgd(project.weights, [batches[:4], batches[4:]] * 2, [0.1] * 4)
    assert_close(np.array(logged(history, "loss")), losses, 1e-5)
    assert logged(history, "epoch") == [1, 2]
    assert history[-1]["val_loss"] == pytest.approx(reference(weights, **project.validation)[0], 1e-5)
    assert trainer.evaluate(Refilled(project.validation))["val_loss"] == history[-1]["val_loss"]


def test_what_an_iterable_cannot_do(project):
    trainer, batches = trainer_of(project), cut(project.samples, 4)
    with pytest.raises(tenon.Error, match="a generator can be read only once"):
        trainer.fit(iter(batches), epochs=2, progress=False)
    with pytest.raises(tenon.Error, match="needs `steps`"):
        trainer.fit(Refilled(project.samples), schedule="cosine")
    with pytest.raises(tenon.Error, match="has no array 'label'"):
        trainer.fit([{"x": batches[0]["x"]}], progress=False)
    with pytest.raises(tenon.Error, match="in this order x, label"):
        trainer.fit([(batches[0]["x"],)], progress=False)
    rates = logged(trainer.fit(batches, schedule="linear", progress=False), "lr")
    assert rates == pytest.approx([0.1 * (1 - step / 6) for step in range(6)])


@pytest.mark.parametrize("fails_at", [2, 3])
def test_an_iterable_that_fails_is_resumed_where_it_was(project, fails_at):
    options = {"epochs": 2, "accumulate": 2, "progress": False}
    whole = trainer_of(project, output=None).fit(Refilled(project.samples), **options)
    with pytest.raises(KeyError, match="no such sample"):
        trainer_of(project).fit(Refilled(project.samples, fails_at), **options)
    assert project.checkpoints() == [1] and "failed" in figures(project)["status"]
    trainer_of(project).fit(Refilled(project.samples), resume=True, **options)
    assert project.logged("loss") == logged(whole, "loss")


def test_callbacks_see_each_record_and_can_end_the_run(project):
    trainer, seen = trainer_of(project), []

    def halve(record):
        trainer.learning_rate /= 2
        return 1  # only True ends the run

    history = trainer.fit(callbacks=[seen.append, halve, lambda record: record["step"] == 3], progress=False)
    assert seen == history and logged(history, "lr") == pytest.approx([0.1, 0.05, 0.025])
    assert_close(weights_of(project.output / "model.onnx")["w"], trainer.weights()["w"])
    with pytest.raises(ZeroDivisionError):
        trainer.fit(callbacks=lambda record: 1 / 0, progress=False)


def figures(project):
    return dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", (project.output / "report.html").read_text()))


def test_the_report_is_written_during_the_run_and_shows_the_best_step(project):
    during = []
    options = {"steps": 9, "validate_every": 1, "progress": False}
    trainer = trainer_of(project, optimizer={"type": "sgd", "lr": 3})
    history = trainer.fit(callbacks=lambda record: record["step"] == 2 and during.append(figures(project)), **options)
    assert (during[0]["status"], during[0]["steps"]) == ("running", "1 of 9")
    after = figures(project)
    assert after["status"] == "finished" and re.fullmatch(r"\d+:\d\d", after["time"])
    assert int(after["best step"]) == np.argmin(logged(history, "val_loss")) + 1
    assert "refresh" not in (project.output / "report.html").read_text()

    watching = "train.best=val_accuracy", "train.validate_every=1"
    project.train(*watching, "train.steps=9")
    project.train(*watching, "train.steps=10", "--resume")
    assert int(figures(project)["best step"]) == np.argmax(project.logged("val_accuracy")) + 1


def test_tensorboard_reads_a_run_that_was_cut_and_resumed(project):
    more = "train.tensorboard=true", "train.epochs=2", "train.checkpoint={every: 4, keep: 3}"
    project.train(*more)
    (project.output / "checkpoints/step-12.safetensors").unlink()
    (events,) = project.output.glob("*tfevents*")
    events.write_bytes(events.read_bytes()[:-7])
    project.train(*more, "--resume")
    reader = EventAccumulator(str(project.output)).Reload()
    for tag, steps in (("loss", range(1, 13)), ("lr", range(1, 13)), ("val_accuracy", [6, 12])):
        assert [event.step for event in reader.Scalars(tag)] == list(steps)
        assert [event.value for event in reader.Scalars(tag)] == pytest.approx(project.logged(tag))
    project.train()
    assert not events.exists() and (project.folder / "out.1" / events.name).exists()


def test_a_plateau_drops_the_rate_as_pytorchs_does(project):
    import torch

    rule = {"factor": 0.5, "patience": 1, "threshold": 0.05, "cooldown": 2, "min_lr": 0.02}
    more = f"train.schedule={rule | {'type': 'plateau'}}", "train.validate_every=1"
    project.train(*more, "train.steps=7")
    project.train(*more, "train.steps=30", "--resume")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **rule)
    rates = []
    for loss in project.logged("val_loss"):
        rates.append(optimizer.param_groups[0]["lr"])
        schedule.step(loss)
    assert project.logged("lr") == pytest.approx(rates) and set(rates) == {0.1, 0.05, 0.025, 0.02}
    assert "needs data.validation" in project.train("train.schedule=plateau", "data.validation=", status=1).stderr


def test_fit_takes_a_data_loader(project):
    import torch

    samples = torch.utils.data.TensorDataset(*map(torch.from_numpy, project.samples.values()))
    history = trainer_of(project).fit(torch.utils.data.DataLoader(samples, batch_size=4), progress=False)
    losses, _ = reference_sgd(project.weights, [[batch] for batch in cut(project.samples, 4)], [0.1] * 6)
    assert_close(np.array(logged(history, "loss")), losses, 1e-5)
