"""What an epoch has gathered so far: the state of torchmetrics objects, and the sums of logged numbers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric, MetricCollection, MetricTracker
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean
from torchmetrics.wrappers.abstract import WrapperMetric

from waypost.integrations.lightning.strategies import plain_name

_log = logging.getLogger("waypost")
# What torchmetrics' wrappers keep outside their declared state.
_UNDECLARED = ("min_val", "max_val", "_num_vals_seen")
_LOG_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch")


class RunningMetrics:
    """A scheduler or a stopper may monitor an epoch's metric, and neither Lightning nor a `state_dict` keeps it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        # What was restored waits here until it is logged again, because only then does Lightning make its metric.
        self._sums: dict[str, dict[str, Any]] = {}
        self._logged: dict[str, dict[str, Any]] = {}
        self._found: list[Any] | None = None

    def state(self) -> dict[str, Any]:
        modules = self._modules()
        metrics = {name: it for name, it in modules.items() if isinstance(it, Metric)}
        names = {id(metric): name for name, metric in metrics.items()}
        running = {key: it for key, it in self._results.items() if it.meta.on_epoch and not it.has_reset}
        return {
            "sums": self._sums | {key: dict(it.metric_state) for key, it in running.items() if it.is_tensor},
            "logged": self._logged | {key: _how_logged(it, names) for key, it in running.items()},
            "torchmetrics": {
                name: _state_of(it) for name, it in metrics.items() if it.update_count or isinstance(it, WrapperMetric)
            },
            "trackers": {name: it.n_steps for name, it in modules.items() if isinstance(it, MetricTracker)},
        }

    def load(self, saved: dict[str, Any]) -> None:
        self._sums, self._logged = dict(saved.get("sums", {})), dict(saved.get("logged", {}))
        for name, tracker in self._modules().items():
            if isinstance(tracker, MetricTracker) and (steps := saved.get("trackers", {}).get(name)) is not None:
                while tracker.n_steps < steps:
                    tracker.increment()
                while tracker.n_steps > steps:  # after a rollback
                    del tracker[-1]
        self._found = None
        metrics = self._metrics()
        # The sanity check may have left something in them.
        for metric in metrics.values():
            metric.reset()
        for name, found in saved.get("torchmetrics", {}).items():
            if (metric := metrics.get(name)) is not None:
                metric._update_count = found["updates"]
                # Copies, since the members of a MetricCollection were saved as one tensor and now update it each.
                for key, value in found["state"].items():
                    setattr(metric, key, _copied(value, "cpu" if _is_kept_on_cpu(metric, value) else metric.device))

    def mark(self) -> Callable[[], None]:
        """Returns a function that takes back what is gathered from now on. It is cheap enough for every step."""
        if self._found is None or not self._trainer.fit_loop.epoch_loop.batch_progress.current.ready:
            self._found = list(self._metrics().values())
        found, sums, logged = self._found, dict(self._sums), dict(self._logged)
        # Lightning replaces the tensors of its sums, while torchmetrics adds to its own in place.
        results = {key: dict(vars(result)) for key, result in self._results.items()}
        states = [(metric.update_count, _state_of(metric, joins=False)["state"]) for metric in found]

        def take_back() -> None:
            self._sums, self._logged = sums, logged
            for key in list(self._results):
                if key in results:
                    vars(self._results[key]).update(results[key])
                else:
                    del self._results[key]
            for metric, (updates, state) in zip(found, states, strict=True):
                metric._update_count, metric._computed = updates, None
                for name, value in state.items():
                    setattr(metric, name, value)

        return take_back

    def dealt_out(self, saved: dict[str, Any], ranks: int, of_rank: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
        """This rank's share of what `ranks` other ranks saved, so that every sample still counts once.

        `saved` is rank 0's, and `of_rank` reads that of any rank.
        """
        mine = [of_rank(rank) for rank in range(self._trainer.global_rank, ranks, self._trainer.world_size)]
        sums, gathered, metrics = {}, {}, self._metrics()
        for key, first in saved["sums"].items():
            reduce = saved.get("logged", {}).get(key, {}).get("reduce_fx")
            parts = [part["sums"][key] for part in mine if key in part["sums"]]
            if reduce in ("min", "max"):
                sums[key] = {"value": getattr(torch, reduce)(torch.stack([it["value"] for it in parts or [first]]))}
            else:
                sums[key] = {name: sum((it[name] for it in parts), torch.zeros_like(first[name])) for name in first}
        for name in sorted(metrics.keys() & {name for part in (saved, *mine) for name in part["torchmetrics"]}):
            parts = [part["torchmetrics"][name] for part in mine if name in part["torchmetrics"]]
            state = _joined(name, metrics[name], [part["state"] for part in parts]) if parts else {}
            for key in (key for key, reduce in metrics[name]._reductions.items() if reduce is dim_zero_mean):
                # Ranks' means are averaged with equal weights, so each new rank starts from the mean of all.
                everyone = filter(None, (of_rank(rank)["torchmetrics"].get(name) for rank in range(ranks)))
                state[key] = dim_zero_mean(torch.stack([part["state"][key] for part in everyone]).float())
            gathered[name] = {"updates": max((part["updates"] for part in parts), default=1), "state": state}
        return saved | {"sums": sums, "torchmetrics": gathered}

    def update(self, update: Callable[[str, Any, int], None], key: str, value: Any, batch_size: int) -> None:
        """Wraps the call that adds a logged value."""
        self._logged.pop(key, None)
        for name, saved in self._sums.pop(key, {}).items():
            setattr(self._results[key], name, saved.to(value.device))
        update(key, value, batch_size)

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Give Lightning what no batch has logged since the resume, so that it reports and resets that too."""
        logged, sums, self._logged, self._sums = self._logged, self._sums, {}, {}
        strategy, metrics = self._trainer.strategy, self._metrics()
        for key, how in logged.items():
            options, name = {name: how[name] for name in how if name != "metric"}, how["metric"]
            value = torch.zeros((), device=strategy.root_device) if key in sums else metrics.get(name)
            self._results.pop(key, None)
            if value is not None:
                self._results.log(value=value, sync_dist_fn=strategy.reduce, batch_size=1, **options)
                for name, saved in sums.get(key, {}).items():
                    setattr(self._results[key], name, saved.to(strategy.root_device))
        yield
        # Lightning refuses a name that is logged again with any other options.
        for key in logged:
            self._results.pop(key, None)

    def _metrics(self) -> dict[str, Any]:
        return {name: module for name, module in self._modules().items() if isinstance(module, Metric)}

    def _modules(self) -> dict[str, Any]:
        found = {plain_name(name): it for name, it in self._trainer.lightning_module.named_modules()}
        for callback in self._trainer.callbacks:
            for key, value in vars(callback).items():
                # A copy of the model, such as an average, has metrics that nothing updates.
                if isinstance(value, Metric | MetricCollection | MetricTracker):
                    found |= value.named_modules(prefix=f"{callback.state_key}.{key}")
        return found


def _how_logged(result: Any, names: dict[int, str]) -> dict[str, Any]:
    meta = result.meta
    return {name: getattr(meta, name) for name in _LOG_OPTIONS} | {
        "reduce_fx": meta.reduce_fx.__name__,
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "metric": None if result.is_tensor else names.get(id(result.value)),
    }


def _state_of(metric: Any, *, joins: bool = True) -> dict[str, Any]:
    state = {
        name: getattr(metric, name)
        for name in _UNDECLARED
        if isinstance(metric, WrapperMetric) and hasattr(metric, name)
    }
    for name, value in metric.metric_state.items():
        if not joins:
            state[name] = value.clone() if isinstance(value, torch.Tensor) else list(value)
            continue
        # A list gains a tensor with each batch. Joined, as for a sync, it is one entry of the checkpoint.
        is_joinable = isinstance(value, list) and metric._reductions[name] is dim_zero_cat and _are_alike(value)
        state[name] = [dim_zero_cat(value)] if is_joinable else _copied(value)
    return {"updates": metric.update_count, "state": state}


def _are_alike(items: list[Any]) -> bool:
    are_tensors = all(isinstance(item, torch.Tensor) and item.ndim for item in items)
    return are_tensors and len({(item.shape[1:], item.dtype, item.device) for item in items}) == 1


def _is_kept_on_cpu(metric: Any, value: Any) -> bool:
    return bool(metric.compute_on_cpu) and isinstance(value, list)


def _copied(value: Any, device: Any = None) -> Any:
    return apply_to_collection(value, torch.Tensor, lambda tensor: tensor.detach().to(device=device, copy=True))


def _joined(name: str, metric: Any, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Several ranks' states of one metric as the state of one rank."""
    joined = dict(states[0])
    for key, reduce in metric._reductions.items() if states[1:] else ():
        parts = [state[key] for state in states]
        if isinstance(parts[0], list):
            joined[key] = [item for part in parts for item in part]
        elif reduce is dim_zero_cat:
            joined[key] = dim_zero_cat(parts)
        elif reduce is None:
            _log.warning("%s cannot join ranks' states, so this epoch's value lacks the samples of lost ranks", name)
            return states[0]
        elif reduce is not dim_zero_mean:
            joined[key] = reduce(torch.stack(parts))
    return joined
