import asyncio
import sys

import uvloop
from oban import Oban, schema, worker

from ..body import CONFIG, DATABASE_URL, body


@worker()
class Job:
    async def process(self, job):
        body(job.args["number"])


async def main():
    pool = await Oban.create_pool(dsn=DATABASE_URL)
    if sys.argv[1] == "fill":
        await schema.install(pool)
        jobs = [Job.new({"number": number}) for number in range(int(sys.argv[2]))]
        await Oban(pool=pool).enqueue_many(jobs)
        await pool.close()
    else:
        async with Oban(pool=pool, queues={"default": CONFIG["slots"] // CONFIG["processes"]}):
            await asyncio.Event().wait()


uvloop.run(main())
