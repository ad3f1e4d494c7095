"""Leases on staging slots. Whoever uses a slot holds a lease, and the slot is reused once the last one is released."""

import threading
from dataclasses import dataclass

from waypost.checkpoint.save.slots.pool import SlotPool
from waypost.checkpoint.save.slots.slot import Slot


@dataclass
class _Reservation:
    # None until the job knows how large a slot it needs.
    slot: Slot | None = None
    leases: int = 1
    is_reusable: bool = True


class SlotLeases:
    """Counts the slots that are leased. `changed` guards all leases, and is notified when a slot comes free."""

    def __init__(self, pool: SlotPool, changed: threading.Condition) -> None:
        self._pool, self._changed = pool, changed
        self.slots_in_use = 0

    def reserve(self) -> "SlotLease":
        """The first lease on a slot that `SlotLease.attach` supplies later."""
        with self._changed:
            self.slots_in_use += 1
        return SlotLease(self, _Reservation())

    def _free(self, reservation: _Reservation) -> None:
        slot, reservation.slot = reservation.slot, None
        if slot is not None and reservation.is_reusable:
            self._pool.give_back(slot)
        elif slot is not None:
            self._pool.discard(slot)
        with self._changed:
            self.slots_in_use -= 1
            self._changed.notify_all()


class SlotLease:
    """One user's guarantee that a slot is not overwritten."""

    def __init__(self, leases: SlotLeases, reservation: _Reservation) -> None:
        self._leases, self._reservation, self._is_held = leases, reservation, True

    @property
    def slot(self) -> Slot:
        assert self._is_held and self._reservation.slot is not None
        return self._reservation.slot

    def attach(self, slot: Slot) -> None:
        self._reservation.slot = slot

    def forbid_reuse(self) -> None:
        """Have the slot discarded after its last lease."""
        self._reservation.is_reusable = False

    def share(self) -> "SlotLease":
        """Another lease on the same slot, while some lease on it is still held."""
        lease = self.share_if_leased()
        assert lease is not None
        return lease

    def share_if_leased(self) -> "SlotLease | None":
        """Like `share`, but None if the last lease has been released."""
        with self._leases._changed:
            if not self._reservation.leases:
                return None
            self._reservation.leases += 1
        return SlotLease(self._leases, self._reservation)

    def release(self) -> None:
        """Releasing twice is harmless."""
        with self._leases._changed:
            if not self._is_held:
                return
            self._is_held = False
            self._reservation.leases -= 1
            if self._reservation.leases:
                return
        self._leases._free(self._reservation)
