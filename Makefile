FUZZ_S ?= 60
BIN := .venv/bin
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
export PATH := $(CURDIR)/$(BIN):$(PATH)
CAN_EMULATE := $(and $(filter x86_64,$(shell uname -m)),$(shell command -v micromamba))
HAS_NODE := $(shell node -p 'parseInt(process.versions.node) >= 26 || ""' 2>/dev/null)
OPCUA_CLIENT := $(if $(HAS_NODE),harness/opcua_client/node_modules/.package-lock.json)
FLEET_TESTS := $(addprefix tests/host/,annotations collector credentials notifications opcua web rollout test_demo.py) tests/test_manual.py
# Without cached bytecode, each import of TensorFlow compiles it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-edge test-fleet test-host test-arm64 soak lint bench fuzz sanitize pins

setup: .venv/kernels

# uv finds the Python that .python-version names, or fetches it.
.venv/pyvenv.cfg: .python-version
	@tools/need-packages python3-venv python3-dev gcc libc6-dev
	@python3 -m venv --clear build/uv
	@build/uv/bin/pip install --quiet --disable-pip-version-check --constraint requirements.txt uv
	@build/uv/bin/uv venv --quiet --clear $(if $(PYTHON),--python $(PYTHON)) .venv
	@cp build/uv/bin/uv $(BIN)

.venv/packages: .venv/pyvenv.cfg requirements.txt
	@echo "Installing Python packages into .venv"
	@$(UV_INSTALL) --requirements requirements.txt
	@touch $@

.venv/kernels: .venv/packages pyproject.toml setup.py $(wildcard cext/*.pyx cext/*.pxd)
	@echo "Compiling the kernels"
	@$(UV_INSTALL) --no-deps --no-build-isolation --reinstall --editable .
	@touch $@

# The independent OPC UA client. Without Node.js 26, its tests are skipped.
harness/opcua_client/node_modules/.package-lock.json: harness/opcua_client/package-lock.json
	@echo "Installing the OPC UA test client"
	@cd harness/opcua_client && npm ci --loglevel=error

demo: setup
	@tools/need-packages mosquitto
	@exec python -m host.demo

lint: setup
	ruff check .
	ruff format --check .
	cython-lint cext/*.pyx cext/*.pxd
	mypy
	lint-imports

test: setup
	@tools/need-packages mosquitto git systemd postgresql chromium prometheus mbpoll
	@$(MAKE) --no-print-directory --jobs=5 --output-sync --keep-going lint test-edge test-fleet test-host $(if $(CAN_EMULATE),test-arm64)
	@$(if $(CAN_EMULATE),,echo "Skipped the arm64 check, which needs x86-64 and micromamba.")

# The groups run in parallel, where idle BLAS threads would spin on the cores that others need.
test-edge test-fleet test-host soak: export OPENBLAS_NUM_THREADS = 1

test-edge:
	pytest tests/edge

# The other groups have a lower priority, because some of the appliance's tests run in real time.
test-fleet: $(OPCUA_CLIENT)
	nice -n 10 pytest $(FLEET_TESTS)

test-host:
	nice -n 10 pytest $(addprefix --ignore ,tests/edge $(FLEET_TESTS))

test-arm64:
	nice -n 10 arm64/check

soak: setup $(OPCUA_CLIENT)
	@tools/need-packages mosquitto postgresql
	pytest -m soak

bench: setup $(OPCUA_CLIENT)
	$(UV_INSTALL) --constraints requirements.txt --group bench
	OPENBLAS_NUM_THREADS=1 python -m benchmarks.chain
	python -m benchmarks.inverter
	python -m benchmarks.soak
	@tools/need-packages mosquitto postgresql time
	python -m benchmarks.fleet
	python -m benchmarks.notifications
	python -m benchmarks.interfaces
	python -m benchmarks.api
	$(if $(HAS_NODE),python -m benchmarks.opcua)

fuzz: setup
	$(UV_INSTALL) --group fuzz
	@for target in text matlab npy index bundle messages; do python -m tests.fuzz $$target -max_total_time=$(FUZZ_S) || exit; done

sanitize: setup
	tools/sanitize

pins: setup
	uv pip compile --quiet --universal --upgrade --no-header --no-annotate \
		--all-extras --group dev --output-file requirements.txt pyproject.toml
