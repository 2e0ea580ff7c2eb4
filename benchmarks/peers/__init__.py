"""Task queues that are not run by our Celery project. Each fills its queue, or works it."""
