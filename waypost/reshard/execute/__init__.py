"""Writing an `Output`: `tasks` cuts it up, `run.Threads` and `ray_crew` do the tasks, `journal` records those that are
done, `destination` makes the result appear at once, and `run` puts these together.
"""
