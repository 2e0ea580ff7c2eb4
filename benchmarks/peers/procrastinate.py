import sys

import procrastinate

from ..body import CONFIG, DATABASE_URL, body

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=DATABASE_URL))
job = app.task(name="job")(body)

if sys.argv[1] == "fill":
    with app.open():
        app.schema_manager.apply_schema()
        job.batch_defer(*({"number": number} for number in range(int(sys.argv[2]))))
else:
    app.run_worker(concurrency=CONFIG["slots"] // CONFIG["processes"])
