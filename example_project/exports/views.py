from uuid import UUID

from django.contrib.auth.decorators import permission_required
from django.db.models import QuerySet
from django.http import FileResponse, Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from celery_reliable.models import Job

from .tasks import archive_of, export_documents

may_export = permission_required("documents.view_document")


def exports_of(request: HttpRequest) -> QuerySet[Job]:
    """Every view starts from this, so that knowing an export's id is not enough."""
    return Job.objects.tagged(f"user:{request.user.pk}").filter(task=export_documents.name)


@may_export
def index(request: HttpRequest) -> HttpResponse:
    if request.method == "POST":
        export_documents.delay(request.user.pk)
        return redirect("exports")
    jobs = exports_of(request).select_related("report").order_by("-enqueued_at")[:10]
    is_busy = any(job.finished_at is None for job in jobs)
    return render(request, "exports/index.html", {"jobs": jobs, "is_busy": is_busy})


@may_export
def download(request: HttpRequest, job_id: UUID) -> FileResponse:
    job = get_object_or_404(exports_of(request), id=str(job_id), state="succeeded")
    try:
        return FileResponse(archive_of(job.id).open("rb"), filename="documents.zip")
    except FileNotFoundError:
        raise Http404("This export's file has been removed.") from None
