PYTHON ?= python3
ARGS ?= --env-id PongNoFrameskip-v4 --preset fast --capture-video
JOBS ?= 3
BIN := .venv/bin

.PHONY: train test lint setup

train: .venv/requirements.txt
	$(BIN)/python dqn_per_nstep.py $(ARGS)

test: .venv/requirements-dev.txt
	$(BIN)/python -m pytest tests -n $(JOBS) --dist worksteal

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/requirements-dev.txt

# A copy of a requirements file in .venv records that it has been installed.
.venv/%.txt: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	cp $< $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
