"""What a job's workers do once their driver has died, which makes them *orphans*: they save the job's state, and end.

`agreement` chooses who saves which part, through the files of `worker.orphan_board`. `holder` is what it needs of a
kind of job, and `loop` provides that for every kind of loop. `trainer` holds the program still meanwhile.
"""
