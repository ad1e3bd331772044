# Every target installs what it needs into .venv first.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# Through the environment and unexpanded, so that quotes and dollar signs in a task stay text.
unexport TASK
export SPRAG_TASK := $(value TASK)

.PHONY: demo run test test-live test-agents test-harbor test-cluster cluster compliance bench bench-model lint constraints

demo: .venv/installed
	@$(BIN)/sprag demo

run: .venv/installed
	@$(BIN)/sprag run --workspace "$(or $(WORKSPACE),.)" -- "$$SPRAG_TASK"

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto -q

test-live: .venv/installed-dev
	scripts/local-model $(BIN)/pytest -m live -v

# Other vendors' programs run in a network namespace that has only loopback.
test-agents: .venv/installed-dev
	npm install --silent --prefix .peers/agents @anthropic-ai/claude-code @openai/codex @google/gemini-cli acpx
	PATH="$(CURDIR)/.peers/agents/node_modules/.bin:$$PATH" unshare --net --map-root-user \
		sh -c 'ip link set lo up && $(BIN)/pytest -m agents -v tests/agents'

# Harbor needs Python 3.12, so it has a virtualenv of its own.
test-harbor: .venv/installed-dev
	test -d .peers/harbor || $(BIN)/uv venv --quiet --python '>=3.12' .peers/harbor
	$(BIN)/uv pip install --quiet --python .peers/harbor 'harbor>=0.26,<0.27'
	$(BIN)/pytest -m harbor -v tests/test_atif.py

test-cluster: .venv/installed-dev
	$(BIN)/pytest -m cluster -v

cluster: .venv/installed-dev
	@cd "$(or $(WORKSPACE),.)" && "$(CURDIR)/$(BIN)/python" "$(CURDIR)/scripts/cluster.py" $(ARGS)

compliance: .venv/installed-dev
	@$(BIN)/python -m examples.compliance_review $(ARGS)

bench: .venv/installed-dev
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/faults.py

bench-model: .venv/installed-dev
	$(if $(MODEL),,scripts/local-model) $(BIN)/python benchmarks/same_model.py $(if $(MODEL),--model "$(MODEL)") $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

constraints: .venv/installed-dev
	$(BIN)/uv pip compile --quiet --universal --all-extras --python-version 3.11 --no-header --no-annotate \
		--upgrade pyproject.toml --output-file constraints.txt

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	@touch $@
