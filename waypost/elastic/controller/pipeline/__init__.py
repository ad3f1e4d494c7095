"""The controller's mode for a model that is cut into stages.

`history` knows which version of each layer is the job's, and where a lost one can come from. `layouts` has the search
for stages, `layout_planner` applies it to the workers, and `transfers` plans how the layers get to them. `commit` and
`status` add to their namesakes of the controller, and `mode` puts it all together.
"""
