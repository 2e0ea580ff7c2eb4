"""The migration from the tables of version 0.1.0."""

from .report import table
from .rig import OURS, Rig

JOBS = "celery_reliable_job"
RULES = '{"waits":[10,60,600],"attempts":4,"jitter":0.2}'


def _old_jobs(rig, count):
    """A tenth wait, a hundredth gave up, a tenth have a key, and a fifth have a parent."""
    rig.sql(f"""
        INSERT INTO {JOBS} (
            id, task, queue, message, policy, state, phase, attempts, hook,
            enqueued_at, due_at, wake_at, started_at, finished_at,
            idempotency_key, key_digest, held_key, arguments_digest, ordering_key, line, breaker
        )
        SELECT lpad(to_hex(n), 12, '0') || md5(n::text)::char(24), 'task' || n % 20, 'celery',
            convert_to(format(
                E'1 00000000\\n{{"headers":{{"root_id":"%s","parent_id":%s,"rest":"%s"}}}}\\n[]',
                md5('root' || n), CASE WHEN n % 5 = 1 THEN '"' || md5('root' || n) || '"'
                ELSE 'null' END, repeat('x', 600)
            ), 'UTF8'),
            '{RULES}', CASE phase WHEN 1 THEN 'pending' WHEN 7 THEN 'succeeded' ELSE 'gave_up' END,
            phase, (phase > 1)::int, CASE phase WHEN 8 THEN 'done' ELSE '' END,
            at, at, at, CASE WHEN phase > 1 THEN at END, CASE WHEN phase > 1 THEN at END,
            coalesce(key, ''), md5(key), CASE phase WHEN 7 THEN md5(key) END, md5(key),
            coalesce(line, ''), md5(line), CASE WHEN n % 40 = 30 THEN md5('host') END
        FROM generate_series(1, {count}) n, LATERAL (
            SELECT now() - ({count} - n) * interval '1 second' AS at,
                CASE WHEN n > {count} * 0.9 THEN 1 WHEN n % 100 = 7 THEN 8 ELSE 7 END AS phase,
                CASE WHEN n % 20 = 0 THEN 'order ' || n END AS key,
                CASE WHEN n % 40 = 10 THEN 'account ' || n % 1000 END AS line
        ) job
    """)
    rig.sql(f"""
        INSERT INTO celery_reliable_attempt
            (job_id, task, number, worker, finished_at, outcome, error, traceback)
        SELECT id, task, n, 'w', finished_at, 'failed', 'ValueError: ' || n, repeat('x', 1500)
        FROM {JOBS}, generate_series(1, 4) n WHERE phase = 8
    """)
    rig.sql("VACUUM ANALYZE")
    rig.sql("CHECKPOINT")


def upgrade(options):
    count = options.upgraded
    with Rig(OURS) as rig:
        rig.run("django", "migrate", "celery_reliable", "0001", "-v0")
        _old_jobs(rig, count)
        seconds, before, peak = rig.step("migrate")
        assert rig.sql(f"SELECT count(number) FROM {JOBS}") == (count,)
        figures = {"seconds": seconds, "MB before": before, "MB at most": peak}
        table(f"Upgrading {count:,} jobs", figures, "")
