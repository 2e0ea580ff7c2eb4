"""Jobs keep the limits that they were called with, also when no task has any now."""

from celery_reliable.models import Place
from tests.harness.waiting import wait_for
from tests.project.shop import resumable
from tests.site import ended, started

from .resuming import start

NO_LIMITS = """
os.environ["SHOP_NO_RATE"] = "1"
from celery.signals import worker_init
@worker_init.connect
def forget_the_other_task_with_a_limit(**_):
    app.tasks.unregister("shop.waiting_in_line")
"""


def test_starts_are_recorded_after_a_deploy_has_removed_the_last_limit(site):
    site.configure(CELERY_RELIABLE_LEASE="1h")
    sent = {f"n{n}": resumable.once_rated.delay(f"n{n}") for n in range(3)}
    start(site, prelude=NO_LIMITS)
    names = {ended(result).number: name for name, result in sent.items()}

    def lags():  # a start that is not recorded counts from the end of its lease
        places = Place.objects.values_list("job", "started_by")
        return [at.timestamp() - started(names[number])["at"] for number, at in places]

    wait_for(lambda: len(found := lags()) == len(sent) and all(abs(lag) < 60 for lag in found))
