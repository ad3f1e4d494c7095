"""What a Checkpointer does besides its work while its program runs under `waypost drill`.

`recorder` records each checkpoint and holds the program still for the kill, `variables` looks at what the program has
outside its state, and `own_files` at what it does to its root by itself. `records` is what the drill and the program
tell each other. The last two need no torch.
"""
