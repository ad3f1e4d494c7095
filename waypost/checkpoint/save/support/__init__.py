"""What the stages and the scheduler delegate.

For the scheduler: `threads`, `admission` (may another job start?) and `outcomes` (stats, and which errors are raised).
For the stages: `preparing` (before the first save), `claiming` (becoming the root's writer), `comparing` (replicas
between ranks) and `local_disk` (an optional stage before the root).
"""
