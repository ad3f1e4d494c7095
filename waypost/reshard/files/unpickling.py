"""Reads a pickle as data. Nothing that it names is imported or called.

The standard unpickler is unsafe even with `find_class` disabled: a few bytes can make it allocate gigabytes for its
memo, or overflow the stack or spin while it hashes a key.
"""

import struct
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any, NamedTuple

from waypost.errors import CorruptError, WaypostError

MAX_PICKLE_BYTES = 1 << 30
MAX_OPCODES = 50_000_000
_MAX_NAME_CHARS = 512
_MAX_KEY_ITEMS, _MAX_KEY_CHARS, _MAX_COLLISIONS = 64, 4096, 64
_MAX_INTEGER_BYTES = 1024
_NO_ITEMS: list[Any] = []
_NO_PAIRS: dict[Any, Any] = {}


class TruncatedPickleError(CorruptError):
    """The bytes end before the pickle does."""


class Global(NamedTuple):
    """A class or function, by name alone."""

    name: str


class OpaqueObject:
    """An inert stand-in for an object of an unknown class: the class's name (`kind`), and the pickled data."""

    __slots__ = ("args", "items", "kind", "pairs", "state")

    def __init__(self, kind: str, args: tuple[Any, ...]) -> None:
        self.kind, self.args = kind, args
        self.state: Any = None
        # What a subclass of list or dict holds. While these are empty, all objects share them.
        self.items, self.pairs = _NO_ITEMS, _NO_PAIRS

    @property
    def fields(self) -> dict[Any, Any]:
        """The object's attributes, whether its class has a `__dict__` or `__slots__`."""
        parts = self.state if type(self.state) is tuple and len(self.state) == 2 else (self.state,)
        return {key: value for part in parts if isinstance(part, dict) for key, value in part.items()}

    def __repr__(self) -> str:
        return f"<{self.kind[:100]}>"


class WorkBudget:
    """Keeps the work of reading one pickle in proportion to its size."""

    def __init__(self) -> None:
        self.items_left = 1 << 18
        self._by_hash: dict[int, set[Any]] = {}

    def charge(self, *copied: Any) -> None:
        """Count the size of values that a call copies. Two bytes of pickle can pass a huge memoised value again."""
        for part in copied:
            if isinstance(part, _SIZED):
                self.items_left -= len(part)
        if self.items_left < 0:
            raise ValueError("it repeats large values far more often than a checkpoint does")

    def key(self, key: Any) -> Any:
        """Check that `key` is cheap to hash. Hashing walks a whole tuple, and hostile keys can be made to collide."""
        kind = type(key)
        if (kind is str and len(key) <= _MAX_KEY_CHARS) or kind is OpaqueObject or (kind is int and abs(key) < 1 << 60):
            return key
        left, items, chars = [key], 0, 0
        while left:
            if isinstance(item := left.pop(), tuple | frozenset):
                if (items := items + len(item)) > _MAX_KEY_ITEMS:
                    raise ValueError(f"a key has more than {_MAX_KEY_ITEMS} parts")
                left += item
            elif isinstance(item, str | bytes) and (chars := chars + len(item)) > _MAX_KEY_CHARS:
                raise ValueError(f"a key has more than {_MAX_KEY_CHARS} characters")
        alike = self._by_hash.setdefault(hash(key), set())
        alike.add(key)
        if len(alike) > _MAX_COLLISIONS:
            raise ValueError("its keys were chosen to have one hash")
        return key


class PickleHooks(NamedTuple):
    """The caller's handlers for a pickle's globals, calls, state and persistent ids."""

    # Takes a dotted name, and returns a `Global` or any other value.
    find: Callable[[str], Any]
    # Takes a dotted name and arguments, and returns an `OpaqueObject` or any other value.
    call: Callable[[str, tuple[Any, ...]], Any]
    # Sets the state of a result of `call` that is no `OpaqueObject`.
    build: Callable[[Any, Any], None]
    persistent: Callable[[Any], Any]
    # By `kind`: converts an `OpaqueObject` once it has its state.
    finish: Mapping[str, Callable[[OpaqueObject], Any]]
    budget: WorkBudget


_NUMBERS = {ord(code): struct.Struct(layout) for code, layout in {"J": "<i", "M": "<H", "G": ">d"}.items()}
_U1, _U4, _U8 = struct.Struct("<B"), struct.Struct("<I"), struct.Struct("<Q")
_text, _old_text = methodcaller("decode", errors="surrogatepass"), methodcaller("decode", errors="surrogateescape")


