# PYTHON selects the interpreter for .venv. The default is the version in .python-version.
NEWEST_PYTHON ?= 3.15
BIN := .venv/bin
INSTALL := $(BIN)/python deploy/install.py
# Not kerberos: gssapi has no Linux wheel.
LOWEST_EXTRAS := research,aws
ENGINE_TESTS := tests/models tests/engine
BENCHMARKS := engine tapes books kafka_backlog kafka_burst kafka_latency kafka_tape kafka_bridge kafka_books \
	startup monitor live backtest

.PHONY: demo test lint faults bench versions services services-stop FORCE

demo: .venv/installed
	$(BIN)/volstream demo

# The engine's own tests run apart, compiled with bounds checks.
test: .venv/installed-dev
	$(BIN)/python deploy/prerequisites.py
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -q $(ENGINE_TESTS)
	$(BIN)/volstream demo > /dev/null
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 3 --dist loadfile $(addprefix --ignore=,$(ENGINE_TESTS))

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

faults: .venv/installed-dev
	$(BIN)/python deploy/prerequisites.py
	for seed in 1 2 3 4; do \
		VOLSTREAM_FAULTS=250 VOLSTREAM_FAULTS_SEED=$$seed $(BIN)/pytest -s tests/chaos/test_fault_suite.py || exit 1; \
	done

bench: .venv/installed-dev
	$(INSTALL) ".[bench]"
	$(BIN)/python deploy/prerequisites.py
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit 1; done

# The demo, the engine's tests and the readers' at both ends of what pyproject.toml allows.
versions: .venv/installed-dev
	$(call check_versions,lowest,$(BIN)/python,--resolution lowest-direct --only-binary :all: --editable ".[$(LOWEST_EXTRAS)]")
	$(call check_versions,newest,$(NEWEST_PYTHON),--resolution highest --editable .)

define check_versions
	$(BIN)/uv venv --quiet --clear --python $(2) build/$(1)
	$(BIN)/uv pip install --quiet --python build/$(1) $(3)
	$(BIN)/uv pip install --quiet --python build/$(1) pytest hypothesis pywavelets openpyxl psutil
	build/$(1)/bin/volstream demo > /dev/null
	build/$(1)/bin/pytest -q $(ENGINE_TESTS) tests/producers/files tests/cli/test_replay_command.py
endef

services: .venv/installed
	$(BIN)/python deploy/services.py start

services-stop: .venv/installed
	$(BIN)/python deploy/services.py stop

# The script runs every time, but modifies pyvenv.cfg only when it creates .venv.
.venv/pyvenv.cfg: FORCE
	@PYTHON="$(PYTHON)" sh deploy/create_venv.sh

.venv/installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	@echo "Installing volstream into .venv."
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt .venv/pyvenv.cfg
	@echo "Installing volstream and its test tools into .venv."
	$(INSTALL) ".[dev]"
	touch $@ .venv/installed
