"""Agreement between ranks, in rounds: all offer, rank 0 decides, and all learn the decision or the same error."""

import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any, TypeVar

import torch.distributed as dist

from waypost.checkpoint.coordination.key_value import REACHING, KeyValue
from waypost.checkpoint.coordination.packing import Packer, parts_needed, unpack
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
Offer = TypeVar("Offer")
Reply = TypeVar("Reply")

_OK, _FAILED = b"+", b"-"
_READERS_BYTES = 4
# A message, and the common parts that it needs.
_Word = tuple[bytes, dict[str, bytes]]
_HURRIED_SECONDS = 10.0
_PARTING_SECONDS = 5.0
# For a rank or a store that has already been given up on once.
_SECOND_CHANCE_SECONDS = 1.0


class Coordinator:
    """The ranks of one session. Making one is collective. Threads may hold rounds at once, on different topics."""

    def __init__(self, group: Any, local: bool, timeout: float, launcher: Launcher | None = None) -> None:
        if local and group is not None:
            raise UsageError("pass either group= or local=True, not both")
        self.rank, self.size, self.timeout = 0, 1, timeout
        self._hurried = False
        self._disbanded = launcher.disbanded if launcher else None
        self._aborts_with_garbage = launcher is not None and launcher.aborts_with_garbage
        # Given up on, and not heard from since.
        self._missed: frozenset[int] = frozenset()
        self._store_missed = False
        self._replies_sent = 0
        self._last_pulse = 0.0
        if local or (group is None and not (dist.is_available() and dist.is_initialized())):
            return
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(f"group= must be a process group that this rank belongs to, not {group!r}")
        self.rank, self.size = group.rank(), group.size()
        if self.size > 1:
            self._session = "waypost"
            self._kv = supervise(lambda: KeyValue(group.get_group_store()), timeout, lambda _: self._check_together())
            self._session = supervise(self._meet, timeout)

    @property
    def disbanded(self) -> bool:
        """The launcher has ended this group, and knows why."""
        return self._disbanded is not None and self._disbanded.is_set()

    @property
    def has_missed(self) -> bool:
        """Whether this rank has given up waiting for another."""
        return bool(self._missed)

    def gather_decide(
        self,
        topic: str,
        doing: str,
        offer: Callable[[], Offer],
        decide: Callable[[list[Offer]], Sequence[Reply]],
        types: tuple[Any, Any] = (Any, Any),
    ) -> Reply:
        """One round. If `offer` fails on any rank, or `decide` does, every rank raises that error."""
        if self.size == 1:
            with self._naming(doing):
                own = offer()
                # A rank that saves by itself may still have copied the result of an aborted collective.
                if self._aborts_with_garbage:
                    self._check_together()
                return decide([own])[0]
        failure: WaypostError | None = None
        try:
            with self._naming(doing):
                word = _word_of(offer())
        except WaypostError as error:
            failure, word = error, (_encode_error(error), {})
        try:
            if self.rank == 0:
                reply, parts = self._lead(topic, doing, word, decide, types[0])
            else:
                reply, parts = self._talk(lambda: self._follow(topic, doing, word))
        except WaypostError as error:
            raise (failure or error) from (failure and failure.__cause__)
        if reply[:1] == _FAILED:
            raise _decode_error(reply) from (failure and failure.__cause__)
        decoded: Reply = unpack([reply[1:]], parts, types[1])[0]
        return decoded

    def post(self, topic: str, message: bytes) -> None:
        self.post_all({topic: message})

    def post_all(self, messages: dict[str, bytes]) -> None:
        self._talk(lambda: self._kv.put({f"{self._session}/{topic}": message for topic, message in messages.items()}))

    def post_once(self, topic: str, message: bytes) -> None:
        """Post what many ranks may have, unless another has begun to."""
        if self._talk(lambda: self._kv.add(f"{self._session}/{topic}/posters", 1)) == 1:
            self.post(topic, message)

    def fetch(self, topics: dict[int, str], doing: str) -> list[bytes]:
        """Wait for a post from each of these ranks."""
        keys = {rank: f"{self._session}/{topic}" for rank, topic in topics.items()}
        return self._talk(lambda: self._await(keys, doing, 1.25)) if keys else []

    def count(self, topic: str, amount: int = 0) -> int:
        """Add to a counter that all ranks share, and return its value."""
        return self._talk(lambda: self._kv.add(f"{self._session}/{topic}", amount))

    def peek(self, topic: str) -> bytes | None:
        key = f"{self._session}/{topic}"
        return self._talk(lambda: self._kv.get([key])[0] if self._kv.has([key]) else None)

    def retract(self, *topics: str) -> None:
        with suppress(Exception):
            self._talk(lambda: self._kv.delete(*(f"{self._session}/{topic}" for topic in topics)))

    def watch(self, work: Callable[[], T]) -> T:
        """Run storage work under the deadline, and let waiting ranks know as long as it moves."""
        return supervise(work, self.timeout, self._pulse if self.size > 1 else None)

    def hurry(self) -> None:
        """This rank is leaving by an exception, perhaps because a peer died: stop waiting long for silent peers."""
        self._hurried = True

    def leave(self, reason: str | None = None) -> None:
        """With a `reason`, ranks that wait for this one fail at once."""
        if self.size == 1:
            return
        if self.disbanded:
            self._kv.close()
            return
        seconds = min(_SECOND_CHANCE_SECONDS if self._missed or self._store_missed else _PARTING_SECONDS, self.timeout)

        def part() -> None:
            if reason is not None:
                note = f"rank {self.rank} left: {reason}"[:1000]
                self._kv.put({f"{self._session}/left": note.encode(errors="replace")})
            if self.rank:
                return
            # Rank 0 often hosts the store, and the others have yet to read its last word.
            until = monotonic() + seconds
            while self._kv.add(f"{self._session}/read", 0) < self._replies_sent:
                if monotonic() > until:
                    return
                sleep(0.002)
            self._kv.delete(*(f"{self._session}/{name}" for name in ("go", "read", "pulse")))

        with suppress(WaypostError):
            supervise(part, seconds)
        self._kv.close()

    def _check_together(self) -> None:
        if self.disbanded:
            raise PeerError("the group has been disbanded")

    def _patience(self, missed: bool = False) -> float:
        if not self._hurried:
            return self.timeout
        return min(self.timeout, _SECOND_CHANCE_SECONDS if missed else _HURRIED_SECONDS)

    def _talk(self, work: Callable[[], T]) -> T:
        """Use the store under the deadline, which `hurry` shortens even for a call that is already stuck."""
        self._check_together()
        answered = monotonic()

        def check(moved: bool) -> None:
            nonlocal answered
            self._check_together()
            if moved:
                answered, self._store_missed = monotonic(), False
            elif self._hurried and (seconds := monotonic() - answered) > self._patience(self._store_missed):
                self._store_missed = True
                raise DeadlineError(f"no progress for {seconds:.0f} s while {REACHING}")

        return supervise(work, self.timeout, check)

    def _lead(self, topic: str, doing: str, word: _Word, decide: Callable[[Any], Sequence[Any]], kind: Any) -> _Word:
        own, packer, others = word[0], Packer(), range(1, self.size)
        try:
            if self._missed and own[:1] == _FAILED and isinstance(silence := _decode_error(own), DeadlineError):
                # Waiting for that rank a second time would outlast the others, who would then blame this one.
                raise silence
            messages = [own, *self.fetch({rank: f"{topic}/offer/{rank}" for rank in others}, doing)]
            parts = word[1] | self._collect(topic, messages[1:])
            if failures := [_decode_error(message) for message in messages if message[:1] == _FAILED]:
                raise _most_telling(failures)
            with self._naming(doing):
                ours, *theirs = decide(unpack([message[1:] for message in messages], parts, kind))
                copies, distinct = Counter(map(id, theirs)), {id(decision): decision for decision in theirs}
                packed = {key: _OK + packer.pack(decision, copies[key]) for key, decision in distinct.items()}
                reply, replies = _word_of(ours), [packed[id(decision)] for decision in theirs]
        except WaypostError as error:
            why = own if own[:1] == _FAILED and isinstance(error, PeerError) else _encode_error(error)
            reply, replies, packer = (why, {}), [why] * len(others), Packer()
        self._replies_sent += len(others)
        # The parts come first, so that they are there for whoever sees a reply.
        posts = {
            f"{topic}/replied/{n}": packer.uses[n].to_bytes(_READERS_BYTES) + part for n, part in packer.parts.items()
        }
        self.post_all(posts | {f"{topic}/reply/{rank}": text for rank, text in zip(others, replies, strict=True)})
        return reply

    def _collect(self, topic: str, offers: list[bytes]) -> dict[str, bytes]:
        """The parts that these need, each of which was posted before some rank's offer."""
        names = {name for offer in {*offers} if offer[:1] == _OK for name in parts_needed(offer[1:])}
        if not names:
            return {}
        keys = [f"{self._session}/{topic}/offered/{name}" for name in names]

        def collect() -> list[bytes]:
            parts = self._kv.get(keys)
            self._kv.delete(*keys, *(f"{key}/posters" for key in keys))
            return parts

        return dict(zip(names, self._talk(collect), strict=True))

    def _follow(self, topic: str, doing: str, word: _Word) -> _Word:
        self._put_offer(topic, word)
        return self._take_reply(topic, doing)

    def _put_offer(self, topic: str, word: _Word) -> None:
        parts = {f"{self._session}/{topic}/offered/{name}": part for name, part in word[1].items()}
        unposted = {key: part for key, part in parts.items() if self._kv.add(f"{key}/posters", 1) == 1}
        self._kv.put(unposted | {f"{self._session}/{topic}/offer/{self.rank}": word[0]})

    def _take_reply(self, topic: str, doing: str) -> _Word:
        offer, reply = (f"{self._session}/{topic}/{side}/{self.rank}" for side in ("offer", "reply"))
        # Longer than rank 0 waits, which is longer than a stalled rank does: the best-informed one speaks first.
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
        wanted, left = list(keys.values()), f"{self._session}/left"
        moved = looked = monotonic()
        pulses = None
        for _ in self._polls():
            if self._kv.has(wanted):
                break
            if monotonic() - looked < min(0.25, self.timeout / 4):
                continue
            looked = monotonic()
            if self._kv.has([left]) and not self._kv.has(wanted):
                raise PeerError(f"while {doing}: {self._kv.get([left])[0].decode()}")
            if pulses != (pulses := self._kv.add(f"{self._session}/pulse", 0)):
                moved = looked
            patience = self._patience(not self._missed.isdisjoint(keys))
            if looked - moved > factor * patience and (silent := self._silent(keys)):
                self._missed = self._missed.union(silent)
                raise self._no_word(silent, doing, looked - moved)
        self._missed = self._missed.difference(keys)
        return self._kv.get(wanted)

    def _silent(self, keys: dict[int, str]) -> list[int]:
        return [rank for rank, key in keys.items() if not self._kv.has([key])]

    def _no_word(self, ranks: Collection[int], doing: str, seconds: float) -> DeadlineError:
        return DeadlineError(
            f"while {doing}: no word from rank {some_of(ranks)} in {seconds:.0f} s; every rank of the group must make "
            "the same calls (pass local=True for a call on one rank alone, or raise timeout=)"
        )

    def _polls(self) -> Iterator[None]:
        """Quick at first; in the end slow enough that the store can answer a large job."""
        began = monotonic()
        while True:
            self._check_together()
            yield
            sleep(min(max((monotonic() - began) / 8, 0.0005, self.size / 200_000), max(0.02, self.size / 20_000)))

    def _pulse(self, moved: bool) -> None:
        self._check_together()
        if moved and monotonic() - self._last_pulse > min(2.0, self.timeout / 8):
            self._last_pulse = monotonic()
            self._talk(lambda: self._kv.add(f"{self._session}/pulse", 1))

    def _meet(self) -> str:
        """Agree on a new prefix. A store can outlive its workers, so no key in it counts without a fresh nonce."""
        nonce, doing = uuid.uuid4().hex, "meeting the other ranks"
        hellos = {rank: f"waypost/hello/{rank}" for rank in range(1, self.size)}
        began = monotonic()
        if self.rank:
            self._kv.put({hellos[self.rank]: nonce.encode()})
            welcome = f"waypost/welcome/{self.rank}"
            for _ in self._polls():
                if self._kv.has([welcome]) and (text := self._kv.get([welcome])[0].decode()).startswith(nonce):
                    break
                if monotonic() - began > 1.25 * self.timeout:
                    raise self._no_word(self._silent(hellos) or [0], doing, monotonic() - began)
            session = text.removeprefix(nonce)
            self._kv.put({f"{session}/here/{self.rank}": b""})
            self._await({0: f"{session}/go"}, doing, 1.25)
            self._kv.delete(f"{session}/here/{self.rank}")
            self._kv.add(f"{session}/read", 1)
            return session
        session = f"waypost/{nonce}"
        here = {rank: f"{session}/here/{rank}" for rank in hellos}
        greeted: list[bytes] = []
        for _ in self._polls():
            if self._kv.has(list(hellos.values())) and greeted != (greeted := self._kv.get(list(hellos.values()))):
                welcomes = enumerate(greeted, 1)
                self._kv.put({f"waypost/welcome/{rank}": theirs + session.encode() for rank, theirs in welcomes})
            if self._kv.has(list(here.values())):
                break
            if monotonic() - began > self.timeout:
                silent = self._silent(hellos) or self._silent(here)
                self._kv.put({f"{session}/left": f"rank 0 left: no word from rank {some_of(silent)}".encode()})
                raise self._no_word(silent, doing, monotonic() - began)
        self._kv.put({f"{session}/go": b""})
        self._replies_sent += self.size - 1
        return session

    @contextmanager
    def _naming(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as cause:
            where = f"rank {self.rank}, while {doing}" if self.size > 1 else f"while {doing}"
            error = as_waypost_error(cause)
            raise reworded(error, f"{where}: {error}") from error.__cause__


def _word_of(value: Any) -> _Word:
    packer = Packer()
    return _OK + packer.pack(value), packer.parts


def _encode_error(error: WaypostError) -> bytes:
    return _FAILED + encode_error(error)


def _decode_error(message: bytes) -> WaypostError:
    return decode_error(message[1:])


def _most_telling(failures: list[WaypostError]) -> WaypostError:
    """Damage leads to a fallback, so it counts only if nothing else went wrong; a lost peer is only a symptom."""
    first = min(failures, key=lambda error: (isinstance(error, PeerError), isinstance(error, CorruptError)))
    return first if len(failures) == 1 else reworded(first, f"{first} ({len(failures)} ranks failed)")
