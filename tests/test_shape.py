"""Rules about the package's structure. Each check is also run on a sample that breaks it."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from celery.worker.request import Request
from django.core.checks import run_checks
from django.core.exceptions import ImproperlyConfigured

from celery_reliable import checks
from celery_reliable.integrations import private_names

ROOT = Path(__file__).parent.parent
PACKAGE = "celery_reliable"
#: By path inside the package.
SOURCES = {
    path.relative_to(ROOT / PACKAGE).as_posix(): path.read_text()
    for path in (ROOT / PACKAGE).rglob("*.py")
}
LIBRARIES = ("celery", "billiard", "kombu")
LISTED = {
    name
    for table in (private_names.ATTRIBUTES, private_names.INSTANCE_ATTRIBUTES)
    for names in table.values()
    for name in names.split()
    if name.startswith("_")
}
#: Any other underscored attribute counts as Celery's, since syntax cannot tell whose it is.
OF_PYTHON_AND_DJANGO = set(
    "_asdict _fields _make _replace _exit _get_running_loop _set_running_loop _meta _db "
    "_base_manager _default_manager _prepare_cursor _get_obj_does_not_exist_redirect "
    "_model_indexes_sql _iterable_class _current_frames".split()
)


def found(check, sources=SOURCES, *, outside=()):
    return [
        f"{path}:{node.lineno}: {ast.unparse(node)}"
        for path, source in sources.items()
        if not path.startswith(outside)
        for node in check(ast.parse(source))
    ]


def import_cycle(sources):
    def module(path):
        return f"{PACKAGE}/{path}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")

    graph = {module(path): set() for path in sources}
    for path, source in sources.items():
        package = ".".join((PACKAGE, *Path(path).parent.parts))
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                graph[module(path)] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{base}.{alias.name}" for alias in node.names)
                graph[module(path)] |= {name if name in graph else base for name in names}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_there_is_no_import_cycle():
    assert import_cycle(SOURCES) is None


@pytest.mark.parametrize(
    "source",
    [
        "from .. import a",
        "import celery_reliable.a",
        "def f():\n    from ..a import x",
        "if TYPE_CHECKING:\n    from celery_reliable.a import X",
    ],
)
def test_an_import_cycle_is_found(source):
    assert import_cycle({"a.py": "from .b.c import y", "b/c.py": source})


def foreign_attributes(tree):
    """Underscored attributes that the module does not define itself."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    for node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            own.add(ast.unparse(node).removeprefix("self."))
    return [
        node
        for node in nodes
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr not in own | OF_PYTHON_AND_DJANGO
    ]


def private_uses(tree):
    yield from foreign_attributes(tree)
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                prefix = f"{node.module}." if getattr(node, "level", 1) == 0 else ""
                names = [prefix + alias.name for alias in node.names]
                if any(name.split(".")[0] in LIBRARIES and "._" in name for name in names):
                    yield node
            case ast.Attribute(attr=name) | ast.Constant(str(name)) if name in LISTED:
                yield node
            case ast.ClassDef(body=body):
                yield from (method for method in body if getattr(method, "name", "") in LISTED)


def test_private_names_are_used_only_in_integrations():
    assert found(private_uses, outside="integrations/") == []


@pytest.mark.parametrize(
    "source",
    [
        "from celery._state import get_current_task",
        "from kombu.utils import _anything",
        "import billiard._ext",
        "channel._not_listed_yet()",
        "hasattr(task, '__header__')",
        "class R(Request):\n    def _announce_revoked(self): ...",
    ],
)
def test_a_private_name_is_found(source):
    assert found(private_uses, {"sample.py": source})


def test_the_start_up_check_lists_every_private_attribute():
    trees = [ast.parse(text) for path, text in SOURCES.items() if path.startswith("integrations/")]
    used = {node.attr for tree in trees for node in foreign_attributes(tree)}
    assert used and used <= LISTED


