"""What the commands share: options, printing, and exit status 1 for a failure and 2 for wrong usage."""

import json
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from waypost.cli.reports import Report
from waypost.errors import UsageError, as_waypost_error
from waypost.redaction import safe_line, safe_text

Step = Annotated[int | None, typer.Option(min=0, help="The checkpoint of this step, in place of the newest.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Timeout = Annotated[float, typer.Option(help="Give up once one call to the store has taken this many seconds.")]
Spec = Annotated[str | None, typer.Option(metavar="NAME_OR_FILE", help="A spec that describes the layout.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A parameter of a spec. It can be repeated.")
]
_NAMES_HELP = "A JSON list that names an optimizer's numbered parameters, or the word position."
ParameterNames = Annotated[str | None, typer.Option(metavar="FILE", help=_NAMES_HELP)]
Model = Annotated[str | None, typer.Option(metavar="KEY", help="The key of the state that holds the model.")]
Config = Annotated[str | None, typer.Option(metavar="PATH", help="A config.json, or a model's or an adapter's folder.")]


class Commands(TyperGroup):
    """Masks secrets in the parser's own errors, which quote the arguments that they reject, URLs included."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Releases of typer differ in the class that they raise, but each has the text under this name.
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = safe_text(message)
            raise


def settings_of(assignments: Sequence[str] | None) -> dict[str, Any]:
    """Parse NAME=VALUE options. A value is JSON, a comma-separated list, or text."""
    settings = {}
    for assignment in assignments or ():
        name, equals, text = (part.strip() for part in assignment.partition("="))
        # An empty value is mostly an unset shell variable. Only DCP's *_key settings may be empty.
        if not equals or not name or not (text or name.endswith("_key")) or re.search(r",\s*\w+=", text):
            raise UsageError(f"a setting is one NAME=VALUE, such as heads=32, not {assignment!r}")
        settings[name] = _value_of(text)
    return settings


def _value_of(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return [_value_of(part.strip()) for part in text.split(",")] if "," in text else text


def print_report(report: Report, show: Callable[[Report], None], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(report))
    else:
        show(report)


@contextmanager
def failing_in_one_line() -> Iterator[None]:
    """Turn an exception into one line on stderr, and exit status 2 for wrong usage or 1 for anything else."""
    try:
        yield
    except BrokenPipeError:
        raise  # typer ends quietly, as `| head` expects
    except Exception as error:
        typer.echo(f"waypost: {safe_line(str(as_waypost_error(error)))}", err=True)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, unless they are ignored."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
