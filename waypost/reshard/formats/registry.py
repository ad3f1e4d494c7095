"""The table of formats: how each is detected, read and written, and the traits that a conversion asks about."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import NamedTuple, cast

from waypost.errors import CorruptError, UsageError, did_you_mean
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.output import Output
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions, WriteOptions


class Signs(NamedTuple):
    """How a folder shows that it holds a framework's checkpoint. The patterns match whole file or folder names."""

    # The framework's name in messages.
    title: str
    # If a folder has the signs of several formats, the lowest number wins.
    priority: int
    # Any one such name in a folder shows the format.
    name: str
    # A name that is only a part of a checkpoint, and so is refused as a source.
    part: str
    # Recognises the format by what a file says. Every format's probe is tried before any format's names.
    probe: Callable[[Folder], bool] = lambda _: False
    # Two common names that show the format only together: a file, and a pattern for the other.
    pair: tuple[str, str] = ("", "")


@dataclass(frozen=True)
class Format:
    """A format's reader and writer, which work on metadata and lazy tensors, and its traits."""

    # As `--to` spells it.
    name: str
    # Each is a `module:function` of this package. It is imported on first use, so a command pays only for its formats.
    reader: str
    writer: str
    # None for waypost's own forms and for single files, which `detect` recognises itself.
    signs: Signs | None = None
    # Matches the files by which other readers take a folder for complete. They are removed first and written last.
    marker: str | None = None
    takes_mesh: bool = False
    keeps_generators: bool = False
    # The writer places the config and tokenizer files itself. Otherwise they go into a subfolder.
    writes_side_files: bool = False
    # The built-in spec by which the writer itself shards the model for `--tp` and `--pp`.
    rank_spec: str | None = None
    # The writer chooses the target's spec unless the user has, and applies it.
    applies_spec: bool = False
    # A `module:function` that changes the contents before `--only`, `--dtype` and the target's spec see them.
    preparer: str | None = None
    # As in `ReadOptions`: what the framework's own checkpoints hold of values that differ between ranks.
    of_rank_zero: str = ReadOptions.of_rank_zero
    of_any_rank: str = ReadOptions.of_any_rank

    def read(self, source: SourceLocation, options: ReadOptions) -> Contents:
        return cast(Contents, resolve_name(f"{__package__}.{self.reader}")(source, options))

    def prepare(self, contents: Contents, options: ReadOptions) -> None:
        if self.preparer:
            resolve_name(f"{__package__}.{self.preparer}")(contents, options)

    def write(self, contents: Contents, options: WriteOptions) -> Output:
        """Lay out the files. What the format cannot hold is taken out of `contents`, and recorded as left behind."""
        return cast(Output, resolve_name(f"{__package__}.{self.writer}")(contents, options))


def has_deepspeed_latest(folder: Folder) -> bool:
    """A file named `latest` is common, so it counts only if it leads to DeepSpeed's files."""
    if "latest" not in (names := folder.names()):
        return False
    try:
        tag = folder.text("latest").strip() if folder.size("latest") < 1024 else ""
    except CorruptError:
        tag = ""
    # A `latest` that is truncated or names a lost step counts too, or an older step would be read in its place.
    tags = [tag] if tag in names else [name for name in names if re.fullmatch(r"global_step\d+", name)][:1]
    return any(format_in(folder.sub(tag)) is DEEPSPEED for tag in tags)


def _is_megatron_torch_dist(folder: Folder) -> bool:
    names = folder.names()
    has_files = "metadata.json" in names and (".metadata" in names or "common.pt" in names)
    return has_files and "sharded_backend" in folder.json("metadata.json")


def _has_unconsolidated_files(folder: Folder) -> bool:
    """DCP's HuggingFaceStorageWriter has the ranks write into `sharded`, before it joins their files beside that."""
    inside = folder.sub("sharded").names() if "sharded" in folder.names() else []
    return any(re.fullmatch(r"shard-\d+-model-\d+-of-\d+\.safetensors", name) for name in inside)


