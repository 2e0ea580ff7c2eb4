from django.contrib import admin

from ..models import Job, Overview, Pause, Schedule
from .jobs import JobAdmin
from .overview import OverviewAdmin
from .pauses import PauseAdmin
from .schedules import ScheduleAdmin

__all__ = ["JobAdmin", "OverviewAdmin", "PauseAdmin", "ScheduleAdmin"]

admin.site.register(Overview, OverviewAdmin)
admin.site.register(Job, JobAdmin)
admin.site.register(Pause, PauseAdmin)
admin.site.register(Schedule, ScheduleAdmin)
