import sys

import asyncpg
import uvloop
from pgqueuer import Queries, QueueManager

from ..body import CONFIG, DATABASE_URL, body


async def job(job):
    body(int(job.payload))


async def main():
    queries = Queries.from_asyncpg_connection(await asyncpg.connect(DATABASE_URL))
    if sys.argv[1] == "fill":
        await queries.install()
        count = int(sys.argv[2])
        await queries.enqueue(["job"] * count, [b"%d" % n for n in range(count)], [0] * count)
    else:
        manager, slots = QueueManager(queries), CONFIG["slots"] // CONFIG["processes"]
        manager.entrypoint("job")(job)
        await manager.run(batch_size=slots // 2, max_concurrent_tasks=slots)  # its largest batch


uvloop.run(main())
