"""What runs in the main process of a worker, beside Celery. Beat shares the sweeper."""
