"""The arguments of a run, saved with it so that an automatic resume cannot pass another run off as this one."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from enum import Enum
from typing import Any, NamedTuple

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.reports import RestoreReport
from waypost.checkpoint.state.start import KERNEL_OPTIONS
from waypost.checkpoint.torch_compat.optimizers import inner_schedulers, milestones_of
from waypost.errors import MismatchError, NotFoundError
from waypost.universal_format.storage import redirect

_log = logging.getLogger("waypost")
_KEY = "arguments"
DATA = "the training data"
_DIFFERENCES_SHOWN = 12
# A program's own setting is taken to leave training as it is if its name has one of these words.
_HARMLESS_WORDS = frozenset(
    {"log", "logging", "print", "verbose", "debug", "progress", "profile", "wandb", "save", "checkpoint", "ckpt"}
    | {"eval", "val", "valid", "validation", "test", "predict", "generation", "resume", "cache", "output", "return"}
    | {"workers", "proc", "threads", "prefetch", "pin", "compile", "devices", "gpus", "nodes", "world", "port"}
    | {"id", "pid", "job", "time", "timestamp", "timeout", "restart", "restarts", "attempt", "gpu"}
)
# Under a name with one of these, a word says where a run is or what it is called.
_LABEL_WORDS = frozenset(
    {"name", "run", "exp", "experiment", "project", "entity", "group", "tag", "note", "notes", "comment", "version"}
    | {"dir", "folder", "path", "root", "file", "out", "logger", "host", "hostname", "node", "addr", "user", "date"}
    | {"device", "accelerator", "strategy", "backend", "partition", "token", "key", "secret", "password", "hash"}
)


class Argument(NamedTuple):
    # As it is shown and compared.
    text: str
    # Scripts derive it from the number of ranks, so it may change when that does.
    follows_ranks: bool = False
    # A restore replaces it with the checkpoint's value, as it does a learning rate.
    is_restored: bool = False


def described(values: Mapping[str, Any], **kind: bool) -> dict[str, Argument]:
    """`kind` has the other fields of `Argument`. A value that is not plain is left out."""
    return {name: Argument(text, **kind) for name, value in values.items() if (text := _text(value)) is not None}


def own_settings(owner: str, values: Mapping[Any, Any]) -> dict[str, Argument]:
    """Of settings that only the program understands: numbers, and text that is a choice, as "gelu" or "l1" is."""

    def counts(name: str, value: Any) -> bool:
        words = re.split(r"[\W_]+", name.lower())
        if isinstance(value, str) and re.fullmatch(r"[A-Za-z_-]{1,24}\d{0,3}", value):
            return _HARMLESS_WORDS.isdisjoint(words) and _LABEL_WORDS.isdisjoint(words)
        is_rank = re.fullmatch(r"(local_|global_|node_)?rank", name)
        return isinstance(value, int | float) and not is_rank and _HARMLESS_WORDS.isdisjoint(words)

    chosen = {f"{owner}{name}": value for name, value in values.items() if counts(str(name), value)}
    return described(chosen, follows_ranks=True)


def optimizer_arguments(name: str, optimizer: Any) -> dict[str, Argument]:
    """Before its first step. A schedule has already changed `lr`, and left the script's in `initial_lr`."""
    groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
    found: dict[str, Argument] = {}
    for option in sorted({option for group in groups for option in group} - {*KERNEL_OPTIONS, "params", "initial_lr"}):
        values = [group.get(option) for group in groups]
        value = values[0] if len({_text(value) for value in values}) == 1 else values
        found |= described({f"the {name}'s {option}": value}, follows_ranks="lr" in option, is_restored=True)
    return found


def scheduler_arguments(name: str, scheduler: Any) -> dict[str, Argument]:
    """Before its first step. Its rates are those of the optimizer."""
    settings = {
        f"the {name}'s {key}": value
        for key, value in vars(scheduler).items()
        if not key.startswith("_") and key not in ("base_lrs", "last_epoch", "verbose")
    }
    found = described(settings, follows_ranks=True, is_restored=True)
    for number, inner in enumerate(inner_schedulers(scheduler)):
        found |= scheduler_arguments(f"{name}'s part {number}", inner)
    if (milestones := milestones_of(scheduler)) is not None:
        found |= described({f"the {name}'s milestones": milestones}, follows_ranks=True, is_restored=True)
    return found


