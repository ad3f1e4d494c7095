"""The controller's mode for a model that is cut into stages.

`history` knows which version of each layer is the job's, and where a lost one can come from. `layouts` cuts the
stages and places the workers, and `transfers` plans how the layers get to them. `origins` finds where a bad value
began. `stage_rewinder` carries out the guard's rollbacks. `commit`, `mode` and `status` are a pipeline's counterparts
of the controller's modules of those names.
"""
