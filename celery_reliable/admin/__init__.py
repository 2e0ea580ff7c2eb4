from django.contrib import admin

from ..models import Job, Overview, Schedule
from .jobs import JobAdmin
from .overview import OverviewAdmin
from .schedules import ScheduleAdmin

__all__ = ["JobAdmin", "OverviewAdmin", "ScheduleAdmin"]

admin.site.register(Overview, OverviewAdmin)
admin.site.register(Job, JobAdmin)
admin.site.register(Schedule, ScheduleAdmin)