def _integer(data: bytes) -> int:
    if len(data) > _MAX_INTEGER_BYTES:
        raise ValueError("an integer is absurdly long")
    return int.from_bytes(data, "little", signed=True)


_COUNTED: dict[int, tuple[struct.Struct, Callable[[bytes], Any]]] = {
    0x8C: (_U1, _text),
    0x8D: (_U8, _text),
    0x43: (_U1, bytes),
    0x42: (_U4, bytes),
    0x8E: (_U8, bytes),
    0x96: (_U8, bytearray),
    0x55: (_U1, _old_text),
    0x54: (_U4, _old_text),
    0x8A: (_U1, _integer),
    0x8B: (_U4, _integer),
}
_FRESH: dict[int, Callable[[], Any]] = {0x7D: dict, 0x5D: list, 0x29: tuple, 0x8F: set}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}
_SIZED = (str, bytes, bytearray, tuple, list, dict, set, frozenset)


def unpickle(data: bytes, hooks: PickleHooks, where: str, start: int = 0) -> tuple[Any, int]:
    """Unpickle the object at `start` (protocols 2 to 5). Returns it, and the offset at which its pickle ends."""
    hooks.budget.items_left += 4 * (len(data) - start)
    try:
        return _Unpickler(hooks).run(data, start)
    except WaypostError:
        raise
    except (IndexError, struct.error):
        raise TruncatedPickleError(f"{where} is damaged: its pickle is truncated or malformed") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise CorruptError(f"{where} is malformed: {type(error).__name__} in its pickle: {str(error)[:200]}") from None


