import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import django

from tests.harness.servers import KINDS, NotInstalled

from .sabotage import SAFEGUARDS


def parse():
    parser = argparse.ArgumentParser(
        "python -m chaos", description="Break everything, then check the promises."
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=50_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=200, help="at least this many")
    parser.add_argument("--rate", type=float, default=130, help="calls a second")
    parser.add_argument("--minutes", type=float, help="fail if the faults take longer")
    parser.add_argument("--cheap", type=float, default=1, help="times the weight of empty jobs")
    parser.add_argument("--settle", type=float, default=120, help="seconds without progress")
    parser.add_argument("--database", choices=["postgresql", "mariadb"], default="postgresql")
    parser.add_argument("--broker", choices=["redis", "rabbitmq"], default="redis")
    parser.add_argument("--pool", choices=["prefork", "threads"], default="prefork")
    parser.add_argument("--results", action="store_true", help="with django-celery-results")
    parser.add_argument("--upgrade", action="store_true", help="begin on version 0.1.0")
    parser.add_argument("--without", choices=SAFEGUARDS, help="take a safeguard out")
    parser.add_argument("--only", help="one kind of fault, such as freeze_past_lease")
    options = parser.parse_args()
    if options.minutes is None:  # about three times what the calls and the faults take
        options.minutes = 10 + (3 * options.jobs / options.rate + 15 * options.faults) / 60
    return options


def main():
    options = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped"))
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    with ExitStack() as stack:
        servers = []
        for kind in (options.database, options.broker):
            try:
                servers.append(KINDS[kind]())
            except NotInstalled as missing:
                sys.exit(str(missing))
            stack.callback(servers[-1].close)
        database, broker = servers
        os.environ.update(
            CHAOS_FOLDER=str(folder),
            CHAOS_DATABASE=json.dumps(database.new_database()),
            CHAOS_BROKER=broker.url,
            CHAOS_RESULTS="1" * options.results,
            DJANGO_SETTINGS_MODULE="chaos.settings",
        )
        django.setup()
        from .run import Run

        kept = Run(options, folder, database, broker, stack).keeps_its_promises()
    if not kept:
        sys.exit(f"The processes' logs are in {folder}")
    shutil.rmtree(folder)


main()
