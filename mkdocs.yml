# Built by Zensical: `make docs`.
site_name: celery_reliable
site_description: Celery tasks and schedules for Django that survive killed workers and flushed brokers.
site_dir: build/site
watch: [celery_reliable]
extra_css: [manual.css]

theme:
  font: false # the reader's own, so that no page loads anything from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: lucide/sun, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: lucide/moon, name: Switch to light mode }

markdown_extensions:
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - quick-start.md
      - concepts.md
      - comparison.md
      - guarantees.md
      - adopting.md
      - example.md
  - How to:
      - Write tasks: [tasks.md, retries.md, giving-up.md, idempotency.md, atomic.md, testing.md]
      - Control the flow: [limits.md, debounce.md, ordering.md, breakers.md, http.md]
      - Run long jobs: [steps.md, long-loops.md, waiting.md, progress.md]
      - Schedule: [schedules.md, from-django-celery-beat.md]
      - Fit your project: [tenants.md, secrets.md, async.md, django-tasks.md, from-sql.md]
  - Operate: [deploying.md, operating.md, console.md, pausing.md, monitoring.md]
  - Reference: [options.md, api.md, settings.md, commands.md, cron.md]
  - Inside: [performance.md, chaos.md, architecture.md]
