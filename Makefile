PYTHON ?= python3
BIN := .venv/bin
# A machine with a GPU may have no network, so its targets install nothing.
ON_A_GPU := PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON))
PRINT_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
# The tests' models are too small to use several threads, so each core runs tests of its own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# Packages are installed without bytecode. Python writes it for the few modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit test-full test-cluster test-kubeflow bench bench-objectives bench-gpu bench-ranks bench-memory bench-generate bench-data bench-start bench-busy test-gpu check generate tools environment nemo-environment

demo: .venv/train.installed
	$(BIN)/kfp-finetune run --config examples/bike_shop.yaml --output out

test: environment check tools
	$(PYTEST) -m "not slow and not cluster and not kubeflow"

# The quickest part of `make test`. It needs no network, MinIO or browser.
test-unit: environment
	$(PYTEST) -m "not integration and not slow and not cluster and not kubeflow"

# The slow tests: clean installs, the notebooks and every launcher.
test-full: environment tools .tools/mlflow/installed nemo-environment
	$(PYTEST) -m slow

# These start a real API server and a node, or use the node in KFP_FINETUNE_TEST_KUBECONFIG.
# Each worker starts the servers that its files need, so a file stays with one worker.
test-cluster: environment tools
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/cluster --verbose --numprocesses 2 --dist loadfile

# These need an installed Kubeflow. Its runs mostly wait for Argo, so several go at once.
test-kubeflow: environment
	@PYTHONPATH=tests $(BIN)/python -m support.kubeflow
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/kubeflow --verbose --numprocesses 4 --dist worksteal

test-gpu:
	$(ON_A_GPU) -m pytest -m gpu tests/worker/test_device_check.py

bench: .venv/dev.installed
	$(BIN)/python benchmarks/train_speed.py

bench-objectives: .venv/dev.installed
	$(BIN)/python benchmarks/objective_speed.py

bench-gpu:
	$(ON_A_GPU) benchmarks/gpu.py

bench-start: .venv/dev.installed
	$(BIN)/python benchmarks/start_up.py

bench-busy: .venv/dev.installed
	$(BIN)/python benchmarks/busy_machine.py

bench-ranks bench-memory bench-generate: bench-%: .venv/dev.installed
	$(BIN)/python benchmarks/$*.py

# A real MLflow server for the tests. It pins packages of its own.
.tools/mlflow/installed: | tools
	$(PYTHON) -m venv .tools/mlflow
	.tools/mlflow/bin/python -m pip install --quiet --no-compile "mlflow>=3,<4"
	touch $@

# NeMo AutoModel, for the tests. It sees our environment, and holds only the packages that differ.
nemo-environment: .tools/nemo/installed

.tools/nemo/installed: images/nemo.txt .venv/dev.installed
	$(BIN)/python -m venv --clear --without-pip .tools/nemo
	$(BIN)/python -c '$(PRINT_PACKAGES)' >"$$(.tools/nemo/bin/python -c '$(PRINT_PACKAGES)')/ours.pth"
	.tools/nemo/bin/python -m pip install --quiet --no-compile --no-deps --ignore-installed --requirement $<
	touch $@

bench-data: .venv/dev.installed
	$(BIN)/python benchmarks/prepare_data.py

check: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The files that are derived from the code. A test fails when one is stale.
generate: .venv/dev.installed
	$(BIN)/python scripts/write_signatures.py
	$(BIN)/python scripts/compile_yaml.py
	$(BIN)/python scripts/reference_docs.py

environment: .venv/dev.installed

tools:
	scripts/install-test-tools.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

# torch goes first and pinned, or the resolver takes the newest build that the range allows.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
