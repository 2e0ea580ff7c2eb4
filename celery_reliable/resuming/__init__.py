"""`current_job()`: what a body records, so that a later attempt goes on from there."""