class _Unpickler:
    def __init__(self, hooks: PickleHooks) -> None:
        self._hooks, self._budget = hooks, hooks.budget
        # Picklers number the memo in order, and a list takes a tenth of a dict's memory. `_strays` has other numbers.
        self._memo: list[Any] = []
        self._strays: dict[int, Any] = {}
        # The memo index of each object that awaits its `finish` hook, so that the result can replace it there.
        self._unfinished: dict[OpaqueObject, int] = {}

    def run(self, data: bytes, at: int) -> tuple[Any, int]:
        """The commonest opcodes come first and make no call: `inspect` spends most of its time here."""
        stack: list[Any] = []
        marked: list[list[Any]] = []
        memo, strays = self._memo, self._strays
        texts: dict[str, str] = {}
        for _ in range(MAX_OPCODES):
            code = data[at]
            at += 1
            if code == 0x94:  # MEMOIZE
                memo.append(stack[-1])
            elif code == 0x68:  # BINGET
                stack.append(memo[index] if (index := data[at]) < len(memo) else strays[index])
                at += 1
            elif code == 0x4B:  # BININT1
                stack.append(data[at])
                at += 1
            elif code == 0x72:  # LONG_BINPUT
                if (index := _U4.unpack_from(data, at)[0]) == len(memo):
                    memo.append(stack[-1])
                else:
                    self._put(index, stack[-1])
                at += 4
            elif code == 0x28:  # MARK
                marked.append(stack)
                stack = []
            elif code == 0x74:  # TUPLE
                marked[-1].append(tuple(stack))
                stack = marked.pop()
            elif layout := _NUMBERS.get(code):
                stack.append(layout.unpack_from(data, at)[0])
                at += layout.size
            elif code == 0x6A:  # LONG_BINGET
                index = _U4.unpack_from(data, at)[0]
                stack.append(memo[index] if index < len(memo) else strays[index])
                at += 4
            elif code == 0x58:  # BINUNICODE
                first = at + 4
                if (at := first + _U4.unpack_from(data, at)[0]) > len(data):
                    raise IndexError
                text = data[first:at].decode("utf-8", "surrogatepass")
                stack.append(texts.setdefault(text, text))
            elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
                if len(stack) < code - 0x84:
                    raise IndexError
                stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
            elif code in _FRESH:
                stack.append(_FRESH[code]())
            elif code in _ON_STACK:
                _ON_STACK[code](self, stack)
            elif code in _AFTER_MARK:
                items, stack = stack, marked.pop()
                _AFTER_MARK[code](self, stack, items)
            elif code == 0x71:  # BINPUT
                self._put(data[at], stack[-1])
                at += 1
            elif counted := _COUNTED.get(code):
                first = at + counted[0].size
                if (at := first + counted[0].unpack_from(data, at)[0]) > len(data):
                    raise IndexError
                stack.append(counted[1](data[first:at]))
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code == 0x63:  # GLOBAL
                if len(lines := data[at : at + 2 * _MAX_NAME_CHARS].split(b"\n", 2)) < 3:
                    raise IndexError
                stack += lines[0].decode(), lines[1].decode()
                self.name(stack)
                at += len(lines[0]) + len(lines[1]) + 2
            elif code in (0x80, 0x95):  # PROTO and FRAME
                at += 1 if code == 0x80 else 8
            elif code == 0x2E:  # STOP
                return stack.pop(), at
            else:
                raise ValueError(f"the opcode {code:#x} is not one of protocols 2 to 5 that a checkpoint needs")
        raise ValueError(f"it has more than {MAX_OPCODES} opcodes")

    def _put(self, index: int, value: Any) -> None:
        if index > len(self._memo):
            self._strays[index] = value
        else:
            self._memo[index : index + 1] = [value]

    def set_items(self, stack: list[Any], items: list[Any]) -> None:
        if type(stack[-1]) is OpaqueObject and stack[-1].pairs is _NO_PAIRS:
            stack[-1].pairs = {}
        target = stack[-1].pairs if type(stack[-1]) is OpaqueObject else stack[-1]
        if not isinstance(target, dict) or len(items) % 2:
            raise TypeError("items are set in what is no dict, or a key has no value")
        checked = self._budget.key
        for at in range(0, len(items), 2):
            target[checked(items[at])] = items[at + 1]

    def append(self, stack: list[Any], items: list[Any]) -> None:
        if type(stack[-1]) is OpaqueObject and stack[-1].items is _NO_ITEMS:
            stack[-1].items = []
        list.extend(stack[-1].items if type(stack[-1]) is OpaqueObject else stack[-1], items)

    def add_to_set(self, stack: list[Any], items: list[Any]) -> None:
        set.update(stack[-1], map(self._budget.key, items))

    def freeze(self, stack: list[Any], items: list[Any]) -> None:
        stack.append(frozenset(map(self._budget.key, items)))

    def persistent(self, stack: list[Any]) -> None:
        stack.append(self._hooks.persistent(stack.pop()))

    def call(self, stack: list[Any]) -> None:
        args = stack.pop()
        if type(args) is not tuple:
            raise TypeError("the arguments of a call are no tuple")
        if type(function := stack[-1]) is not Global:
            stack[-1] = OpaqueObject("call", (function, args))
            return
        stack[-1] = made = self._hooks.call(function.name, args)
        if type(made) is OpaqueObject and made.kind in self._hooks.finish:
            self._unfinished[made] = len(self._memo)

    def call_with_keywords(self, stack: list[Any]) -> None:
        keywords = stack.pop()
        self._budget.charge(stack[-1])
        stack[-1] = (*stack[-1], keywords) if type(stack[-1]) is tuple else None
        self.call(stack)

    def build(self, stack: list[Any]) -> None:
        state = stack.pop()
        if type(target := stack[-1]) is not OpaqueObject:
            self._hooks.build(target, state)
            return
        target.state = state
        if (index := self._unfinished.pop(target, None)) is not None:
            stack[-1] = self._hooks.finish[target.kind](target)
            if index < len(self._memo) and self._memo[index] is target:
                self._memo[index] = stack[-1]

    def name(self, stack: list[Any]) -> None:
        name, module = stack.pop(), stack.pop()
        if len(module) + len(name) > _MAX_NAME_CHARS:
            raise ValueError(f"a class's name has more than {_MAX_NAME_CHARS} characters")
        stack.append(self._hooks.find(".".join((module, name))))


_AFTER_MARK: dict[int, Callable[[_Unpickler, list[Any], list[Any]], object]] = {
    0x75: _Unpickler.set_items,
    0x65: _Unpickler.append,
    0x90: _Unpickler.add_to_set,
    0x91: _Unpickler.freeze,
    0x31: lambda *_: None,
}
_ON_STACK: dict[int, Callable[[_Unpickler, list[Any]], object]] = {
    0x52: _Unpickler.call,
    0x81: _Unpickler.call,
    0x92: _Unpickler.call_with_keywords,
    0x62: _Unpickler.build,
    0x93: _Unpickler.name,
    0x73: lambda unpickler, stack: unpickler.set_items(stack, [stack.pop(), stack.pop()][::-1]),
    0x61: lambda unpickler, stack: unpickler.append(stack, [stack.pop()]),
    0x51: _Unpickler.persistent,
    0x30: lambda _, stack: stack.pop(),
    0x32: lambda _, stack: stack.append(stack[-1]),
}
