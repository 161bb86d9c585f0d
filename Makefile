PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv

# Without cached bytecode, every worker spends seconds compiling the same libraries.
unexport PYTHONDONTWRITEBYTECODE
SLOW_IMPORTS := callmesh.kafka.worker, callmesh_triage.running.demo, \
	callmesh_triage.classifier.prepare, callmesh_triage.knowledge.service, \
	callmesh_triage.ticket_api.service, callmesh_triage.helpdesk.__main__, \
	callmesh_triage.external.app, callmesh_gateway.server

.PHONY: setup bench bench-scale bench-sharing bench-steps bench-storage demo test test-examples test-full test-install test-newest simulate chaos chaos-controls chaos-schedules chaos-storage drills drills-long-calls lint lint-console schemas lock

setup: .venv/.installed

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "callmesh needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/.installed: pyproject.toml requirements.lock | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python -r requirements.lock
	$(UV) pip install --quiet --python $(BIN)/python --no-deps -e .
	@$(BIN)/python -m compileall -q shared services
	@$(BIN)/python -c 'import $(SLOW_IMPORTS)'
	@touch $@

demo: setup
	@$(BIN)/callmesh triage demo

IN_PARALLEL := -n 2 --dist loadgroup --no-loadscope-reorder

# Tests on Kafka wait for half of their time, so a third process fills two cores.
test: setup
	$(BIN)/pytest -m "not full" $(IN_PARALLEL) -n 3

# Needs the programs that .ci/run installs. Three brokers and their workers need both cores.
test-full: setup .tools/smollm.gguf .tools/console/.installed .tools/apicurio/.installed
	$(BIN)/pytest -m full $(IN_PARALLEL) --ignore tests/chaos
	$(BIN)/pytest -m full tests/chaos

# The README of the last commit, installed from a wheel and from git. It needs kcat.
test-install: setup
	$(BIN)/pytest --durations 0 tests/deploy/install_check.py

# CHECKOUTS is a folder with clones of langgraph, pydantic-ai and openai-agents-python.
test-examples: setup
	$(UV) pip install --quiet --python $(BIN)/python -c requirements.lock \
		--target .tools/examples deepagents==0.3.3
	FRAMEWORK_CHECKOUTS="$(abspath $(CHECKOUTS))" PYTHONPATH="$(CURDIR)/.tools/examples" \
		$(BIN)/pytest -rP tests/on_kafka/test_their_examples.py

# What leans on asyncio's and Faust's internals, on the newest Python.
NEWEST_TESTS ?= tests/kit tests/patterns tests/properties tests/formats tests/adapters tests/own_agents \
	tests/on_kafka/test_client.py tests/on_kafka/test_crashes.py tests/on_kafka/test_monitoring.py

test-newest: | $(UV)
	$(UV) venv --quiet --allow-existing --python python3.14 .tools/newest
	$(UV) pip install --quiet --python .tools/newest -r requirements.lock -e .
	.tools/newest/bin/pytest -m "not full" $(IN_PARALLEL) $(NEWEST_TESTS)

.tools/smollm.gguf: | $(UV)
	mkdir -p .tools
	$(UV) run --quiet --no-project --with gguf,huggingface_hub,ml_dtypes,safetensors \
		scripts/write_test_model.py $@.part
	mv $@.part $@

