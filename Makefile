PYTHON ?= python3
# Which build of vLLM to install: gpu or cpu.
DEVICE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)

BIN := .venv/bin
UV := $(BIN)/uv
CPU_TORCH := -r requirements/cpu-torch.txt
LOCKS := requirements/worker-$(DEVICE).txt requirements/dev.txt
INSTALL := $(UV) pip install --python $(BIN)/python --no-deps --compile-bytecode
COMPILE := $(UV) pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--custom-compile-command "make lock"
# Whole files go to three processes, in the order that tests/conftest.py gives them.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder
# It needs no database, and would warn that there is none.
MAKEMIGRATIONS := $(BIN)/python -W ignore::RuntimeWarning -m django makemigrations \
	--settings tests.settings
NEW_MIGRATIONS := $$(git ls-files --others --exclude-standard '*/migrations/*.py')

.PHONY: install demo test test-slow lint site lock migrations

install: .venv/installed-$(DEVICE)

demo: install
	$(BIN)/inferenceflow run docs/examples/questions.jsonl --show -o demo-results.jsonl

test: install
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-slow: install
	$(PYTEST) -m slow $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(MAKEMIGRATIONS) --check --dry-run

# SITE_URL is the address at which it will be published.
site: install
	$(BIN)/zensical build --strict --clean

# control.txt is the package. worker-gpu.txt and worker-cpu.txt add a build of vLLM to it.
# worker-only.txt is the part of worker-gpu.txt that `inferenceflow worker` needs.
lock: | $(UV)
	$(COMPILE) pyproject.toml -o requirements/control.txt
	$(COMPILE) pyproject.toml --extra gpu -o requirements/worker-gpu.txt
	$(COMPILE) --group gpu-host -c requirements/worker-gpu.txt -o requirements/worker-only.txt
	$(COMPILE) pyproject.toml --group cpu --excludes requirements/cpu-excludes.txt \
		-o requirements/worker-cpu.txt
	$(COMPILE) --group dev -c requirements/worker-cpu.txt -o requirements/dev.txt

# Adds what the models need. A released migration is never edited or removed.
migrations: install
	$(MAKEMIGRATIONS) --no-header
	for new in $(NEW_MIGRATIONS); do \
		$(BIN)/ruff check --quiet --fix $$new && $(BIN)/ruff format --quiet $$new || exit; \
	done

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==0.13.15

.venv/installed-$(DEVICE): $(LOCKS) | $(UV)
ifeq ($(DEVICE),cpu)
	@# A copy that pip is set up to find comes first, then PyTorch's own CPU index.
	$(BIN)/pip install --quiet --no-deps --no-compile $(CPU_TORCH) 2>/dev/null \
		|| $(INSTALL) --torch-backend cpu $(CPU_TORCH)
endif
	$(INSTALL) -r requirements/dev.txt
	$(INSTALL) -r requirements/worker-$(DEVICE).txt --editable .
	touch $@
