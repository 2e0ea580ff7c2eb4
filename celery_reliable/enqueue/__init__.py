"""Building a call, storing it as a job, and resolving conflicts with existing jobs."""
