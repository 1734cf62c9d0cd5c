import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenon
from support import assert_close
from support.training import CROSS_ENTROPY, cut, reference, reference_sgd, weights_of, with_weights


def make(project, **keywords):
    defaults = {"loss": CROSS_ENTROPY, "optimizer": {"type": "sgd", "lr": 0.1}, "threads": 1}
    return tenon.TrainingSession(project.model, **defaults | keywords)


def assert_weights(got, expected):
    assert got.keys() == expected.keys()
    assert_close([got[name] for name in expected], list(expected.values()))


def test_step_run_and_save(project):
    trainer, batches = make(project), cut(project.samples, 8)
    losses, weights = reference_sgd(project.weights, [[batch] for batch in batches], [0.1] * 3)
    assert [trainer.step(batch | {"notes": "unused"}) for batch in batches] == pytest.approx(losses, 1e-5)
    assert trainer.steps_done == 3
    assert_weights(trainer.weights(), weights)
    x = project.validation["x"]
    assert_close(trainer.run(None, {"x": x})[0], x @ weights["w"] + weights["b"])
    trainer.save(project.folder / "trained.onnx")
    assert_weights(weights_of(project.folder / "trained.onnx"), weights)


def test_step_follows_accumulate_and_the_schedule(project):
    trainer, batches = make(project, accumulate=2, schedule="linear", steps=4), cut(project.samples, 4)
    for batch in batches:
        trainer.step(batch)
    steps = [batches[:2], batches[2:4], batches[4:]]
    assert_weights(trainer.weights(), reference_sgd(project.weights, steps, [0.1, 0.075, 0.05])[1])
    trainer.step(batches[0])
    with pytest.raises(tenon.Error, match="under way"):
        trainer.save_checkpoint(project.folder / "c.safetensors")
    with pytest.raises(tenon.Error, match="steps="):
        make(project, schedule="cosine").step(batches[0])


def test_gradients_weights_and_rate(project):
    trainer = make(project)
    weights = project.weights | {"b": np.ones(3, np.float32)}
    trainer.set_weights({"b": weights["b"]})
    assert_weights(trainer.gradients(project.samples), reference(weights, **project.samples)[2])
    assert trainer.learning_rate == pytest.approx(0.1)
    trainer.learning_rate = 0.5
    trainer.step(project.samples)
    assert_weights(trainer.weights(), reference_sgd(weights, [[project.samples]], [0.5])[1])
    with pytest.raises(tenon.Error, match="'b'"):
        trainer.set_weights({"b": np.ones(4, np.float32)})


def test_fit_and_evaluate_equal_the_command(project, monkeypatch):
    project.train("train.epochs=2", "data.shuffle=true")
    monkeypatch.chdir(project.output)
    before = sorted(project.folder.rglob("*"))
    trainer = make(project, metrics=["accuracy"])
    history = trainer.fit(project.samples, project.validation, batch_size=4, epochs=2, progress=False)
    assert [record["loss"] for record in history if "loss" in record] == project.logged("loss")
    last = {key: project.logged(key)[-1] for key in ("val_loss", "val_accuracy")}
    assert trainer.evaluate(project.validation) == pytest.approx(last)
    assert sorted(project.folder.rglob("*")) == before
    with pytest.raises(tenon.Error, match="optimizer"):
        trainer.fit(project.samples, optimizer="adam")


def test_a_models_own_loss_does_not_depend_on_the_batch_size(project):
    text = "g (float[N, 5] x) => (float cost) { y = Gemm(x, w, b) cost = ReduceMean<keepdims = 0>(y) }"
    trainer = tenon.TrainingSession(with_weights(text, **project.weights), loss={"output": "cost"})
    expected = (project.validation["x"] @ project.weights["w"] + project.weights["b"]).mean()
    assert trainer.evaluate(project.validation, batch_size=4) == {"val_loss": pytest.approx(expected, abs=1e-5)}


def test_fit_from_a_session_file_and_resume(project):
    tenon.TrainingSession(project.file).fit(progress=False)
    history = tenon.TrainingSession(project.file, epochs=2).fit(resume=True, progress=False)
    assert history[0]["step"] == 7
    steps = [[batch] for batch in cut(project.samples, 4)] * 2
    assert project.logged("loss") == pytest.approx(reference_sgd(project.weights, steps, [0.1] * 12)[0], 1e-5)


def test_an_interruption_writes_a_checkpoint_first(project):
    trainer = make(project)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            trainer.fit(project.samples, steps=10**9, output=project.output, progress=False)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert project.checkpoints() == [trainer.steps_done]


def test_checkpoints_hold_the_optimizers_state(project):
    first, second = (make(project, optimizer="adam") for _ in range(2))
    first.step(project.samples)
    first.save_checkpoint(project.folder / "c.safetensors")
    second.load_checkpoint(project.folder / "c.safetensors")
    assert [first.step(project.validation) for _ in range(3)] == [second.step(project.validation) for _ in range(3)]


def test_threads_take_turns(project):
    shared, alone = make(project), make(project)
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(shared.step, [project.samples] * 100))
    assert sorted(losses) == sorted(alone.step(project.samples) for _ in range(100))
