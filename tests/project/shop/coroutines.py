"""Tasks with ``async def`` bodies."""

import asyncio
import gc

from celery.exceptions import SoftTimeLimitExceeded

from celery_reliable import current_job, reliable_task
from celery_reliable.calls.coroutine_runs import CoroutineRun

from .journal import is_open, note
from .models import Entry


@reliable_task(bind=True, backoff=[0])
async def resumes(self, name):
    job = current_job()
    await job.step("write", lambda: Entry.objects.create(name=name).pk)
    job.progress(1, 2)
    if not self.request.retries:
        raise self.retry(countdown=0)
    await job.sleep("nap", 0.01)
    return [await Entry.objects.filter(name=name).acount(), self.request.id == job.id]


@reliable_task(backoff=[])
async def lingers(name, catch=False):
    """Until its gate opens."""

    async def linger():
        try:
            note("start", name)
            while not is_open(name):
                await asyncio.sleep(0.02)
        finally:
            note("end", name)

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(linger())
    except SoftTimeLimitExceeded:
        if not catch:
            raise
        return "caught"
    finally:
        await Entry.objects.acreate(name=f"{name} cleaned up")


@reliable_task(backoff=[])
def queries():
    return Entry.objects.count()


@reliable_task(backoff=[])
async def kept_runs():
    gc.collect()
    return sum(type(each) is CoroutineRun for each in gc.get_objects())
