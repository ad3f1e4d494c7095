"""Which files `--overwrite` may replace: those of the one checkpoint that is there, and no others."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from waypost.errors import CorruptError, StorageError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.output import Output
from waypost.reshard.files.safetensors import is_safetensors
from waypost.reshard.files.side_files import (
    BASE_FILE,
    METADATA_FILE,
    MODULES_FILE,
    adapter_configs_in,
    modules_of,
    side_files_in,
)
from waypost.reshard.files.side_names import is_loaded_unasked
from waypost.reshard.files.torch_reader import ZIP_MAGIC, is_legacy
from waypost.reshard.formats.registry import DEEPSPEED, VERL, VERL_RANK_FILE, format_in, has_deepspeed_latest
from waypost.reshard.formats.source import WEIGHTS, has_native_files
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.manifest import MANIFEST_FILE, SIDE_FOLDER
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import LocalStorage, Storage
from waypost.universal_format.zarr_reader import NODE_FILE

# These patterns are paths in which each part between slashes is a regular expression.
_WAYPOST = r"manifest\.json|tilings\.bin|index-\d+\.json|(data|own)-\d+\.safetensors"
_WAYPOST_STEP = r"step-(\d+|none)-e\d+-c\d+-[0-9a-f]{8}"
_WAYPOST_LOG = r"log/\d{18}\.json(\.[0-9a-f]{32}\.tmp)?"
_ZARR_NODE = r"zarr\.json|c(\.\d+)*"
# A variant in another precision is the old model too. Any other, such as "ema", is a model of its own.
_PRECISION = r"(\.(fp16|bf16|fp32))?"
_HUGGING_FACE = (
    rf"((diffusion_)?pytorch_)?model{_PRECISION}(-\d+-of-\d+)?{_PRECISION}\.(safetensors|bin)"
    rf"({_PRECISION}\.index{_PRECISION}\.json)?"
)
_TRAINER = r"(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|(trainer|entropy_ctrl|waypost)_state\.json"
_ADAPTER = r"adapter_(model\.(safetensors|bin)|config\.json)"
_TEMPLATES = r"additional_chat_templates/.*\.jinja"
_ACCELERATE = (
    r"(model|pytorch_model(_fsdp)?|optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.(bin|safetensors)|scaler\.pt"
    r"|(random_states|custom_checkpoint)_\d+\.pkl"
)
_FSDP_FOLDER = r"(pytorch_model_fsdp|optimizer)_\d+"
_ENGINE_FOLDER = r"global_step\d+(_universal)?|pytorch_model(_\d+)?"
_DCP = r"\.metadata|.*\.distcp"
_MEGATRON_DIST = r"common\.pt|metadata\.json"
_MEGATRON_RANKS = r"mp_rank_\d+(_\d+)*/(model_optim_rng|model_rng|optim|distrib_optim)\.pt"
_MEGATRON_STEP = r"iter_\d+|release"
_DEEPSPEED = (r".*[-_](model|optim)_states\.pt", r"zero/optimizer_state\.pt", r"zero/.*/\w+\.pt")
_DEEPSPEED_STEP = r"global_step\d+_universal"
_TRACKER = "latest_checkpointed_iteration.txt"
_VERL = (VERL_RANK_FILE, r"(fsdp_config|lora_train_meta)\.json|data_\d+\.pt", f"{SIDE_FOLDER}/{_HUGGING_FACE}")
_THREADS = 8


def replaced_files(storage: Storage, output: Output) -> list[str]:
    """The old checkpoint's files, which `output` replaces. Raises unless exactly one replaceable one is there."""
    tree, url = _FileTree(storage), storage.url
    if re.fullmatch(rf".*/checkpoints/{_WAYPOST_STEP}/?", url):
        raise StorageError(f"{url} is one step of a run, which is never replaced; write elsewhere")
    found = _checkpoints_in(tree, output)
    if not found:
        names = some_of((name for name in tree.names("") if not name.startswith(".waypost-")), 4)
        raise StorageError(f"{url} holds {names} and is no checkpoint, so it is never replaced")
    if len(found) > 1:
        kinds = " and ".join(f"{kind} ({some_of(files, 2)})" for kind, files in found.items())
        raise StorageError(
            f"{url} holds checkpoints of several formats, {kinds}, and --overwrite replaces one; write elsewhere, or "
            "remove the one that is not wanted"
        )
    (files,) = found.values()
    own = {*files, *tree.existing(output.carried)}
    for top in {SIDE_FOLDER, *(path.partition("/")[0] for path in output.carried if "/" in path)}:
        own.update(_side_files(tree, f"{top}/"))
    if others := sorted({other for path in output.paths if (other := tree.obstacle_at(path, own))}):
        raise StorageError(
            f"{url} has {some_of(others, 4)} where the new checkpoint would go, and that is no part of the old one, so "
            "it is never replaced; move it, or write elsewhere"
        )
    return sorted(own)


