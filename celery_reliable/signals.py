"""Django signals. Each is sent after its change has committed, and a receiver's error is logged.

They are for watching: a process that dies at that moment sends none. What must happen belongs
in a give-up hook.
"""

from django.dispatch import Signal

#: job_id, task, attempts, error, wait
job_retrying = Signal()
#: job_id, task, attempts, error, reason
job_gave_up = Signal()
#: job_id, task, attempts, error
job_recovered = Signal()
#: key, state ("open" or "closed"), job_id (None after a reset)
breaker_changed = Signal()
#: job_id, task, schedule (its name), scheduled_for
schedule_fired = Signal()
