import sys
import threading

from dbos import DBOS

from ..body import CONFIG, body

url = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**CONFIG["database"])
DBOS(
    config={
        "name": "bench",
        "system_database_url": url,
        "application_version": "1",
        "log_level": "WARNING",
    }
)
job = DBOS.workflow(name="job")(body)

if sys.argv[1] == "fill":
    DBOS.listen_queues([])
    DBOS.launch()
    # Its slots stand idle between polls, so it is also measured with many more of them.
    slots = 4 if CONFIG["system"] == "DBOS" else 100
    queue = DBOS.register_queue("jobs", worker_concurrency=slots, polling_interval_sec=0.01)
    for number in range(int(sys.argv[2])):
        queue.enqueue(job, number)
    DBOS.destroy()
else:
    DBOS.launch()
    threading.Event().wait()
