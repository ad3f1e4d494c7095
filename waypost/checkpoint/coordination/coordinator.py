"""Agreement between ranks, in rounds. Each sends rank 0 an offer, and gets back its decision or the same error."""

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from time import monotonic, sleep
from typing import Any, TypeVar

import torch.distributed as dist

from waypost.checkpoint.coordination.messages import REACHING, KeyValue, Packer, parts_needed, unpack
from waypost.checkpoint.hooks import Launcher
from waypost.errors import (
    CorruptError,
    DeadlineError,
    PeerError,
    UsageError,
    WaypostError,
    as_waypost_error,
    decode_error,
    encode_error,
    reworded,
    some_of,
)
from waypost.runtime.deadlines import supervise

T = TypeVar("T")
OfferT = TypeVar("OfferT")
ReplyT = TypeVar("ReplyT")

_OK, _FAILED = b"+", b"-"
_READERS_BYTES = 4
# A message, and by name the `Common` parts that it refers to.
_PackedMessage = tuple[bytes, dict[str, bytes]]
# The timeout after `hurry`.
_HURRIED_SECONDS = 10.0
_LEAVE_SECONDS = 5.0
# The timeout for a rank or a store that has already timed out once.
_SECOND_CHANCE_SECONDS = 1.0


class Coordinator:
    """Lets the ranks of a group exchange messages through its store. Making one is collective.

    A `topic` names one round or message, and must be the same on all ranks. Threads may hold rounds at the same time,
    on different topics. `doing` describes the work for error messages, as in "while {doing}". Coordinators
    with different `prefix`es may be made at the same time.
    """

    def __init__(
        self, group: Any, local: bool, timeout: float, launcher: Launcher | None = None, prefix: str = "waypost"
    ) -> None:
        if local and group is not None:
            raise UsageError("pass either group= or local=True, not both")
        self.rank, self.size, self.timeout = 0, 1, timeout
        self._hurried = False
        self._disbanded = launcher.disbanded if launcher else None
        self._aborts_with_garbage = launcher is not None and launcher.aborts_with_garbage
        # The ranks for which a wait has timed out, and that have sent nothing since.
        self._silent_ranks: frozenset[int] = frozenset()
        self._store_is_silent = False
        self._replies_sent = 0
        self._last_heartbeat = 0.0
        if local or (group is None and not (dist.is_available() and dist.is_initialized())):
            return
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(f"group= must be a process group that this rank belongs to, not {group!r}")
        self.rank, self.size = group.rank(), group.size()
        if self.size > 1:
            if launcher is not None and group is dist.group.WORLD:
                launcher.meetings += 1
            self._session, get_store = prefix, (launcher or Launcher()).store_of
            self._kv = supervise(lambda: KeyValue(get_store(group)), timeout, lambda _: self._raise_if_disbanded())
            self._session = supervise(self._rendezvous, timeout)

    @property
    def disbanded(self) -> bool:
        """Whether the launcher has ended this group. It reports the cause, so later errors need no warning."""
        return self._disbanded is not None and self._disbanded.is_set()

    @property
    def has_silent_ranks(self) -> bool:
        """Whether a wait for some rank has timed out, and that rank has sent nothing since."""
        return bool(self._silent_ranks)

    def gather_decide(
        self,
        topic: str,
        doing: str,
        offer: Callable[[], OfferT],
        decide: Callable[[list[OfferT]], Sequence[ReplyT]],
        types: tuple[Any, Any] = (Any, Any),
    ) -> ReplyT:
        """One round: every rank runs `offer`, and rank 0's `decide` turns the results into one reply for each rank.

        If either raises, every rank raises that error. `types` are the msgspec types of an offer and of a reply.
        """
        if self.size == 1:
            with self._error_context(doing):
                own = offer()
                # A rank that saves by itself may still have copied the result of an aborted collective.
                if self._aborts_with_garbage:
                    self._raise_if_disbanded()
                return decide([own])[0]
        failure: WaypostError | None = None
        try:
            with self._error_context(doing):
                packed_offer = _pack(offer())
        except WaypostError as error:
            failure, packed_offer = error, (_FAILED + encode_error(error), {})
        try:
            if self.rank == 0:
                reply, parts = self._decide_and_reply(topic, doing, packed_offer, decide, types[0])
            else:
                reply, parts = self._use_store(lambda: self._offer_and_wait(topic, doing, packed_offer))
        except WaypostError as error:
            raise (failure or error) from (failure and failure.__cause__)
        if reply[:1] == _FAILED:
            raise decode_error(reply[1:]) from (failure and failure.__cause__)
        decoded: ReplyT = unpack([reply[1:]], parts, types[1])[0]
        return decoded

    def post(self, topic: str, message: bytes) -> None:
        self.post_all({topic: message})

    def post_all(self, messages: dict[str, bytes]) -> None:
        items = {f"{self._session}/{topic}": message for topic, message in messages.items()}
        self._use_store(lambda: self._kv.put(items))

    def post_once(self, topic: str, message: bytes) -> None:
        """Post `message`, unless another rank has already begun to post on this topic."""
        if self._use_store(lambda: self._kv.add(f"{self._session}/{topic}/posters", 1)) == 1:
            self.post(topic, message)

    def fetch(self, topics: dict[int, str], doing: str) -> list[bytes]:
        """Wait for a post from each of these ranks."""
        keys = {rank: f"{self._session}/{topic}" for rank, topic in topics.items()}
        return self._use_store(lambda: self._await(keys, doing, 1.25)) if keys else []

    def count(self, topic: str, amount: int = 0) -> int:
        """Add to a counter that all ranks share, and return its value."""
        return self._use_store(lambda: self._kv.add(f"{self._session}/{topic}", amount))

    def peek(self, topic: str) -> bytes | None:
        key = f"{self._session}/{topic}"
        return self._use_store(lambda: self._kv.get([key])[0] if self._kv.has([key]) else None)

    def retract(self, *topics: str) -> None:
        with suppress(Exception):
            self._use_store(lambda: self._kv.delete(*(f"{self._session}/{topic}" for topic in topics)))

    def watch(self, work: Callable[[], T]) -> T:
        """Run storage work under the deadline. While it makes progress, heartbeats keep the other ranks waiting."""
        return supervise(work, self.timeout, self._heartbeat if self.size > 1 else None)

    def hurry(self) -> None:
        """Shorten all waits for other ranks. This one is exiting with an error, perhaps because one of them died."""
        self._hurried = True

    def leave(self, reason: str | None = None) -> None:
        """Disconnect. With a `reason`, ranks that wait for this one fail at once."""
        if self.size == 1:
            return
        if self.disbanded:
            self._kv.close()
            return
        was_silent = self._silent_ranks or self._store_is_silent
        seconds = min(_SECOND_CHANCE_SECONDS if was_silent else _LEAVE_SECONDS, self.timeout)

        def sign_off() -> None:
            if reason is not None:
                note = f"rank {self.rank} left: {reason}"[:1000]
                self._kv.put({f"{self._session}/left": note.encode(errors="replace")})
            if not self.rank and self._replies_were_read(seconds):
                self._kv.delete(*(f"{self._session}/{name}" for name in ("go", "read", "heartbeat")))

        with suppress(WaypostError):
            supervise(sign_off, seconds)
        self._kv.close()

    def await_readers(self) -> None:
        """After a round, for a rank 0 that may exit without `leave`."""
        if not self.rank:
            self._use_store(lambda: self._replies_were_read(_LEAVE_SECONDS))

    def _replies_were_read(self, seconds: float) -> bool:
        """Rank 0 often hosts the store, so it waits up to `seconds` for the others to read its last replies."""
        until = monotonic() + seconds
        while self._kv.add(f"{self._session}/read", 0) < self._replies_sent:
            if monotonic() > until:
                return False
            sleep(0.001)
        return True

    def _raise_if_disbanded(self) -> None:
        if self.disbanded:
            raise PeerError("the group has been disbanded")

    def _current_timeout(self, was_silent: bool = False) -> float:
        if not self._hurried:
            return self.timeout
        return min(self.timeout, _SECOND_CHANCE_SECONDS if was_silent else _HURRIED_SECONDS)

    def _use_store(self, work: Callable[[], T]) -> T:
        """Use the store under the deadline, which `hurry` shortens even for a call that is already stuck."""
        self._raise_if_disbanded()
        answered = monotonic()

        def check(moved: bool) -> None:
            nonlocal answered
            self._raise_if_disbanded()
            if moved:
                answered, self._store_is_silent = monotonic(), False
            elif self._hurried and (seconds := monotonic() - answered) > self._current_timeout(self._store_is_silent):
                self._store_is_silent = True
                raise DeadlineError(f"no progress for {seconds:.0f} s while {REACHING}")

        return supervise(work, self.timeout, check)

    def _decide_and_reply(
        self, topic: str, doing: str, packed_offer: _PackedMessage, decide: Callable[[Any], Sequence[Any]], kind: Any
    ) -> _PackedMessage:
        own, packer, others = packed_offer[0], Packer(), range(1, self.size)
        own_failure = decode_error(own[1:]) if own[:1] == _FAILED else None
        try:
            if self._silent_ranks and isinstance(own_failure, DeadlineError):
                # During a second wait for the silent rank, the other ranks would time out and blame rank 0.
                raise own_failure
            messages = [own, *self.fetch({rank: f"{topic}/offer/{rank}" for rank in others}, doing)]
            parts = packed_offer[1] | self._collect_parts(topic, messages[1:])
            if failures := [decode_error(message[1:]) for message in messages if message[:1] == _FAILED]:
                raise _root_cause(failures)
            with self._error_context(doing):
                ours, *theirs = decide(unpack([message[1:] for message in messages], parts, kind))
                copies, distinct = Counter(map(id, theirs)), {id(decision): decision for decision in theirs}
                packed = {key: _OK + packer.pack(decision, copies[key]) for key, decision in distinct.items()}
                reply, replies = _pack(ours), [packed[id(decision)] for decision in theirs]
        except WaypostError as error:
            why = own if own_failure and isinstance(error, PeerError) else _FAILED + encode_error(error)
            reply, replies, packer = (why, {}), [why] * len(others), Packer()
        self._replies_sent += len(others)
        # The parts are posted first, so that a rank that sees its reply can fetch them.
        uses = packer.uses
        posts = {f"{topic}/replied/{n}": uses[n].to_bytes(_READERS_BYTES) + part for n, part in packer.parts.items()}
        self.post_all(posts | {f"{topic}/reply/{rank}": text for rank, text in zip(others, replies, strict=True)})
        return reply

    def _collect_parts(self, topic: str, offers: list[bytes]) -> dict[str, bytes]:
        """Fetch and delete the `Common` parts of `offers`. Each was posted before some rank's offer."""
        names = {name for offer in {*offers} if offer[:1] == _OK for name in parts_needed(offer[1:])}
        if not names:
            return {}
        keys = [f"{self._session}/{topic}/offered/{name}" for name in names]

        def collect() -> list[bytes]:
            parts = self._kv.get(keys)
            self._kv.delete(*keys, *(f"{key}/posters" for key in keys))
            return parts

        return dict(zip(names, self._use_store(collect), strict=True))

    def _offer_and_wait(self, topic: str, doing: str, packed_offer: _PackedMessage) -> _PackedMessage:
        self._put_offer(topic, packed_offer)
        return self._take_reply(topic, doing)

    def _put_offer(self, topic: str, packed_offer: _PackedMessage) -> None:
        parts = {f"{self._session}/{topic}/offered/{name}": part for name, part in packed_offer[1].items()}
        unposted = {key: part for key, part in parts.items() if self._kv.add(f"{key}/posters", 1) == 1}
        self._kv.put(unposted | {f"{self._session}/{topic}/offer/{self.rank}": packed_offer[0]})

    def _take_reply(self, topic: str, doing: str) -> _PackedMessage:
        offer, reply = (f"{self._session}/{topic}/{side}/{self.rank}" for side in ("offer", "reply"))
        # A stalled rank times out first, then rank 0, and only then this one, so the most exact error is raised.
        (answer,) = self._await({0: reply}, doing, 2.0)
        parts = {}
        for name in parts_needed(answer[1:]) if answer[:1] == _OK else ():
            (posted,) = self._kv.get([key := f"{self._session}/{topic}/replied/{name}"])
            parts[name] = posted[_READERS_BYTES:]
            if self._kv.add(f"{key}/readers", 1) == int.from_bytes(posted[:_READERS_BYTES]):
                self._kv.delete(key, f"{key}/readers")
        self._kv.delete(offer, reply)
        with suppress(PeerError):  # rank 0 may exit the moment this arrives
            self._kv.add(f"{self._session}/read", 1)
        return answer, parts

    def _await(self, keys: dict[int, str], doing: str, factor: float) -> list[bytes]:
        """The values of `keys`, by rank. It gives up after `factor` timeouts with no heartbeat from any rank."""
        wanted, left = list(keys.values()), f"{self._session}/left"
        moved = checked = monotonic()
        heartbeats = None
        for _ in self._polls():
            if self._kv.has(wanted):
                break
            if monotonic() - checked < min(0.25, self.timeout / 4):
                continue
            checked = monotonic()
            if self._kv.has([left]) and not self._kv.has(wanted):
                raise PeerError(f"while {doing}: {self._kv.get([left])[0].decode()}")
            if heartbeats != (heartbeats := self._kv.add(f"{self._session}/heartbeat", 0)):
                moved = checked
            timeout = self._current_timeout(not self._silent_ranks.isdisjoint(keys))
            if checked - moved > factor * timeout and (silent := self._silent(keys)):
                self._silent_ranks = self._silent_ranks.union(silent)
                raise self._silence_error(silent, doing, checked - moved)
        self._silent_ranks = self._silent_ranks.difference(keys)
        return self._kv.get(wanted)

    def _silent(self, keys: dict[int, str]) -> list[int]:
        return [rank for rank, key in keys.items() if not self._kv.has([key])]

    def _silence_error(self, ranks: Collection[int], doing: str, seconds: float) -> DeadlineError:
        return DeadlineError(
            f"while {doing}: no word from rank {some_of(ranks)} in {seconds:.0f} s; every rank of the group must make "
            "the same calls. Raise timeout= if one is only slow; a Checkpointer, save or load of your own that is "
            "meant for one rank alone takes local=True"
        )

    def _polls(self) -> Iterator[None]:
        """Yield once for each poll: often at first, and later seldom enough for the store of a large job."""
        began = monotonic()
        while True:
            self._raise_if_disbanded()
            yield
            sleep(min(max((monotonic() - began) / 8, 0.0005, self.size / 200_000), max(0.02, self.size / 20_000)))

    def _heartbeat(self, moved: bool) -> None:
        self._raise_if_disbanded()
        if moved and monotonic() - self._last_heartbeat > min(2.0, self.timeout / 8):
            self._last_heartbeat = monotonic()
            self._use_store(lambda: self._kv.add(f"{self._session}/heartbeat", 1))

    def _rendezvous(self) -> str:
        """Agree on a prefix for keys. A store can outlive its workers, so only keys with a fresh nonce count."""
        nonce, doing = uuid.uuid4().hex, "meeting the other ranks"
        hellos = {rank: f"{self._session}/hello/{rank}" for rank in range(1, self.size)}
        began = monotonic()
        if self.rank:
            self._kv.put({hellos[self.rank]: nonce.encode()})
            welcome = f"{self._session}/welcome/{self.rank}"
            for _ in self._polls():
                if self._kv.has([welcome]) and (text := self._kv.get([welcome])[0].decode()).startswith(nonce):
                    break
                if monotonic() - began > 1.25 * self.timeout:
                    raise self._silence_error(self._silent(hellos) or [0], doing, monotonic() - began)
            session = text.removeprefix(nonce)
            self._kv.put({f"{session}/here/{self.rank}": b""})
            self._await({0: f"{session}/go"}, doing, 1.25)
            self._kv.delete(f"{session}/here/{self.rank}")
            self._kv.add(f"{session}/read", 1)
            return session
        session = f"{self._session}/{nonce}"
        here = {rank: f"{session}/here/{rank}" for rank in hellos}
        greeted: list[bytes] = []
        for _ in self._polls():
            if self._kv.has(list(hellos.values())) and greeted != (greeted := self._kv.get(list(hellos.values()))):
                welcomes = enumerate(greeted, 1)
                self._kv.put({f"{self._session}/welcome/{rank}": it + session.encode() for rank, it in welcomes})
            if self._kv.has(list(here.values())):
                break
            if monotonic() - began > self.timeout:
                silent = self._silent(hellos) or self._silent(here)
                self._kv.put({f"{session}/left": f"rank 0 left: no word from rank {some_of(silent)}".encode()})
                raise self._silence_error(silent, doing, monotonic() - began)
        self._kv.put({f"{session}/go": b""})
        self._replies_sent += self.size - 1
        return session

    @contextmanager
    def _error_context(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            where = f"rank {self.rank}, while {doing}" if self.size > 1 else f"while {doing}"
            error = as_waypost_error(cause)
            raise reworded(error, f"{where}: {error}") from error.__cause__


def _pack(value: Any) -> _PackedMessage:
    packer = Packer()
    return _OK + packer.pack(value), packer.parts


def _root_cause(failures: list[WaypostError]) -> WaypostError:
    """The error to raise. A PeerError is only a symptom, and a CorruptError would hide others behind a fallback."""
    first = min(failures, key=lambda error: (isinstance(error, PeerError), isinstance(error, CorruptError)))
    return first if len(failures) == 1 else reworded(first, f"{first} ({len(failures)} ranks failed)")


class Rounds:
    """Rounds for a rank that works alone. `watch` runs storage work under a deadline."""

    def __init__(self, watch: Callable[[Callable[[], Any]], Any], rank: int = 0, size: int = 1) -> None:
        self.watch, self.rank, self.size = watch, rank, size

    def run(self, doing: str, work: Callable[[], Any], decide: Any = None, types: tuple[Any, Any] = (Any, None)) -> Any:
        """Do `work` on every rank, and return to all what `decide` makes of the list of their results."""
        results = [work()]
        return decide(results) if decide else None


class CollectiveRounds(Rounds):
    """Rounds of all the coordinator's ranks, numbered under `topic`."""

    def __init__(self, coordinator: Coordinator, topic: str) -> None:
        super().__init__(coordinator.watch, coordinator.rank, coordinator.size)
        self._coordinator, self._topics = coordinator, (f"{topic}/{number}" for number in count(1))

    def run(self, doing: str, work: Callable[[], Any], decide: Any = None, types: tuple[Any, Any] = (Any, None)) -> Any:
        return self._coordinator.gather_decide(
            next(self._topics), doing, work, lambda results: [decide(results) if decide else None] * self.size, types
        )
