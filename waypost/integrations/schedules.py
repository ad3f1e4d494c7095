"""Keeps a schedule's rates in step with training when the run changes its size.

Scripts size a schedule from the number of ranks, since Accelerate steps it once for each, and from the steps in an
epoch. After a change of either, the restored counter is in other units than the schedule that the script has just
built. So the run either keeps the saved schedule with its stride, or takes the script's at the same share of its way.
"""

import dis
import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import groupby, pairwise
from typing import Any, Literal

from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from waypost.checkpoint.state.generators import generators_kept
from waypost.checkpoint.torch_compat.optimizers import inner_schedulers, milestones_of
from waypost.data.remainder import Resize
from waypost.errors import MismatchError

# A function of the step is compared at the first of these, and searched for its fall at the second.
_PROBES = (*range(8), *(round(2 ** (3 + power / 2)) for power in range(39)))
_STEPS = sorted({0, *(round(2 ** (power / 32)) for power in range(22 * 32))})
# How far, as a ratio, rounding and a fixed warm-up may move a schedule's length from the one that a resize explains.
_TOLERANCE = 1.2
_ROUNDING = 1e-9
# How far from the restored rate, as a share of the base rate, a stretched function may be.
_NEAR = 0.01
_UNSHOWN = "the checkpoint does not record the length of its learning-rate schedule, and its rate does not show it"
# What a script works the length of its schedule out from.
SizedBy = Literal["nothing", "processes", "epochs"]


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
        self._built_keywords, self._built_settings = self._keywords(), self._settings()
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
        by_epochs: bool = False,
        pace: float = 1,
        sized_by: SizedBy | None = None,
    ) -> None:
        """Call this after the scheduler's restore, with what `state` gave, or else with the stride that it had.

        `resize` is given if the size has changed, and the run's length may follow its data; with `by_epochs` it is
        known to. `pace` is the run's global batch over the one that the script has sized its schedule for.
        `sized_by` decides where a framework's own checkpoint leaves that open.

        Raises:
            MismatchError: Nothing shows how the schedule of a framework's own checkpoint goes on at this size.
        """
        self.stride = self._own_stride
        self._set_keywords(self._built_keywords)
        if resize is not None and resize.stretch == 1:
            resize = None
        if not self._parts:
            self.stride = saved["stride"] if saved else saved_stride
        elif pace != 1:
            if not (saved and self._keep(saved)) and by_epochs:
                self._take_pace(pace, has_changed=saved is not None)
        elif saved is None:
            self._adapt_unrecorded(resize, saved_stride, "epochs" if by_epochs else sized_by)
        elif resize is not None and by_epochs and tuple(saved["script"]) != self._script:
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

    def _adapt_unrecorded(self, resize: Resize | None, saved_stride: int, told: SizedBy | None) -> None:
        """For a framework's own checkpoint, where only the scheduler's state shows how the schedule was sized."""
        restored, ratio = self._scheduler.last_epoch, self._own_stride / saved_stride
        if resize is None and ratio == 1:
            return
        count = restored * ratio
        moved = count * resize.after / (resize.before or 1) if resize else count
        shown = self._shown_sizing(resize, ratio, moved)
        if shown == "nothing" and resize is not None:
            return
        if (sized_by := shown or told) is None:
            raise MismatchError(
                f"{_UNSHOWN}; give load_state schedule_sized_by='nothing' if the script builds the same schedule as "
                "then, 'processes' if it scales a number of steps by them, or 'epochs' if it counts an epoch's batches"
            )
        if sized_by == "nothing":
            self.stride = saved_stride
        else:
            self._move_to(moved if sized_by == "epochs" else count)

    def _shown_sizing(self, resize: Resize | None, ratio: float, moved: float) -> SizedBy | None:
        restored = self._scheduler.last_epoch
        count = restored * ratio
        # Settings are restored with the scheduler, and functions are not.
        now = max(self._built_settings.values(), default=None)
        before = max((it for name, it in self._settings().items() if name in self._built_settings), default=None)
        if now and before and now != before:
            growth = math.log(now / before / ratio)
            if resize is not None and abs(growth - math.log(resize.stretch)) < abs(growth):
                return "epochs"
            return "processes" if self._functions() or resize is not None else "nothing"
        if self._error_at(restored) < _ROUNDING:
            is_open = self._hides_length(restored) and (resize is not None or self._hides_length(count))
            return None if is_open else "nothing"
        if resize is None:
            return "processes"
        if ratio != 1 and self._error_at(count) < self._error_at(moved) + _ROUNDING:
            return None if self._hides_length(count) else "processes"
        return "epochs"

    def _take_pace(self, pace: float, *, has_changed: bool) -> None:
        """Stretch the script's functions to the run's length, if they were sized by the epochs."""
        if any(map(_assigns_outside, self._functions())):
            return
        count = self._scheduler.last_epoch
        error, is_hidden = self._error_at(count), self._hides_length(count)
        scripted = [(part, part.lr_lambdas) for part in self._parts if isinstance(part, LambdaLR)]
        for part, functions in scripted:
            part.lr_lambdas = [_stretched(function, pace) for function in functions]
        stretched_error = self._error_at(count)
        is_closer = stretched_error < error - _ROUNDING
        if (is_closer or is_hidden) if has_changed else (is_closer and stretched_error < _NEAR):
            return
        for part, functions in scripted:
            part.lr_lambdas = functions
        if not has_changed and (is_hidden or error > _ROUNDING):
            raise MismatchError(f"{_UNSHOWN}; keep the number of workers until waypost has saved once")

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
        functions, step = _functions_at(self._scheduler, round(count))
        pairs = zip(functions, self._scheduler.optimizer.param_groups, strict=False)
        shares = [(at, float(group["lr"]) / float(group["initial_lr"])) for at, group in pairs if group["initial_lr"]]
        return max((abs(value - share) for at, share in shares for _, value in _values(at, [step])), default=0)

    def _hides_length(self, count: float) -> bool:
        """Whether the rate at step `count` would be the same at another length: it is yet to fall to an end."""
        count = round(count)
        counts = (max(count - 1, 0), count, *(step for step in _STEPS if step > count))
        shares: list[float] = []
        for functions, calls in groupby((_functions_at(self._scheduler, at) for at in counts), lambda call: call[0]):
            steps = [step for _, step in calls]
            # A table that has ended counts as 0, and a part that has no function as the base rate.
            values = dict(_values(functions[0], steps)) if functions else dict.fromkeys(steps, 1.0)
            shares += [max(values.get(step, 0), 0) for step in steps]
        falls = [after < before for before, after in pairwise(shares)]
        return not falls[0] and (True, False) in pairwise(falls)

    def _length(self) -> float | None:
        """A number that grows with the schedule's length: where a function falls, or its largest setting."""
        falls = [_fall_of(part.lr_lambdas[0]) for part in self._parts if hasattr(part, "lr_lambdas")]
        return max(filter(None, [*falls, *self._settings().values()]), default=None)

    def _settings(self) -> dict[tuple[int, str], int]:
        """The whole numbers that may be lengths, by part and name. A counter is at most 1 in a new scheduler."""
        found: dict[tuple[int, str], int] = {}
        for number, part in enumerate(self._parts):
            # T_i is the length of the current cycle, which grows as training goes on.
            own = {name: it for name, it in vars(part).items() if name[0] != "_" and name not in ("last_epoch", "T_i")}
            # CyclicLR's length is a float.
            found |= {(number, name): int(it) for name, it in own.items() if type(it) is int or name == "total_size"}
            found[number, "milestones"] = max([0, *(milestones_of(part) or ()), *own.get("milestones", ())])
        return {name: it for name, it in found.items() if it > 1}


