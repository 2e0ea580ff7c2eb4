"""Where "go back" leads: to the page that the person came from, with its filters."""

from urllib.parse import urlsplit

from django.http import HttpRequest, QueryDict
from django.utils.http import url_has_allowed_host_and_scheme

#: The query parameter, or form field, that has that page's address.
BACK = "back"
#: Django adds a list's query to the links of its rows, under this name.
FILTERS = "_changelist_filters"


def given(request: HttpRequest) -> str | None:
    """Only a path on this site."""
    address = request.POST.get(BACK) or request.GET.get(BACK, "")
    is_local = address.startswith("/") and url_has_allowed_host_and_scheme(address, None)
    return address if is_local and address.isprintable() else None


def to_list(list_url: str, job_page: str) -> str:
    """The list as it was when someone went from there to this address."""
    filters = QueryDict(QueryDict(urlsplit(job_page).query).get(FILTERS, ""))
    return f"{list_url}?{filters.urlencode()}".removesuffix("?")
