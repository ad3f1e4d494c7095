"""Records a drilled program at each checkpoint: a copy of its state, and digests of its other variables.

An average of the weights that is not saved changes no checkpoint, so comparing checkpoints cannot find it. Objects are
read through their `__dict__`: a `state_dict` may be collective, and a property may do anything.
"""

import math
import os
import signal
import sys
import sysconfig
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import sleep
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh3_64

from waypost.checkpoint import one_shot
from waypost.checkpoint.hooks import ObservedEngine, Observer
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import RestoreReport, SaveHandle
from waypost.checkpoint.state.placement import Placer, memory_of
from waypost.checkpoint.state.walk import StateWalk
from waypost.checkpoint.torch_compat.modules import buffers_of, children_of, parameters_of
from waypost.checkpoint.torch_compat.optimizers import SCALE, inner_schedulers
from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES, address_of, local_of
from waypost.data.loader import DataLoader as WaypostLoader
from waypost.drill import records
from waypost.drill.agent.roots import FileWatch
from waypost.drill.records import Variable, VariableKind

_MAX_DEPTH = 5
# A longer list is data, such as a corpus.
_MAX_ITEMS = 10_000
_MAX_VISITS = 20_000
_LIBRARY_PATHS = (f"{Path(__file__).parents[2]}/", f"{sysconfig.get_path('stdlib')}/", "<frozen ")
# Prefetching makes an iterator's contents a matter of timing.
_OPAQUE = (type, ModuleType, FunctionType, MethodType, Dataset, Iterator, str, bytes, int, float, type(None))
_NUMBERS = (bool, int, float)
_CONTAINERS = (dict, list, tuple, deque)


@dataclass
class _Progress:
    """How far the run has come. It belongs to the process, since a program may make a Checkpointer for each save."""

    restored: set[str] = field(default_factory=set)
    # The root that is being compared, its last step, how many checkpoints it has had, and how many of them count.
    root: str | None = None
    step: int | None = None
    number: int = 0
    counted: int = 0


_progress = _Progress()


class Recorder(Observer):
    """Copies each checkpoint for the drill to compare. The program resumes from its own checkpoints, not from these."""

    def __init__(self, drill: Path, watch: FileWatch, options: CheckpointerOptions) -> None:
        self._watch, self._orders = watch, records.orders_in(drill)
        self._run = drill / self._orders.run
        # The options that a copy needs, to save the same state on the same ranks.
        self._options = {name: getattr(options, name) for name in ("group", "local", "timeout", "check_replicas")}

    def restored(self, engine: ObservedEngine, report: RestoreReport) -> None:
        self._watch.is_restarting = False
        _progress.restored.add(engine.url)
        records.post(self._run / records.RESTORED, records.RestoreRecord(engine.url, report.found, report.level))

    def started(self, engine: ObservedEngine, handle: SaveHandle) -> None:
        self._watch.is_restarting = False
        # So that the kill cannot lose this checkpoint, and no snapshot is skipped for want of a staging buffer.
        engine.wait()
        root, step, progress = engine.url, handle.step, _progress
        # A root that was never restored from, beside one that was, is for exports such as the best weights.
        if progress.root is None and (root in progress.restored or not progress.restored):
            progress.root = root
        if root != progress.root or handle.wait().skipped or (step is not None and step == progress.step):
            return
        is_repeat = not progress.number and step is not None and step == self._orders.resumes
        progress.step, progress.number, progress.counted = step, progress.number + 1, progress.counted + (not is_repeat)
        state = engine.state
        copy = one_shot.save(self._run / records.COPIES, state, step, **self._options).url or ""
        variables = _variables_outside(state, self._orders.with_sums)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        numbers, healthy = (progress.number, progress.counted), handle.wait().healthy
        seen = records.RankRecord(*numbers, step, engine.rank, engine.size, root, copy, variables, healthy)
        records.post(self._run / records.SEEN, seen)
        if progress.counted >= self._orders.stop_after:
            # The drill kills all ranks once they are here. A rank that died earlier would make the others fail.
            sleep(2 * self._orders.timeout)
            os.kill(os.getpid(), signal.SIGKILL)


