"""What a job's event log tells, as docs/reports.md states it.

`entries` gives events their types. `figures` folds them into totals, for the page and for Ray's metrics alike, with
`clock` for where the time went. `timeline` adds what there is to draw. Those four are pure. `reading` finds and reads a
log, `charts` draws with matplotlib, and `page` writes the HTML, both in the manner of `style`.
"""
