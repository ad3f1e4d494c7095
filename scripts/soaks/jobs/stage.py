"""A soak's nodes, controllers and root, and the checks that hold whatever the faults were."""

import contextlib
import json
import shutil
import signal
import time
from concurrent.futures import ProcessPoolExecutor

import waypost
from scripts.soaks.jobs import BrokenPromiseError, journal, require
from scripts.soaks.jobs.controller import Controller
from scripts.soaks.jobs.nodes import ForkedNodes
from scripts.soaks.jobs.processes import LOOPBACK, forking
from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage


class Stage:
    def __init__(self, folder, program, options, nodes):
        self.folder, self.root, self.nodes = folder, folder / "root", nodes
        self._program, self._options = program, options
        # All that there have been, and those whose end has yet to be seen to.
        self.controllers, self.running = [], []

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is BrokenPromiseError:
            self._print_stacks()
        for controller in self.running:
            controller.close()
        self.nodes.close()
        for node_store in node_stores_here(DEFAULT_FOLDER, None, open_storage(self.root)):
            shutil.rmtree(node_store.path, ignore_errors=True)

    def start(self, host=LOOPBACK, steps=10**9, **options):
        number = len(self.controllers)
        options = {"checkpoint": self.root, **self._options, **self.nodes.options, **options}
        self.controllers.append(controller := Controller(number, self.folder, self._program, steps, options, host))
        self.running.append(controller)
        return controller

    def record(self, **facts):
        with (self.folder / "faults.jsonl").open("a") as file:
            print(json.dumps({"time": time.time(), **facts}), file=file)

    def happens(self, condition, seconds, pause=0.002):
        deadline = time.monotonic() + seconds
        while True:
            self.nodes.serve(self.running)
            for controller in self.running:
                controller.read()
            if (found := condition()) or time.monotonic() >= deadline:
                return bool(found)
            time.sleep(pause)

    def pass_time(self, seconds):
        self.happens(lambda: False, seconds)

    def until(self, what, condition, controller=None):
        """The `controller` must stay alive meanwhile."""

        def is_over():
            return condition() or (controller and not controller.process.is_alive)

        seconds = self.nodes.patience_seconds
        require(self.happens(is_over, seconds, 0.01), f"wedged: waited {seconds} s for {what}")
        if controller and not self.happens(condition, 0):
            require(controller.process.is_alive, f"{controller.name} ended before {what}: {controller.outcome}")

    def see_out(self, controller):
        """Wait for it to end, and for its workers to end with it."""
        self.until(f"{controller.name} to end", lambda: not controller.process.is_alive)
        self.pass_time(0)
        workers = list(controller.workers.values())
        self.until(f"the workers of {controller.name} to end", lambda: not any(w.is_alive for w in workers))
        self.running.remove(controller)
        controller.close()

    @contextlib.contextmanager
    def hurrying(self):
        """The workers do not rest, so a fault finds them at work."""
        (self.folder / "hurry").touch()
        yield
        (self.folder / "hurry").unlink()

    def finish(self, controller):
        """End the job, and compare all that it did with an undisturbed run. Returns how many steps and states."""
        (self.folder / "enough").touch()
        self.see_out(controller)
        require((controller.outcome or {}).get("outcome") == "finished", f"the job ended with {controller.outcome}")
        entries = [entry for one in self.controllers for entry in journal.read(one.journal)]
        steps = read_run(open_storage(self.root)).choose().step
        last = journal.read(controller.journal)[-1].step + 1
        require(steps == last, f"the job ended at step {last}, and the root has step {steps}")
        expected, root = self._undisturbed(steps, max(entry.step for entry in entries) + 1)
        journal.compare(entries, expected)
        with ProcessPoolExecutor(1, forking()) as pool:
            found, truth = pool.map(_contents_of, (self.root, root))
        differing = sorted(name for name in found.keys() | truth.keys() if found.get(name) != truth.get(name))
        require(not differing, f"the last checkpoint differs from an undisturbed run's in {differing}")
        return steps, len(entries)

    def _undisturbed(self, *stops):
        """On one replica. Returns its journal and its root."""
        (folder := self.folder / "undisturbed").mkdir()
        options = {
            name: self._options[name] for name in ("mode", "deterministic", "replica_size") if name in self._options
        }
        options["workers"] = options.get("replica_size", 1)
        with Stage(folder, self._program, options, ForkedNodes(folder)) as calm, calm.hurrying():
            calm.nodes.add(options["workers"])
            for steps in sorted({*stops}):
                controller = calm.start(steps=steps)
                while controller.process.is_alive:
                    calm.until("a step", lambda c=controller, at=controller.step: c.step > at or not c.process.is_alive)
                calm.see_out(controller)
                if steps == stops[0]:
                    shutil.copytree(calm.root, folder / "last")
            return [entry for one in calm.controllers for entry in journal.read(one.journal)], folder / "last"

    def _print_stacks(self):
        for controller in self.running if isinstance(self.nodes, ForkedNodes) else ():
            for process in (controller.process, *controller.workers.values()):
                process.signal(signal.SIGQUIT)
                time.sleep(0.1)


def _contents_of(root):
    with waypost.open(root) as checkpoint:
        return {name: checkpoint.read(name).numpy().tobytes() for name in checkpoint.names()}
