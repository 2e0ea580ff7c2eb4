"""Django signals. Each is sent after its change has committed, and a receiver's error is logged.

They are for watching: a process that dies at that moment sends none. What must happen belongs
in a give-up hook.
"""

from django.dispatch import Signal

job_retrying = Signal()
"""A job will run again after a failure. Gives `job_id`, `task`, `attempts`, `error` and `wait`."""
job_gave_up = Signal()
"""A job gave up. Gives `job_id`, `task`, `attempts`, `error` and `reason`."""
job_recovered = Signal()
"""A job was taken back after a crash. Gives `job_id`, `task`, `attempts` and `error`."""
breaker_changed = Signal()
"""Gives `key`, `state` (`"open"` or `"closed"`) and `job_id`, which is `None` after a reset."""
schedule_fired = Signal()
"""Gives `job_id`, `task`, `schedule` (its name) and `scheduled_for`."""
