"""Every change of a job. No other code writes one, and each change of phase passes `states`.

Locks are taken in the order schedule, job, follow-up, chord, and then gates in the order of `Kind`.
Code that goes against it skips locked rows.
"""
