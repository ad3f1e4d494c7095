"""Workers that compute wrongly and batches that are bad, and the plain run that leaves steps out."""

import math
from dataclasses import dataclass

import torch

from tests.elastic.pipeline.model import GLOBAL_BATCH, Plain, Setup, data, trainer
from tests.elastic.training import is_first
from waypost import elastic


def faulty(folder, layer, where, factor=math.nan, at=3, lasts=False):
    """The first worker to have `layer` at step `at` goes wrong: once, or from then on in whatever layers it has.

    `where` is "forward", "backward", or "weights" for the gradients that it accumulates. `culprit` gives its number.
    """
    chosen, hooks = [], []

    def spoil_output(module, inputs, output):
        hidden = output[0] if type(output) is tuple else output
        if where == "forward":
            return (hidden * factor, *output[1:]) if type(output) is tuple else hidden * factor
        hidden.register_hook(lambda grad: grad * factor)

    def disturb(job, pipe, step, moment):
        if moment != "start":
            return
        while hooks:
            hooks.pop().remove()
        is_new = step.number == at and layer in pipe.layers and is_first(folder, "fault")
        if is_new:
            chosen.append(True)
            (folder / "culprit").write_text(str(job.worker))
        if is_new or (chosen and lasts):
            module = pipe.layers.get(layer, pipe.layers[max(pipe.layers)])
            if where == "weights":
                hooks.extend(weight.register_hook(lambda grad: grad * factor) for weight in module.parameters())
            else:
                hooks.append(module.register_forward_hook(spoil_output))

    return disturb


def culprit(folder):
    return int((folder / "culprit").read_text())


@dataclass(frozen=True)
class Poisoned(Setup):
    """The loss of the microbatch that begins each of `steps` is multiplied by `factor`, on any worker."""

    steps: tuple = ()
    factor: float = math.nan

    def loss(self, logits, targets):
        marked = [data()[1][step * GLOBAL_BATCH] for step in self.steps]
        is_marked = torch.is_grad_enabled() and any(torch.equal(targets[0], row) for row in marked)
        return super().loss(logits * self.factor if is_marked else logits, targets)


def undisturbed(steps, setup, **options):
    return elastic.run(trainer(steps, setup), deterministic=True, guard=False, **options).value[0]


def leaving_out(steps, setup, left_out):
    """The weights of a plain loop with `continue` at those steps."""
    plain = Plain(setup)
    for step in range(steps):
        if step not in left_out:
            plain.backward(step)
            plain.update()
    return {name: tensor.numpy() for name, tensor in plain.model.state_dict().items()}


def spoiling(at, layer=2, what="weights", only_on=lambda job: True):
    """After the update of step `at`, one number of the layer's weights or of Adam's second moment is not finite."""

    def disturb(job, pipe, step, moment):
        if (step.number, moment) == (at, "between") and layer in pipe.layers and only_on(job):
            weight = pipe.layers[layer].up.weight
            (weight.data if what == "weights" else pipe.optimizer.state[weight]["exp_avg_sq"])[0, 0] = math.inf

    return disturb


def both(*disturbances):
    def disturb(*arguments):
        for one in disturbances:
            one(*arguments)

    return disturb