def _stretched(function: Callable[[Any], float], pace: float) -> Callable[[int], float]:
    # A function that looks its step up in a table takes only whole numbers.
    takes_fractions = any(_values(function, [0.5]))
    return lambda step: function(step * pace if takes_fractions else round(step * pace))


def _functions_at(scheduler: Any, count: int) -> tuple[Sequence[Callable[[int], Any]], int]:
    """The functions that give the groups' rates at step `count`, if any do, and the step that they are called with."""
    if (milestones := milestones_of(scheduler)) is None:
        return scheduler.lr_lambdas if isinstance(scheduler, LambdaLR) else (), count
    part = bisect_right(milestones, count)
    return _functions_at(inner_schedulers(scheduler)[part], count - (0, *milestones)[part])


def _parts_of(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in inner_schedulers(scheduler):
        yield from _parts_of(inner)


def _values(function: Callable[[Any], Any], steps: Iterable[float]) -> Iterator[tuple[float, float]]:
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
    """The step at which the function has fallen to half its peak, or else begins to fall, or else stops rising."""
    peak, peak_step, first_fall, last = -math.inf, None, None, (0.0, 0.0)
    for step, value in _values(function, _STEPS):
        if value < peak / 2 <= last[1]:
            # Between two steps, or a short schedule's length would be too coarse to tell a small change.
            return step - (step - last[0]) * (peak / 2 - value) / (last[1] - value)
        if value > peak:
            peak, peak_step = value, step
        elif value < peak * 0.99:
            first_fall = first_fall or step
        last = step, value
    return first_fall or (None if peak_step == _STEPS[-1] else peak_step)
