"""The consolidated form, a Zarr v3 hierarchy: `grid` (chunks), `nodes` (each zarr.json), `reader` and `writer`."""
