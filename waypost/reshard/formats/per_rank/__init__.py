"""Layouts with a file for each rank, as a spec describes them. `checkpoint` is the folder, and `rank_file` one file."""
