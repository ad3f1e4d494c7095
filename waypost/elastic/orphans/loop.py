"""Bringing a loop's worker to a state between two steps, with no controller to tell it.

| Where the trainer is | What happens |
|---|---|
| Waiting for the controller between steps | It is held there. |
| In a step that is not committed | It is held at its next wait, and the step is rolled back if it is chosen to save. |
| Waiting for a `Commit` that another worker got | It is given that, and applies the step. |
| Past the commit, or not yet in `with step:` | It runs on, since only the body's end shows that the update is whole. |

An evaluation is never cut short. It may have merged an adapter or swapped in an average, and if it has done so through
`.data`, nothing shows that.
"""

from typing import Any

from waypost.elastic.orphans.holder import Holder
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.protocol.messages import RENDEZVOUS, Commit
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.batches import LoadedBatches
from waypost.elastic.worker.orphan_board import Offer, Silences
from waypost.universal_format.storage import Storage, open_storage

# How long a step may take to get to a wait. It is then held where it is, unless it has touched the model.
_STEP_SECONDS = 5.0
# How long the trainer may take to leave code that holds locks.
_LOCK_SECONDS = 20.0


class LoopHolder(Holder):
    def __init__(self, loop: BaseLoop, trainer: Trainer) -> None:
        self._loop, self._client, self._trainer, self._silences = loop, loop.client, trainer, Silences()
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
        if (attempt := loop.standing().attempt) is not None and (attempt.decision or not attempt.entered):
            # As after any loss, this ends the waits of an evaluation for the other workers.
            self._client.revoke_generation()
        if not self._can_stand_still():
            trainer.release()
        elif trainer.hold():
            # It has run on since the first look.
            if not self._can_stand_still() or (trainer.may_hold_lock and self._seconds_in_step < _LOCK_SECONDS):
                trainer.release()
                return
            self._is_held = True

    @property
    def _seconds_in_step(self) -> float:
        return self._silences.of("step", self._loop.attempt)

    def _can_stand_still(self) -> bool:
        loop, attempt, order = self._loop, self._loop.standing().attempt, self._client.last_order
        is_overdue = self._seconds_in_step > _STEP_SECONDS
        if attempt is None or loop.standing().was_left:
            is_waiting = self._trainer.awaits_controller or self._client.phase == RENDEZVOUS
            is_waiting |= is_overdue and self._trainer.is_in(LoadedBatches.next_schedule)  # for a stalled stream
            return is_waiting and (attempt is None or not attempt.entered)
        if not attempt.entered:
            return self._trainer.is_in(type(loop).finish) and self._trainer.awaits_controller
        if attempt.decision is not None:
            return False
        if self._trainer.awaits_controller:
            # With the decision in its inbox it is about to go on.
            return is_overdue or not (isinstance(order, Commit) and order.step == attempt.number)
        # It may be halfway through a change that it would take back before the commit, as for an evaluation.
        return is_overdue and not attempt.undo_log.is_model_changed()
