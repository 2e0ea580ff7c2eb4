"""Every change of a job's state, one named function each. No other code writes a job.

Locks are taken in the order schedule, job, breaker. Code that goes against it skips locked rows.
"""
