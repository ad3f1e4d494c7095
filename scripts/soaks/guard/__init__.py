"""Make workers compute wrongly, poison batches, and make a run diverge."""

import torch

from scripts.soaks import at_least
from scripts.soaks.guard import trials
from scripts.soaks.jobs import command, require


def main(arguments):
    parser = command.parser_for("guard", __doc__, faults=100)
    parser.add_argument("--mode", choices=trials.MODES, default="loop")
    parser.add_argument("--steps", type=at_least(100), default=600, help="of the run that diverges; by default 600")
    return command.run(parser, arguments, _soak)


def _soak(options, folder):
    torch.set_num_threads(1)  # as on the workers, whose bits are compared with this process's
    trial, count = (options.mode, folder, options.seed), options.faults
    faults = trials.strike_workers(*trial, count)
    struck = f"{count} faults: {faults.caught} caught, {faults.named} blamed rightly, {faults.replaced} nodes kept out"
    require(faults.caught == faults.named == count, struck)
    require(faults.is_exact, "after the faults, the weights are not those of an undisturbed loop")
    require(trials.flip_bits(*trial) == 1, "the next audit did not name the worker that flips a bit, and it alone")
    require(trials.poison_batches(*trial), "the weights are not those of a loop that leaves the poisoned batches out")
    healthy, lost, guarded = trials.diverge(*trial, options.steps)
    diverged = f"after a divergence the loss is {guarded:.3f}; a healthy run has {healthy:.3f}, a plain loop {lost:.3f}"
    require(guarded < 1.1 * healthy < lost, diverged)
    return [struck, "one audit named the worker that flips a bit", "poisoned batches were left out exactly", diverged]
