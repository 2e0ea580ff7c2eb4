from django.contrib import admin

from ..models import Errors, Job, Overview, Pause, Queues, Schedule, Tasks, Workers
from .errors import ErrorsAdmin
from .jobs import JobAdmin
from .overview import OverviewAdmin
from .pauses import PauseAdmin
from .queues import QueuesAdmin
from .schedules import ScheduleAdmin
from .tasks import TasksAdmin
from .workers import WorkersAdmin

__all__ = ["JobAdmin", "OverviewAdmin", "PauseAdmin", "ScheduleAdmin", "register"]


def register(site: admin.AdminSite) -> None:
    """Add the console to an admin site. Its pages link to each other, so all come together."""
    site.register(Overview, OverviewAdmin)
    site.register(Job, JobAdmin)
    site.register(Queues, QueuesAdmin)
    site.register(Workers, WorkersAdmin)
    site.register(Tasks, TasksAdmin)
    site.register(Errors, ErrorsAdmin)
    site.register(Pause, PauseAdmin)
    site.register(Schedule, ScheduleAdmin)


register(admin.site)
