"""The arguments of a run, saved with it so that an automatic resume cannot pass another run off as this one."""

import hashlib
import logging
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from waypost.checkpoint import hooks
from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.engine import Engine
from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.options import Advice
from waypost.checkpoint.reports import RestoreReport
from waypost.checkpoint.state.start import KERNEL_OPTIONS
from waypost.checkpoint.torch_compat.optimizers import inner_schedulers, milestones_of
from waypost.errors import CorruptError, MismatchError, NotFoundError, UsageError
from waypost.integrations.common import check_no_foreign
from waypost.integrations.sources import Kind, Resume, Source, check_is_root, find_source, load_beside, root_above
from waypost.runtime.patching import replaced

_log = logging.getLogger("waypost")
_KEY = "arguments"
TRAINING_DATA = "the training data"
_DIFFERENCES_SHOWN = 12
_NO_ORIGIN = ((), (), False)
# A setting of the program's own is assumed not to affect training if its name has one of these words.
_HARMLESS_WORDS = frozenset(
    {"log", "logging", "print", "verbose", "debug", "progress", "profile", "wandb", "save", "checkpoint", "ckpt"}
    | {"eval", "val", "valid", "validation", "test", "predict", "generation", "resume", "cache", "output", "return"}
    | {"workers", "proc", "threads", "prefetch", "pin", "compile", "devices", "gpus", "nodes", "world", "port"}
    | {"id", "pid", "job", "time", "timestamp", "timeout", "restart", "restarts", "attempt", "gpu"}
)
# The settings that make up the global batch, and those that scripts derive from it.
_BATCH_SETTING = re.compile(r"batch.?size|accum|steps_per_generation")
_STEP_SETTING = re.compile(r"steps|scheduler|limit_train_batches")
# A text setting whose name has one of these words only says where a run is or what it is called.
_LABEL_WORDS = frozenset(
    {"name", "run", "exp", "experiment", "project", "entity", "group", "tag", "note", "notes", "comment", "version"}
    | {"dir", "folder", "path", "root", "file", "out", "logger", "host", "hostname", "node", "addr", "user", "date"}
    | {"device", "accelerator", "strategy", "backend", "partition", "token", "key", "secret", "password", "hash"}
)


class Argument(NamedTuple):
    """One setting of a run: its value as the text that is shown and compared, and when a difference is allowed."""

    text: str
    follows_ranks: bool = False  # scripts often derive the value from the world size, so it may change when that does
    is_restored: bool = False  # a restore overwrites the value with the checkpoint's, as it does a learning rate


def as_arguments(values: Mapping[str, Any], **flags: bool) -> dict[str, Argument]:
    """Turn the plain values into `Argument`s with these `flags`, and leave the others out."""
    return {name: Argument(text, **flags) for name, value in values.items() if (text := _as_text(value)) is not None}


def custom_arguments(prefix: str, values: Mapping[Any, Any]) -> dict[str, Argument]:
    """Pick the program's own settings that seem to affect training: numbers, and choices such as "gelu" or "l1"."""

    def affects_training(name: str, value: Any) -> bool:
        words = re.split(r"[\W_]+", name.lower())
        if isinstance(value, str) and re.fullmatch(r"[A-Za-z_-]{1,24}\d{0,3}", value):
            return _HARMLESS_WORDS.isdisjoint(words) and _LABEL_WORDS.isdisjoint(words)
        is_rank = re.fullmatch(r"(local_|global_|node_)?rank", name)
        return isinstance(value, int | float) and not is_rank and _HARMLESS_WORDS.isdisjoint(words)

    chosen = {f"{prefix}{name}": value for name, value in values.items() if affects_training(str(name), value)}
    return as_arguments(chosen, follows_ranks=True)


def optimizer_arguments(optimizers: Mapping[str, Any], schedulers: Mapping[str, Any]) -> dict[str, Argument]:
    """The options of optimizers and schedulers, given by name, that have not stepped."""
    found: dict[str, Argument] = {}
    for name, optimizer in optimizers.items():
        # A scheduler moves the script's `lr` to `initial_lr`.
        groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
        for option in sorted(set().union(*groups) - {*KERNEL_OPTIONS, "params", "initial_lr"}):
            values = [group.get(option) for group in groups]
            value = values[0] if len(set(map(_as_text, values))) == 1 else values
            found |= as_arguments({f"the {name}'s {option}": value}, follows_ranks="lr" in option, is_restored=True)
    for name, scheduler in schedulers.items():
        found |= _scheduler_arguments(name, scheduler)
    return found


