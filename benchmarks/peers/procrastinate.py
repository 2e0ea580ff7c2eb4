import sys

import procrastinate

from ..body import CONFIG, body

url = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**CONFIG["database"])
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))
job = app.task(name="job")(body)

if sys.argv[1] == "fill":
    with app.open():
        app.schema_manager.apply_schema()
        job.batch_defer(*({"number": number} for number in range(int(sys.argv[2]))))
else:
    app.run_worker(concurrency=4)
