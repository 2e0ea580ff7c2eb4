from django.db import models


class Document(models.Model):
    title = models.CharField(max_length=200)
    body = models.TextField(blank=True)
    published = models.BooleanField(default=False, editable=False)

    def __str__(self) -> str:
        return self.title


class Activity(models.Model):
    """The document's public timeline. It outlives the document, and must hold nothing twice."""

    document_id = models.BigIntegerField(db_index=True)
    verb = models.CharField(max_length=9)
    title = models.CharField(max_length=200)

    class Meta:
        ordering = ("pk",)
        verbose_name_plural = "activities"

    def __str__(self) -> str:
        return f"{self.verb}: {self.title}"
