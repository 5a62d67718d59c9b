PYTHON ?= python3
VENV := .venv
READY := $(VENV)/installed
# Puts the environment's programs first, as activating it would.
RUN := env PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
# Two at a time, since most slow tests wait on a single core. Idle threads must then sleep, and not spin.
PYTEST := $(RUN) OMP_WAIT_POLICY=PASSIVE pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install demo test test-quick test-cluster lint bench wheel lock

install: $(READY)

$(READY): requirements.lock pyproject.toml
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --no-deps --requirement requirements.lock
	$(VENV)/bin/python -m pip install --no-deps --editable .
	touch $@

demo: $(READY)
	$(RUN) actorlab demo .

test: $(READY)
	.ci/tools
	$(PYTEST)

test-quick: $(READY)
	$(PYTEST) -m "not slow"

test-cluster: $(READY)
	.ci/tools
	$(PYTEST) tests/cluster

lint: $(READY)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

NAME ?= clips
bench: $(READY)
	@$(RUN) python -m benchmarks.$(NAME)

wheel: $(READY)
	rm -rf build dist
	$(RUN) pip wheel --no-deps --wheel-dir dist .

# Needs uv. Versions already in the lock are kept where they still fit.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-header --no-annotate \
		--output-file requirements.lock