_HF_STEM, _VARIANT = r"((diffusion_)?pytorch_)?model", r"(\.\w+)?"


def _has_training_state(folder: Folder) -> bool:
    """Whether the Trainer or Accelerate saved more than a model. Scripts name files `optimizer.pt` too."""
    names = {*folder.names()}
    if any(
        re.fullmatch(r"random_states_\d+\.pkl|pytorch_model_fsdp(_\d+)?(_rank\d+)?(\.bin)?", name) for name in names
    ):
        return True
    state = r"optimizer(\.pt|\.bin|_0)|scheduler\.pt|rng_state(_\d+)?\.pth|global_step\d+(_universal)?"
    has_model = any(re.fullmatch(r"(pytorch_|adapter_)?model(\.safetensors|\.bin)(\.index\.json)?", it) for it in names)
    is_theirs = "trainer_state.json" in names or (has_model and bool({"config.json", "adapter_config.json"} & names))
    return is_theirs and any(re.fullmatch(state, name) for name in names)


# Its folders hold the other formats' files, each of which may also be given by itself.
_STOCK = Signs("Trainer or Accelerate", priority=0, name="(?!)", part="(?!)", probe=_has_training_state)


def _is_verl_run_or_step(folder: Folder) -> bool:
    """A verl run has the same tracker file as Megatron's, but other names for its steps."""
    names = folder.names()
    if "latest_checkpointed_iteration.txt" in names and any(re.fullmatch(r"global_step_\d+", name) for name in names):
        return not any(re.fullmatch(r"iter_\d+|release", name) for name in names)
    roles = (folder.sub(role) for role in ("actor", "critic") if role in names)
    return any(re.fullmatch(VERL_RANK_FILE, name) for role in roles for name in role.names())


VERL_RANK_FILE = r"(model|optim|extra_state)_world_size_(\d{1,6})_rank_(\d{1,6})\.pt"
_VERL = Signs("verl", priority=0, name=VERL_RANK_FILE, part=VERL_RANK_FILE, probe=_is_verl_run_or_step)
_HF = Signs(
    "Hugging Face",
    priority=4,
    name=(
        rf"(shard-\d+-)?{_HF_STEM}(\.(safetensors|bin){_VARIANT}\.index{_VARIANT}\.json"
        rf"|{_VARIANT}-\d+-of-\d+{_VARIANT}\.(safetensors|bin))"
    ),
    part=rf"config\.json|.*\.index\.json|.*-\d+-of-\d+{_VARIANT}\.(safetensors|bin)",
    probe=_has_unconsolidated_files,
    pair=("config.json", rf"{_HF_STEM}{_VARIANT}\.(safetensors|bin)"),
)
_PEFT = Signs(
    "PEFT", priority=5, name="(?!)", part="(?!)", pair=("adapter_config.json", r"adapter_model\.(safetensors|bin)")
)
_DCP = Signs(
    "torch.distributed.checkpoint", priority=3, name=r"\.metadata|.*\.distcp", part=r"\.metadata|.*\.distcp|common\.pt"
)
_DEEPSPEED = Signs(
    "DeepSpeed",
    priority=1,
    name=r"latest_universal|.*_(model|optim)_states\.pt",
    part=r"latest(_universal)?|zero|.*[-_](model|optim)_states\.pt",
    probe=has_deepspeed_latest,
)
_MEGATRON = Signs(
    "Megatron",
    priority=2,
    name=r"latest_checkpointed_iteration\.txt|mp_rank_\d+(_\d+)*",
    part=r"latest_checkpointed_iteration\.txt|mp_rank_\d+(_\d+)*|model_optim_rng\.pt|distrib_optim\.pt",
    probe=_is_megatron_torch_dist,
)
_RUN, _LATEST = r"log|manifest\.json", r"latest[^/]*"
_AS_TRANSFORMERS = "stock.pretrained:as_transformers_model"
# A framework's own folder. Its writer places every file, and `hf` reads the weights that it has.
_stock = partial(Format, reader="hf.reader:read", writes_side_files=True, preparer="stock.pretrained:take_files")
_BESIDE_THE_WEIGHTS = r"(scheduler|scaler|registered)(_\d+)?|trainer|callbacks|accelerator|data"
_training = partial(
    _stock,
    reader="stock.reader:read",
    keeps_generators=True,
    of_rank_zero=_BESIDE_THE_WEIGHTS,
    of_any_rank="accelerator/files/.*",
)
_megatron = partial(
    Format, reader="megatron.reader:read", marker=_LATEST, rank_spec="megatron", preparer=_AS_TRANSFORMERS
)

