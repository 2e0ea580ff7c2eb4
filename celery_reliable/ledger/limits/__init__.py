"""Concurrency and rate limits.

A job takes a place in each of its limits, or in none, before it is sent. So a claim has nothing to
count, and a message that waits on the broker counts against its rate for all that time.

Places are given only under the locks of their limits, and are given up without any.
"""
