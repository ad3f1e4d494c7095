"""The checkpoint format, as docs/format.md states it. It moves bytes and boxes, and never imports torch.

Decisions: `boxes`, `planner` (which boxes to read), `layout` (which rank writes which box), `tenure`
(who may claim a root), `history` (rollbacks and fresh starts).
Records: `manifest`, `rank_index`, `tilings`, `data_file`, all protected through `checksums`.
I/O: `writer`, `reader`, `pieces`, `transfer`, `verify`, and `run_log` (the commit protocol, with `log_records` and
`run_listing`), over `storage`, `deadlines` and `descriptors` (what a forked child must close).
The consolidated form: `zarr_grid` (chunks), `zarr_nodes` (what other tools see), `zarr_writer` and `zarr_reader`.
`forms` picks the reader for a folder.
"""
