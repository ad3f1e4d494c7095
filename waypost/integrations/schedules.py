"""Keeps a schedule's rates in step with training when the run changes its size.

Scripts size a schedule from the number of ranks, since Accelerate steps it once for each, and from the steps in an
epoch. After a change of either, the restored counter is in other units than the schedule that the script has just
built. So the run either keeps the saved schedule with its stride, or takes the script's at the same share of its way.
"""

import dis
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from waypost.checkpoint.state.generators import generators_kept
from waypost.checkpoint.torch_compat.optimizers import inner_schedulers, milestones_of
from waypost.data.remainder import Resize

_log = logging.getLogger("waypost")
# A function of the step is compared at the first of these, and searched for its fall at the second.
_PROBES = (*range(8), *(round(2 ** (3 + power / 2)) for power in range(39)))
_STEPS = sorted({0, *(round(2 ** (power / 32)) for power in range(22 * 32))})
# How far, as a ratio, rounding and a fixed warm-up may move a schedule's length from the one that a resize explains.
_TOLERANCE = 1.2


class Schedule:
    """A scheduler as the script built it, before any restore. The framework steps it `stride` times for each step."""

    def __init__(self, scheduler: Any, stride: int = 1) -> None:
        self._scheduler, self._own_stride = scheduler, stride
        # How many times it must be stepped for each step, which differs once a schedule of another size is kept.
        self.stride = stride
        is_counted = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
        is_counted = is_counted and hasattr(scheduler, "optimizer")
        self._parts = list(_parts_of(scheduler)) if is_counted else []
        self._built = deepcopy(scheduler.state_dict()) if is_counted else {}
        groups = scheduler.optimizer.param_groups if is_counted else []
        self._built_shares = [float(group["lr"] or 0) / float(group.get("initial_lr") or 1) for group in groups]
        self._built_keywords = self._keywords()
        self._script = self._curves(), self._length()
        self._in_force, self._scripted = self._script[0], self._curves(stride)
        self._is_as_scripted = True

    def state(self) -> dict[str, Any]:
        in_force = {"stride": self.stride, "curves": self._in_force, "keywords": self._keywords()}
        return in_force | {
            "script": self._script,
            "own_stride": self._own_stride,
            "is_as_scripted": self._is_as_scripted,
        }

    def adapt(
        self,
        saved: dict[str, Any] | None,
        resize: Resize | None,
        saved_stride: int = 1,
        *,
        follows_epochs: bool = False,
        prefers_saved: bool = False,
    ) -> None:
        """Call this after the scheduler's restore, with what `state` gave, or else with the stride that it had.

        `resize` is given if the size has changed, and the run's length may follow its data; with `follows_epochs` it
        is known to. `prefers_saved` says that the script has sized its schedule for another batch than the run has.
        """
        self.stride = self._own_stride
        self._set_keywords(self._built_keywords)
        if resize is not None and resize.stretch == 1:
            resize = None
        if not self._parts:
            self.stride = saved["stride"] if saved else saved_stride
        elif saved is None:
            self._adapt_unrecorded(resize, saved_stride, follows_epochs)
        elif prefers_saved:
            if not self._keep(saved):
                _log.warning(
                    "the script has sized its schedule for another global batch than the one that the run keeps"
                )
        elif resize is not None and follows_epochs and tuple(saved["script"]) != self._script:
            self._move_to(self._scheduler.last_epoch * resize.after / (resize.before or 1))
        elif tuple(saved["script"]) != self._script:
            self._adapt_rebuilt(saved, resize)
        elif resize is None or saved["own_stride"] == self._own_stride:
            self._keep(saved)
        elif saved["curves"] != self._script[0]:
            # The schedule is sized by batches, of which a step now takes another number: its own stride is right.
            self._move_to(self._scheduler.last_epoch * saved["own_stride"] / saved["stride"])
        self._in_force = self._curves()
        # For `waypost convert`: whether the script alone, with its own stride, would give the same rates.
        self._is_as_scripted = (self.stride, self._keywords()) == (self._own_stride, self._built_keywords) or (
            len(self._parts) == 1 and any(self._scripted) and self._curves(self.stride) == self._scripted
        )

    def _adapt_unrecorded(self, resize: Resize | None, saved_stride: int, follows_epochs: bool) -> None:
        """For a framework's own checkpoint, where only the scheduler's state shows how the schedule was sized."""
        restored, ratio = self._scheduler.last_epoch, self._own_stride / saved_stride
        count, before, now = restored * ratio, self._length(), self._script[1]
        is_same = self._error_at(restored) < 1e-9
        if resize is not None:
            moved = count * resize.after / (resize.before or 1)
            # A function is not restored with the scheduler, and settings are.
            if self._functions():
                follows_epochs |= not is_same and (ratio == 1 or self._error_at(moved) < self._error_at(count))
            elif now and before and now != before:
                growth = math.log(now / before / ratio)
                follows_epochs |= abs(growth - math.log(resize.stretch)) < abs(growth)
            if follows_epochs:
                self._move_to(moved)
                return
            if is_same and now == before:
                return
        if is_same:
            self.stride = saved_stride
        elif ratio != 1:
            self._move_to(count)

    def _adapt_rebuilt(self, saved: dict[str, Any], resize: Resize | None) -> None:
        before, now, ratio = saved["script"][1], self._script[1], self._own_stride / saved["own_stride"]
        # How the length has changed, beyond what the stride explains.
        growth = math.log(now / before / ratio) if now and before else 0
        count = self._scheduler.last_epoch * self._own_stride / saved["stride"]
        if resize is not None and abs(growth - math.log(resize.stretch)) < abs(growth):
            self._move_to(count * resize.after / (resize.before or 1))
        elif ratio != 1 and abs(growth) < math.log(_TOLERANCE) and self._keep(saved):
            return
        elif saved["stride"] != self._own_stride:
            self._move_to(count)

    def _keep(self, saved: dict[str, Any]) -> bool:
        """Go on with the saved schedule, unless the script's functions have changed beyond repair."""
        self._set_keywords(saved["keywords"])
        if self._curves() != saved["curves"]:
            self._set_keywords(self._built_keywords)
            return False
        self.stride = saved["stride"]
        return True

    def _move_to(self, count: float) -> None:
        """Go on with the script's schedule, from its step `count`. The checkpoint's base rates stay in force."""
        scheduler = self._scheduler
        if (steps := round(count) - self._built.get("last_epoch", 0)) < 0:
            return
        bases = [vars(part).get("base_lrs") for part in self._parts]
        scheduler.load_state_dict(deepcopy(self._built))
        for part, base in zip(self._parts, bases, strict=True):
            if base is not None:
                part.base_lrs = base
        for group, share in zip(scheduler.optimizer.param_groups, self._built_shares, strict=False):
            rate = share * float(group.get("initial_lr", 0))
            group["lr"] = group["lr"].fill_(rate) if hasattr(group["lr"], "fill_") else rate
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
            for _ in range(min(steps, getattr(scheduler, "total_steps", steps))):
                scheduler.step()

    def _functions(self) -> list[Callable[[int], Any]]:
        return [function for part in self._parts for function in getattr(part, "lr_lambdas", ())]

    def _keywords(self) -> list[dict[str, Any]]:
        """The numbers that the functions are bound to. transformers' schedules keep their lengths there."""
        bound = (function.keywords if isinstance(function, partial) else {} for function in self._functions())
        return [{name: value for name, value in it.items() if type(value) in (int, float)} for it in bound]

    def _set_keywords(self, keywords: list[dict[str, Any]]) -> None:
        for function, values in zip(self._functions(), keywords, strict=False):
            if isinstance(function, partial):
                function.keywords.update({name: values[name] for name in values.keys() & function.keywords.keys()})

    def _curves(self, stride: int = 1) -> list[str]:
        # Groups often share one function.
        curves = {id(function): function for function in self._functions()}.values()
        steps = [step * stride for step in _PROBES]
        return [" ".join(f"{value:.9g}" for _, value in _values(function, steps)) for function in curves]

    def _error_at(self, count: float) -> float:
        """How far the functions are from the restored rates at step `count`, as a share of the base rates."""
        scheduler = self._scheduler
        pairs = zip(getattr(scheduler, "lr_lambdas", ()), scheduler.optimizer.param_groups, strict=False)
        shares = [(at, float(group["lr"]) / float(group["initial_lr"])) for at, group in pairs if group["initial_lr"]]
        return sum(abs(value - share) for at, share in shares for _, value in _values(at, [round(count)]))

    def _length(self) -> float | None:
        """A number that grows with the schedule's length: where its function falls, or its largest setting."""
        lengths = [_fall_of(function) for function in self._functions()[:1]]
        for part in self._parts:
            settings = {name: it for name, it in vars(part).items() if name[0] != "_" and name != "last_epoch"}
            # CyclicLR's length is a float.
            lengths += [int(it) for name, it in settings.items() if type(it) is int or name == "total_size"]
            lengths += [*(milestones_of(part) or ()), *settings.get("milestones", ())]
        return max(filter(None, lengths), default=None)


