"""Taking a user's state apart for a save, and putting it together for a restore.

`walk` names each leaf, and `tree` nests a checkpoint's names again. `statefuls`, `generators`, `containers` and
`values` know one kind of thing each, `flat` knows DeepSpeed's and FSDP1's optimizers, and `placement` says which boxes
this rank holds. `inventory`, `start`, `streams` and `scanning` inspect a state.
"""
