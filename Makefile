PYTHON ?= python3
EXAMPLE = EXAMPLE_HURRY=1 .venv-demo/bin/python example_project/manage.py

.PHONY: demo serve test test-repeats lint docs chaos bench

demo: .venv-demo/installed
	@var=$$(mktemp -d) && EXAMPLE_VAR=$$var $(EXAMPLE) demo && rm -r $$var

serve: .venv-demo/installed
	@$(EXAMPLE) serve $(ARGS)

test: .venv/installed
	.venv/bin/pytest -n 5 --dist worksteal -m "not repeat" $(ARGS)

test-repeats: .venv/installed
	.venv/bin/pytest -n 5 --dist worksteal -m repeat $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/installed
	.venv/bin/zensical build --clean --strict

chaos: .venv/installed
	.venv/bin/python -m chaos $(ARGS)

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv/installed: tests/requirements.txt example_project/requirements.txt
.venv-demo/installed: example_project/requirements.txt
.venv-bench/installed: benchmarks/requirements.txt

.venv/installed .venv-demo/installed .venv-bench/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . $(addprefix --requirement ,$(filter %.txt,$^))
	@touch $@
