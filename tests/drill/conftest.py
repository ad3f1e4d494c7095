"""Each run of a drill would pay for importing torch, so its command only stands in for ranks from the fork server."""

import json
import os
import signal
import socket
import sys
import threading
import traceback

import pytest

from tests.cli.calling import invoke
from tests.drill import script
from tests.ranks import start_ranks
from waypost.drill import agent
from waypost.drill.folder import drill_folder

# The ranks are killed when it is, and it ends when they do.
STAND_IN = """
import json, os, signal, socket, sys
signal.pthread_sigmask(signal.SIG_BLOCK, ends := [signal.SIGUSR1, signal.SIGUSR2])
server = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
server.sendall(json.dumps([os.getpid(), dict(os.environ), sys.argv[2:]]).encode() + b"\\n")
sys.exit(ends.index(signal.sigwait(ends)))
"""


def _rank(rank, stand_in, environment, arguments):
    os.environ.update(environment)
    agent.install(drill_folder())  # as `import waypost` does in a process of its own
    try:
        script.main(*arguments)
    except Exception:
        with open(f"/proc/{stand_in}/fd/1", "a") as output:
            traceback.print_exc(file=output)
        os.kill(stand_in, signal.SIGUSR2)
    else:
        os.kill(stand_in, signal.SIGUSR1)


def _serve(listener, ranks):
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with connection, connection.makefile() as lines, start_ranks(ranks, _rank, *json.loads(lines.readline())):
            lines.read()


@pytest.fixture
def drill(tmp_path):
    """Drills script.py on the root `tmp_path/run`, and returns the report, or with `text` what is printed."""
    (scratch := tmp_path / "scratch").mkdir()

    def run(*mistakes, options=(), ranks=0, status=1, text=False):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = threading.Thread(target=_serve, args=(listener, ranks), daemon=True)
            server.start()
            command = [sys.executable, "-IS", "-c", STAND_IN, listener.getsockname()[1], tmp_path / "run", *mistakes]
            options = ["--scratch", scratch, "--timeout", 120, *options, *([] if text else ["--json"])]
            try:
                printed = invoke("drill", *options, "--", *command, status=status).stdout
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                server.join(120)
        assert not list(scratch.iterdir())
        return printed if text else json.loads(printed)

    return run