def any_annotations(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
            name = node.arg if isinstance(node, ast.arg) else ast.unparse(node.target)
            kinds = ast.unparse(node.annotation).replace("typing.", "").split(" | ")
            if name.removeprefix("self.") in ("app", "task", "request") and "Any" in kinds:
                yield node


def test_apps_tasks_and_requests_have_types():
    assert found(any_annotations) == []


@pytest.mark.parametrize(
    "source", ["def f(app: Any): ...", "self.task: Any | None = None", "request: typing.Any"]
)
def test_an_any_annotation_is_found(source):
    assert found(any_annotations, {"sample.py": source})


def vendor_tests(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr="vendor" | "mysql_is_mariadb"):
                yield node
            case ast.Compare() | ast.MatchValue():
                values = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
                if {"postgresql", "mysql", "sqlite"}.intersection(values):
                    yield node


def test_only_db_knows_the_vendor():
    assert found(vendor_tests, outside=("db/", "migrations/0001")) == []


@pytest.mark.parametrize(
    "source", ["c.vendor", "c.mysql_is_mariadb", "kind == 'sqlite'", "kind in ('mysql', 'x')"]
)
def test_a_vendor_test_is_found(source):
    assert found(vendor_tests, {"sample.py": source})


PRINT_PATCHES = """
import logging, sys
import celery.app.trace, celery.backends.redis, celery.beat, celery.fixups.django
import celery.app.control, celery.contrib.django.task, celery.worker.consumer, kombu.transport.redis
from celery.worker.control import Panel

def snapshot():
    seen = {f"Panel.{name}": command for name, command in Panel.data.items()}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in ("celery", "kombu", "billiard"):
            for cls in list(vars(module).values()):
                if issubclass(type(cls), type) and cls.__module__ == name:
                    seen |= {f"{cls.__name__}.{k} in {name}": v for k, v in vars(cls).items()}
    for name, logger in logging.root.manager.loggerDict.items():
        seen |= {f"filter {i} on {name}": f for i, f in enumerate(getattr(logger, "filters", ()))}
    return seen

exec(sys.argv[1])
modules, before = set(sys.modules), snapshot()
exec(sys.argv[2])
for key, value in snapshot().items():
    is_new_module = key.partition(" in ")[2] in set(sys.modules) - modules
    if not is_new_module and before.get(key, snapshot) is not value:
        print(key)
"""
SET_UP = (
    "import django, django.conf\n"
    "django.conf.settings.configure(INSTALLED_APPS=['celery_reliable'])\n"
    "django.setup()"
)


def python(*arguments):
    command = [sys.executable, "-c", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_the_package_patches_nothing():
    assert python(PRINT_PATCHES, "", "import celery_reliable") == ""


def test_setting_django_up_applies_the_patches():
    patched = python(PRINT_PATCHES, "", SET_UP)
    expected = "Control.revoke Task.replace Task.on_replace group.apply_async Context.scheduled_for"
    assert all(name in patched for name in [*expected.split(), "filter 0 on celery.app.trace"])


def test_the_patches_are_applied_once():
    again = "django.apps.apps.get_app_config('celery_reliable').ready()"
    assert python(PRINT_PATCHES, SET_UP, again) == ""


def test_a_task_can_be_defined_and_called_before_django_is_set_up():
    script = (
        "import sys, celery_reliable\n"
        "@celery_reliable.reliable_task\n"
        "def double(n): return 2 * n\n"
        "print(double(2), 'celery_reliable.models' in sys.modules)"
    )
    assert python(script) == "4 False\n"


def test_the_installed_celery_has_every_private_name():
    private_names.require_private_names()


def test_a_missing_private_name_stops_start_up(monkeypatch):
    monkeypatch.delattr(Request, "_announce_revoked")
    expected = r"Request\._announce_revoked, .*\(celery \d.* Celery 5\.5 to 5\.7 is known to work"
    with pytest.raises(ImproperlyConfigured, match=expected):
        checks.require_ready()
    (error,) = [message for message in run_checks() if message.id == "celery_reliable.E005"]
    assert "_announce_revoked" in error.msg


@pytest.mark.parametrize("table", ["ATTRIBUTES", "INSTANCE_ATTRIBUTES"])
@pytest.mark.parametrize("module", ["celery.canvas", "celery.removed"])
def test_a_missing_module_or_attribute_is_named(monkeypatch, table, module):
    monkeypatch.setitem(getattr(private_names, table), module, "_gone")
    with pytest.raises(ImproperlyConfigured, match=f"needs {module}._gone"):
        private_names.require_private_names()
