"""Telling reliable tasks from plain ones, without importing the task classes."""

from typing import TypeGuard

from ..integrations.protocols import Task


def is_reliable(task: object) -> TypeGuard[Task]:
    return getattr(task, "makes_jobs", False) is True