def _parts_of(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in inner_schedulers(scheduler):
        yield from _parts_of(inner)


def _values(function: Callable[[int], Any], steps: Iterable[int]) -> Iterator[tuple[int, float]]:
    """The function's values as far as it has any. One that keeps count of its calls is never called."""
    if _assigns_outside(function):
        return
    with generators_kept():
        for step in steps:
            try:
                value = float(function(step))
            except Exception:  # such as a table that ends with the run
                return
            yield step, value


def _assigns_outside(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and any(
        it.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR")
        or (it.opname == "STORE_DEREF" and it.argval in code.co_freevars)
        for it in dis.get_instructions(code)
    )


def _fall_of(function: Callable[[int], Any]) -> float | None:
    """The step at which the function has fallen to half its peak, or else begins to fall, or else peaks."""
    peak, peak_step, first_fall, last = -math.inf, None, None, (0, 0.0)
    for step, value in _values(function, _STEPS):
        if value < peak / 2 <= last[1]:
            # Between two steps, or a short schedule's length would be too coarse to tell a small change.
            return step - (step - last[0]) * (peak / 2 - value) / (last[1] - value)
        if value > peak:
            peak, peak_step = value, step
        elif value < peak * 0.99:
            first_fall = first_fall or step
        last = step, value
    return first_fall or peak_step
