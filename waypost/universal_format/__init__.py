"""The checkpoint format, as docs/format.md states it. It moves bytes and boxes, and never imports torch.

Each line imports only from the lines above it:
- `storage`: local, S3 and fsspec stores.
- `boxes`, `dtypes`, `git_lfs`, `checksums`, `planner` (which stored boxes to read).
- Stored records: `manifest`, `values`, `optimizer_groups`, `rank_index`, `tilings`, `data_file`.
- Reading: `transfer`, `reader`. Writing: `layout` (which rank writes which box), `writer`, `copying`.
- `zarr` (the consolidated form), `verify`.
- A root's log: `history`, `fencing`, `log_records`, `run_listing` (which is newest), `run_log` (commit, clean-up).
"""
