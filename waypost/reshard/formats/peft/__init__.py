"""PEFT's adapters: their folders, their names in a live model, and merging them into their base.

`reader` and `writer` are for an adapter's folder, and `loading` fits one to the model that is being filled. A waypost
run records how its adapters merge. For any other source, `records` and `updates` work that out from the adapter's
`settings`, and `base` finds the base. `merging` then applies it.
"""
