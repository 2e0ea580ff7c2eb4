"""The job is the export: it has the owner, the progress and the result, so no table is needed."""

import json
import shutil
import time
from pathlib import Path
from uuid import uuid4
from zipfile import ZIP_DEFLATED, ZipFile

from django.conf import settings
from documents.models import Document

from celery_reliable import current_job, reliable_task


def archive_of(job_id: str) -> Path:
    return settings.EXPORT_ROOT / f"{job_id}.zip"


@reliable_task(tags=["user:{user_id}"], backoff=settings.DOCUMENT_BACKOFF)
def export_documents(user_id: int) -> dict[str, int]:
    job = current_job()
    parts = settings.EXPORT_ROOT / job.id
    job.step("prepare", lambda: empty(parts))
    # After a kill, the last second's documents come again. Each has a file of its own, which
    # is then replaced. Lines appended to one file would be doubled.
    for document in job.iterate("documents", Document.objects.all()):
        draft = draft_in(parts)
        draft.write_text(render(document))
        draft.replace(parts / f"{document.pk}.json")
    count = job.step("pack", lambda: pack(parts, archive_of(job.id)))
    shutil.rmtree(parts, ignore_errors=True)
    return {"documents": count}


def empty(folder: Path) -> None:
    """An export that is retried afresh must not find its old parts."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def draft_in(folder: Path) -> Path:
    """A worker that has lost its lease goes on for a moment, so no two may write the same file."""
    return folder / f"{uuid4()}.draft"


def render(document: Document) -> str:
    time.sleep(settings.EXPORT_SECONDS_EACH)  # stands for slow work, such as making a PDF
    return json.dumps({"title": document.title, "body": document.body})


def pack(parts: Path, target: Path) -> int:
    files = sorted(parts.glob("*.json"), key=lambda file: int(file.stem))
    draft = draft_in(parts)
    with ZipFile(draft, "w", ZIP_DEFLATED) as archive:
        for file in files:
            archive.write(file, file.name)
    draft.replace(target)
    return len(files)
