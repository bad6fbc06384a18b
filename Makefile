PYTHON ?= python3
BIN := .venv/bin
# The tested versions are for Linux on x86-64. Elsewhere some have no build, so pip chooses within the ranges.
LOCK ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),-c requirements.lock)

.PHONY: run test test-all lock test-gpu lint benchmark benchmark-gpu

run: .venv/installed
	$(BIN)/grpo-lab serve --open

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" tests/unit tests/integration

test-all: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-gpu: .venv/installed-dev
	TEST_DEVICE=cuda $(BIN)/python -m pytest tests/unit/test_fast_path.py tests/integration/test_trainer_against_trl.py tests/integration/test_training.py tests/integration/test_episodes.py \
		tests/integration/test_vision.py tests/integration/test_training_variants.py tests/integration/test_quantization.py tests/integration/test_backends.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	for shape in long-prompts long-completions episodes image; do $(BIN)/python -m benchmarks.step_time --shape $$shape || exit; done
	$(BIN)/python -m benchmarks.evaluation_time

benchmark-gpu: .venv/installed
	for shape in long-prompts long-completions; do $(BIN)/python -m benchmarks.step_time --shape $$shape \
		--model Qwen/Qwen2.5-1.5B-Instruct --change '{"prompts": 8}' --micro-batches 16 8 || exit; done

# The newest releases that the requirements admit. Commit the result once `make test-all` passes on it.
lock: .venv/installed
	$(BIN)/pip install --upgrade --upgrade-strategy eager -e '.[dev]'
	$(BIN)/pip freeze --exclude-editable > requirements.lock

.venv/installed: pyproject.toml requirements.txt requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "GRPO Lab needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(LOCK) -e .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt requirements-openenv.txt requirements-trackers.txt
	$(BIN)/pip install $(LOCK) -e '.[dev]'
	touch $@
