# Needs Python 3.12 (or uv, which fetches it) and make. Everything is installed into .venv.
PYTHON ?= $(firstword $(shell for p in python3.12 python3; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p; done))
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: setup demo test test-proxies test-sweeps test-gpu lint bench rehearse-all rehearse-catalogue differential key-sweep faults
.PHONY: test-layouts test-versions against-bridge fingerprints gpu-bench predictions tuning tuning-on-slurm isolation fit golden surface testbeds testbed-slurm testbed-kubernetes

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@if [ -x $(BIN)/python ]; then :; \
	elif [ -n "$(PYTHON)" ]; then $(PYTHON) -m venv $(VENV); \
	elif command -v uv >/dev/null; then uv venv --seed --python 3.12 $(VENV); \
	else echo "Python 3.12 was not found. Install it or uv, or name it: make PYTHON=/path/to/python3.12"; exit 2; fi
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: setup
	@mkdir -p runs
	@$(BIN)/python -c 'from pydoc_data.topics import topics; \
		open("runs/python-docs.txt", "w", encoding="utf-8").write("\n".join(topics.values()))'
	$(BIN)/perf-recipes run deepseek_v3_pretrain_256gpu_gb300_bf16 --proxy local --nproc 2 \
		--data text --dataset_paths runs/python-docs.txt --max_steps 180 --out runs/demo \
		mixed_precision.bf16=false logger.log_interval=20
	@echo
	$(BIN)/perf-recipes report runs/demo --html runs/demo/report.html

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-proxies: setup
	ALL_PROXIES=1 $(BIN)/python -m pytest -q tests/resolve/test_proxy.py

test-sweeps: setup
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m sweep $(ARGS)

test-layouts: setup
	PYTHONPATH=tests $(BIN)/python tests/runtime/sweep_layouts.py $(ARGS)

test-versions: setup
	scripts/try_versions.sh $(VENV)

test-gpu: setup
	$(BIN)/python -m pytest -q -m device --require-gpu

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/.peers: $(VENV)/.installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[bench]'
	@touch $@

gpu-bench: $(VENV)/.peers
	$(BIN)/python benchmarks/gpu_bench.py $(ARGS)

against-bridge: setup
ifdef ARGS
	$(BIN)/python benchmarks/against_bridge.py $(ARGS)
else
	$(BIN)/python benchmarks/against_bridge.py covering --depth shallow
	$(BIN)/python benchmarks/against_bridge.py documented
	$(BIN)/python benchmarks/against_bridge.py all --depth configs
endif

fingerprints: setup
	$(BIN)/python benchmarks/against_bridge.py covering --depth shallow --record

bench: $(VENV)/.peers
	$(BIN)/python benchmarks/train_speed.py
	$(BIN)/python benchmarks/loop_costs.py
	$(BIN)/python benchmarks/host_work.py

rehearse-all: setup
	PYTHONPATH=tests:benchmarks $(BIN)/python tests/rehearsal/sweep.py $(ARGS)

rehearse-catalogue: setup
	PYTHONPATH=tests $(BIN)/python tests/rehearsal/sweep_catalogue.py $(ARGS)

differential: setup
	PYTHONPATH=tests $(BIN)/python tests/checks/run_differential.py $(ARGS)

key-sweep: setup
	PYTHONPATH=tests $(BIN)/python tests/checks/run_key_sweep.py $(ARGS)

faults: setup
	PYTHONPATH=tests $(BIN)/python tests/runtime/faults/kill_at_random.py $(ARGS)
	COLD_START=1 $(BIN)/python -m pytest -q tests/runtime/faults

predictions: setup
	$(BIN)/python benchmarks/prediction.py
	$(BIN)/python benchmarks/layouts.py

tuning: setup
	$(BIN)/python benchmarks/tuning.py $(ARGS)

tuning-on-slurm: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/tuning_on_slurm.py $(ARGS)

isolation: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/isolation.py $(ARGS)

fit: setup
	$(BIN)/python benchmarks/fit_constants.py

golden: setup
	PYTHONPATH=tests $(BIN)/python -m support.golden > tests/golden.csv

surface: setup
	PYTHONPATH=tests $(BIN)/python -m support.surface

testbeds: setup
	scripts/install_testbeds.sh $(VENV)

testbed-slurm testbed-kubernetes: testbed-%: setup
	PYTHONPATH=tests $(BIN)/python -m support.testbeds $*
