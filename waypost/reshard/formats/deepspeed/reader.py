"""Reading the folder of a DeepSpeed run, or of one of its steps."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from waypost.errors import CorruptError, MismatchError, SpecError, UnsupportedError, some_of
from waypost.reshard.files.folder import SourceLocation
from waypost.reshard.files.state_dict_reader import model_of
from waypost.reshard.formats.deepspeed import layout, unpartitioned, weights
from waypost.reshard.formats.deepspeed.layout import RankFile, TagFolder, check_agree, model_file, open_rank
from waypost.reshard.formats.deepspeed.partitions import ZeroPartition, check_masters, state_of
from waypost.reshard.formats.deepspeed.weights import INFO, RoundedMaster, pipeline_model, trained_in, whole_model
from waypost.reshard.model.arithmetic import cast, refuse_duplicates, replicated
from waypost.reshard.model.contents import MASTER, MODEL, OPTIMIZER, STEP, Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import bare_names, merged_groups
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor

# How many of ZeRO-3's other model files are checked. With nothing frozen they add no data, and are slow to parse.
_MAX_COMPARED = 8


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    tag = TagFolder(layout.find_tag(source.folder, options.step))
    with layout.well_formed(tag.folder.url):
        contents = _DeepSpeedReader(tag, options).read()
    _stamp_copies(tag, contents)
    if unread := sorted(tag.unread):
        contents.leave_behind(some_of(unread, 4), "the ranks of this checkpoint do not refer to it")
    return contents


def _stamp_copies(tag: TagFolder, contents: Contents) -> None:
    """A file that only repeats others is not opened. Its stamp keeps it from counting as left behind."""
    for name in {*tag.folder.names()} - tag.unread - {layout.UNIVERSAL_FOLDER}:
        tag.folder.size(name)
    if tag.is_universal:
        zero, master = tag.folder.sub(layout.UNIVERSAL_FOLDER), f"{unpartitioned.MASTER_FILE}.pt"
        trained = {name for optimizer in contents.optimizers.values() for name in optimizer.slots}
        for folder in map(zero.sub, (contents.model.keys() - trained) & {*zero.names()}):
            if master in folder.names():
                folder.size(master)


class _DeepSpeedReader:
    """Reads one step's folder, joining data-parallel ranks, then pipeline stages, then tensor-parallel ranks."""

    def __init__(self, tag: TagFolder, options: ReadOptions) -> None:
        self._tag, self._options = tag, options
        self._contents = Contents("DeepSpeed", tag.folder.url)
        self._first = first = self._open(0)
        self._refuse_variants()
        self._dp, count = first.count("dp_world_size"), first.count("mp_world_size")
        # The model files of data-parallel rank 0, stage after stage.
        self._files = [first, *(self._open(mp) for mp in range(1, count))]
        check_agree([(file.where, _facts(file)) for file in self._files])
        self._is_pipeline = first.saved["module"] is None
        self._tp = self._tp_size()
        # The optimizer partitions of each model-parallel rank that has any.
        self._partitions: dict[int, list[ZeroPartition]] = {}
        self._wrapper: dict[Any, Any] = {}

    def read(self) -> Contents:
        contents, tag = self._contents, self._tag
        states = self._states()
        shards = [self._shard(tp, states[tp :: self._tp]) for tp in range(self._tp)]
        model, state = shards[0] if self._tp == 1 else self._joined(shards)
        if tag.is_universal and trained_in(self._first):
            zero = tag.folder.sub(layout.UNIVERSAL_FOLDER)
            state, common = unpartitioned.universal_state(zero, self._files[:: self._tp], self._tp > 1, contents)
            self._wrapper = common.saved
            is_round_robin = bool(self._first.setting("zero_optimization", "round_robin_gradients"))
            if is_round_robin or not self._options.master:
                unpartitioned.check_own_masters(zero, state, model, is_round_robin)
        self._fill(model, state)
        if not state.slots and self._first.saved.get(OPTIMIZER):
            self._fill_unpartitioned()
        layout.fill_rest(contents, self._first, self._wrapper)
        self._describe()
        return contents

    def _open(self, mp: int) -> RankFile:
        tag = self._tag
        # If there is no model file at all, the optimizer's ZeRO stage tells which name to report as missing.
        if not tag.is_zero3 and model_file(0) not in tag.folder.names() and (0, 0) in tag.optimizers:
            tag.is_zero3 = ZeroPartition(open_rank(tag.folder, tag.optimizers[0, 0])).is_zero3
        return open_rank(tag.folder, tag.take(model_file(mp, 0 if tag.is_zero3 else None)))

    def _refuse_variants(self) -> None:
        first, tag = self._first, self._tag
        if any(first.saved.get(key) for key in ("ds_autoep_layers", "autoep_layers")):
            raise UnsupportedError(f"{first.where} is of a model with AutoEP's experts, which cannot be converted")
        if not tag.is_zero3:
            return
        if type(shard := first.setting("zero_optimization", "mics_shard_size")) is int and shard > 0:
            raise UnsupportedError(f"{first.where} was saved with MiCS, which cannot be converted")
        on_nvme = first.setting("zero_optimization", "offload_optimizer", "device") == "nvme"
        if on_nvme and not tag.is_universal:
            raise UnsupportedError(
                f"{first.where} was saved with the optimizer offloaded to NVMe, so the weights are in swap files, "
                "which cannot be converted; export them with DeepSpeed's save_16bit_model"
            )

    def _tp_size(self) -> int:
        count, degrees = len(self._files), self._first.saved.get("checkpoint_parallel_dimensions") or {}
        if not self._is_pipeline:
            if degrees.get("pp_degree", 1) != 1:
                raise UnsupportedError(
                    f"{self._first.where} is one stage of a pipeline that is no PipelineModule, so nothing says "
                    "which layers it has; describe the model files with --spec"
                )
            return count
        if "tp_degree" not in degrees and not self._tag.layers and count > 1 and not self._tag.is_universal:
            raise CorruptError(f"{self._tag.folder.url} is of a pipeline, and its layer_* files are missing")
        size: int = degrees.get("tp_degree") or 1 + max((tp for _, tp in self._tag.layers), default=0)
        if "tp_degree" not in degrees and (trained_in(self._first) or not self._tag.layers):
            # The ranks of one stage name the same parameters, which shows a last rank whose layer files are all lost.
            size = max(size, len([*takewhile(lambda file: trained_in(file) == trained_in(self._first), self._files)]))
        elif "tp_degree" not in degrees and size < count and any("-model_0" in it for it in self._tag.layers.values()):
            # Without the last rank's layer files, this would look like more stages of a narrower model.
            self._contents.parameters.add("tp")
            if type(given := self._options.settings.get("tp")) is not int:
                raise SpecError(
                    f"{self._tag.folder.url} has layer files of {size} tensor-parallel rank(s), and nothing in it "
                    "shows that no later rank is missing; say how many saved it with --set tp=N"
                )
            size = max(size, given)
        if size < 1 or count % size:
            raise CorruptError(f"{self._first.where} is one of {count} ranks, which are not stages of {size} each")
        return size

    def _states(self) -> list[SavedOptimizer]:
        """The optimizer state of each model-parallel rank."""
        tag, none = self._tag, [SavedOptimizer() for _ in self._files]
        if tag.is_universal or not (tag.optimizers or tag.is_zero3):
            if not tag.is_universal and trained_in(self._first):
                why = f"its files, such as {tag.optimizer_file(0, 0)}, are all missing"
                self._contents.leave_behind(OPTIMIZER, why)
            return none
        try:
            for mp, file in enumerate(self._files):
                names = [tag.take(tag.optimizer_file(dp, mp)) for dp in range(self._dp)]
                self._partitions[mp] = [ZeroPartition(open_rank(tag.folder, name)) for name in names]
                for rank in self._partitions[mp]:
                    rank.check_ranks(file, self._dp)
                    if rank.is_zero3 != tag.is_zero3:
                        raise MismatchError(f"{rank.where} and {file.where} are of different ZeRO stages and runs")
            firsts = [ranks[0] for ranks in self._partitions.values() if ranks[0].steps]
            check_agree([(rank.where, {"optimizer step": rank.steps[0]}) for rank in firsts])
            self._wrapper = self._partitions[0][0].saved
            return [state_of(self._partitions[mp], file, self._contents) for mp, file in enumerate(self._files)]
        except UnsupportedError as error:
            if tag.is_zero3:
                raise
            self._partitions.clear()
            tag.unread -= set(tag.optimizers.values())
            self._contents.leave_behind(OPTIMIZER, str(error))
            return none

    def _shard(self, tp: int, states: Sequence[SavedOptimizer]) -> tuple[dict[str, Any], SavedOptimizer]:
        """The model and the state of one tensor-parallel rank, over all stages."""
        stages, tag, lenient = self._files[tp :: self._tp], self._tag, self._options.master
        state = self._over_stages(stages, states)
        if tag.is_zero3:
            names = [tag.take(model_file(tp, dp)) for dp in range(1, self._dp)]
            if not stages[0].saved.get("frozen_param_shapes"):
                names = names[-_MAX_COMPARED:]
            files = [stages[0], *(_fragments_only(open_rank(tag.folder, name)) for name in names)]
            check_agree([(file.where, _facts(file)) for file in files])
            return weights.zero3_model(files, self._contents), state
        model = pipeline_model(tag, tp, stages, states, lenient) if self._is_pipeline else whole_model(stages[0])
        for mp in range(tp, len(self._partitions), self._tp):
            untied = {name: weight for name, weight in model.items() if not name.startswith("tied_modules.")}
            check_masters(self._partitions[mp], self._files[mp], untied, lenient)
        if tag.is_universal and self._tp > 1:
            trained = [name for stage in stages for name in trained_in(stage) if isinstance(model.get(name), Tensor)]
            rounded = {id(model[name]): RoundedMaster(name, model[name].dtype) for name in trained}
            model = {name: rounded.get(id(value), value) for name, value in model.items()}
        return model, state

    def _over_stages(self, stages: Sequence[RankFile], states: Sequence[SavedOptimizer]) -> SavedOptimizer:
        """Merge the stages' optimizer states. Each stage that uses a tied layer has a copy of that layer's state."""
        if len(stages) == 1:
            return states[0]
        info, where = self._first.saved.get(INFO) or {}, self._first.where
        first_only = weights.PatternTable(info.get("pipeline_replicated_parameter_patterns"), where)
        merged = SavedOptimizer(groups=[group for state in states for group in state.groups])
        copies: dict[str, list[tuple[str, dict[Any, Any]]]] = {}
        for stage, state in zip(stages, states, strict=True):
            for name, slots in state.slots.items():
                if name not in copies or not first_only.get(name):
                    copies.setdefault(name, []).append((f"the stage of {stage.where}", slots))
        for name, held in copies.items():
            merged.slots[name] = {
                slot: replicated([(place, slots[slot]) for place, slots in held], f"{OPTIMIZER}/{name}/{slot}")
                for slot in held[0][1]
            }
        return merged

    def _joined(self, shards: Sequence[tuple[dict[str, Any], SavedOptimizer]]) -> tuple[dict[str, Any], SavedOptimizer]:
        """Join the tensor-parallel ranks' models and optimizer states."""
        tp_layout = weights.TensorParallelLayout(self._files[:: self._tp])
        places = [f"tensor-parallel rank {tp}" for tp in range(self._tp)]
        (first_model, first_state), model = shards[0], {}
        for file, (other_model, other) in zip(self._files, shards, strict=False):
            odd = (other_model.keys() ^ first_model.keys()) | (other.slots.keys() ^ first_state.slots.keys())
            if odd:
                raise MismatchError(f"only one of {file.where} and {self._first.where} has {some_of(sorted(odd), 4)}")
        held = ([value for value in other.values() if isinstance(value, Tensor)] for other, _ in shards)
        refuse_duplicates(dict(zip((file.where for file in self._files), held, strict=False)))
        made: dict[int, Any] = {}
        for name, value in first_model.items():
            if isinstance(value, Tensor) and id(value) not in made and not name.endswith("_extra_state"):
                parts = [(place, other[name]) for place, (other, _) in zip(places, shards, strict=True)]
                made[id(value)] = tp_layout.joined(name, parts, f"{MODEL}/{name}")
            model[name] = made.get(id(value), value)
        state = SavedOptimizer(groups=first_state.groups)
        for name, slots in first_state.slots.items():
            state.slots[name] = dict(slots)
            for slot in [slot for slot in slots if slot != STEP]:
                parts = [(place, other.slots[name][slot]) for place, (_, other) in zip(places, shards, strict=True)]
                state.slots[name][slot] = tp_layout.joined(name, parts, f"{OPTIMIZER}/{name}/{slot}")
        return model, state

    def _fill(self, model: dict[str, Any], state: SavedOptimizer) -> None:
        contents, made = self._contents, {}
        for name, value in list(model.items()):
            if not isinstance(value, RoundedMaster):
                continue
            if value.parameter not in state.slots:
                why = "only the optimizer's files say which numbered layer it is, if any"
                contents.leave_behind(f"{MODEL}/{name}", why)
                del model[name]
                continue
            if value not in made:
                made[value] = cast(state.slots[value.parameter][MASTER], value.dtype, f"{MODEL}/{name}")
            model[name] = made[value]
        for name, slots in state.slots.items():
            if isinstance(weight := model.get(name), Tensor) and weight.shape != (master := slots[MASTER]).shape:
                if not self._tag.is_universal or weight.shape[1:] != master.shape[1:]:
                    raise MismatchError(f"{name} in {contents.url} is {weight}, and its master weights {master}")
                for slot in [slot for slot in slots if slot != STEP]:  # a vocabulary that lost its padding
                    slots[slot] = slots[slot].pad(0, weight.shape[0])
        contents.model = model_of(model, contents)
        if state.slots:
            bare = bare_names(list({**model, **state.slots}))
            for group in state.groups:
                group.parameters = [bare[name] for name in group.parameters]
            optimizer = SavedOptimizer({bare[name]: slots for name, slots in state.slots.items()}, state.groups)
            contents.optimizers[OPTIMIZER] = SavedOptimizer(optimizer.slots, merged_groups(optimizer))

    def _fill_unpartitioned(self) -> None:
        contents, names = self._contents, self._options.names_for(OPTIMIZER)
        try:
            if len(self._files) > 1:
                raise UnsupportedError("without ZeRO, nothing says which parameters each model-parallel rank's has")
            contents.optimizers[OPTIMIZER] = unpartitioned.unpartitioned_optimizer(self._first, names, contents)
            self._wrapper = self._first.saved[OPTIMIZER]
        except UnsupportedError as error:
            contents.leave_behind(OPTIMIZER, str(error))

    def _describe(self) -> None:
        """Set the format's description, and note what this kind of checkpoint lacks."""
        contents, first, tag = self._contents, self._first, self._tag
        stage = self._partitions[0][0].stage if self._partitions else None
        stage = 3 if tag.is_zero3 else stage or first.setting("zero_optimization", "stage")
        kind = f"ZeRO-{stage}" if stage in (1, 2, 3) else "with BF16_Optimizer" if self._partitions else "without ZeRO"
        sizes = {"PP": len(self._files) // self._tp, "TP": self._tp}
        degrees = " x ".join([*(f"{name} {size}" for name, size in sizes.items() if size > 1), f"DP {self._dp}"])
        contents.format = "DeepSpeed universal" if tag.is_universal else f"DeepSpeed {kind}, {degrees}"
        if layout.client_state(first) and (len(self._files) > 1 or (tag.is_zero3 and self._dp > 1)):
            contents.leave_behind("the client state of the other ranks", "that of rank 0 is kept")
        if tag.is_universal and self._is_pipeline and not tag.layers:
            why = "a pipeline's universal checkpoint does not hold them"
            contents.leave_behind("any buffers and frozen weights", why)
        elif stage in (2, 3) and not tag.is_universal and first.saved.get("frozen_param_shapes", {}) is None:
            contents.note("it was saved with exclude_frozen_parameters, so the model lacks any frozen weights")
        if self._is_pipeline and tag.layers:
            unlisted = "layer" if not trained_in(first) else "layer with only frozen weights"
            numbers = some_of(sorted({layer for layer, _ in tag.layers}), 200)
            contents.note(f"nothing would show a lost file of a {unlisted}; there are files of the layers {numbers}")
        if tag.is_universal:
            tag.unread.discard(model_file(0, 0))


def _facts(file: RankFile) -> dict[str, Any]:
    counts = {key: file.saved.get(key) for key in (layout.STEPS, "skipped_steps", "dp_world_size", "mp_world_size")}
    return counts | file.run_facts()


def _fragments_only(file: RankFile) -> RankFile:
    """The file without the names and shapes that every rank repeats, which at thousands of ranks would fill memory."""
    dropped = ("module", "param_shapes", INFO, *layout.client_state(file))
    return RankFile(file.where, {key: value for key, value in file.saved.items() if key not in dropped})
