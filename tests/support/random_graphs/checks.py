"""Compares Tenon with the reference. Tolerances come from running the reference again with rounding noise."""

# ruff: noqa: B905

import re

import numpy as np
import onnx
from onnx import helper

import tenon
from support.ops import DEFAULT_OPTIONS
from support.random_graphs.interpreter import run_nodes


class Failure(Exception):
    """Its message is "kind: details"."""


def largest(x):
    return float(np.nan_to_num(np.abs(x).max(initial=0), nan=np.inf, posinf=np.inf))


class Checker:
    def __init__(self, case):
        self.case, self.stage = case, None
        self.epsilon = 5e-4 if case.real == np.float16 else 3e-7
        self.exact = {world: run_nodes(case.nodes, case.start(world)) for world in case.worlds}
        self.model = case.model(self.exact[case.worlds[0]])
        self.tolerances = {world: self.measure_tolerances(world) for world in case.worlds}
        self.reals = [name for name in case.outputs if self.exact[case.worlds[0]][name].dtype == float]

    def noise(self, seed):
        numbers = np.random.default_rng(seed)
        return lambda shape: numbers.uniform(-self.epsilon, self.epsilon, shape)

    def measure_tolerances(self, world):
        noisy = [run_nodes(self.case.nodes, self.case.start(world), self.noise(seed)) for seed in range(3)]
        tolerances = {}
        for name in self.case.outputs:
            y = self.exact[world][name]
            spread = max(largest(values[name] - y) for values in noisy)
            tolerances[name] = 20 * spread + max(3e-5, 8 * self.epsilon) * max(largest(y), 1)
        return tolerances

    def difference(self, world, results):
        for name, found in zip(self.case.outputs, results):
            wanted = self.exact[world][name]
            if found.shape != wanted.shape or found.dtype != self.case.narrow(wanted).dtype:
                return f"shape: {name} is {found.dtype}{list(found.shape)}, not {list(wanted.shape)}, in world {world}"
            error, tolerance = largest(found - wanted), self.tolerances[world][name]
            if error > tolerance:
                return f"values: {name} is off by {error:.3g} (tolerance {tolerance:.2g}) in world {world}"
        return None

    def session(self, model, optimize):
        return tenon.InferenceSession(model, threads=self.case.threads, optimize=optimize, **DEFAULT_OPTIONS)

    def inference(self, optimize):
        self.stage = "optimized" if optimize else "unoptimized"
        session, runs = self.session(self.model, optimize), []
        for world in (*self.case.worlds, self.case.worlds[0]):
            feed = self.case.feed(world)
            if world == 1 and self.case.form == "initializers as inputs":
                feed |= {name: self.case.narrow(x) for name, x in list(self.case.constants.items())[::2]}
            runs.append((world, session.run(None, feed)))
            if any(not np.array_equal(x, feed[name]) for name, x in self.case.feed(world).items()):
                raise Failure("feeds: an input was overwritten")
        for world, results in runs:  # only now, in case a later run wrote to an earlier one's results
            if difference := self.difference(world, results):
                raise Failure(difference)

    def seeds(self, world):
        numbers = np.random.default_rng(world)
        return {f"{y}.grad": self.case.narrow(numbers.normal(size=self.exact[world][y].shape)) for y in self.reals}

    def objective(self, values, seeds):
        return sum((values[name] * seeds[f"{name}.grad"]).sum() for name in self.reals)

    def slope_error(self, world, gradients, names, attempt=0):
        """Compares the slope in one random direction with finite differences. None where they agree."""
        case, seeds, numbers = self.case, self.seeds(world), np.random.default_rng(attempt)
        start = case.start(world)
        norms = {name: np.linalg.norm(gradients[name].astype(float)) for name in gradients}
        floor = max(1, 0.02 * max(norms.values()))
        steps = {name: numbers.normal(size=start[name].shape) / max(norms[name], floor) for name in names}

        def at(h, noise=None):
            moved = start | {name: np.asarray(start[name] + h * step) for name, step in steps.items()}
            return self.objective(run_nodes(case.nodes, moved, noise), seeds)

        h, tolerance = 1e-6, 5e-4 * len(names) ** 0.5
        found = sum((gradients[name] * step).sum() for name, step in steps.items())
        above, below = at(h), at(-h)
        wanted = (above - below) / (2 * h)
        if abs(found - wanted) <= tolerance:
            return None
        bend = abs(above + below - 2 * self.objective(self.exact[world], seeds)) / h
        spread = max(abs((at(h, self.noise(i)) - at(-h, self.noise(i))) / (2 * h) - wanted) for i in range(4))
        if not bend < tolerance or not spread * 20 < tolerance:
            return None  # at a kink, or ill-conditioned
        return f"slope {found:.5g}, not {wanted:.5g}, in world {world}"

    def gradients(self, optimize):
        self.stage = "gradient" if optimize else "unoptimized gradient"
        names, found = self.case.variables, {}
        session = self.session(tenon.grad(self.model, self.reals, names, optimize=optimize), optimize)
        for world in self.case.worlds:
            results = session.run(
                self.case.outputs + [f"{x}.grad" for x in names], self.case.feed(world) | self.seeds(world)
            )
            if difference := self.difference(world, results):
                raise Failure(difference)
            gradients = found[world] = dict(zip(names, results[len(self.case.outputs) :]))
            for name, gradient in gradients.items():
                if gradient.shape != self.exact[world][name].shape:
                    raise Failure(f"shape: {name}.grad is {list(gradient.shape)} in world {world}")
                if not np.isfinite(gradient).all():
                    raise Failure(f"finite: {name}.grad is not finite in world {world}")
            if self.slope_error(world, gradients, names):
                for name in names:
                    if error := self.slope_error(world, gradients, [name], 1):
                        raise Failure(f"slope: {name}.grad has the {error}")
        return found

    def training(self, gradients):
        """One step of SGD at a rate of 1 must subtract the gradients."""
        self.stage = "training"
        case, model, first = self.case, onnx.ModelProto(), self.exact[self.case.worlds[0]]
        model.CopyFrom(self.model)
        for name in self.reals:
            model.graph.input.append(case.info(f"{name}.grad", first[name]))
            model.graph.node.append(helper.make_node("Mul", [name, f"{name}.grad"], [f"{name}.weighted"]))
            model.graph.node.append(helper.make_node("ReduceSum", [f"{name}.weighted"], [f"{name}.sum"], keepdims=0))
        model.graph.node.append(helper.make_node("Sum", [f"{name}.sum" for name in self.reals], ["loss"]))
        model.graph.output.append(case.info("loss", np.zeros(())))
        frozen = [name for name, x in case.constants.items() if x.dtype == float and name not in case.variables]
        settings = {"loss": {"output": "loss"}, "optimizer": {"type": "sgd", "lr": 1}} | case.training | DEFAULT_OPTIONS
        try:
            trainer = tenon.TrainingSession(model, threads=case.threads, **settings)
            if frozen := [name for name in trainer.weights() if name in frozen]:
                trainer = tenon.TrainingSession(model, threads=case.threads, freeze=frozen, **settings)
        except tenon.Error as error:
            if "nothing to train" in str(error):
                return
            raise
        before = trainer.weights()
        if not any(largest(gradients[world][name]) for name in before for world in case.worlds):
            return
        for world in case.worlds:
            trainer.set_weights(before)
            for _ in range(case.training["accumulate"]):
                trainer.step(case.feed(world) | self.seeds(world))
            steps = gradients[world] | {name: before[name] - after for name, after in trainer.weights().items()}
            scale = max(1, *map(largest, gradients[world].values()))
            for name in before:
                if largest(steps[name] - gradients[world][name]) > 1e-4 * scale:
                    if error := self.slope_error(world, steps, [name]):
                        raise Failure(f"slope: the step of {name} has the {error}")

    def check(self):
        self.inference(False)
        self.inference(True)
        if self.case.real != np.float16 and self.case.variables and self.reals:
            self.gradients(False)
            gradients = self.gradients(True)
            if set(self.case.variables) & set(self.case.constants):
                self.training(gradients)


def find_fault(case):
    """None, or "stage: kind: details"."""
    checker = Checker(case)
    try:
        checker.check()
    except Failure as failure:
        return f"{checker.stage}: {failure}"
    except tenon.Error as error:
        hides_ranks = case.form in ("no ranks", "initializers as inputs")
        if not (hides_ranks and re.search("needs (a rank|to know the rank)", str(error))):
            return f"{checker.stage}: refused: {error}"
    return None
