"""Bringing a loop's worker to a state between two steps, with no controller to tell it.

| Where the trainer is | What happens |
|---|---|
| Waiting for the controller between steps | It is held there. |
| In a step that is not committed | It is held, and the step is rolled back if this worker is chosen to save. |
| Waiting for a `Commit` that another worker got | It is given that, and applies the step. |
| Past the commit, or not yet in `with step:` | It runs on, since only the body's end shows that the update is whole. |
"""

from time import monotonic
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from waypost.checkpoint.torch_compat.optimizers import is_mid_step
from waypost.data.loader import DataLoader
from waypost.elastic.orphans.holder import Holder
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.protocol.messages import RENDEZVOUS, Commit
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.batches import LoadedBatches
from waypost.elastic.worker.orphan_board import Offer
from waypost.universal_format.storage import Storage, open_storage

# How long the code outside `with step:` may take before an evaluation there is cut short, where that is safe.
_BODY_SECONDS = 20.0


class LoopHolder(Holder):
    def __init__(self, loop: BaseLoop, trainer: Trainer) -> None:
        self._loop, self._client, self._trainer, self._began = loop, loop.client, trainer, monotonic()
        self._is_held = self._is_chosen = self._is_rolled_back = False

    def storage(self) -> Storage | None:
        config = self._client.config
        options = config.checkpoint_options
        if config.checkpoint is None:
            return None
        is_single = options.get("single_writer", False)
        return open_storage(config.checkpoint, options.get("storage_options"), single_writer=is_single)

    def offer(self) -> Offer | None:
        loop, client = self._loop, self._client
        if not self._is_held and loop.standing().has_state:
            self._settle()
        # A worker that has failed for good awaits its end, perhaps with half an update.
        if not (standing := loop.standing()).has_state or self._trainer.is_in(client.await_kill):
            self._is_held = False
            self._trainer.release()
            return None
        commit = client.last_order if isinstance(client.last_order, Commit) else None
        parts, total = loop.parts()
        if self._is_held:
            return Offer(loop.number, True, parts, total, standing.saving, commit)
        reaches = loop.number if commit is None else max(loop.number, commit.step + 1)
        return Offer(reaches, False, {}, total, standing.saving, commit)

    def adopt(self, commit: Commit) -> None:
        client, attempt, order = self._client, self._loop.standing().attempt, self._client.last_order
        if not self._is_held or self._is_chosen or attempt is None or order is None or order == commit:
            return
        if (commit.generation, commit.step) == (order.generation, attempt.number) and client.revoked < order.generation:
            self._is_held = False
            self._trainer.release()
            client.handle(commit)

    def save(self, step: int, parts: list[int], group: Any, term: int) -> None:
        self._is_chosen = True
        if not self._is_rolled_back:
            # The GPU may be waiting for a peer that is held too. That leaves garbage only in what is rolled back.
            self._client.abort_nccl()
            if (attempt := self._loop.standing().attempt) is not None and attempt.entered:
                attempt.roll_back()
            self._is_rolled_back = True
        self._loop.save_parts(step, parts, group, term)

    def _settle(self) -> None:
        loop, trainer = self._loop, self._trainer
        if (attempt := loop.standing().attempt) is not None and (attempt.committed or not attempt.entered):
            # As after any loss, this ends the waits of an evaluation for the other workers.
            self._client.revoke_generation()
        if not self._can_stand_still():
            trainer.release()
        elif trainer.hold():
            # It has run on since the first look.
            if not self._can_stand_still() or (trainer.may_hold_lock and not self._is_overdue):
                trainer.release()
                return
            if (attempt := loop.standing().attempt) is not None and attempt.committed:
                loop.cut_body_short()
            self._is_held = True

    @property
    def _is_overdue(self) -> bool:
        return monotonic() - self._began > _BODY_SECONDS

    def _can_stand_still(self) -> bool:
        loop, attempt, order = self._loop, self._loop.standing().attempt, self._client.last_order
        if attempt is None or loop.standing().was_left:
            is_waiting = self._trainer.awaits_controller or self._client.phase == RENDEZVOUS
            is_waiting |= self._is_overdue and self._trainer.is_in(LoadedBatches.next_schedule)  # for a stalled stream
            return is_waiting and (attempt is None or not attempt.entered)
        if not attempt.entered:
            if self._trainer.is_in(type(loop).finish):
                return self._trainer.awaits_controller
            return self._is_overdue and _is_up_to_date(loop, loop.number)
        if not attempt.committed:
            # With the decision in its inbox it is about to go on, unless it is stuck loading the next batch.
            return self._is_overdue or not (isinstance(order, Commit) and order.step == attempt.number)
        is_outside = not attempt.inside and not attempt.failed and loop.standing().is_applied
        return self._is_overdue and is_outside and _is_up_to_date(loop, loop.number + 1)


def _is_up_to_date(loop: BaseLoop, steps: int) -> bool:
    """Whether all that is tracked has been through that many steps, given that the optimizer has. In doubt it has not.

    Other state, such as an average of the weights or a best score, may be changed by the evaluation or after it.
    """
    stepped = {*map(id, loop.tracked.stepped)}

    def is_updated(value: object) -> bool:
        if isinstance(value, torch.nn.Module):  # one that is not trained may be an average
            return not stepped.isdisjoint(map(id, value.parameters()))
        if isinstance(value, torch.amp.GradScaler):
            return not (value.is_enabled() and is_mid_step(value))
        if isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau):
            return bool(value.last_epoch == steps)
        return isinstance(value, torch.optim.Optimizer | DataLoader)

    return len(loop.tracked.optimizers) == 1 and all(map(is_updated, loop.state.values()))
