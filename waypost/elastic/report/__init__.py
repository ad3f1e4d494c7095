"""Reports on a job's event log, as docs/reports.md describes them.

`entries` gives events their types. `figures` sums them up, for the page and for Ray's metrics alike, and `bad_steps`
does so for the guard's. `timeline` adds what there is to draw. Those four are pure. `log_files` finds and reads a log.
`charts` draws with matplotlib and `page` writes the HTML, both with `style`.
"""
