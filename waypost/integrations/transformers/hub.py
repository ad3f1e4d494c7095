"""`push_to_hub`: the Hub gets transformers' own files, and never waypost's root."""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from glob import escape
from pathlib import Path
from typing import Any

import transformers

from waypost.runtime.patching import replaced
from waypost.universal_format.storage import Url

# In `output_dir`. transformers uploads no name that begins with "_".
_STAGING = "_hub"


def pushes_checkpoints(args: Any) -> bool:
    return bool(args.push_to_hub) and args.hub_strategy in ("checkpoint", "all_checkpoints")


def push_save(trainer: Any, save_as_stock: Callable[[], None]) -> None:
    """Collective. Write and upload what `hub_strategy` asks for at a save. The writing blocks, as in transformers."""
    args, state = trainer.args, trainer.state
    if not args.push_to_hub or args.hub_strategy == "end":
        return
    staging = Path(args.output_dir, _STAGING)
    folder = staging / f"checkpoint-{state.global_step}"
    if args.should_save and _is_idle(trainer):
        for earlier in set(staging.glob("checkpoint-*")) - {folder}:
            shutil.rmtree(earlier, ignore_errors=True)
    if pushes_checkpoints(args):
        # transformers would note a folder here as the best model, and later delete the user's own folders beside it.
        redirected = replaced(trainer, "_get_output_dir", lambda trial: str(staging))
        with redirected, replaced(state, "best_model_checkpoint", None):
            save_as_stock()
    else:
        trainer.save_model(str(folder), _internal_call=True)
        trainer._push_from_checkpoint(str(folder))


def remove_pushed(trainer: Any) -> None:
    if trainer.args.push_to_hub and trainer.is_world_process_zero() and _is_idle(trainer):
        shutil.rmtree(Path(trainer.args.output_dir, _STAGING), ignore_errors=True)


def root_left_out(output_dir: str, root: Url) -> AbstractContextManager[None]:
    """While this lasts, transformers' uploads of `output_dir` skip the root, which would publish every checkpoint."""
    module: Any = transformers.trainer
    owner = module.hf_api() if hasattr(module, "hf_api") else module
    upload, inside = owner.upload_folder, os.path.relpath(root, output_dir)
    # The default root too, which an earlier run may have left.
    ours = ["waypost/*", *(["log/*", "pins/*", "checkpoints/*"] if inside == "." else [f"{escape(inside)}/*"])]

    def upload_folder(**options: Any) -> Any:
        if options["folder_path"] == output_dir:
            options["ignore_patterns"] = [*(options.get("ignore_patterns") or ()), *ours]
        return upload(**options)

    return replaced(owner, "upload_folder", upload_folder)


def _is_idle(trainer: Any) -> bool:
    pushing = getattr(trainer, "push_in_progress", None)
    return pushing is None or bool(pushing.is_done())
