VENV := .venv
READY := $(VENV)/installed
# The user's own uv if there is one, and otherwise one that the first rule fetches.
FETCHED_UV := $(if $(shell uv --version 2>/dev/null),,.uv/bin/uv)
UV := $(or $(FETCHED_UV),uv)
export UV
# uv compiles no bytecode, so Python has to keep its own, or every start would take three times as long.
unexport PYTHONDONTWRITEBYTECODE
# Puts the environment's programs first, as activating it would.
RUN := env PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
# Two at a time, since most slow tests wait on a single core. Idle threads must then sleep, and not spin.
PYTEST := $(RUN) OMP_WAIT_POLICY=PASSIVE pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install demo test test-quick test-cluster test-gpu lint docs bench wheel lock

install: $(READY)

# From another folder, as pyenv would look here for the Python of .python-version, which uv may have yet to fetch.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

$(READY): requirements.lock pyproject.toml .python-version | $(FETCHED_UV)
	$(VENV)/bin/python -V 2>/dev/null | grep -qF " $$(cat .python-version)." \
		|| $(UV) venv --clear --python "==$$(cat .python-version).*,!=3.14.1" $(VENV)
	$(UV) pip install --python $(VENV) --requirement requirements.lock --editable .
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

# One at a time, as a training fills the GPU. The other tests' conftest.py would hide it.
test-gpu: $(READY)
	$(RUN) pytest --confcutdir tests/gpu --durations 0 --durations-min 5 tests/gpu

lint: $(READY)
	$(UV) pip check --python $(VENV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

docs: $(READY)
	$(RUN) python -m actorlab.config.reference docs/settings.md

NAME ?= clips
bench: $(READY)
	@$(RUN) python -m benchmarks.$(NAME)

wheel: $(READY)
	rm -rf build dist
	$(UV) build --wheel

# Takes the latest release of each library that the others allow.
lock: | $(FETCHED_UV)
	$(UV) pip compile pyproject.toml --extra dev --universal --upgrade --no-header --no-annotate --quiet \
		--output-file requirements.lock
