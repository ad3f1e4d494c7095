"""`Script`, with workers that are assembled into replicas. They keep their shard, unless a test takes it."""

from tests.elastic.controller.scripted import Script
from waypost.elastic.controller.events import Heard
from waypost.elastic.protocol import messages


class ShardedScript(Script):
    """`nodes` has a letter for each of the first workers' nodes."""

    def __init__(self, nodes, least, most=None, size=2, **options):
        self.replica_of, self.shard_of, self.unsaved, self.in_memory = {}, {}, {}, None
        super().__init__(least, most, started=0, sharded=True, replica_size=size, **options)
        self.tell(*(Heard(number, messages.Ready()) for node in nodes for number in self.start(1, node, ready=False)))

    def ready(self, number, **fields):
        replica = self.replica_of.get(number, 0)
        unsaved = None if replica else self.unsaved.get(number)
        return Heard(number, messages.Ready(self.holds[number], unsaved=unsaved, replica=replica, **fields))

    def _answers(self, numbers, message):
        answers = []
        for number in (number for number in numbers if number in self.holds):
            match message:
                case messages.Assemble(purpose=messages.SAVE_ONLY):
                    self.durable = self.unsaved.pop(number)
                    answers += [Heard(number, messages.Saved(self.durable))] * (not message.position.rank)
                case messages.Assemble(replica, position):
                    self.holds[number] = self.holds[number] if self.shard_of.get(number) == position.rank else None
                    self.replica_of[number], self.shard_of[number] = replica, position.rank
                case messages.Disband():
                    del self.replica_of[number]
                case messages.RestoreState():
                    self.holds[number] = step = self.in_memory or self.durable
                    answers.append(Heard(number, messages.Restored(0, step, saved=step == self.durable)))
                case messages.Form(generation, purpose, members, _, step, sources):
                    self.members, self.generation, self.step_number = members, generation, step
                    self.holds[number] = step
                    answers.append(
                        Heard(number, messages.Joined(generation, 100 * (members.index(number) not in sources)))
                    )
                    if purpose == messages.TRAIN:
                        continue
                case messages.Commit(_, step):
                    self.holds[number] = self.step_number = step + 1
                    if not message.regroup:
                        continue
                case messages.Revoke() if number in self.replica_of:
                    pass
                case _:
                    continue
            answers.append(self.ready(number))
        return answers

    def orders(self, kind):
        return [(numbers, message) for numbers, message in self.sent if isinstance(message, kind)]

    @property
    def replicas(self):
        return [replica["workers"] for replica in self.controller.status()["replicas"]]
