import signal
import time
from typing import Any

from django.core.management.base import CommandError

from ...broker.publisher import publisher
from ...checks import require_ready
from ...conf import settings
from ...db.connections import close_private, private
from ...integrations.state import get_current_app
from ...integrations.tasks import load_tasks
from ...maintenance import duties
from ...maintenance.sweeper import Sweeper
from .. import base


class Command(base.Command):
    help = (
        "Publish due jobs, read the inbox, recover expired leases and resend lost messages.\n"
        "Every worker and beat does this by itself, so you need it only when workers scale to zero."
    )
    examples = """examples:
  reliable_sweep          # until it is stopped
  reliable_sweep --once   # from cron"""

    def add_arguments(self, parser: Any) -> None:
        text = "stop when done; takes up to a lease if a lease has expired or a message may be lost"
        parser.add_argument("--once", action="store_true", help=text)

    def handle(self, *args: Any, once: bool, **options: Any) -> None:
        app = get_current_app()
        require_ready()
        load_tasks(app)
        sweeper = Sweeper(app, "reliable_sweep")
        try:
            if once:
                self.sweep_once(sweeper)
            else:
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, lambda *_: setattr(sweeper, "stopped", True))
                self.say("Sweeping until stopped.")
                sweeper.run()
        finally:
            close_private()

    def sweep_once(self, sweeper: Sweeper) -> None:
        with private():
            work = duties.read_due_work()
        # Both recovery and the search for lost messages need two looks, some time apart.
        searches = 2 if work.any_sent else 0
        deadline = time.monotonic() + 2 * settings().lease
        for routine in sweeper.routines.values():
            routine.next_at = 0
        while True:
            pause = sweeper.sweep()
            with private():
                work = duties.read_due_work()
            if not publisher(sweeper.app).usable:
                raise CommandError("The broker cannot be reached. The jobs wait in the database.")
            searching = work.any_sent and sweeper.search.rounds < searches
            unsettled = searching or any(map(work.has, duties.TIMED))
            if pause and not (unsettled and time.monotonic() < deadline):
                break
            time.sleep(pause)
        # It stays on record as alive for a while, so that a health probe sees cron's sweeps.
        self.say("Swept.")
