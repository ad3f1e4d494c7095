"""Taking a user's state apart for a save, and putting it together for a restore.

`walk` names each leaf, and `tree` nests a checkpoint's names again. `statefuls`, `generators`, `containers` and
`values` know one kind of thing each, `flat` knows DeepSpeed's and FSDP1's optimizers, and `placement` says which boxes
this rank holds. `composites` takes quantised tensors apart, and `buffers` knows the non-persistent ones. `inventory`,
`start`, `streams`, `scanning` and `rehearsal` inspect a state.
"""