def check_replaceable(folder: Folder, file: str) -> None:
    """Raise unless a single-file target is empty, is a checkpoint, or is named like one (it may be damaged)."""
    head = folder.read(file, 0, min(folder.size(file), 512))
    is_torch = is_legacy(head) or (head.startswith(ZIP_MAGIC) and b"/data.pkl" in head)
    if head and not (is_torch or is_safetensors(head) or re.fullmatch(WEIGHTS, file)):
        raise StorageError(f"{folder.describe(file)} already exists and is no checkpoint, so it is never replaced")


def _checkpoints_in(tree: "_FileTree", output: Output) -> dict[str, list[str]]:
    """The files of each format's checkpoint in the folder."""
    # Megatron and DeepSpeed keep a folder for each step. Only that of the step being written is replaced.
    tops = sorted({path.partition("/")[0] for path in output.paths})
    megatron = [re.escape(_TRACKER), _MEGATRON_RANKS]
    for top in (top for top in tops if re.fullmatch(_MEGATRON_STEP, top)):
        megatron += [f"{top}/{pattern}" for pattern in (_MEGATRON_RANKS, _DCP, _MEGATRON_DIST)]
    # A file named `latest` is common, so it counts only if it leads to DeepSpeed's files.
    root = tree.folder("")
    has_latest = "latest" in tree.names("") and (format_in(root) is DEEPSPEED or has_deepspeed_latest(root))
    deepspeed = ["latest(_universal)?" if has_latest else "latest_universal", *_DEEPSPEED]
    deepspeed += [f"{top}/{pattern}" for top in tops if re.fullmatch(_DEEPSPEED_STEP, top) for pattern in _DEEPSPEED]
    dcp = tree.matching(_DCP)
    is_verl = _TRACKER in tree.names("") and format_in(tree.folder("")) is VERL
    found = {
        "a waypost run": _run_files(tree),
        "waypost": _checkpoint_files(tree),
        "Hugging Face": _hugging_face_files(tree),
        "peft": _adapter_files(tree, tops),
        "torch.distributed.checkpoint": dcp + tree.matching(_MEGATRON_DIST) if dcp else [],
        "Megatron": [] if is_verl else tree.matching(*megatron),
        "verl": _verl_files(tree, output) if is_verl else [],
        "DeepSpeed": tree.matching(*deepspeed),
    }
    if training := _training_files(tree, has_weights=bool(found["Hugging Face"] or found["peft"])):
        # Such a folder has its weights in any of these forms, or in several.
        parts = (path for kind in ("Hugging Face", "peft", "DeepSpeed") for path in found.pop(kind))
        found["the Trainer or Accelerate"] = sorted({*training, *parts})
    # A spec may give its ranks' files the names of any format.
    ranks = tree.matching(output.rank_files) if output.rank_files else []
    found = {kind: files for kind, files in found.items() if files}
    alike = next((kind for kind, files in found.items() if {*files} & {*ranks}), "the spec's ranks")
    return found | {alike: sorted({*found.get(alike, ()), *ranks})} if ranks else found


def _run_files(tree: "_FileTree") -> list[str]:
    """The files of a waypost run. Raises unless a conversion wrote the run and nothing has changed it since."""
    storage = tree.folder("").storage
    steps = [name for name in tree.folder("checkpoints").names() if re.fullmatch(_WAYPOST_STEP, name)]
    if not steps and not tree.matching(_WAYPOST_LOG):
        return []
    run = read_run(storage)
    # Only a conversion commits in the log's first record. A job claims the root first, and may have snapshots too.
    is_converted = run.slot == 1 and run.record is not None and bool(run.record.checkpoints) and len(steps) <= 1
    if run.pinned or not is_converted:
        what = "with a pinned checkpoint" if run.pinned else "that a program has saved to"
        advice = "write elsewhere, or remove the run"
        raise StorageError(f"{storage.url} is a run {what}, which --overwrite never deletes; {advice}")
    return tree.matching(_WAYPOST_LOG, r"swept\.json", f"checkpoints/{_WAYPOST_STEP}/{_WAYPOST}")


def _checkpoint_files(tree: "_FileTree") -> list[str]:
    """The files of one sharded or Zarr checkpoint. The root node of the Zarr form lists all the other nodes."""
    names = tree.names("")
    if MANIFEST_FILE not in names or not has_native_files(names):
        return []
    try:
        nodes = list(tree.folder("").json(NODE_FILE)["consolidated_metadata"]["metadata"])
    except (CorruptError, KeyError, TypeError):
        nodes = []
    patterns = ("/".join([*map(re.escape, str(node).split("/")), _ZARR_NODE]) for node in nodes)
    chunks = in_parallel((partial(tree.matching, pattern) for pattern in patterns), _THREADS)
    return tree.matching(_WAYPOST, re.escape(NODE_FILE)) + [path for paths in chunks for path in paths]


