"""The demo's end: a page on the second act's job, in a place that outlasts the demo."""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

from waypost.demo.stage import Stage
from waypost.elastic.report.page import write_page
from waypost.elastic.report.reading import Stretch, read_log


def tell_report(stage: Stage) -> bool:
    if stage.event_log is None or find_spec("matplotlib") is None:
        stage.say("The page that shows what happened to a job needs waypost[ray,report].")
        return True
    descriptor, page = tempfile.mkstemp(prefix="waypost-demo-", suffix=".html")
    os.close(descriptor)
    write_page(read_log([Stretch(stage.event_log)]), Path(page))
    stage.say(f"`waypost report` has drawn the job that gained and lost workers. Open it in a browser:\n{page}")
    return True
