"""What `ckpt_path=` means with waypost's root: "best" and "last", and loading weights to validate, test or predict."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.one_shot import load
from waypost.checkpoint.opened import open as open_checkpoint
from waypost.errors import NotFoundError, UsageError
from waypost.integrations.lightning.packages import callbacks_of, imported
from waypost.integrations.lightning.state import is_hooked, live_parts, loaded
from waypost.integrations.lightning.strategies import is_sharded, trained_model
from waypost.reshard.files.folder import Folder, is_file
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, supervise
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.run_listing import RunListing, read_run
from waypost.universal_format.storage import Url, open_storage

LAST = "last"
# Lightning's own answer to a `ckpt_path`, with a model that was passed to the call.
Parse = Callable[[Any], Any]


class Root(NamedTuple):
    """A callback's root, and its Checkpointer's options."""

    url: Url
    options: Mapping[str, Any]

    def reading(self, url: Url) -> dict[str, Any]:
        """The options for reading `url`. The store's apply only if it is the root's kind of store."""
        is_alike = "://" in str(self.url) and str(url).startswith(str(self.url).partition("://")[0])
        storage_options = self.options.get("storage_options") if is_alike else None
        return {"timeout": self.options.get("timeout", DEFAULT_TIMEOUT), "storage_options": storage_options}

    def listing(self) -> RunListing:
        storage = open_storage(self.url, self.options.get("storage_options"))
        return supervise(lambda: read_run(storage), self.reading(self.url)["timeout"])

    def folder(self, *, best: bool = False, step: int | None = None) -> str | None:
        """The folder of the run's newest checkpoint, of its best by `keep_best`, or of `step`."""
        run, metric = self.listing(), self.options.get("keep_best") if best else None
        if step is not None:
            chosen = run.choose(step)
        else:
            found = [it for it in run.finite if not it.damaged and (metric is None or metric in it.metrics)]
            if not found:
                return None
            sign = 1 if self.options.get("best_mode", "min") == "min" else -1
            chosen = found[-1] if metric is None else min(found, key=lambda it: sign * it.metrics[metric])
        return f"{os.fspath(self.url).rstrip('/')}/{chosen.path}"


def chosen_path(trainer: Any, ours: Any, root: Root, asked: Any, parse: Parse) -> Any:
    """What to load for the `ckpt_path` that was `asked`: a path, or for a fit also a step or `LAST`."""
    is_fit = trainer.state.fn == "fit" and not trainer.fast_dev_run
    if asked == "best":
        # As in Lightning, the first callback that ranks checkpoints decides.
        rankers = [it for it in trainer.checkpoint_callbacks if it is not ours or root.options.get("keep_best")]
        first = next((it for it in rankers if it is ours or it in callbacks_of(trainer, "ModelCheckpoint")), ours)
        if path := root.folder(best=True) if first is ours else first.best_model_path:
            return path
        metric = root.options.get("keep_best")
        where = f"{root.url} has no checkpoint" + (f" that was saved with the metric {metric!r}" if metric else "")
        cause = where if first is ours else "this Trainer's ModelCheckpoint has written no best checkpoint"
        raise NotFoundError(f'ckpt_path is "best", which is the default when no model is passed, but {cause}')
    if is_fit and (asked is None or asked == LAST or type(asked) is int):
        # The root comes before any file that Lightning would pick.
        return asked
    if type(asked) is int:
        return root.folder(step=asked)
    if asked == LAST:
        if path := root.folder() or parse(LAST):
            return path
        raise NotFoundError(f'ckpt_path is "last", but {root.url} has no checkpoint')
    return parse(asked)


class _SavedFit:
    """Takes Lightning's dict through a restore, since a plain read would make dicts of a hook's dataclasses."""

    def __init__(self) -> None:
        self.checkpoint: dict[str, Any] = {}

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: Any) -> None:
        self.checkpoint = state.get("checkpoint", {}) if isinstance(state, dict) else {}


def load_weights(
    trainer: Any, root: Root, load_file: Callable[..., None], path: Any = None, *more: Any, **keywords: Any
) -> None:
    """Wraps Lightning's loading of `ckpt_path` where nothing is trained. Its own files are left to it."""
    reading = root.reading(path)
    if path is None or not _is_ours(path, reading):
        load_file(path, *more, **keywords)
        return
    module, connector, opened = (
        trainer.lightning_module,
        trainer._checkpoint_connector,
        open_checkpoint(path, rank=0, **reading),
    )
    into, fit = {"model": trained_model(trainer)}, _SavedFit()
    with suppress(NotFoundError):  # it was not saved by this adapter
        opened.load("trainer", skip="trainer/*")
        into["trainer"] = RankIndependent(fit)
    load(path, into=into, step=opened.step, strict=module.strict_loading, cast=True, generators=False, **reading)
    saved = fit.checkpoint
    connector._ckpt_path = path
    checkpoint = (live_parts(trainer) if is_hooked(trainer, "on_load_checkpoint") else {}) | saved
    imported(trainer, "trainer.call")._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
    if "state_dict" in saved:
        # A hook has put other weights in the checkpoint, such as an average, and those are the ones to evaluate.
        if is_sharded(trainer):
            raise UsageError(f"{path} has averaged weights, which cannot be loaded under a sharded strategy; use DDP")
        trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
    with loaded(trainer, checkpoint):
        connector.restore_datamodule()
        connector.restore_callbacks()


def _is_ours(path: Any, reading: dict[str, Any]) -> bool:
    if not isinstance(path, str | os.PathLike) or str(path).startswith(("http:", "https:")):
        return False
    storage = open_storage(path, reading["storage_options"])

    def look() -> bool:
        return not is_file(Folder(storage)) and (storage.exists(MANIFEST_FILE) or not read_run(storage).is_empty)

    return supervise(look, reading["timeout"])
