"""The process that `reshard.formats.hf.asking` starts: for each line of JSON on its input, one on its output."""

import os
import signal
import sys
from importlib import import_module

import msgspec

from waypost.errors import UnsupportedError
from waypost.reshard.formats.hf.asking import ANSWER_SECONDS, Answer, Question

# transformers imports these if they are installed, which takes seconds and memory. No model's tensors depend on them.
_UNNEEDED = ("accelerate", "bitsandbytes", "deepspeed", "kernels", "peft", "sklearn", "torchao")


def _answer(question: Question) -> Answer:
    try:
        # Before torch, so that no time is lost where transformers is missing.
        import_module("transformers.core_model_loading")
        from waypost.architectures.answering import answer

        return answer(question)
    except Exception as error:
        kind = "" if isinstance(error, UnsupportedError) else f"{type(error).__name__}: "
        return Answer(failure=kind + str(error).strip().partition("\n")[0][:300])


def main(idle_seconds: int) -> None:
    """The alarm ends this process if it is asked nothing for `idle_seconds`, or cannot answer in time."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print as they are imported.
    for name in _UNNEEDED:
        sys.modules[name] = None  # type: ignore[assignment]
    signal.alarm(ANSWER_SECONDS)
    for line in sys.stdin.buffer:
        signal.alarm(ANSWER_SECONDS)
        answers.write(msgspec.json.encode(_answer(msgspec.json.decode(line, type=Question))) + b"\n")
        answers.flush()
        signal.alarm(idle_seconds)
    os._exit(0)  # Taking torch apart would cost a second.


if __name__ == "__main__":
    main(int(sys.argv[1]))
