import base64
import secrets
import uuid

from cryptography.fernet import Fernet
from django.conf import settings
from django.db import models


def new_encrypted_secret() -> str:
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    return Fernet(settings.WEBHOOK_ENCRYPTION_KEY).encrypt(secret.encode()).decode()


class Endpoint(models.Model):
    url = models.URLField(max_length=2000)
    owner_email = models.EmailField()
    enabled = models.BooleanField(default=True)
    encrypted_secret = models.TextField(default=new_encrypted_secret, editable=False)

    def __str__(self) -> str:
        return f"endpoint {self.pk}"

    @property
    def secret(self) -> str:
        return Fernet(settings.WEBHOOK_ENCRYPTION_KEY).decrypt(self.encrypted_secret).decode()

    def rotate_secret(self) -> None:
        self.encrypted_secret = new_encrypted_secret()
        self.save(update_fields=["encrypted_secret"])


class Event(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    type = models.CharField(max_length=100)
    data = models.JSONField(default=dict, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.type


class Delivery(models.Model):
    class Status(models.TextChoices):
        PENDING = "pending"
        DELIVERED = "delivered"
        FAILED = "failed"

    event = models.ForeignKey(Event, models.CASCADE)
    endpoint = models.ForeignKey(Endpoint, models.SET_NULL, null=True)
    #: Copied here, so that there is someone to tell after the endpoint is deleted.
    owner_email = models.EmailField()
    status = models.CharField(max_length=9, choices=Status, default=Status.PENDING)

    class Meta:
        verbose_name_plural = "deliveries"
        constraints = [models.UniqueConstraint("event", "endpoint", name="one_delivery")]

    def __str__(self) -> str:
        return f"delivery {self.pk}"


class Send(models.Model):
    """One request, as it was really sent."""

    delivery = models.ForeignKey(Delivery, models.CASCADE, related_name="sends")
    sent_at = models.DateTimeField(auto_now_add=True)
    request_headers = models.JSONField()
    status = models.PositiveSmallIntegerField(null=True)
    #: The start of the answer, or the error if there was none.
    response = models.TextField()
    seconds = models.FloatField()

    def __str__(self) -> str:
        return f"HTTP {self.status}"
