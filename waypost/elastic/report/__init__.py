"""Reports on a job's event log, as docs/reports.md describes them.

`entries` gives events their types. `figures` sums them up, for the page and for Ray's metrics alike, with `clock` for
where the time went. `timeline` adds what there is to draw. Those four are pure. `locations` says where logs are kept,
and `reading` finds and reads one. `charts` draws with matplotlib and `page` writes the HTML, both with `style`.
"""
