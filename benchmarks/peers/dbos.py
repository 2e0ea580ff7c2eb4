import sys
import threading

from dbos import DBOS

from ..body import CONFIG, DATABASE_URL, body, note_rate

DBOS(
    config={
        "name": "bench",
        "system_database_url": DATABASE_URL,
        "application_version": "1",
        "log_level": "WARNING",
    }
)
job = DBOS.workflow(name="job")(body)
step = DBOS.step(name="step")(lambda index: index)
stepping = DBOS.workflow(name="stepping")(lambda count: note_rate(count, step))

if sys.argv[1] == "steps":
    DBOS.launch()
    stepping(int(sys.argv[2]))
    DBOS.destroy()
elif sys.argv[1] == "fill":
    DBOS.listen_queues([])
    DBOS.launch()
    slots = CONFIG["slots"] // CONFIG["processes"]
    queue = DBOS.register_queue("jobs", worker_concurrency=slots, polling_interval_sec=0.01)
    for number in range(int(sys.argv[2])):
        queue.enqueue(job, number)
    DBOS.destroy()
else:
    DBOS.launch()
    threading.Event().wait()
