import os
import sys

from ..body import CONFIG, body

os.environ.update(
    RELIER_REDIS_URL=CONFIG["broker"], RELIER_OTEL_ENABLED="false", RELIER_LOG_LEVEL="WARNING"
)
os.environ["RELIER_ADMISSION_LIMIT"] = "1000000"
del os.environ["DJANGO_SETTINGS_MODULE"]

from relier import rl_task
from relier.tasks.app import celery_app


@rl_task()
async def job(number):
    body(number)


if sys.argv[1] == "fill":
    for number in range(int(sys.argv[2])):
        job.push(number)
else:
    celery_app.worker_main(
        ["worker", "-c", str(CONFIG["slots"]), "-Q", "high_priority,default,low_priority,re-queue"]
    )
