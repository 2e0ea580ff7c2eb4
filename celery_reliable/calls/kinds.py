"""Telling reliable tasks from plain ones, without importing the task classes."""


def is_reliable(task: object) -> bool:
    return getattr(task, "makes_jobs", False) is True
