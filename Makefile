PYTHON ?= python$(shell cat .python-version)
ARGS ?= --env-id PongNoFrameskip-v4 --preset fast --capture-video
JOBS ?= 3
SCOPE ?= --thorough
BIN := .venv/bin

.PHONY: train test lint setup

train: .venv/requirements.txt
	$(BIN)/python dqn_per_nstep.py $(ARGS)

test: .venv/box2d
	$(BIN)/python -m pytest tests -n $(JOBS) --dist worksteal $(SCOPE)

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/box2d

# A copy of a requirements file in .venv records that it has been installed.
.venv/%.txt: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	cp $< $@

# CarRacing's physics is built from source. That needs a C++ compiler, and swig, which pip's isolation would hide.
# If it fails, its tests skip.
.venv/box2d: .venv/requirements-dev.txt
	-PATH="$(CURDIR)/$(BIN):$$PATH" CXXFLAGS="-O1 -g0" pip install --quiet --no-build-isolation box2d-py==2.3.8
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { echo "Python 3.14 is needed: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv .venv
