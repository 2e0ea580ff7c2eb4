"""What follows a job's end: its result, the next steps of its canvas, and its give-up hook."""
