"""The job of a direct or an eager call."""

from ..enqueue import calls
from ..integrations.protocols import Task
from .job import CurrentJob
from .records import Records
from .stores import Store
from .transactions import depths_now


def records_in_memory() -> Records:
    return Records(Store(), depths_now())


def job_of_direct_call(task: Task) -> CurrentJob:
    return CurrentJob(task, calls.new_id(), 1, records_in_memory())
