"""What the guard has done in a job, summed up from its events in bounded memory."""

from collections import Counter
from typing import Any

from waypost.elastic.report.entries import Entry

VETOED, SKIPPED, ROLLED_BACK = "step vetoed", "step skipped", "rolled back"
AT_FAULT, AUDIT, AUDIT_FAILED = "worker at fault", "audit", "audit failed"
FINDINGS = VETOED, SKIPPED, ROLLED_BACK, AT_FAULT, AUDIT_FAILED
# Far more than a rollback goes back.
_MAX_STEPS = 10_000
_MAX_WORKERS = 1000


def is_finding(entry: Entry) -> bool:
    """Whether the guard has found something new to be wrong."""
    if entry.event == ROLLED_BACK:
        return bool(entry.cause)  # a job also goes back when it has lost workers
    return entry.tries == 1 if entry.event == VETOED else entry.event in FINDINGS


class BadSteps:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.left_out_steps = 0
        self.faults: Counter[int] = Counter()  # by worker, in the present run
        self.last: Entry | None = None
        # The recent steps that have no part in the weights, each with whether it is left out or only skipped.
        self._unused: dict[int, bool] = {}

    def add(self, entry: Entry) -> None:
        if entry.event == "started":
            self.faults.clear()
        elif entry.event == AUDIT:
            self.counts[AUDIT] += entry.exact + entry.inexact > 0
        elif is_finding(entry):
            self.counts[entry.event] += 1
            self.last = entry
            if entry.event == AT_FAULT and (number := entry.worker) is not None:
                self.faults.update([number] if number in self.faults or len(self.faults) < _MAX_WORKERS else [])

    def is_unused(self, step: int) -> bool:
        return step in self._unused

    def next_trained(self, step: int) -> int:
        """The first step from `step` on that is not left out."""
        while self._unused.get(step):
            step += 1
        return step

    def skip(self, step: int) -> None:
        self.take_back(step)
        self._note(step, is_left_out=False)

    def leave_out(self, start: int, stop: int) -> int:
        """Returns how many of these steps had been trained on."""
        known = [is_left_out for step, is_left_out in self._unused.items() if start <= step < stop]
        self.left_out_steps += max(stop - start, 0) - sum(known)
        for step in range(start, stop)[-_MAX_STEPS:]:
            self._note(step, is_left_out=True)
        return max(stop - start, 0) - len(known)

    def take_back(self, step: int) -> bool:
        """The job does this step. Returns whether it had been skipped or left out, as by a rollback that was undone."""
        was_left_out = self._unused.pop(step, None)
        self.left_out_steps -= bool(was_left_out)
        return was_left_out is not None

    def begin_anew(self) -> None:
        """The steps that follow belong to another training."""
        self._unused.clear()

    def record(self) -> dict[str, Any]:
        return {
            "vetoed_steps": self.counts[VETOED],
            "skipped_steps": self.counts[SKIPPED],
            "rollbacks": self.counts[ROLLED_BACK],
            "left_out_steps": self.left_out_steps,
            "worker_faults": self.counts[AT_FAULT],
            "audits": self.counts[AUDIT],
            "failed_audits": self.counts[AUDIT_FAILED],
        }

    def status(self) -> dict[str, Any]:
        """For `waypost status`."""
        last = self.last and {"event": self.last.event, "step": self.last.step, "message": details_of(self.last)}
        at_fault = [{"worker": worker, "faults": faults} for worker, faults in sorted(self.faults.items())]
        return self.record() | {"workers_at_fault": at_fault, "last": last}

    def _note(self, step: int, is_left_out: bool) -> None:
        self._unused[step] = is_left_out
        if len(self._unused) > _MAX_STEPS:
            del self._unused[next(iter(self._unused))]


def details_of(finding: Entry) -> str:
    text = finding.message or finding.cause or ""
    return f"{text}; its samples: {finding.samples}" if finding.samples and finding.samples not in text else text


def summary_of(record: dict[str, Any]) -> str:
    """Counts like those of `BadSteps.record`, in a few words; empty if the guard has found nothing."""
    texts = {
        "vetoed_steps": "vetoed",
        "skipped_steps": "skipped",
        "rollbacks": "rollback(s)",
        "left_out_steps": "step(s) left out",
        "worker_faults": "fault(s) of workers",
        "failed_audits": "failed audit(s)",
    }
    return ", ".join(f"{record[name]:,} {text}" for name, text in texts.items() if record.get(name))
