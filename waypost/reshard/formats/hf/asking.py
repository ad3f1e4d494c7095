"""Asking the installed transformers about a config's model.

`waypost.architectures` answers from a process of its own. So a conversion imports no torch and gets its memory back,
and a config can neither reach the network nor take the caller down.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec

from waypost.errors import DeadlineError, UnsupportedError
from waypost.reshard.files.side_files import json_bytes
from waypost.reshard.model.architecture import Architecture
from waypost.reshard.model.rearrangement import Rearrangement
from waypost.universal_format.boxes import Shape

ANSWER_SECONDS = 300


class Question(msgspec.Struct):
    kind: Literal["architecture", "loading", "saving"]
    config: str
    # The model's class, once it is known.
    architecture: str = ""
    # The checkpoint's tensors or, for saving, those in the base's files.
    shapes: dict[str, Shape] = {}


class Answer(msgspec.Struct):
    architecture: Architecture | None = None
    rearrangement: Rearrangement | None = None
    failure: str = ""


class NotDescribedError(UnsupportedError):
    """transformers is not installed, or cannot build the model."""


class _Answerer:
    """The process, which stays for a moment in case of another question."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, question: Question) -> Answer:
        with self._lock:
            # One that was waiting may have ended just now, and then a new one is asked.
            for _ in range(2 if self._process else 1):
                process = self._process = self._process or self._start()
                if line := self._exchange(process, msgspec.json.encode(question)):
                    return msgspec.json.decode(line, type=Answer)
        if process.returncode == -signal.SIGALRM:
            raise DeadlineError(f"transformers did not build the config's model within {ANSWER_SECONDS} s")
        raise UnsupportedError(f"transformers ended with status {process.returncode} as it built the config's model")

    def _exchange(self, process: "subprocess.Popen[bytes]", question: bytes) -> bytes:
        assert process.stdin and process.stdout
        line = b""
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(question + b"\n")
                process.stdin.flush()
                line = process.stdout.readline()
        finally:
            if not line.endswith(b"\n"):
                line, self._process = b"", None
                process.kill()
                process.communicate()
        return line

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        # A program that has torch anyway is likely to ask again, and can spare the memory.
        seconds = 10 if "torch" in sys.modules else 1
        offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}
        environment = os.environ | offline | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = [sys.executable, "-P", "-m", "waypost.architectures", str(seconds)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)


_answerer = _Answerer()


def ask_architecture(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Architecture:
    """The model of this config. Where the config names no class of transformers, `shapes` choose one."""
    answer = _answerer.ask(Question("architecture", json_bytes(config).decode(), "", dict(shapes)))
    if answer.architecture is None:
        raise NotDescribedError(answer.failure)
    return answer.architecture


def ask_way(
    kind: Literal["loading", "saving"], config: Mapping[str, Any], name: str, stored: Mapping[str, Shape]
) -> Rearrangement:
    """How the class `name` loads tensors of the `stored` shapes, or how it saves its own after loading those."""
    answer = _answerer.ask(Question(kind, json_bytes(config).decode(), name, dict(stored)))
    if answer.rearrangement is None:
        raise UnsupportedError(f"a {name} cannot be converted: {answer.failure}")
    return answer.rearrangement