class Arguments:
    """Saved under "arguments". `resume` is None for an automatic resume, and `option` is how the user sets it."""

    def __init__(self, values: dict[str, Argument], ranks: int, resume: bool | None, option: str) -> None:
        self._values, self._ranks, self._resume, self._option = values, ranks, resume, option
        self.starts_afresh = resume is False
        self._saved: dict[str, Argument] = {}
        self._saved_ranks = ranks
        # Whether a checkpoint that was tried has any, and why it was refused.
        self._were_recorded = False
        self._refusal: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": self._ranks, "values": {name: tuple(value) for name, value in self._values.items()}}

    def check_state_dict(self, state: dict[str, Any]) -> None:
        self._were_recorded = True
        self.load_state_dict(state)
        self._refusal = self._refusal_of(self._values)
        if self._refusal is not None:
            raise MismatchError(self._refusal)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = {name: Argument(*value) for name, value in state["values"].items()}
        self._saved_ranks = state["ranks"]

    def restore(self, checkpointer: Checkpointer, **options: Any) -> RestoreReport:
        """Add these to the Checkpointer's state, and restore as `resume` says. A refusal changes nothing."""
        state = checkpointer.state
        assert isinstance(state, MutableMapping)
        state[_KEY] = RankIndependent(self)
        if self.starts_afresh:
            return RestoreReport(found=False)
        # Its own check, of a run that is only in memory, would also refuse a resume that was asked for.
        engine_of(checkpointer).checks_options = False
        try:
            report = checkpointer.restore(**options)
        except MismatchError:
            if self._refusal is not None:
                raise MismatchError(f"{checkpointer.url} holds {self._refusal}. Nothing was changed") from None
            if self._were_recorded:
                raise
            # A checkpoint need not record any.
            ours = state.pop(_KEY)
            report = checkpointer.restore(**options)
            state[_KEY] = ours
        self._accept(checkpointer, self._values)
        return report

    def add(self, checkpointer: Checkpointer, values: dict[str, Argument]) -> None:
        """Add those that can be known only after the restore, and check them in the same way. Collective."""

        def check() -> None:
            if (refusal := self._refusal_of(values)) is not None:
                raise MismatchError(
                    f"{checkpointer.url} holds {refusal}. The model now has that run's weights; rebuild it"
                )

        engine_of(checkpointer).check_on_every_rank("comparing the arguments", check)
        self._accept(checkpointer, values)

    def check_may_start(self, checkpointer: Checkpointer, foreign: Callable[[], Iterable[Any]], advice: str) -> None:
        """The restore found nothing. `foreign` lists the framework's own checkpoints of this run. Collective."""
        if self.starts_afresh:
            return
        check_no_foreign(checkpointer, foreign, f"{advice}. To begin at step 0, pass {self._option}=False")
        if self._resume:
            raise NotFoundError(f"{self._option}=True, but {checkpointer.url} has no checkpoint")

    def _changed(self, values: dict[str, Argument]) -> list[str]:
        return [name for name, value in values.items() if self._saved.get(name, value).text != value.text]

    def _differences(self, names: list[str], values: dict[str, Argument]) -> str:
        shown = [f"{name} was {self._saved[name].text} and is now {values[name].text}" for name in names]
        more = [f"{len(shown) - _DIFFERENCES_SHOWN} more"] if len(shown) > _DIFFERENCES_SHOWN else []
        return "; ".join(shown[:_DIFFERENCES_SHOWN] + more)

    def _refusal_of(self, values: dict[str, Argument]) -> str | None:
        names = self._changed(values)
        if self._saved_ranks != self._ranks:
            names = [name for name in names if not (values[name].follows_ranks or self._saved[name].follows_ranks)]
        if self._resume or not names:
            return None
        cause = " (a split or shuffle with no seed gives other data at each start)" if DATA in names else ""
        return (
            f"a run with other arguments: {self._differences(names, values)}{cause}. To resume it, put them back or "
            f"pass {self._option}=True. To begin a new run, name another root or pass {self._option}=False"
        )

    def _accept(self, checkpointer: Checkpointer, values: dict[str, Argument]) -> None:
        """Say what differs, and record from now on the values that training really goes on with."""
        changed = self._changed(values)
        restored = [name for name in changed if values[name].is_restored]
        if engine_of(checkpointer).rank == 0:
            if applied := [name for name in changed if name not in restored]:
                _log.warning("resuming with other arguments: %s", self._differences(applied, values))
            if restored:
                _log.warning("the checkpoint's values stay in force: %s", self._differences(restored, values))
        # After a resize the script's values are recorded, or its next restart on these ranks would be refused.
        kept = {name: self._saved[name] for name in restored if self._saved_ranks == self._ranks}
        self._values = self._values | values | kept


def check_no_foreign(checkpointer: Checkpointer, foreign: Callable[[], Iterable[Any]], advice: str) -> None:
    """Collective, because a framework may keep its checkpoints on one node's disk."""
    if redirect.active:
        # A drill starts each run on an empty root, beside whatever the framework wrote in the run before.
        return

    def check() -> None:
        if paths := sorted(map(str, foreign()), key=lambda path: (len(path), path)):
            raise NotFoundError(
                f"{checkpointer.url} has no checkpoint, so training would begin at step 0 although {paths[-1]} "
                f"exists, which waypost cannot resume from. {advice}"
            )

    engine_of(checkpointer).check_on_every_rank("looking for the framework's own checkpoints", check)


def _text(value: Any) -> str | None:
    """Equal numbers have one text, whatever their types. None if the value is not plain."""
    if isinstance(value, Enum):
        return _text(value.value)
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) or getattr(value, "ndim", None) == 0:
        return f"{float(value):.12g}"
    if isinstance(value, Mapping):
        parts = {str(key): _text(item) for key, item in value.items()}
        return None if None in parts.values() else "{" + ", ".join(f"{k}: {parts[k]}" for k in sorted(parts)) + "}"
    if isinstance(value, list | tuple):
        texts = [_text(item) for item in value]
        return None if None in texts else f"[{', '.join(map(str, texts))}]"
    return None
