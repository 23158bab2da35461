# Every target sets up what it needs, in .venv.
VENV := .venv
BIN := $(VENV)/bin
PYTHON ?= python3
RUST := Cargo.lock $(shell find crates -name Cargo.toml -o -path '*/src/*' -type f)

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: setup demo test test-install lint bench bench-gpu

setup: $(VENV)/built

$(VENV)/dependencies: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

$(VENV)/built: $(VENV)/dependencies build_backend.py $(RUST)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip install --quiet --no-build-isolation --editable ".[torch]"
	touch $@

demo: setup
	$(BIN)/python benches/against_checkpointing.py resnet50

test: setup
	cargo test --locked --workspace --all-features
	$(BIN)/python -m pytest -n auto --dist worksteal

# ROUTES=wheel picks one of wheel, sdist, git and cargo.
test-install: setup
	$(BIN)/python -m pytest -m install -k "$(ROUTES)" tests/test_install.py

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-features --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --all-features --no-deps --quiet
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

BENCHES ?= planning budgets against_checkpointing trainer host_time paper_table first_step \
	changing_shapes offloading predictions fragmentation packing deploy collectives segmenting cost_model splitting compiled \
	runtime sweep report spanning prediction scale fragmentation

bench: setup
	$(BIN)/python -m pip install --quiet --group bench
	for name in $(BENCHES); do echo "== $$name"; $(BIN)/python benches/$$name.py || exit; done

bench-gpu: setup
	$(BIN)/python -m pytest tests/test_cuda.py
	$(BIN)/python benches/gpu.py
