"""Real Checkpointers on one root and two nodes, in any order of events, against a model of what must not be lost."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import waypost
from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage

KEEP = 2
NODES = st.sampled_from("ab")


@dataclass(eq=False)
class Written:
    """`mark` is the value of its weights, which no other checkpoint shares."""

    mark: int
    step: int
    series: int
    node: str
    healthy: bool
    committed: bool
    pinned: bool = False
    abandoned: bool = False
    # A snapshot that a later checkpoint has replaced on its node, so that a restore may or may not find it.
    replaced: bool = False


class Deletions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.root = self.folder / "run"
        self.written = []
        # By series, the saves that retention has been allowed to remove.
        self.retired = set()
        self.series = self.last_series = 0
        self.job = None

    def teardown(self):
        if self.job is not None:
            self.crash()
        shutil.rmtree(self.folder)

    def open(self, node):
        state = {"model": torch.nn.Linear(1, 1, bias=False), "mark": 0}
        return waypost.Checkpointer(self.root, state, keep=KEEP, staging_dir=self.folder / "shm", node=node, signals=())

    def current(self):
        return [w for w in self.written if w.series == self.series and w.healthy and not w.abandoned]

    def check_restore(self, checkpointer, node):
        """It must get the newest that is certain to be there, or a newer one that may be."""
        report = checkpointer.restore()
        reachable = [w for w in self.current() if w.committed or w.node == node]
        certain = [w for w in reachable if w not in self.retired and (w.committed or not w.replaced)]
        if not report.found:
            assert not certain
            return None
        (found,) = [w for w in reachable if w.mark == checkpointer.state["mark"]]
        assert found.mark >= max((w.mark for w in certain), default=0)
        assert (report.step, checkpointer.state["model"].weight.item()) == (found.step, found.mark)
        return found

    def commit(self, checkpoint):
        checkpoint.committed = True
        series = [w for w in self.written if w.series == checkpoint.series and w.committed and w not in self.retired]
        sound = [w for w in series if w.healthy and not w.abandoned][-KEEP:]
        self.retired |= {w for w in series if w not in sound and not w.pinned}

    def begin(self, node, job):
        self.job, self.node, self.last, self.returned_to, self.inherited = job, node, None, None, None
        self.first = len(self.written)

    @precondition(lambda self: self.job is None and (self.current() or not any(w.committed for w in self.written)))
    @rule(node=NODES)
    def resume(self, node):
        if self.is_all_nan(node):
            return
        self.begin(node, self.open(node))
        found = self.check_restore(self.job, node)
        self.step = found.step if found else 0
        self.inherited = found if found and not found.committed else None

    def is_all_nan(self, node):
        saves = [w for w in self.written if w.series == self.series and w.committed and not w.abandoned]
        return saves and not any(w.healthy for w in saves)

    @precondition(lambda self: self.job is None)
    @rule(node=NODES)
    def start_afresh(self, node):
        self.begin(node, self.open(node))
        self.job.claim(fresh=True)
        self.step, self.series = 0, self.last_series + 1
        self.last_series = self.series

    @precondition(lambda self: self.job is not None and self.targets())
    @rule(data=st.data())
    def roll_back(self, data):
        self.returned_to = data.draw(st.sampled_from(self.targets()))
        self.step, self.inherited = self.job.restore(step=self.returned_to.step).step, None
        assert self.job.state["mark"] == self.returned_to.mark

    def targets(self):
        steps = [w.step for w in self.written]
        return [
            w for w in self.written if w.committed and w.healthy and w not in self.retired and steps.count(w.step) == 1
        ]

    @precondition(lambda self: self.job is not None)
    @rule(kind=st.sampled_from(["snapshot", "snapshot", "save", "save", "pin"]), healthy=st.sampled_from([1, 1, 1, 0]))
    def write(self, kind, healthy):
        if (target := self.returned_to) is not None:
            self.series, self.returned_to, target.abandoned = target.series, None, False
            for later in self.written[target.mark :]:
                later.abandoned |= later.series == target.series
        # Steps never repeat here, so that any checkpoint can be named.
        self.step = mark = len(self.written) + 1
        self.job.state["mark"] = mark
        self.job.state["model"].weight.data.fill_(mark if healthy else torch.nan)
        if kind == "snapshot":
            self.job.snapshot(mark, block=True)
        else:
            self.job.save(mark, pin=kind == "pin")
        self.job.wait()
        new = Written(mark, mark, self.series, self.node, bool(healthy), False, kind == "pin")
        self.written.append(new)
        if healthy:
            for old in self.written[:-1]:
                is_own = old is self.last
                old.replaced |= old.node == self.node and (old.series == self.series or is_own)
            self.last = new
        if kind != "snapshot":
            self.commit(new)

    @precondition(lambda self: self.job is not None)
    @rule()
    def crash(self):
        job, self.job = self.job, None
        job.__exit__(MemoryError, MemoryError(), None)

    @precondition(lambda self: self.job is not None)
    @rule()
    def close(self):
        job, self.job = self.job, None
        job.close()
        if self.last is not None and not self.last.committed:
            self.commit(self.last)
        elif self.last is None and self.inherited is not None:
            self.inherited.committed = True
        # A last snapshot with NaN is committed too, and supersedes nothing.
        if len(self.written) > self.first and not self.written[-1].committed:
            self.commit(self.written[-1])

    @rule(node=NODES)
    def read(self, node):
        if self.is_all_nan(node):
            return
        before = self.on_nodes()
        with self.open(node) as reader:
            found = self.check_restore(reader, node)
        assert self.on_nodes() == before
        if found is not None and found.step in self.in_root():
            found.committed = True

    def on_nodes(self):
        node_stores = node_stores_here(str(self.folder / "shm"), None, open_storage(self.root))
        return sorted(held.part.label.step for node_store in node_stores for held in node_store.held())

    def in_root(self):
        return {found.step for found in read_run(open_storage(self.root)).checkpoints}

    @invariant()
    def the_root_has_all_that_nothing_superseded(self):
        assert self.in_root() >= {w.step for w in self.written if w.committed and w.healthy and w not in self.retired}
        assert self.in_root() >= {w.step for w in self.written if w.pinned}

    @invariant()
    def the_nodes_have_the_only_copies(self):
        def is_superseded(snapshot):
            later = [w for w in self.written[snapshot.mark :] if w.series == snapshot.series and w.healthy]
            return snapshot.replaced or snapshot.abandoned or snapshot.committed or any(w.committed for w in later)

        assert {*self.on_nodes()} >= {w.step for w in self.written if w.healthy and not is_superseded(w)}

    @invariant()
    def memory_is_bounded(self):
        assert len(self.on_nodes()) <= 2 * 4 * (self.last_series + 1)


Deletions.TestCase.settings = settings(max_examples=40, stateful_step_count=30, deadline=None)
test_only_what_is_superseded_is_deleted = Deletions.TestCase
