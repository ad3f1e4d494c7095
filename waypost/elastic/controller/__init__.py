"""The controller: events and the time go in, and actions come out. It has no clock, socket, file or Ray.

`machine` is the whole; `ledger` is what it knows, `staffing` chooses the workers, `forming` makes a generation of them,
`stepping` commits steps and `saving` makes them durable. `watchdog` and `stragglers` diagnose, `budget` says when to
give up, and `status` reports. `briefing` cuts what a generation is told into each member's part.
"""
