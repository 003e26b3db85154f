# Every target sets up what it needs in .venv. To choose the interpreter: make test PYTHON=python3.12
VENV ?= .venv
BIN := $(VENV)/bin
NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python; do \
	$$name $(NEW_ENOUGH) 2>/dev/null && echo $$name && exit; done; echo python3)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
QUICK := $(addprefix tests/,test_surface.py delivery dispatch model routing security settings testing)
# What leans hardest on the libraries, and on the version of MongoDB.
ON_LOWEST := $(addprefix tests/,compat settings cli/test_commands.py web/test_api.py \
	endpoints/webhook/test_network.py) $(wildcard tests/*/test_private_names.py)
ON_EACH_MONGODB := $(addprefix tests/,dispatch manage recovery ops/test_status.py)
ON_EACH_CELERY := $(addprefix tests/celery/,test_install.py test_private_names.py test_worker.py)
# `make lowest CELERY=5.6` takes that series of Celery and kombu in place of the lowest.
LOWEST := $(VENV)/lowest$(CELERY)
# `make lowest` runs this one, which starts the oldest MongoDB.
OLD_MONGODB := tests/compat/test_mongodb.py
# Without bytecode on disk, each process of a test run would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-quick coverage compat lowest docs lint chaos bench constraints

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

demo: $(VENV)/.local ## Watch three nodes deliver ten events and survive the leader's death
	$(BIN)/outbox demo

test: $(VENV)/.dev ## Run the tests on real servers; ARGS go to pytest
	$(BIN)/pytest -n 3 -m 'not compat' --ignore $(OLD_MONGODB) $(ARGS)

test-quick: $(VENV)/.dev ## Run the tests that start no worker or browser, for the core alone
	$(BIN)/pytest -n 2 -m 'not compat and not processes' $(QUICK) $(ARGS)

coverage: $(VENV)/.dev ## Run the tests, and list the lines that none reached
	$(BIN)/pytest -n 3 -m 'not compat' --cov --cov-report=term --cov-report=html $(ARGS)

compat: $(VENV)/.dev ## Run the slow tests, and check the whole range of support
	$(BIN)/pytest -n 2 -m compat $(ARGS)
	$(MAKE) lowest ARGS='$(sort $(ON_LOWEST) $(ON_EACH_CELERY))'
	$(MAKE) lowest CELERY=5.6 ARGS='tests/compat $(ON_EACH_CELERY)'
	for version in 6.0 newest; do \
		$(BIN)/pytest -n 3 -m 'not compat' --mongo $$version $(ON_EACH_MONGODB) || exit; done

lowest: $(LOWEST)/.test ## Run some tests on the lowest versions that pyproject.toml allows
	$(LOWEST)/bin/pytest -n 2 -m 'not compat' $(or $(ARGS),$(ON_LOWEST))

docs: $(VENV)/.dev ## Build the manual in site/, and fail on a broken link
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: $(VENV)/.dev ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(VENV)/.dev ## Deliver under random faults; ARGS=--help lists the options
	$(BIN)/python -m chaos $(ARGS)

bench: $(VENV)/.dev ## Measure throughput and latency; ARGS=--help lists the options
	$(BIN)/python -m benchmarks $(ARGS)

constraints: $(VENV)/.created ## Pin the newest versions that pyproject.toml allows
	$(BIN)/python -m venv --clear $(VENV)/newest
	$(VENV)/newest/bin/pip install --quiet -e '.[dev]'
	echo '# The versions that the tests ran on. `make constraints` renews them.' > constraints.txt
	$(VENV)/newest/bin/pip list --format=freeze --exclude-editable \
		--exclude pip --exclude setuptools >> constraints.txt
	rm -r $(VENV)/newest

$(VENV)/.created:
	@$(PYTHON) $(NEW_ENOUGH) 2>/dev/null || { \
		echo "Python 3.11 or newer is needed, but $(PYTHON) is: $$($(PYTHON) -V 2>&1)" >&2; \
		echo "Install one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python3.11" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.local $(VENV)/.dev: $(VENV)/.%: $(VENV)/.created pyproject.toml constraints.txt
	$(INSTALL) -e '.[$*]'
	@touch $@

$(LOWEST)/.test: $(VENV)/.created pyproject.toml
	$(BIN)/python -m venv --clear $(LOWEST)
	$(BIN)/python tests/compat/lowest.py $(CELERY) > $(LOWEST)/bounds.txt
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		-c $(LOWEST)/bounds.txt -e '.[test]'
	@touch $@
