import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path

from . import (
    console,
    features,
    flow_control,
    inbox,
    resuming,
    scale,
    scheduling,
    throughput,
    upgrading,
)
from .rig import close_servers

SECTIONS = {
    section.__name__: section
    for section in (
        *(throughput.drain, throughput.drain_16, throughput.drain_10ms, throughput.drain_fast_disk),
        *(throughput.other_peers, throughput.latency, throughput.connections),
        *(features.features, features.other_interfaces, features.bulk, features.canvases),
        *(throughput.ordering, throughput.atomic, scheduling.burst, scheduling.many_schedules),
        *(flow_control.limits_not_reached, flow_control.saturated, flow_control.rate),
        *(flow_control.limited_calls, flow_control.resume),
        *(resuming.steps, resuming.loops, resuming.suspended),
        *(resuming.django_tasks, inbox.from_sql),
        *(scale.large_table, console.admin, scale.bursts, scale.soak),
        upgrading.upgrade,
    )
}
PACKAGES = "celery django oban pgqueuer procrastinate dbos relier celery-redbeat"
PACKAGES += " django-celery-beat django-celery-results"

parser = argparse.ArgumentParser("python -m benchmarks", description="Run it on an idle machine.")
parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of: {' '.join(SECTIONS)}")
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--cases", nargs="+", choices=features.CASES, help="of the section features")
parser.add_argument("--upgraded", type=int, default=10**6, help="how many jobs to upgrade")
parser.add_argument("--chart", type=Path, help="write the drain rates to this SVG file")
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"there is no section {unknown.pop()}")

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
print(", ".join(f"{name} {version(name)}" for name in PACKAGES.split()), flush=True)
try:
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)
finally:
    close_servers()
