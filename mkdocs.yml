site_name: celery_reliable
site_dir: build/site
strict: true
validation: { omitted_files: warn, anchors: warn }
theme: { name: mkdocs, highlightjs: false }
nav:
  - Start: [index.md, quick-start.md, adopting.md, guarantees.md, example.md]
  - Tasks: [tasks.md, ordering.md, limits.md, debounce.md, breakers.md, http.md, secrets.md, testing.md]
  - Long jobs: [steps.md, long-loops.md, waiting.md, progress.md]
  - Other ways in: [async.md, django-tasks.md, from-sql.md]
  - Schedules: [schedules.md, cron.md, from-django-celery-beat.md]
  - Running: [deploying.md, operating.md, pausing.md, monitoring.md, commands.md, settings.md]
  - Inside: [chaos.md, performance.md, architecture.md]