# A real Schema Registry.
.tools/apicurio/.installed:
	rm -rf $(@D)
	mvn -q -B org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy -DoutputDirectory=$(@D) \
		-Dartifact=io.apicurio:apicurio-registry-app:2.6.13.Final:tar.gz:all
	tar -xzf $(@D)/*.tar.gz -C $(@D) && rm $(@D)/*.tar.gz
	@touch $@

# The long proofs. Each takes minutes.
simulate chaos chaos-controls chaos-schedules chaos-storage drills drills-long-calls: export PYTHONPATH := tests

SEEDS ?= 100000
FIRST ?= 0
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

simulate: setup
	$(BIN)/python -m simulation --seeds $(SEEDS) --first $(FIRST) --jobs $(JOBS) $(if $(BLOBS),--blobs)

chaos: setup
	$(BIN)/python -m chaos.soak --plan timed $(if $(RATE),--rate $(RATE))
	$(BIN)/python -m chaos.soak --plan overloaded

chaos-controls: setup
	$(BIN)/python -m chaos.controls

chaos-schedules: setup
	$(BIN)/python -m chaos.schedules

chaos-storage: setup .tools/weed/bin/weed
	$(BIN)/python -m chaos.storage --store folder
	PATH="$$PATH:$(CURDIR)/.tools/weed/bin" $(BIN)/python -m chaos.storage --store s3

drills: setup
	$(BIN)/python -m chaos.drill_backlog
	$(BIN)/python -m chaos.drill_broker
	$(BIN)/python -m chaos.drill_outage

# DRILLS="deploy killer" chooses among them.
drills-long-calls: setup
	$(BIN)/python -m chaos.long_calls $(DRILLS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs npm. `make lint-console FIX=--write` formats the files too.
lint-console: .tools/console/.installed
	.tools/console/node_modules/.bin/biome check --error-on-warnings $(FIX)

.tools/console/.installed: Makefile
	npm install --silent --ignore-scripts --prefix $(@D) @biomejs/biome@2.6.12 axe-core@4.14.1
	@touch $@

schemas: setup
	$(BIN)/python -m scripts.write_schemas

lock: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --all-extras --group dev --universal \
		--python-version 3.11 --no-header --no-annotate -o requirements.lock

# Side by side with other runtimes. BANKING77=FOLDER adds triage's quality, and CHART=FILE an SVG.
bench: setup .tools/peers/.installed .tools/peer-servers/.installed .tools/restate/.installed
	$(BIN)/python -m benchmarks.triage_quality $(if $(BANKING77),"$(BANKING77)")
	$(BIN)/python -m benchmarks.side_by_side $(if $(CHART),--chart "$(CHART)")
	$(BIN)/python -m benchmarks.waiting

# A tenant behind another's backlog, a run that takes 200,000 signals, and a reload in `callmesh dev`.
bench-sharing: setup
	$(BIN)/python -m benchmarks.sharing.fairness
	$(BIN)/python -m benchmarks.sharing.signals
	$(BIN)/python -m benchmarks.dev_loop

# The cost of an agent's step, beside DBOS and LangGraph's Postgres saver.
bench-steps: setup .tools/peers/.installed .tools/peer-servers/.installed
	$(BIN)/python -m benchmarks.steps

# A 200 MB value on a folder and on S3, and the cost of encryption. It needs Linux.
bench-storage: setup .tools/weed/bin/weed
	PYTHONPATH=tests PATH="$$PATH:$(CURDIR)/.tools/weed/bin" $(BIN)/python -m benchmarks.storage.big_value
	$(BIN)/python -m benchmarks.storage.encryption

.tools/weed/bin/weed:
	micromamba create -y -q -p "$(CURDIR)/.tools/weed" -c conda-forge seaweedfs

# Whether cost follows open work. It takes about two hours.
bench-scale: setup
	$(BIN)/python -m benchmarks.scale.stuck
	$(BIN)/python -m benchmarks.scale.history
	$(BIN)/python -m benchmarks.scale.sleepers
	$(BIN)/python -m benchmarks.scale.stores

.tools/peers/.installed: benchmarks/side_by_side/peers.txt | $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) -r $<
	@touch $@

.tools/peer-servers/.installed:
	rm -rf $(@D)
	micromamba create -y -q -p "$(CURDIR)/$(@D)" -c conda-forge postgresql temporalio-cli=1.7.0
	@touch $@

.tools/restate/.installed:
	npm install --silent --ignore-scripts --prefix $(@D) @restatedev/restate-server@1.8.1
	@touch $@
