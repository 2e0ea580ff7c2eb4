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


class SearchEntry(models.Model):
    """Stands for a search index, which is too costly to rebuild at each keystroke."""

    document_id = models.BigIntegerField(unique=True)
    words = models.TextField()
    times_built = models.PositiveIntegerField(default=0)

    class Meta:
        verbose_name_plural = "search entries"

    def __str__(self) -> str:
        return f"document {self.document_id}"
