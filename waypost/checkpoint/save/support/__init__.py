"""What the stages and the scheduler delegate.

For the scheduler: `admission` (may another job start?) and `outcomes` (stats, and which errors are raised). For the
stages: `claiming` (becoming the root's writer), `comparing` (replicas) and `local_disk` (a stage before the root).
"""