def _verl_files(tree: "_FileTree", output: Output) -> list[str]:
    """The tracker, and the files of any world size in each role's folder that is being written."""
    files = [_TRACKER]
    for role in {posixpath.dirname(path) for path in output.paths if re.fullmatch(f".*/{VERL_RANK_FILE}", path)}:
        files += tree.matching(*(f"{role}/{pattern}" for pattern in _VERL))
        files += _side_files(tree, f"{role}/{SIDE_FOLDER}/")
    return files


def _hugging_face_files(tree: "_FileTree") -> list[str]:
    if not (weights := tree.matching(_HUGGING_FACE)):
        return []
    return [*weights, *_side_files(tree)]


def _adapter_files(tree: "_FileTree", tops: list[str]) -> list[str]:
    # Further adapters have a folder each. So have a Trainer's checkpoints, so only those being written are replaced.
    files = tree.matching(_ADAPTER, *(f"{re.escape(top)}/{_ADAPTER}" for top in tops if top != SIDE_FOLDER))
    return [*files, *_side_files(tree)] if files else []


def _side_files(tree: "_FileTree", at: str = "") -> list[str]:
    """The old side files that a loader would take along with new weights. Others may be the user's own, and stay."""
    names = tree.names(at.rstrip("/"))
    paths = [name for name in names if is_loaded_unasked(name) or name in (METADATA_FILE, BASE_FILE)]
    with suppress(CorruptError):
        folder = tree.folder(at.rstrip("/"))
        if names and at == f"{SIDE_FOLDER}/":  # The next conversion would carry all of these on.
            paths += [*side_files_in(folder), *adapter_configs_in(folder)]
        elif MODULES_FILE in names:
            modules = modules_of(folder).values()
            paths += [path for path in side_files_in(folder) if path.partition("/")[0] in modules]
    return tree.existing(at + path for path in paths) + tree.matching(at + _TEMPLATES)


def _training_files(tree: "_FileTree", has_weights: bool) -> list[str]:
    """The state that would be resumed along with new weights. With no optimizer, trainer_state.json is only a log."""
    names = {*tree.names("")}
    if not names & {"trainer_state.json", "random_states_0.pkl", "optimizer.pt"}:
        return []
    folders = tree.matching(f"{_FSDP_FOLDER}/{_DCP}", *(f"{_ENGINE_FOLDER}/{pattern}" for pattern in _DEEPSPEED))
    has_state = names & {"optimizer.pt", "optimizer.bin", "random_states_0.pkl"}
    if not (folders or (has_state and (has_weights or "pytorch_model_fsdp.bin" in names))):
        return []
    return [*folders, *tree.matching(_TRAINER, _ACCELERATE), *_side_files(tree)]


class _FileTree:
    """Matches patterns against a folder tree, listing each folder once. Links lead elsewhere, so none is followed."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._folders: dict[str, Folder] = {}

    def folder(self, path: str) -> Folder:
        return self._folders.setdefault(path, Folder(self._storage, path))

    def names(self, path: str) -> list[str]:
        return [] if self._is_leaf(path) else self.folder(path).names()

    def matching(self, *patterns: str) -> list[str]:
        """The files that match any of the patterns. Folders never match."""
        return [path for pattern in patterns for path in self._under("", pattern.split("/"))]

    def existing(self, paths: Iterable[str]) -> list[str]:
        return self.matching(*("/".join(map(re.escape, path.split("/"))) for path in paths))

    def obstacle_at(self, path: str, own: set[str]) -> str | None:
        """The file or folder that is in the way of writing `path`, unless it is one of `own`."""
        here = ""
        for part in path.split("/"):
            if part not in self.names(here):
                return None
            if (here := posixpath.join(here, part)) in own:
                return None
            if self._is_leaf(here):
                break
        return here

    def _under(self, path: str, parts: Iterable[str]) -> Iterator[str]:
        first, *rest = parts
        for name in filter(re.compile(first, re.DOTALL).fullmatch, self.names(path)):
            found = posixpath.join(path, name)
            if rest:
                yield from self._under(found, rest)
            elif self._is_leaf(found) or not isinstance(self._storage, LocalStorage):
                yield found

    def _is_leaf(self, path: str) -> bool:
        """Whether `path` is a local file or link. In an object store any name may be a folder as well as a file."""
        if not path or not isinstance(self._storage, LocalStorage):
            return False
        full = self._storage.describe(path)
        return os.path.islink(full) or not os.path.isdir(full)
