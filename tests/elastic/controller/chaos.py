"""The fault model: what a seed makes of the job, and what it does to it at which moment."""

from collections import Counter
from dataclasses import dataclass, field

from waypost.elastic.controller.events import Draining, SaveRequested, Scale, Stop, Undrain
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import LOOP, RESTART, JobPolicy

# None of these may cost a step.
GENTLE = "drain", "notice", "scale", "add_node", "save", "drain_and_undrain"
ROUGH = (
    *("kill",) * 4,
    *("freeze", "kill_two", "kill_first", "kill_all", "lose_node") * 2,
    *("freeze_all", "break_group", "error", "hang", "block", "corrupt", "corrupt", "fail_save"),
    *("stall", "evaluate", "hold_gil"),
    *GENTLE * 2,
)
# How often a moment comes, roughly, so that a fault which waits for it is likely to happen.
LOOP_MOMENTS = {"step": 20, "voted": 20, "committed": 20, "ready": 9, "heal": 6}
MOMENTS = {"set-up": 6, "rendezvous": 8, "restoring": 2, "saving": 3, "finishing": 2, "step": 20}
SLOTS = 6


@dataclass
class Plan:
    policy: JobPolicy
    total: int
    # By moment and its count.
    faults: dict = field(default_factory=dict)
    gentle: bool = False
    break_before: int | None = None
    break_after: int | None = None
    # Each of these makes it right for the job to fail.
    bug_step: int | None = None
    root_is_down: bool = False
    famine: bool = False


def plan_of(rng):
    mode, gentle, total = RESTART if rng.random() < 0.25 else LOOP, rng.random() < 0.2, rng.randint(3, 9)
    sizes = rng.choice([(), (), (), (1, 2, 4), (2, 4)])
    least, most = _bounds(rng, sizes)
    moments, faults = MOMENTS | (LOOP_MOMENTS if mode == LOOP else {}), {}
    for _ in range(rng.randint(1, 7)):
        moment = rng.choice(list(moments))
        faults[moment, rng.randint(1, moments[moment])] = rng.choice(GENTLE if gentle else ROUGH)
    if rng.random() < 0.08:
        faults["step", rng.randint(1, 12)] = "stop"
    bugs = sum(fault in ("error", "hang", "block") for fault in faults.values())
    policy = JobPolicy(
        least,
        most,
        spares=rng.choice([0, 0, 1, 2]),
        mode=mode,
        sizes=sizes,
        saves=mode == LOOP and rng.random() < 0.8,
        program_saves=mode == RESTART,
        save_every=rng.choice([None, 1, 3]),
        compare_every=rng.choice([None, 1, 2]),
        # So a job with no bug has no budget at all for its preemptions.
        max_failures=bugs and bugs + 1,
        balance=rng.random() < 0.5,
        heartbeat_timeout=8,
        hang_timeout=12,
        idle_timeout=20,
        wait_timeout=200,
        unblock_timeout=6,
    )
    plan, twist = Plan(policy, total, faults, gentle), rng.random()
    if twist < 0.1 and mode == LOOP:
        plan.break_before = rng.randint(0, total)
    elif twist < 0.2 and mode == LOOP:
        plan.break_after = rng.randint(1, total)
    plan.bug_step = rng.randrange(total) if 0.2 <= twist < 0.24 and not gentle else None
    plan.root_is_down, plan.famine = 0.24 <= twist < 0.27 and policy.saves, 0.27 <= twist < 0.3 and not gentle
    return plan


def _bounds(rng, sizes):
    size = rng.choice(sizes or (1, 2, 2, 3, 3, 4))
    return rng.randint(1, size), size + (rng.random() < 0.3)


class Chaos:
    def __init__(self, world):
        self.world, self.rng, self.plan = world, world.rng, world.plan
        self.visits, self.done = Counter(), set()

    def visit(self, worker, moment, seconds):
        self.visits[moment] += 1
        if fault := self.plan.faults.get((moment, self.visits[moment])):
            self.world.after(self.rng.choice([0, self.rng.random()]) * seconds, self._strike, fault, worker, moment)

    def _strike(self, fault, worker, moment):
        self.world.note(f"FAULT {fault}: worker {worker.number}, {moment}")
        self.done |= {fault, moment}
        getattr(self, fault)(worker)

    def _living(self):
        return [worker for worker in self.world.workers.values() if worker.alive]

    def kill(self, worker):
        self.world.kill(worker, self.rng.choice([0, 0, 0, 1, 30]))

    def kill_two(self, worker):
        self.kill(worker)
        self.world.after(self.rng.choice([0, 0.02, 0.2]), self.kill, self.rng.choice(self._living() or [worker]))

    def kill_first(self, worker):
        self.kill(worker.group.workers[0] if worker.group else worker)

    def kill_all(self, _):
        for worker in self._living():
            self.kill(worker)

    def freeze(self, worker):
        worker.frozen = True
        self.world.referee.suspects.add(worker.number)
        self.world.after(self.rng.choice([1, 3, 3, 9, 20, 500]), self._thaw, worker)

    def freeze_all(self, _):
        for worker in self._living():
            self.freeze(worker)

    def _thaw(self, worker):
        worker.frozen = False
        self.world.feel_pulse(worker)
        worker.answer_probe()
        if worker.is_due:
            worker.resume()

    def lose_node(self, worker):
        self.world.lose_node(worker.node, self.rng.choice([0, 2, 30]))
        self._replace()

    def drain(self, worker):
        self.world.to_controller(None, Draining(worker.node))
        self._replace()
        if not self.plan.gentle:
            self.world.after(self.rng.choice([0.1, 2, 10]), self.world.lose_node, worker.node, 1)

    def drain_and_undrain(self, worker):
        self.world.to_controller(None, Draining(worker.node))
        self.world.after(self.rng.choice([0, 0.1, 2, 40]), self.world.to_controller, None, Undrain(worker.node))

    def save(self, _):
        if self.plan.policy.has_root:
            self.world.to_controller(None, SaveRequested(self.visits.total()))

    def notice(self, worker):
        worker.send(messages.PreemptionNotice("SIGTERM"))
        if self.plan.gentle:
            self._replace()
        else:
            self.world.after(self.rng.choice([0.1, 2, 10]), self.kill, worker)

    def _replace(self):
        if not self.plan.famine:
            self.world.after(self.rng.choice([0, 3, 15, 45]), self.add_node, None)

    def add_node(self, _):
        self.world.add_node(self.world.node_slots)

    def scale(self, _):
        self.world.to_controller(None, Scale(*_bounds(self.rng, self.plan.policy.sizes)))

    def stop(self, _):
        self.world.to_controller(None, Stop("SIGINT"))

    def break_group(self, worker):
        if worker.group:
            worker.group.break_up()

    def error(self, worker):
        worker.curse = "error"

    def hang(self, worker):
        worker.curse = "hang"
        self.world.referee.suspects.add(worker.number)

    def stall(self, worker):
        worker.curse = "stall"
        self.world.referee.stalled.add(worker.number)

    def evaluate(self, worker):
        worker.curse = "evaluate"

    def hold_gil(self, worker):
        worker.curse = "hold_gil"

    def block(self, worker):
        worker.curse = "block"
        self.world.referee.suspects.add(worker.number)
        self.break_group(worker)

    def corrupt(self, worker):
        worker.flaw = self.rng.randint(1, 1 << 30)

    def fail_save(self, _):
        if self.world.root.failures is None:  # three in a row would be a root that is down
            self.world.root.failures = self.rng.randint(1, 2)
