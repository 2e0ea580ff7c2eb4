"""A backend for Django's tasks API, and for its backport django-tasks."""

from .backend import ReliableBackend

__all__ = ["ReliableBackend"]
