"""Logs written by hand, and a page as a browser would parse it."""

import json
from html.parser import HTMLParser

from tests.cli.calling import report

EPOCH = 1_800_000_000


def event(time, kind, **fields):
    return {"time": EPOCH + time, "event": kind, **fields}


def started(time, mode="loop", job="a"):
    return event(time, "started", job=job, mode=mode)


def formed(time, *workers, purpose="train"):
    return event(time, "formed", workers=workers, purpose=purpose)


def steps(time, first, count, seconds=1):
    """The first ends at `time`."""
    return [event(time + n * seconds, "step", step=first + n, metrics={"loss": 1 / (1 + n)}) for n in range(count)]


def write_log(path, events):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(one) + "\n" for one in events))
    return path


def reported(run, folder, *options):
    """The command's figures and page."""
    return report("report", run, "-o", folder / "page.html", *options), Page((folder / "page.html").read_text())


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.attributes, self.texts, self.labels = source, set(), [], [], []
        self._rows, self._heading, self._tag, self._cell = {}, "", "", False
        self.feed(source)

    def rows(self, heading):
        """Of the table under it, without its own headings."""
        return self._rows.get(heading, [])[1:]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self._tag = tag
        if tag == "tr":
            self._rows.setdefault(self._heading, []).append([])
        elif tag == "td":
            self._cell = True
            self._rows[self._heading][-1].append("")

    def handle_endtag(self, tag):
        self._tag, self._cell = "", self._cell and tag != "td"

    def handle_data(self, text):
        self.texts.append(text)
        self.labels += [text] if self._tag == "text" else []
        self._heading = text if self._tag == "h2" else self._heading
        if self._cell:
            self._rows[self._heading][-1][-1] += text
