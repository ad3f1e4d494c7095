"""The controller's part in a pipeline, which takes over once a worker has described one.

`forming` and `stepping` extend their namesakes. `history` knows which version of each layer is the job's, and where a
lost one comes from; `layouts` places layers on workers; `moves` says how they get there.
"""
