PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
CLUSTER ?= cluster/hosts.yaml
BIN := .venv/bin
FLOORS := build/floors
UV := UV_HTTP_TIMEOUT=180 $(FLOORS)/bin/uv --quiet --system-certs
FLOOR_TESTS := tests/floors tests/api/test_http_client.py tests/actors/controller/test_ray_internals.py \
	tests/actors/weights/test_trainer_group.py tests/engine/test_scheduler.py tests/engine/test_async_scheduling.py \
	tests/engine/test_memory_pressure.py tests/engine/sampling/test_sampler.py tests/engine/worker \
	$(addprefix tests/actors/weights/test_training.py::, \
		test_each_transport_gives_the_bits_of_a_fresh_start_and_no_stale_hit test_a_subset_and_deltas_change_what_they_name \
		test_calls_wait_through_a_sleep_and_wake_on_weights_that_came_meanwhile test_rollouts_from_the_async_client) \
	$(addprefix tests/models/loading/test_remote_checkpoints.py::, \
		test_a_rank_fetches_only_its_slices_and_a_node_fetches_them_once test_a_hub_that_sends_no_ranges_sends_whole_files \
		test_a_rank_outlasts_broken_replies_and_an_expired_address test_a_gated_model_needs_its_token_and_no_file_gets_it)
KERNELS := $(wildcard kernels/cpu/csrc/*.* kernels/cpu/csrc/*/*.h)
PIP := PATH="$$PWD/$(BIN):$$PATH" $(BIN)/pip install --constraint constraints.txt
INSTALL := $(PIP) --no-build-isolation --config-settings build-dir=build --editable

.PHONY: setup develop serve dist up down test test-long test-exhaustive test-cluster test-floors test-models floors soak lint bench gpu-check constraints constraints-floors proto

setup: .venv/.built

# With the test tools, and Triton and FlashInfer, which the tests check without a GPU.
develop: .venv/.developed

serve: setup
	$(BIN)/shoal serve $(MODEL) $(ARGS)

# What `ray up` sends to the nodes.
dist:
	mkdir -p dist/shoal
	rsync --archive --delete --exclude=/.git --filter=':- .gitignore' ./ dist/shoal/

up: setup dist
	$(BIN)/ray get-auth-token --generate >/dev/null
	$(BIN)/ray up --disable-usage-stats --no-config-cache $(CLUSTER) $(ARGS)

down: setup
	$(BIN)/ray down $(CLUSTER) $(ARGS)

# With no ARGS, in three processes: two of them mostly wait for Ray.
test: develop
	@$(BIN)/python -m compileall -q src/shoal src/shoal/*/  # or, with PYTHONDONTWRITEBYTECODE, each of Ray's processes would
	$(BIN)/pytest $(or $(ARGS),--numprocesses 3 --dist loadgroup -m 'not long')

# Those that take minutes each: compiling for every GPU, the soak, and the longest changes to a fleet.
test-long:
	$(MAKE) test ARGS='--numprocesses 2 --dist loadgroup -m "long and not exhaustive"'

# The other families and formats in Triton's interpreter, the other dtypes in its compiler, building a wheel, and whole
# runs of the benchmarks, evaluations and GPU checks. It takes about an hour. Run it after a change to one of those.
test-exhaustive:
	$(MAKE) test ARGS='--numprocesses 2 --dist loadgroup -m exhaustive'

# Runs `ray up` over hosts in namespaces, with no way out. It needs root, iproute2, sshd and rsync.
test-cluster: develop test-models
	unshare --net --pid --fork --kill-child --mount-proc \
		bash -c 'ip link set lo up && HF_HUB_OFFLINE=1 $(BIN)/pytest $(or $(ARGS),tests/hosts); exit $$?'

# The client's and the engine's core tests, on the oldest versions that pyproject.toml allows.
test-floors: floors
	PYTHONDONTWRITEBYTECODE= $(FLOORS)/bin/pytest $(or $(ARGS),--numprocesses 2 --dist loadgroup -m 'not long' $(FLOOR_TESTS))

# An environment with those versions and a wheel of this checkout. It takes 5 GB, since PyPI's torch comes with CUDA.
# The wheel is built where `make setup` compiled the kernels, so they are not compiled again.
floors: setup $(FLOORS)/.installed
	rm -f $(FLOORS)/*.whl
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/pip wheel --quiet --no-deps --no-build-isolation --config-settings build-dir=build --wheel-dir $(FLOORS) .
	$(UV) pip install --python $(FLOORS) --offline --no-deps --reinstall $(FLOORS)/*.whl

# Mixed traffic under kills, freezes and changes, for 30 minutes. It needs redis-server.
soak: develop
	$(BIN)/python -m tests.soak $(ARGS)

# Downloads what the tests would, so that they can run with no network.
test-models: setup
	$(BIN)/python -m tests.support.models.real

lint: develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports --no-logo

bench: setup
	$(BIN)/python -m shoal.ops.bench --model $(MODEL) $(ARGS)

# For a machine with a GPU: it needs only torch, Triton, transformers and Pillow in $(PYTHON), and builds nothing.
gpu-check:
	@PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONSAFEPATH=1 $(PYTHON) -m shoal.ops.gpu_check $(ARGS)

proto: develop $(FLOORS)/.installed
	$(FLOORS)/bin/python -m grpc_tools.protoc --proto_path=src --python_out=src src/shoal/api/rpc/shoal.proto
	$(BIN)/ruff format api/rpc && $(BIN)/ruff check --fix api/rpc && $(BIN)/ruff format api/rpc

# Pins what is installed now. A local version such as +cpu is dropped, so the pin fits every build.
# Keep Triton at the version that torch's CUDA build asks for.
constraints: develop
	{ echo '# Written by `make constraints`.'; $(BIN)/pip freeze --exclude-editable | sed 's/+.*//'; } > constraints.txt

# Pins each direct dependency at its floor, and the others at their newest.
constraints-floors: $(FLOORS)/bin/uv
	{ echo '# Written by `make constraints-floors`.'; \
		$(UV) pip compile --python $(FLOORS) --resolution lowest-direct --no-header --no-annotate --group floors pyproject.toml; \
	} > $(FLOORS)/pins && mv $(FLOORS)/pins constraints-floors.txt

.venv/.created:
	$(PYTHON) -m venv .venv
	touch $@

.venv/.built: .venv/.created pyproject.toml constraints.txt $(KERNELS)
	$(PIP) --quiet scikit-build-core cmake ninja
	$(INSTALL) . $(if $(wildcard $@),--quiet)
	touch $@

.venv/.developed: .venv/.built
	$(INSTALL) '.[dev,bench,cuda,eval,mooncake,tracing]' $(if $(wildcard $@),--quiet)
	touch $@

$(FLOORS)/bin/uv:
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install --quiet --constraint constraints-floors.txt uv

$(FLOORS)/.installed: $(FLOORS)/bin/uv pyproject.toml constraints-floors.txt
	$(UV) pip install --python $(FLOORS) --constraint constraints-floors.txt --group floors --requirement pyproject.toml
	touch $@
