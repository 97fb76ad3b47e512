PYTHON ?= python3
DEVICE ?= cuda
CLUSTER ?= cluster
LOCAL := not cluster and not extras and not slow
BIN := .venv/bin
EXTRAS := .venv-extras/bin
LOWEST := .venv-lowest/bin

# Hundreds of processes start in the tests, and each would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all test-engine test-extras test-cluster test-lowest test-gpu lint site docs bench wheel

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# torchvision must match its torch, so all that needs it has an environment of its own.
.venv-extras/installed: pyproject.toml constraints-extras.txt
	$(PYTHON) -m venv .venv-extras
	$(EXTRAS)/pip install --quiet --constraint constraints-extras.txt \
		--editable '.[vision,text,laplace,lightning,transformers,onnx,serve]' datasets 'moto[server]' swa-gaussian pytest pytest-timeout hypothesis
	touch $@

demo: .venv/installed
	$(BIN)/swag-dist train configs/demo.yaml --no-ray

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -m '$(LOCAL) and not long'

test-all: test
	$(BIN)/pytest -n 2 --dist loadfile -m '$(LOCAL) and long'

# The engine's quick tests, in a copy from which automl/ has been deleted.
test-engine: .venv/installed
	rm -rf build/engine && mkdir -p build/engine
	cp -r swag_dist tests configs docs examples benchmarks pyproject.toml build/engine
	rm -r build/engine/swag_dist/automl build/engine/tests/automl
	cd build/engine && PYTHONPATH=$$PWD ../../$(BIN)/pytest -n 2 --dist loadfile \
		-m '$(LOCAL) and not long and not automl' $(addprefix tests/,core training inference service library)

test-extras: .venv-extras/installed
	$(EXTRAS)/pytest -m extras tests/extras tests/cluster/test_own_training.py

# The doctor's tests run alone, as it would rightly name a worker that another test slows down.
test-cluster: .venv/installed
	$(BIN)/pytest -m '$(CLUSTER)' -n 2 --dist loadgroup --ignore tests/cluster/test_doctor.py
	$(BIN)/pytest -m '$(CLUSTER)' tests/cluster/test_doctor.py

# Each dependency at the lowest version that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	$(LOWEST)/pip install --quiet uv
	$(LOWEST)/uv pip install --quiet --python $(LOWEST)/python --resolution lowest-direct \
		--editable '.[text,serve,onnx,optuna]'
	$(LOWEST)/pip install --quiet hatchling hypothesis mapie 'moto[server]' python-calamine pytest pytest-timeout pytest-xdist torchmetrics
	$(LOWEST)/pytest -n 2 --dist loadfile
	$(LOWEST)/pytest -m extras tests/extras/test_encoders.py tests/extras/test_language_model.py

# It installs nothing, so that it works offline: PYTHON needs a CUDA build of torch, and pytest.
test-gpu:
	$(PYTHON) -m benchmarks.gpu --device $(DEVICE)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `site/` gets the manual, with search. A broken link fails the build.
site: .venv/installed
	$(BIN)/mkdocs build --strict

docs: .venv/installed
	$(BIN)/python docs/make_configuration.py > docs/reference/configuration.md
	$(BIN)/python docs/make_commands.py > docs/reference/commands.md

bench: .venv/installed .venv-extras/installed
	$(EXTRAS)/python -m benchmarks.library
	$(EXTRAS)/python -m benchmarks.library --layer 2500000
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.job
	$(BIN)/python -m benchmarks.estimates
	$(EXTRAS)/python -m benchmarks.workloads
	$(BIN)/python -m benchmarks.fsdp
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.classes
	$(EXTRAS)/python -m benchmarks.prediction
	$(EXTRAS)/python -m benchmarks.photos
	$(BIN)/python -m benchmarks.feeding draws
	$(BIN)/python -m benchmarks.feeding checkpoints
	$(BIN)/python -m benchmarks.serving

wheel: .venv/installed
	$(BIN)/python -m build --wheel
