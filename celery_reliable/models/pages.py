"""Proxies that give the console's pages their places in the admin's menu."""

from .base import LedgerModel
from .job import Job


class Overview(Job):
    class Meta(LedgerModel.Meta):
        proxy = True
        verbose_name_plural = "overview"


class Queues(Job):
    class Meta(LedgerModel.Meta):
        proxy = True
        verbose_name_plural = "queues"


class Workers(Job):
    class Meta(LedgerModel.Meta):
        proxy = True
        verbose_name_plural = "workers"


class Tasks(Job):
    class Meta(LedgerModel.Meta):
        proxy = True
        verbose_name_plural = "tasks"


class Errors(Job):
    class Meta(LedgerModel.Meta):
        proxy = True
        verbose_name_plural = "errors"