def _variables_outside(state: Mapping[Any, Any], with_sums: bool) -> list[Variable]:
    search = _VariableSearch(state, with_sums)
    for where, names in (*_scopes(), ("the state", search.attributes)):
        for name, value in list(names.items()):
            try:
                if not str(name).startswith("__"):
                    search.visit(value, name, where)
            except Exception:
                # The program must go on. A digest that never repeats has the drill list it as not compared.
                search.found.append(Variable(name, where, type(value).__name__, "object", uuid.uuid4().hex, "", None))
    return search.variables()


def _scopes() -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The locals of the program's frames from the innermost out, and then their modules' globals."""
    frame: FrameType | None = sys._getframe()
    modules: dict[str, Mapping[str, Any]] = {}
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARY_PATHS) and "/site-packages/" not in file and "/dist-packages/" not in file:
            modules[os.path.basename(file)] = frame.f_globals
            if frame.f_locals is not frame.f_globals:
                yield f"{os.path.basename(file)}, {frame.f_code.co_name}()", frame.f_locals
        frame = frame.f_back
    yield from modules.items()


class _VariableSearch:
    """Walks the program's variables, and digests each that has tensors or counters which the state lacks."""

    def __init__(self, state: Mapping[Any, Any], with_sums: bool) -> None:
        self.found: list[Variable] = []
        self._memory: dict[int, set[object]] = {}  # the memory of each variable's tensors, by its index in `found`
        self._with_sums, self._visits_left = with_sums, 0
        # The state's tensors by address. Holding them keeps those addresses from being used again.
        self._saved = {
            (leaf.tensor.device, address_of(leaf.tensor)): leaf.tensor
            for leaf in StateWalk(state, Placer()).leaves
            if leaf.tensor is not None
        }
        self._seen: dict[int, object] = {}
        # The ids of what the state's objects hold, which their `state_dict` presumably saves in some form.
        self._held: set[int] = set()
        # What the state's modules have besides their parameters and buffers, and so do not save.
        self.attributes: dict[str, Any] = {}
        self._hold(state, 0, direct=True)
        for key, module in state.items():
            for path, part in module.named_modules(prefix=str(key)) if _is(module, nn.Module) else ():
                public = {name: item for name, item in vars(part).items() if name[:1] != "_" and not _is(item, _OPAQUE)}
                self.attributes |= {f"{path}.{name}": item for name, item in public.items()}

    def variables(self) -> list[Variable]:
        found, owners = list(self.found), dict[object, int]()
        for at, memory in sorted(self._memory.items(), key=lambda pair: -len(pair[1])):
            holders = {owners.setdefault(place, at) for place in memory}
            if len(holders) == 1 and at not in holders:
                found[at] = replace(found[at], within=found[holders.pop()].name)
        return found

    def visit(self, value: Any, name: str, where: str, depth: int = 0) -> None:
        # A budget for each variable, so that one large graph of objects does not hide the rest.
        self._visits_left = self._visits_left - 1 if depth else _MAX_VISITS
        if _is(value, torch.Tensor):
            self._add(value, name, where, "tensors", {"": value})
            return
        if _is(value, _OPAQUE) or id(value) in self._seen or depth > _MAX_DEPTH or self._visits_left < 0:
            return
        self._seen[id(value)] = value
        if _is(value, (DataLoader, WaypostLoader)):
            if id(value) not in self._held:
                self.found.append(Variable(name, where, type(value).__name__, "loader", "", "", None))
        elif _is(value, nn.Module) and not any(id(part) in self._held for part in value.modules()):
            self._add(value, name, where, "module", dict(value.named_parameters()) | dict(value.named_buffers()))
        elif _is(value, Optimizer):
            slots = enumerate(value.state.values())
            tensors = {f"{n}/{key}": slot for n, of in slots if isinstance(of, dict) for key, slot in of.items()}
            self._add(value, name, where, "optimizer", tensors)
        elif _is(value, LRScheduler):
            self._add(value, name, where, "scheduler", {}, _numbers_of(value))
        else:
            parts = _parts_of(value)
            if _is(value, _CONTAINERS):
                self._add(value, name, where, "tensors", parts)
                parts = {key: part for key, part in parts.items() if not _is(part, torch.Tensor)}
            elif hasattr(type(value), "load_state_dict") and id(value) not in self._held and not _is(value, nn.Module):
                self._add(value, name, where, "object", {}, _numbers_of(value))
            for key, part in parts.items():
                self.visit(part, f"{name}/{key}", where, depth + 1)

    def _hold(self, value: Any, depth: int, *, direct: bool) -> None:
        if _is(value, (*_OPAQUE, torch.Tensor)) or depth > _MAX_DEPTH or (id(value) in self._held and not direct):
            return
        self._held.add(id(value))
        if direct and _is(value, nn.Module):
            self._held.update(map(id, value.modules()))
            self._seen |= {id(part): part for part in value.modules()}
        elif direct and _is(value, (Optimizer, LRScheduler)):
            # With the parts of a ZeRO optimizer or of a chain of schedulers.
            inner = [getattr(value, "optim", None), *inner_schedulers(value)]
            self._seen |= {id(part): part for part in (value, *inner)}
        elif not _is(value, nn.Module):
            direct = direct and _is(value, _CONTAINERS)
            for part in _parts_of(value).values() if direct or len(self._held) < 10 * _MAX_VISITS else ():
                self._hold(part, depth + 1, direct=direct)

    def _add(
        self, owner: Any, name: str, where: str, role: VariableKind, parts: Mapping[str, Any], numbers: str = ""
    ) -> None:
        tensors = {
            key: tensor
            for key, part in parts.items()
            if (tensor := _local(part)) is not None and (tensor.device, address_of(tensor)) not in self._saved
            # A lone number is nearly always a running loss.
            if tensor.numel() > (role == "tensors")
        }
        if not tensors and not numbers:
            return
        exact, floats = xxh3_64(numbers.encode()), xxh3_64()
        count, total, magnitude = 0, 0.0, 0.0
        for key, tensor in sorted(tensors.items()):
            exact.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode(errors="replace"))
            plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
            (floats if plain.is_floating_point() else exact).update(memory_of(plain, writable=False) or b"")
            if self._with_sums and plain.is_floating_point():
                if plain.itemsize == 1:
                    plain = plain.view(torch.uint8)  # torch does no arithmetic on these
                count += plain.numel()
                total += plain.sum(dtype=torch.float64).item()
                magnitude += plain.abs().sum(dtype=torch.float64).item()
        sums = (count, total, magnitude) if self._with_sums and math.isfinite(magnitude) else None
        digests = exact.hexdigest() + floats.hexdigest(), exact.hexdigest()
        name = name.encode(errors="replace").decode()
        self._memory[len(self.found)] = {(t.device, address_of(t), t.nbytes) for t in tensors.values()}
        self.found.append(Variable(name, where, type(owner).__name__, role, *digests, sums))