# In the order in which help and errors list them.
FORMATS = (
    SHARDED := Format(
        "sharded", "native:read", "native:write_sharded", marker=_RUN, takes_mesh=True, keeps_generators=True
    ),
    Format("zarr", "native:read", "zarr:write", marker=r"manifest\.json|zarr\.json", keeps_generators=True),
    Format("safetensors", "single_file:read", "single_file:write_safetensors"),
    _stock(
        "hf", writer="hf.writer:write", signs=_HF, marker=r"config\.json|[^/]*\.index\.json", preparer=_AS_TRANSFORMERS
    ),
    PEFT := _stock(
        "peft",
        reader="peft.reader:read",
        writer="peft.writer:write",
        signs=_PEFT,
        marker=r"adapter_config\.json",
    ),
    _training("trainer", writer="stock.trainer:write", signs=_STOCK, marker=r"trainer_state\.json"),
    _training("accelerate", writer="stock.accelerate:write", marker=r"pytorch_model(_fsdp)?\.bin"),
    Format("lightning", "single_file:read", "lightning:write", preparer="stock.pretrained:take_files"),
    TORCH := Format("torch", "single_file:read", "single_file:write_torch"),
    Format("dcp", "dcp.reader:read", "dcp.writer:write", _DCP, marker=r"\.metadata", takes_mesh=True),
    Format(
        "torchtitan",
        "dcp.reader:read",
        "torchtitan.writer:write",
        marker=r"\.metadata",
        takes_mesh=True,
        applies_spec=True,
        preparer=_AS_TRANSFORMERS,
    ),
    DEEPSPEED := Format("deepspeed", "deepspeed.reader:read", "deepspeed.writer:write", _DEEPSPEED, marker=_LATEST),
    _megatron("megatron", writer="megatron.writer:write", signs=_MEGATRON),
    _megatron("torch_dist", writer="megatron.dist_writer:write"),
    VERL := Format(
        "verl",
        "verl.reader:read",
        "verl.writer:write",
        _VERL,
        _LATEST,
        writes_side_files=True,
        keeps_generators=True,
        preparer="stock.pretrained:take_files",
        of_rank_zero="(lr_)?scheduler",
    ),
)
# Files of any name in which each rank saved its DTensors or ShardedTensors. They are a source only.
JOINED_RANKS = replace(TORCH, reader="joined_ranks:read")
DETECTION_ORDER = sorted(((one.signs, one) for one in FORMATS if one.signs), key=lambda pair: pair[0].priority)
_MARKERS = re.compile("|".join(one.marker for one in FORMATS if one.marker))


def format_named(name: str) -> Format:
    by_name = {one.name: one for one in FORMATS}
    if name not in by_name:
        raise UsageError(f"{name!r} is none of the formats {', '.join(by_name)}{did_you_mean(name, by_name)}")
    return by_name[name]


def format_in(folder: Folder) -> Format | None:
    """The framework format whose signs the folder shows."""
    names = folder.names()
    for signs, found in DETECTION_ORDER:
        if signs.probe(folder):
            return found
    for signs, found in DETECTION_ORDER:
        file, partner = signs.pair
        if any(re.fullmatch(f"{signs.name}|{partner}" if file in names else signs.name, name) for name in names):
            return found
    return None


def is_marker(name: str) -> bool:
    """Whether some format's readers take a file of this name to mean that its checkpoint is complete."""
    return bool(_MARKERS.fullmatch(name))
