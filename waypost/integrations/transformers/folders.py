"""Going on from a `checkpoint-N` folder of transformers' own `Trainer`."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import msgspec
import torch
from transformers.trainer_callback import ExportableState

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.reports import RestoreReport
from waypost.data.position import Position
from waypost.errors import CorruptError, MismatchError, NotFoundError, WaypostError, some_of
from waypost.integrations.accelerate_hooks import is_sharded
from waypost.integrations.arguments import Argument, RunArguments
from waypost.integrations.sources import Resume
from waypost.integrations.stock.choice import FolderHistory, Found, announce
from waypost.integrations.stock.folder import StockFolder
from waypost.integrations.stock.loading import Wanted, check_whole, load_folder, set_generators
from waypost.integrations.stock.order import EpochOrder, check_position
from waypost.integrations.transformers.streams import StreamBatches
from waypost.reshard.formats.stock.folder import ARGUMENTS_FILE, STATE_FILE
from waypost.reshard.formats.stock.generators import TRAINER_KEYS, trainer_file
from waypost.reshard.formats.stock.training import EXPORT_FILE, ExportRecord
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import redirect

_log = logging.getLogger("waypost")
# TRL's GRPOTrainer adds it.
_ENTROPY = "entropy_ctrl_state.json"
_NAME = re.compile(r"checkpoint-(\d+)")
_ADVICE = (
    "A folder with only a model, as save_only_model writes, cannot be continued exactly. To train on from its weights, "
    "load them with from_pretrained; to begin at step 0, pass resume_from_checkpoint=False"
)
# Of `TrainerState`, with the values for a release that did not save them.
_FIELDS = {"epoch": 0.0, "global_step": 0, "num_input_tokens_seen": 0, "total_flos": 0, "log_history": []}
_BEST_FIELDS = {"best_metric": None, "best_global_step": None}


class StockFolders:
    """The folders in one `train()`'s `output_dir`, or that it was given. `options` are the user's for a restore."""

    def __init__(self, trainer: Any, checkpointer: Checkpointer, history: FolderHistory, options: Mapping[str, Any]):
        self._trainer, self._checkpointer, self._history = trainer, checkpointer, history
        self._state: dict[str, Any] = {key: getattr(it, "value", it) for key, it in checkpointer.state.items()}
        objects = {key: it for key, it in self._state.items() if key in ("model", "optimizer", "scheduler", "scaler")}
        skip, strict = options.get("skip", ()), options.get("strict", True)
        self._wanted = Wanted(objects, is_sharded(trainer.accelerator), skip, strict)
        self._beside = history.look(checkpointer, partial(_find, Path(trainer.args.output_dir)))
        self._named: Found | None = None

    def resolve(self, resume: Resume) -> Resume:
        """Collective. For a path of stock folders: the one to take, or None if the root's run has gone on from it."""
        if not isinstance(resume, str | os.PathLike) or "://" in os.fspath(resume):
            return resume
        if not (folders := self._history.look(self._checkpointer, partial(_find_named, Path(resume)))):
            is_deleted = _NAME.fullmatch(Path(resume).name) and self._history.has_gone_on(
                self._checkpointer, Path(resume)
            )
            return None if is_deleted else resume
        self._named = self._history.asked_for(self._checkpointer, folders, self._check, _ADVICE)
        return self._named and self._named.path

    def load_named(self, arguments: RunArguments, path: Any) -> RestoreReport:
        if self._named is None:
            raise NotFoundError(f"resume_from_checkpoint names {path}, where there is no checkpoint")
        return self._load(arguments, self._named)

    def load_newer(self, arguments: RunArguments) -> RestoreReport | None:
        """Collective. Go on from `output_dir`'s newest whole folder, if the root has nothing as new."""
        # A drill starts each run on an empty root, beside whatever was there before.
        folders = [] if redirect.active else self._beside
        if folders:
            find = partial(self._abandoned, folders)
            abandoned = engine_of(self._checkpointer).decide_on_rank_zero("looking at the run's exports", find)
            folders = [found for found in folders if found.path not in abandoned]
        found = self._history.newer(self._checkpointer, folders, self._check, _ADVICE)
        return found and self._load(arguments, found)

    def _abandoned(self, folders: list[Found]) -> list[str]:
        """The exports of steps that the run was rolled back from. Its earlier checkpoints have never seen them."""
        sources = {}
        for found in folders:
            with suppress(CorruptError):
                if (record := _export_record(StockFolder(found.path))) is not None:
                    sources[found.path] = record.source
        if not sources or not (run := read_run(engine_of(self._checkpointer).storage)).current:
            return []
        left = [it.identity for it in run.checkpoints if not run.is_current(it)]
        return [path for path, source in sources.items() if source in left]

    def on_this_node(self) -> list[str]:
        """Only rank 0's are continued, and another node may have some on a disk of its own."""
        return [found.path for found in _find(Path(self._trainer.args.output_dir))]

    def load_best(self, step: int, from_root: Callable[[], None]) -> None:
        """Collective. Load the weights of `step` from its stock folder if it had one, and else call `from_root`."""
        if self._history.best is None or self._history.best[0] != step:
            return from_root()
        recorded = Path(self._history.best[1])
        places = [str(recorded), os.path.join(self._trainer.args.output_dir, recorded.name)]
        find = partial(next, filter(os.path.isdir, places), None)
        if (path := engine_of(self._checkpointer).decide_on_rank_zero("finding the best folder", find)) is not None:
            model = replace(self._wanted, objects={"model": self._state["model"]})
            load_folder(self._checkpointer, StockFolder(path), model)
            return None
        try:
            return from_root()
        except NotFoundError:
            _log.warning("the best model was in %s, which is gone, so the last model is kept", recorded)
            return None

    def _check(self, folder: StockFolder) -> None:
        _trainer_state(folder)
        check_whole(folder, self._wanted)
        if (name := self._generator_file(folder, folder.trainer_ranks(_saved_arguments(folder)))) is not None:
            folder.check(name)

    def _generator_file(self, folder: StockFolder, ranks: int) -> str | None:
        """This rank's, or rank 0's for a rank that the saved run did not have. None if there are none at all."""
        if not any(name.startswith("rng_state") for name in folder.files.names()):
            return None
        rank = self._trainer.args.process_index
        return trainer_file(rank if rank < ranks else 0, ranks)

    def _load(self, arguments: RunArguments, found: Found) -> RestoreReport:
        trainer, folder, loader = self._trainer, StockFolder(found.path), self._state["data"]
        if isinstance(loader, StreamBatches):
            raise MismatchError(
                f"{found.path} has no position in a waypost.DataLoader's stream; go on with the dataset that it was "
                "trained on, or load the model from it and begin a new run with resume_from_checkpoint=False"
            )
        state, saved = _trainer_state(folder), _saved_arguments(folder)
        ranks, step = folder.trainer_ranks(saved), state["global_step"]
        keeps_position, generators = not self._wanted.skips("data"), {}
        # Under tensor parallelism several ranks read the same batches, and the folder does not say how many did.
        width = loader.dealer.layout.world // loader.dealer.layout.ranks
        position, fraction = self._position(state, saved, readers := max(ranks // width, 1))
        if position is None and readers != ranks:
            position, fraction = self._position(state, saved, ranks)

        def check() -> None:
            is_finished = 0 < state.get("max_steps", 0) <= step
            record = _export_record(folder)
            texts = {name: Argument(text) for name, text in record.arguments.items()} if record else {}
            arguments.compare(found.path, saved | _adapter_arguments(folder) | texts, ranks, is_finished=is_finished)
            if keeps_position and position is None:
                raise MismatchError(
                    f"step {step} at epoch {state.get('epoch')} does not fit this training data, so it had another "
                    "length; put the data back, or set ignore_data_skip=True to begin the epoch anew. To begin a new "
                    "run, name another output_dir or pass resume_from_checkpoint=False"
                )
            if keeps_position and position:
                check_position(loader, position)
            if (name := self._generator_file(folder, ranks)) is not None:
                generators.update(folder.load(name))

        report = load_folder(self._checkpointer, folder, self._wanted, check)
        order = EpochOrder(loader, position) if keeps_position and position else None
        self._load_progress(found, state, saved, has_batches_left=fraction < 1)
        self._state["callbacks"].load_state_dict(self._callback_states(state.get("stateful_callbacks") or {}))
        if folder.has(_ENTROPY) and getattr(trainer, "use_adaptive_entropy", False):
            control = folder.files.json(_ENTROPY)
            trainer.entropy_coef, trainer._last_world_entropy = control["entropy_coef"], control["last_world_entropy"]
        notes = list(report.notes)
        if generators:
            rank = trainer.args.process_index
            notes += set_generators(generators, TRAINER_KEYS, step, rank, ranks)
        else:
            notes.append("the random generators were not restored: the folder has none")
        notes += order.start() if order else []
        if unsaved := [key for key in self._state if key.startswith(("registered", "reference"))]:
            notes.append(f"{some_of(unsaved)}: not saved by transformers' own Trainer, and so as the script made it")
        self._history.went_on_from(found)
        return announce(self._checkpointer, replace(report, step=step, world_size=ranks, notes=notes))

    def _position(self, state: dict[str, Any], saved: dict[str, Any], ranks: int) -> tuple[Position | None, float]:
        """The position, or None if the data had another length; and what fraction of its epoch has been read."""
        args, loader = self._trainer.args, self._state["data"]
        size = _batch_size_of(state, saved) or args.train_batch_size
        accumulation = saved.get("gradient_accumulation_steps", args.gradient_accumulation_steps)
        fraction = (state.get("epoch") or 0.0) - (epoch := _epoch_of(state))
        # None stands for today's size, which a batch sampler may not tell.
        is_split, now = args.accelerator_config.split_batches, loader.dealer.layout
        per_rank = size // ranks if is_split else size
        is_as_today = size == args.train_batch_size and (not is_split or ranks == now.ranks)
        position = Position(epoch, 0, ranks, None if is_as_today else per_rank, accumulation)
        today = now.batches
        is_same_size = is_as_today and (ranks, accumulation) == (now.ranks, args.gradient_accumulation_steps)
        if today is None:
            # transformers counts all steps of a stream as one epoch.
            length = state.get("max_steps", 0) * accumulation
        else:
            length = today if is_same_size else loader.dealer.layout_at(position).batches
        position = position._replace(batches=round(fraction * length))
        fits = abs(position.batches - fraction * length) < 1e-4
        return position if fits and (today is None or _steps_agree(state, saved, position, length)) else None, fraction

    def _load_progress(
        self, found: Found, state: dict[str, Any], saved: dict[str, Any], has_batches_left: bool
    ) -> None:
        args, best = self._trainer.args, state.get("best_global_step")
        place = Path(state.get("best_model_checkpoint") or f"checkpoint-{best}")
        self._history.best = None
        if named := _NAME.fullmatch(place.name):
            # The folders may have been moved together since.
            beside = Path(found.path).with_name(place.name)
            self._history.best = int(named[1]), str(beside if beside.is_dir() else place.absolute())
        # A save by epochs comes after `on_epoch_end` and its evaluation, and one by steps before them.
        saves, evaluates = (saved.get(name, getattr(args, name)) for name in ("save_strategy", "eval_strategy"))
        has_ended = not has_batches_left and (evaluates if saves == "best" else saves) == "epoch"
        fields = {name: state.get(name, default) for name, default in (_FIELDS | _BEST_FIELDS).items()}
        self._state["trainer"].load_state_dict(
            {
                "state": json.dumps(fields),
                "place": (_epoch_of(state), has_batches_left, has_ended),
                "best": self._history.best and self._history.best[0],
                "flos": 0,
                # Evaluation loaders keep their workers, and draw a seed for them only once.
                "warm": _evaluated(self._trainer, fields["log_history"]),
                # The folder does not have the loss since the last log line.
                "loss": torch.zeros(()),
                "logged": state["global_step"],
            }
        )

    def _callback_states(self, saved: dict[str, Any]) -> dict[str, Any]:
        """By the names that `CallbackStates` uses."""
        callbacks = self._trainer.callback_handler.callbacks
        counts = Counter(type(callback).__name__ for callback in callbacks if isinstance(callback, ExportableState))
        states: dict[str, Any] = {}
        for name, found in saved.items():
            # Each save adds the states of a class's several callbacks to the list of the earlier ones.
            last = found[-max(counts[name], 1) :] if isinstance(found, list) else [found]
            states |= {f"{name}_{number}" if number else name: state for number, state in enumerate(last)}
        return {name: state for name, state in states.items() if name != "TrainerControl"}


def stock_size(output_dir: str, resume: Resume, width: int) -> tuple[int, int] | None:
    """The ranks and the global batch of the newest folder to go on from. `width` ranks read the same batches."""
    folders = _find_named(Path(resume)) if isinstance(resume, str | os.PathLike) else _find(Path(output_dir))
    for found in sorted(folders, key=lambda it: it.step or 0, reverse=True):
        with suppress(WaypostError):
            saved = _saved_arguments(folder := StockFolder(found.path))
            size, ranks = _batch_size_of(_trainer_state(folder), saved), folder.trainer_ranks(saved)
            if size and (accumulation := saved.get("gradient_accumulation_steps")):
                return ranks, max(ranks // width, 1) * size * accumulation
    return None


def _find(parent: Path) -> list[Found]:
    return [_describe(path) for path in parent.glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]


def _find_named(path: Path) -> list[Found]:
    """The folders inside the one that the user has named, or else that one itself, if it is the Trainer's."""
    is_one = (path / STATE_FILE).exists() or (_NAME.fullmatch(path.name) and path.is_dir())
    return _find(path) or ([_describe(path)] if is_one else [])


def _describe(path: Path) -> Found:
    named = _NAME.fullmatch(path.name)
    return Found.at(path, int(named[1]) if named else None, STATE_FILE, "optimizer.pt")


def _trainer_state(folder: StockFolder) -> dict[str, Any]:
    if not folder.has(STATE_FILE):
        raise CorruptError(f"{folder.path / STATE_FILE} is missing")
    state = folder.files.json(STATE_FILE)
    if type(state.get("global_step")) is not int or not isinstance(state.get("epoch") or 0, int | float):
        raise CorruptError(f"{folder.path / STATE_FILE} is malformed: it has no step and epoch")
    return state


def _epoch_of(state: dict[str, Any]) -> int:
    """The epoch of the last step, counted from 0. `TrainerState.epoch` is a whole number after an epoch's last."""
    return max(ceil(float(state.get("epoch") or 0)) - 1, 0)


def _steps_agree(state: dict[str, Any], saved: dict[str, Any], position: Position, length: int) -> bool:
    """Whether the run counted its steps as with epochs of `length` batches. An epoch's end fits any length."""
    per_epoch = ceil(length / position.accumulation)
    if state["global_step"] == position.epoch * per_epoch + ceil(position.batches / position.accumulation):
        return True
    # A callback may have ended epochs early.
    is_by_epochs: bool = saved.get("max_steps", 0) < 0
    return is_by_epochs and state.get("max_steps") == ceil(saved["num_train_epochs"] * per_epoch)


def _saved_arguments(folder: StockFolder) -> dict[str, Any]:
    """The fields of the pickled `TrainingArguments`, read as data, or those that an export has. Empty if neither."""
    if (saved := folder.arguments()) is not None:
        return saved
    return record.sizes if (record := _export_record(folder)) else {}


def _export_record(folder: StockFolder) -> ExportRecord | None:
    # The Trainer saves over a folder of the same step, and leaves other files in it.
    if folder.has(ARGUMENTS_FILE) or not folder.has(EXPORT_FILE):
        return None
    try:
        return msgspec.convert(folder.files.json(EXPORT_FILE), ExportRecord)
    except msgspec.ValidationError as error:
        raise CorruptError(f"{folder.path / EXPORT_FILE} is malformed: {error}") from None


def _batch_size_of(state: dict[str, Any], saved: dict[str, Any]) -> int | None:
    """A rank's. After a resume, `TrainerState` keeps the size that the run began with."""
    if (size := saved.get("per_device_train_batch_size")) and not saved.get("auto_find_batch_size"):
        return int(size * max(saved.get("_n_gpu", 1), 1))
    return state.get("train_batch_size")


def _adapter_arguments(folder: StockFolder) -> dict[str, Any]:
    """The settings that decide what an adapter's weights mean, by the names that a resume compares them under."""
    found: dict[str, Any] = {}
    for name, files in folder.adapter_folders().items():
        config = files.json("adapter_config.json") if "adapter_config.json" in files.names() else {}
        # PEFT always saves True for this one.
        found |= {f"the {name} adapter's {key}": value for key, value in config.items() if key != "inference_mode"}
        if base := config.get("base_model_name_or_path"):
            found["the base model"] = os.path.basename(os.path.normpath(str(base)))
    return found


def _evaluated(trainer: Any, history: list[dict[str, Any]]) -> tuple[str, ...]:
    """The keys of the evaluation loaders that the saved run has used."""
    if not (
        trainer.args.dataloader_persistent_workers and any(key.startswith("eval_") for it in history for key in it)
    ):
        return ()
    return tuple(trainer.eval_dataset) if isinstance(trainer.eval_dataset, dict) else ("eval",)
