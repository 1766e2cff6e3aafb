"""The worker: a coordinator that does all backend I/O, and runner processes that run the tasks.

In the coordinator a job goes from `feeder` to `crew`, out to a `runner` and back, and to `ledger`.
"""
