"""What every kind of worker builds on. `controller_client` is its connection to the controller, and needs no torch.

`base_loop` goes from one `step` to the next, each with its samples. `tracked` looks into the user's state
and undoes an aborted step, `serialized_state` carries state between workers, and `checkpoint_client` saves it.
`group` is an abortable process group, `reduction` helps to sum gradients over one, and `device_watch` watches the GPU.
"""
