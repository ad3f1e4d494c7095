"""Committing the newest whole snapshot that the nodes hold, without the program that took it."""

from collections.abc import Mapping
from typing import Any

from waypost.checkpoint.checkpointer import Checkpointer
from waypost.checkpoint.reports import SaveHandle, SaveReport, Skipped
from waypost.checkpoint.restore.attempt import Request
from waypost.checkpoint.restore.choice import Unfinished
from waypost.checkpoint.restore.driver import Restore
from waypost.errors import CorruptError
from waypost.universal_format.storage import Url


class _Securer(Checkpointer):
    _trains = False

    def secure(self) -> SaveReport | None:
        session = self._session
        restore = Restore(session.coordinator, self._storage, session.cluster, self.state, Request(), "secure")
        failed: dict[str, Skipped] = {}
        while (found := (choice := restore.survey(failed)).candidate) is not None and not found.committed:
            assert found.checksum is not None and found.where is not None
            pin = any(save.pin for save in choice.unfinished if save.where.identity == found.where.identity)
            save = Unfinished(found.step, pin, found.checksum, found.where)
            try:
                return self._committer.finish(len(failed) + 1, save, session.cluster, SaveHandle(found.step))
            except CorruptError as error:
                failed[found.key] = Skipped(found.path, str(error))
            finally:
                self._committer.tidy()
        return None


def secure(url: Url, group: Any, options: Mapping[str, Any]) -> SaveReport | None:
    """Collective. None if the nodes can complete nothing newer than the root has. Their memory stays as it is."""
    with _Securer(url, {"step": 0}, group=group, signals=(), **options) as securer:
        return securer.secure()
