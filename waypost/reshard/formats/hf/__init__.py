"""Hugging Face models. `checkpoint` reads and writes the folder, and `shards` the files of the weights in it."""