def _scheduler_arguments(name: str, scheduler: Any) -> dict[str, Argument]:
    """The settings of a scheduler that has not stepped, without the rates, which the optimizer's arguments cover."""
    settings = {
        f"the {name}'s {key}": value
        for key, value in vars(scheduler).items()
        if not key.startswith("_") and key not in ("base_lrs", "last_epoch", "verbose")
    }
    found = as_arguments(settings, follows_ranks=True, is_restored=True)
    for number, inner in enumerate(inner_schedulers(scheduler)):
        found |= _scheduler_arguments(f"{name}'s part {number}", inner)
    if (milestones := milestones_of(scheduler)) is not None:
        found |= as_arguments({f"the {name}'s milestones": milestones}, follows_ranks=True, is_restored=True)
    return found


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The user's options for the Checkpointer, and those for its restore, which a mismatch's message names."""
    for_restore = {name: options[name] for name in ("skip", "strict", "cast") if name in options}
    if "skip" in for_restore and isinstance(for_restore["skip"], str):
        for_restore["skip"] = [for_restore["skip"]]
    return {name: value for name, value in options.items() if name not in for_restore}, for_restore


class RunArguments:
    """Resumes a run only if its checkpoint has the same arguments. It is itself saved, under "arguments".

    `option` is the name under which the user passes `resume`, and `fresh_option` that for True and False if it differs.
    """

    def __init__(
        self, values: dict[str, Argument], ranks: int, resume: Resume, option: str, *, fresh_option: str | None = None
    ) -> None:
        if not (resume is None or isinstance(resume, int | str | os.PathLike)):
            raise UsageError(f"{option} must be None, True, False, a step or a path, not {resume!r}")
        self._values, self._ranks, self._resume = values, ranks, resume
        self._path_option, self._option = option, fresh_option or option
        # What `claim_if_fresh` has yet to record in the root: a new run (True) or a rollback (False).
        self._claim: bool | None = True if resume is False else None
        self._saved: dict[str, Argument] = {}
        self._saved_ranks = ranks
        # Whether a checkpoint that the restore tried records arguments, and why it was refused.
        self._were_recorded = False
        self._refusal: str | None = None
        self._engine: Callable[[], Engine | None] = lambda: None
        # The step or path that this run began from, with digests of the arguments of the command that named it.
        self._request: tuple[str, ...] = ()
        # While it is set, only a run that began from this source is accepted, and `_is_same_request` tells if it did.
        self._continuing: Source | None = None
        self._is_same_request = False
        # The other roots that the run has come through, newest first. One of them may have its best checkpoint.
        self.earlier_roots: list[str] = []
        # Plain values that are saved but never compared. The checkpoint's are known even if it is then refused.
        self.notes: dict[str, Any] = {}
        self.saved_notes: dict[str, Any] = {}
        # A run may change its batch on the way, but a finished one must not pass for a run with another batch.
        self.is_finished: Callable[[], bool] = lambda: False
        self._was_finished = False

    def state_dict(self) -> dict[str, Any]:
        engine = self._engine()
        return {
            "ranks": self._ranks,
            "values": {name: tuple(value) for name, value in self._values.items()},
            "notes": self.notes,
            "finished": self.is_finished(),
            "origin": (self._request, tuple(self.earlier_roots), bool(engine and engine.is_saving_for_preemption)),
        }

    def check_state_dict(self, state: dict[str, Any]) -> None:
        self._were_recorded = True
        self.load_state_dict(state)
        if (source := self._continuing) is not None:
            # A rollback is asked for again after a fix to the code, but a preemption's exit asks for the same command.
            is_restart = state.get("origin", _NO_ORIGIN)[2] or hooks.registry.launcher is not None
            compared = 3 if self._saved_ranks == self._ranks else 2
            is_same = self._request[:compared] == self._request_for(source)[:compared]
            self._is_same_request = is_same and (is_restart or source.kind is not Kind.ROLLBACK)
            if not self._is_same_request:
                raise MismatchError(f"the run did not begin from {source.name}")
        self._refusal = self._refusal_of(self._values)
        if self._refusal is not None:
            raise MismatchError(self._refusal)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = {name: Argument(*value) for name, value in state["values"].items()}
        self._saved_ranks, self._was_finished = state["ranks"], state.get("finished", True)
        self._request, roots, _ = state.get("origin", _NO_ORIGIN)
        self.earlier_roots, self.saved_notes = list(roots), state.get("notes", {})

    def restore(
        self,
        checkpointer: Checkpointer,
        foreign: Callable[[Any], RestoreReport] | None = None,
        newer: Callable[[], RestoreReport | None] = lambda: None,
        **options: Any,
    ) -> RestoreReport:
        """Add this object to the Checkpointer's state, and restore as `resume` says. A refusal changes nothing.

        Collective. `foreign` fills the state from a path that is not waypost's. If no checkpoint is named, `newer` may
        fill it from one of the framework's own that the root has nothing as new as.
        """
        state, engine, resume = checkpointer.state, engine_of(checkpointer), self._resume
        assert isinstance(state, MutableMapping)
        state[_KEY], self._engine = RankIndependent(self), weakref.ref(engine)
        engine.advice = Advice(f"{self._path_option}={{}}", f"{self._path_option}={{}}", f"{self._option}=False", "")
        check_is_root(engine, self._path_option)
        if resume is False:
            return RestoreReport(found=False)
        # The engine's own check of the optimizer's options would also refuse a resume that the user asked for.
        engine.checks_options = False
        source = None if resume is None or resume is True else find_source(engine, resume)
        if source is None or source.kind is Kind.NEWEST:
            report = newer() or self._restore_with(checkpointer, partial(checkpointer.restore, **options))
        else:
            request = self._request_for(source)
            continued = self._continue_from(source, checkpointer, options)
            report = continued or self._begin_from(source, checkpointer, foreign, options)
            self._request = request
        self._accept(checkpointer, self._values)
        return report

    def restore_earlier(self, checkpointer: Checkpointer, restore: Callable[[], RestoreReport]) -> RestoreReport:
        """For the guard's rollback, which may reach back past a resume that has changed the arguments. Collective."""
        origin = self._request, self.earlier_roots
        self._were_recorded, self._refusal = False, None
        with replaced(self, "_resume", True):
            report = self._restore_with(checkpointer, restore)
        self._request, self.earlier_roots = origin
        return report

    def _restore_with(self, checkpointer: Checkpointer, restore: Callable[[], RestoreReport]) -> RestoreReport:
        state = checkpointer.state
        assert isinstance(state, MutableMapping)
        try:
            return restore()
        except MismatchError:
            if self._refusal is not None:
                raise MismatchError(f"{checkpointer.url} holds {self._refusal}. Nothing was changed") from None
            if self._were_recorded:
                raise
        # The checkpoint records no arguments, so restore the rest without them.
        ours = state.pop(_KEY)
        report = restore()
        state[_KEY] = ours
        return report

    def _continue_from(
        self, source: Source, checkpointer: Checkpointer, options: dict[str, Any]
    ) -> RestoreReport | None:
        """Resume the newest checkpoint if this very command made it, so that a job that is restarted loses nothing."""
        self._continuing = source
        try:
            report = checkpointer.restore(**options)
        except (MismatchError, NotFoundError, CorruptError):
            if self._is_same_request:
                raise
            self._saved, self._saved_ranks, self._were_recorded, self.earlier_roots = {}, self._ranks, False, []
            self.saved_notes = {}
            return None
        finally:
            self._continuing = None
        if not self._is_same_request:
            return None
        if engine_of(checkpointer).rank == 0:
            _log.warning("this run has already gone on from %s, so its step %d is resumed", source.name, report.step)
        return report

    def _begin_from(
        self,
        source: Source,
        checkpointer: Checkpointer,
        foreign: Callable[[Any], RestoreReport] | None,
        options: dict[str, Any],
    ) -> RestoreReport:
        engine = engine_of(checkpointer)
        self._claim = source.kind is not Kind.ROLLBACK
        if source.kind is Kind.ROLLBACK:
            report = self._restore_with(checkpointer, partial(checkpointer.restore, step=source.step, **options))
            if engine.rank == 0:
                advice = f"drop {self._path_option}= to resume from the newest"
                _log.warning("rolling the run back to %s, as asked; at a later start, %s", source.name, advice)
            return report
        if source.kind is Kind.OTHER_RUN:
            fill = partial(load_beside, engine, self._resume, checkpointer.state, generators=True, **options)
            report = self._restore_with(checkpointer, fill)
            self.earlier_roots.insert(0, root_above(source.name))
        elif foreign is not None:
            report = foreign(self._resume)
        else:
            raise NotFoundError(f"{self._path_option} names {source.name}, where there is no checkpoint of waypost's")
        engine.note_loaded(report)
        return report

    def _request_for(self, source: Source) -> tuple[str, ...]:
        """The source, a digest of the arguments that no resize may change, and one of them all."""
        fixed = {name: value for name, value in self._values.items() if not value.follows_ranks}
        texts = (repr(sorted(values.items())).encode() for values in (fixed, self._values))
        return source.name, *(hashlib.sha256(text).hexdigest()[:16] for text in texts)

    def add(self, checkpointer: Checkpointer, values: dict[str, Argument]) -> None:
        """Add arguments that are known only after the restore, and compare them too. Collective."""

        def check() -> None:
            if (refusal := self._refusal_of(values)) is not None:
                advice = "The model now has that run's weights; rebuild it"
                raise MismatchError(f"{checkpointer.url} holds {refusal}. {advice}")

        engine_of(checkpointer).check_on_every_rank("comparing the arguments", check)
        self._accept(checkpointer, values)

    def compare(self, where: str, saved: Mapping[str, Any], ranks: int, *, is_finished: bool) -> None:
        """Refuse a framework's own checkpoint as a root's would be. `saved` has those of its settings that it tells."""
        texts = as_arguments({name: saved[name] for name in self._values if name in saved})
        self._saved = {name: self._values[name]._replace(text=it.text) for name, it in texts.items()}
        self._saved_ranks, self._was_finished = ranks, is_finished
        if (refusal := self._refusal_of(self._values)) is not None:
            raise MismatchError(f"{where} is of {refusal.replace('another root', 'another folder')}")

    def check_may_start(self, checkpointer: Checkpointer, foreign: Callable[[], Iterable[Any]], advice: str) -> None:
        """After a restore that found nothing, raise unless training may begin at step 0. Collective."""
        if self._resume is False:
            return
        check_no_foreign(checkpointer, foreign, f"{advice}. To begin at step 0, pass {self._option}=False")
        if self._resume:
            raise NotFoundError(f"{self._option}={self._resume}, but {checkpointer.url} has no checkpoint")

    @property
    def is_claim_due(self) -> bool:
        """Whether this run has yet to replace the one that the root resumes."""
        return self._claim is not None

    def claim_if_fresh(self, checkpointer: Checkpointer) -> None:
        """At the first step of a new run or a rollback, claim the root, so that a crash does not resume the old run."""
        if self._claim is not None:
            fresh, self._claim = self._claim, None
            checkpointer.claim(fresh=fresh)

    def _changed(self, values: dict[str, Argument]) -> list[str]:
        return [name for name, value in values.items() if self._saved.get(name, value).text != value.text]

    def _differences(self, names: list[str], values: dict[str, Argument]) -> str:
        shown = [f"{name} was {self._saved[name].text} and is now {values[name].text}" for name in names]
        more = [f"{len(shown) - _DIFFERENCES_SHOWN} more"] if len(shown) > _DIFFERENCES_SHOWN else []
        return "; ".join(shown[:_DIFFERENCES_SHOWN] + more)

    def _has_other_batch(self, values: dict[str, Argument]) -> bool:
        return any(map(_BATCH_SETTING.search, self._changed(values)))

    def _refusal_of(self, values: dict[str, Argument]) -> str | None:
        names = self._changed(values)
        if self._saved_ranks != self._ranks:
            names = [name for name in names if not (values[name].follows_ranks or self._saved[name].follows_ranks)]
        elif self._has_other_batch(values) and not self._was_finished:
            names = [name for name in names if not (_BATCH_SETTING.search(name) or _follows_batch(name, values[name]))]
        if self._resume is not None or not names:
            return None
        cause = " (a split or shuffle with no seed gives other data at each start)" if TRAINING_DATA in names else ""
        return (
            f"a run with other arguments: {self._differences(names, values)}{cause}. To resume it, put them back or "
            f"pass {self._option}=True. To begin a new run, name another root or pass {self._option}=False"
        )

    def _accept(self, checkpointer: Checkpointer, values: dict[str, Argument]) -> None:
        """Log what differs from the checkpoint, and record the values that training really continues with."""
        changed = self._changed(values)
        restored = [name for name in changed if values[name].is_restored]
        if engine_of(checkpointer).rank == 0:
            if applied := [name for name in changed if name not in restored]:
                _log.warning("resuming with other arguments: %s", self._differences(applied, values))
            if restored:
                _log.warning("the checkpoint's values stay in force: %s", self._differences(restored, values))
        # After a resize keep the script's values, or the next restart at this world size would be refused.
        is_resized = self._saved_ranks != self._ranks or self._has_other_batch(values)
        kept = {} if is_resized else {name: self._saved[name] for name in restored}
        self._values = self._values | values | kept


def _follows_batch(name: str, argument: Argument) -> bool:
    return argument.follows_ranks and _STEP_SETTING.search(name) is not None


def _as_text(value: Any) -> str | None:
    """The value as text, in which equal numbers look alike whatever their types. None if the value is not plain."""
    if isinstance(value, Argument):
        return value.text
    if isinstance(value, Enum):
        return _as_text(value.value)
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) or getattr(value, "ndim", None) == 0:
        return f"{float(value):.12g}"
    if isinstance(value, Mapping):
        parts = {str(key): _as_text(item) for key, item in value.items()}
        return None if None in parts.values() else "{" + ", ".join(f"{k}: {parts[k]}" for k in sorted(parts)) + "}"
    if isinstance(value, list | tuple):
        texts = [_as_text(item) for item in value]
        return None if None in texts else f"[{', '.join(map(str, texts))}]"
    return None