def _is(value: Any, kinds: Any) -> bool:
    """Like `isinstance`, but it does not ask a lazy proxy for its `__class__`, which may run any code."""
    return issubclass(type(value), kinds)


def _local(value: Any) -> torch.Tensor | None:
    if not _is(value, torch.Tensor):
        return None
    tensor = local_of(value)
    if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided:
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    # FSDP frees the storage under a tensor that keeps its shape.
    return tensor if tensor.untyped_storage().nbytes() else None


def _parts_of(value: Any) -> dict[str, Any]:
    if _is(value, _CONTAINERS):
        if len(value) > _MAX_ITEMS:
            return {}
        items = list(dict.items(value)) if _is(value, dict) else list(enumerate(value))
        # A key that is an object, such as a parameter, has no name that another run would share.
        return {str(key if type(key) in (str, int) else at): item for at, (key, item) in enumerate(items)}
    if str(type(value).__module__).startswith(("waypost.", "logging", "threading")):
        return {}
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}
    if _is(value, nn.Module):
        # This module contains a saved one: it is a wrapper, or a trainer with the model and its average.
        own = {key: item for key, item in attributes.items() if not key.startswith("_")}
        return {**own, **children_of(value), **parameters_of(value), **buffers_of(value)}
    return attributes


def _numbers_of(value: Any) -> str:
    """An object's public numbers as text, and the private scale of torch's GradScaler."""
    numbers = {key: item for key, item in _parts_of(value).items() if type(item) in _NUMBERS and key[:1] != "_"}
    if (scale := _local(_parts_of(value).get(SCALE))) is not None and scale.numel() == 1:
        numbers[SCALE] = scale.item()
    return repr(sorted(numbers.items())) if numbers else ""
