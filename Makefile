PYTHON ?= python3
# Tests spend much of their time waiting for servers and pods, so three workers are needed to keep two cores busy.
WORKERS ?= 3
BIN := .venv/bin
VENV := .venv/.installed
PROGRAMS := .tools/programs/.installed
MODELS := .tools/models/.installed

.PHONY: charts docs test-install help install programs demo test test-gpu lint format chaos bench quality lock

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

install: $(VENV) ## Install genk8s and its development tools in .venv

# The lock is given as constraints, so that pip adds the CUDA libraries only beside a torch build that needs them.
$(VENV): pyproject.toml requirements.lock images/without-dependencies.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint requirements.lock --editable '.[dev]'
	$(BIN)/pip install --quiet $(PIP_FLAGS) --no-deps --requirement images/without-dependencies.txt
	rm -rf .venv/lib/python3*/site-packages/tests # torch-fidelity's own tests, which would hide ours
	touch $@

programs: $(PROGRAMS) ## Install the servers and tools that the tests use in .tools

$(PROGRAMS): scripts/install-programs.sh
	scripts/install-programs.sh .tools
	touch $@

$(MODELS): Makefile | $(VENV)
	$(BIN)/python -c "from huggingface_hub import snapshot_download; \
		[snapshot_download(name, cache_dir='$(@D)', allow_patterns=['*.json', '*.txt', '*.safetensors'], \
		ignore_patterns='*/*') for name in ('facebook/dinov2-small', 'distilbert/distilgpt2', 'google/flan-t5-small')]"
	touch $@

demo: $(VENV) ## Train RandAR on handwritten digits and draw samples
	$(BIN)/genk8s run randar --out runs/demo
	$(BIN)/genk8s sample runs/demo --count 100 --out samples/demo
	$(BIN)/genk8s report runs/demo --out samples/demo/report.html

test: $(VENV) $(PROGRAMS) $(MODELS) ## Run the tests that need no cluster
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal $(PYTEST_FLAGS)

test-gpu: $(VENV) ## Run the tests that need a GPU, and time each main preset (ONLY="family ..." times only those)
	$(BIN)/python -m benchmarks.gpu $(SETTINGS) $(if $(BUDGET),--budget $(BUDGET)) $(if $(ONLY),--only $(ONLY))

test-install: $(VENV) $(PROGRAMS) ## Install the wheel and a git URL outside the checkout, and use them (DEMO="family ..." adds demos)
	$(BIN)/pytest tests/install/check.py $(PYTEST_FLAGS)

chaos: $(VENV) $(PROGRAMS) $(MODELS) ## Run every fault case, random schedules of faults, and the other long cases
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not cluster' tests/faults
	$(BIN)/pytest --numprocesses 2 -m 'chaos and not cluster' --ignore tests/faults --ignore tests/drill

bench: $(VENV) $(PROGRAMS) $(MODELS) ## Run the benchmarks and write docs/benchmarks.md and the README's table (ONLY="name ..." picks some)
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[bench]'
	$(BIN)/pip install --quiet --no-deps litdata==0.2.78
	$(BIN)/python -m benchmarks $(ONLY)

quality: $(VENV) $(MODELS) ## Train each demo and check its quality threshold (ONLY="name ..." picks some of quality/)
	$(BIN)/python -m quality $(ONLY)

lint: $(VENV) ## Check style, types and import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV) ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

charts: $(VENV) ## Rewrite the charts' schemas, tables and dashboards, their list of settings, and k8s/examples
	$(BIN)/python charts/generate.py
	$(BIN)/python scripts/dashboards.py

docs: $(VENV) ## Rewrite docs/reference from the code
	$(BIN)/python scripts/reference.py

lock: ## Pin what .venv holds now in requirements.lock
	{ echo '# Written by `make lock`.'; $(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//'; } >requirements.lock
	$(MAKE) image-requirements

include k8s/cluster.mk
