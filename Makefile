PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
KERNELS := $(wildcard kernels/cpu/csrc/*)

.PHONY: setup serve test test-models lint bench constraints

setup: .venv/.built

serve: setup
	$(BIN)/shoal serve $(MODEL) $(ARGS)

test: setup
	$(BIN)/pytest $(ARGS)

# Downloads what the tests would, so that they can run with no network.
test-models: setup
	$(BIN)/python -c 'from shoal.models.hub import locate; locate("HuggingFaceTB/SmolLM2-135M-Instruct")'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports --no-logo

bench: setup
	$(BIN)/python -m shoal.ops.bench --model $(MODEL) $(ARGS)

# Pins what is installed now. A local version such as +cpu is dropped, so the pin fits every build.
constraints: setup
	{ echo '# Written by `make constraints`.'; $(BIN)/pip freeze --exclude-editable | sed 's/+.*//'; } > constraints.txt

.venv/.created:
	$(PYTHON) -m venv .venv
	touch $@

.venv/.built: .venv/.created pyproject.toml constraints.txt $(KERNELS)
	$(BIN)/pip install --quiet --constraint constraints.txt scikit-build-core cmake ninja
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/pip install --constraint constraints.txt --no-build-isolation \
		--config-settings build-dir=build --editable '.[dev]' $(if $(wildcard $@),--quiet)
	touch $@
