"""The restore path.

In order: `restore` (the rounds), `choice` (which checkpoint), `attempt` (one rank's work on it), `matching` (state
against checkpoint), `reads`. `start` knows how the program set the state up, and `stray_roots` when not to begin at 0.
"""
