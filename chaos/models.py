"""The record that is kept outside the ledger. The rest of it is the journal file."""

import time

from django.db import models


class Order(models.Model):
    """Written in the same transaction as a call, so it exists if and only if that committed."""

    name = models.CharField(max_length=60)
    kind = models.CharField(max_length=10)
    key = models.CharField(max_length=60)
    #: Empty for an inbox row, whose writer does not learn it.
    job_id = models.CharField(max_length=40)
    #: When the call had returned, by the journal's clock.
    at = models.FloatField(default=time.monotonic)


class Effect(models.Model):
    """Written by an atomic task."""

    name = models.CharField(max_length=60)
    job_id = models.CharField(max_length=40)
    claim = models.CharField(max_length=32)


class StepEffect(models.Model):
    """Written by a step inside ``atomic()``."""

    name = models.CharField(max_length=60)


class Repair(models.Model):
    """Written before an operator retries a job, which succeeds only then."""

    job_id = models.CharField(max_length=40, primary_key=True)


class Item(models.Model):
    """What jobs iterate over."""


class Sending(models.Model):
    """Written after an event in its transaction, so the first that committed has the least id."""

    name = models.CharField(max_length=60, db_index=True)
    payload = models.CharField(max_length=60)
    at = models.FloatField(default=time.monotonic)
