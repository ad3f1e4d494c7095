"""The checkpoint format, as docs/format.md states it. It moves bytes and boxes, and never imports torch.

Each line imports only from the lines above it, and each module only from those before it:
- `storage` (local, S3 and fsspec stores), `boxes`, `checksums`.
- Stored records: `manifest`, `values`, `optimizer_groups`, `planner` (with the tilings), `rank_files`.
- The sharded form: `transfer`, `reader`, `layout` (which rank writes which box), `writer`.
- The consolidated form: `zarr_reader`, `zarr_writer`. Both forms: `verify`.
- A root's log: `log_records`, `run_listing` (which checkpoint is newest), `run_log` (commit, clean-up).
"""
