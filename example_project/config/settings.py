import os
import secrets
from pathlib import Path

import dj_database_url
from celery.schedules import crontab
from cryptography.fernet import Fernet

VAR = Path(os.environ.get("EXAMPLE_VAR") or Path(__file__).parent.parent / "var").resolve()
VAR.mkdir(mode=0o700, parents=True, exist_ok=True)


def kept_secret(name: str, new: str) -> str:
    """Made on first use and kept in a file. A real site would get it from its environment."""
    if not (VAR / name).exists():
        (VAR / name).write_text(new)
    return (VAR / name).read_text()


# --- celery_reliable needs its entry in INSTALLED_APPS, and this line for schedules.
CELERY_BEAT_SCHEDULER = "celery_reliable.beat:DatabaseScheduler"

CELERY_BROKER_URL = os.environ.get("EXAMPLE_BROKER_URL") or f"sqla+sqlite:///{VAR}/broker.sqlite3"
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_TASK_DEFAULT_QUEUE = "example"
CELERY_BEAT_SCHEDULE = {"poll feeds": {"task": "feeds.tasks.poll_due_feeds", "schedule": crontab()}}

WEBHOOK_BACKOFF = ["1m", "5m", "30m", "2h", "6h"]
WEBHOOK_COOL_OFF = "5m"
#: For each endpoint, across all workers.
WEBHOOK_CONCURRENCY = 2
WEBHOOK_RATE = "60/m"
WEBHOOK_ENCRYPTION_KEY = kept_secret("webhook.key", Fernet.generate_key().decode())
#: Hosts that may be private, and reached without TLS.
WEBHOOK_TRUSTED_HOSTS: list[str] = []
FEED_INTERVAL_SECONDS = 600
DOCUMENT_MIRROR_URL = os.environ.get("EXAMPLE_MIRROR_URL", "")
DOCUMENT_BACKOFF = ["10s", "1m", "10m", "1h"]
REINDEX_WAIT = "10s"
#: Workers and the site must share it.
EXPORT_ROOT = VAR / "exports"
EXPORT_SECONDS_EACH = 0.0

if os.environ.get("EXAMPLE_HURRY"):  # `make demo` and `make serve`: hours become seconds
    CELERY_RELIABLE_LEASE = "4s"
    CELERY_BEAT_SCHEDULE["poll feeds"]["schedule"] = 2
    WEBHOOK_BACKOFF = DOCUMENT_BACKOFF = ["200ms", "400ms", "600ms", "800ms", "1s"]
    WEBHOOK_COOL_OFF = "2s"
    WEBHOOK_RATE = "5/5s"
    REINDEX_WAIT = "1s"
    EXPORT_SECONDS_EACH = 0.05
    WEBHOOK_TRUSTED_HOSTS = ["127.0.0.1"]
    FEED_INTERVAL_SECONDS = 2

SQLITE = {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": VAR / "site.sqlite3",
    "OPTIONS": {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"},
}
DATABASE_URL = os.environ.get("EXAMPLE_DATABASE_URL")
DATABASES = {"default": dj_database_url.parse(DATABASE_URL) if DATABASE_URL else SQLITE}

# --- The rest is plain Django.
SECRET_KEY = kept_secret("django.key", secrets.token_urlsafe(50))
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "celery_reliable",
    "webhooks",
    "feeds",
    "documents",
    "exports",
    "demo",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
ROOT_URLCONF = "config.urls"
LOGIN_URL = "admin:login"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.filebased.EmailBackend"
EMAIL_FILE_PATH = VAR / "mail"
