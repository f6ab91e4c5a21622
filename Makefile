PYTHON ?= python3
BIN := .venv/bin
PYTEST_FLAGS := -n 2 --dist worksteal

# Without cached bytecode, every process that a test starts would compile foveal again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-gpu test-oldest test-readme lint bench experiments

demo: .venv/has-foveal
	$(BIN)/foveal train

test: .venv/has-dev
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not slow"

test-slow: .venv/has-dev
	$(BIN)/pytest $(PYTEST_FLAGS) -m slow

test-all: .venv/has-dev
	$(BIN)/pytest $(PYTEST_FLAGS)

# GPU_FLAGS=--pretend tries the path on a machine with no GPU.
test-gpu: .venv/has-dev .venv/has-bench
	$(BIN)/python benchmarks/gpu.py $(GPU_FLAGS)

# Each dependency at the lowest version that pyproject.toml allows, under today's test tools.
test-oldest: .venv-oldest/has-dev
	.venv-oldest/bin/pytest $(PYTEST_FLAGS) -m "not slow"

.venv-oldest/has-dev: pyproject.toml | .venv/has-dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest --resolution lowest-direct \
		--editable ".[dicom,excel,onnx,serve,tensorboard,tiff,wandb]"
	$(BIN)/uv pip install --quiet --python .venv-oldest --editable ".[test]"
	touch $@

test-readme: .venv/has-dev
	$(BIN)/python -m tests.readme_commands wheel
	$(BIN)/python -m tests.readme_commands git

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python benchmarks/step_overhead.py
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/vim_step.py
	$(BIN)/python benchmarks/mae_step.py
	$(BIN)/python benchmarks/mask_head.py
	$(BIN)/python benchmarks/loader.py $(PHOTOS)
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/survey.py
	$(BIN)/python benchmarks/box_scores.py
	$(BIN)/python benchmarks/neighbours.py
	$(BIN)/python benchmarks/predict_start.py
	$(BIN)/python benchmarks/serving.py

# Hours of training, most of it on Debian's dataset-fashion-mnist. The variables list data.
experiments: .venv/has-bench
	$(BIN)/python benchmarks/small_images.py
	$(BIN)/foveal train cgformer-small --out runs/shapes
	$(BIN)/python benchmarks/referring.py runs/shapes
	$(BIN)/python benchmarks/distillation.py
	$(BIN)/python benchmarks/mae_transfer.py
	$(BIN)/python benchmarks/token_memory.py
	$(BIN)/python benchmarks/startup.py runs/million
	$(BIN)/python benchmarks/parquet.py runs/parquet
ifdef DOMAINS
	$(BIN)/python benchmarks/domains.py $(DOMAINS)
	$(BIN)/python benchmarks/domains.py $(DOMAINS) --budget 10
	$(BIN)/python benchmarks/students.py $(DOMAINS)
endif
ifdef CLASSES
	$(BIN)/python benchmarks/audit.py $(CLASSES)
	$(BIN)/python benchmarks/trust.py $(CLASSES)
endif
	for data in $(MASKS); do $(BIN)/python benchmarks/masks.py $$data; done
	for data in $(BOXES); do $(BIN)/python benchmarks/boxes.py $$data; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-foveal: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ .venv/has-foveal
