VERSION_CHECK := import sys; sys.exit(sys.version_info < (3, 14))
PRINT_VERSION := import sys; print("%d.%d" % sys.version_info[:2])
# The version in .python-version comes first, because lmms-eval's dependencies have no wheels for later ones.
PYTHON_CANDIDATES := python$(shell cat .python-version) python3 python3.15
PYTHON ?= $(firstword $(foreach name,$(PYTHON_CANDIDATES),$(shell $(name) -c '$(VERSION_CHECK)' 2>/dev/null && echo $(name))) python3)
BIN := .venv/bin
INSTALLED := .venv/.installed
# Nothing is compiled: the three exceptions are pure Python, and publish no wheel.
PIP_INSTALL := $(BIN)/python -m pip install --constraint constraints.txt \
	--only-binary :all: --no-binary docopt,transformers-stream-generator,zss

# In seconds. This overrides the environment, since a very large value overflows the HTTP client's timer.
export HF_HUB_ETAG_TIMEOUT := 600

.PHONY: install install-extras check-python quickstart test lint api-reference bench bench-generation bench-serving bench-codebook bench-haplovl bench-training evidence

install: $(INSTALLED)

# An existing .venv keeps its interpreter. It is refused if that is too old, or differs from an explicit PYTHON.
check-python:
	@if [ ! -e .venv/pyvenv.cfg ]; then \
		$(PYTHON) -c '$(VERSION_CHECK)' || { \
			echo "PixelVL requires Python 3.14 or later. Install it, or pass its path: make PYTHON=path/to/python" >&2; exit 1; }; \
	elif ! $(BIN)/python -c '$(VERSION_CHECK)' 2>/dev/null; then \
		echo ".venv does not run Python 3.14 or later. Remove it, and run make again: rm -rf .venv" >&2; exit 1; \
	elif [ "$(origin PYTHON)" = "command line" ] && \
		[ "$$($(PYTHON) -c '$(PRINT_VERSION)')" != "$$($(BIN)/python -c '$(PRINT_VERSION)')" ]; then \
		echo ".venv has another Python version than $(PYTHON). Remove it, and run make again: rm -rf .venv" >&2; exit 1; \
	fi

$(INSTALLED): pyproject.toml constraints.txt | check-python
	[ -x $(BIN)/pip ] || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable '.[dev,faiss,video]'
	touch $@

quickstart: install
	$(BIN)/pixelvl quickstart

# Only for the tests: lmms-eval is large, and bitsandbytes looks for a kernel on the Hub at the start of any LoRA run.
# lmms-eval's dependencies have no wheels for Python 3.15, where its tests are skipped.
TEST_EXTRAS = demo,gguf,qlora,tracking$(shell $(BIN)/python -c 'import sys; print(",eval" if sys.version_info < (3, 15) else "")')
$(INSTALLED)-extras: $(INSTALLED)
	$(PIP_INSTALL) --editable '.[$(TEST_EXTRAS)]'
	touch $@

install-extras: $(INSTALLED)-extras

test: install-extras
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api-reference: install
	$(BIN)/python scripts/build_api_reference.py

# The benchmarks import each other's modules and the tests' helpers. Baselines get huge pages, as `pixelvl` does.
BENCH := THP_MEM_ALLOC_ENABLE=1 PYTHONPATH=benchmarks/features:benchmarks/codebook:benchmarks/haplovl:benchmarks/training:tests/helpers $(BIN)/python

bench: $(INSTALLED)-extras
	$(BENCH) benchmarks/features/table.py $(ONLY)

bench-generation: install
	$(BENCH) benchmarks/generation/cpu_chat.py --compile $(if $(GGUF),--gguf "$(GGUF)")
	$(if $(CHARTS),$(BENCH) benchmarks/generation/accuracy.py "$(CHARTS)")

bench-serving: install
	$(if $(PHOTOS),,$(error Name a directory of photographs: make bench-serving PHOTOS=path))
	$(BENCH) benchmarks/serving/throughput.py "$(PHOTOS)" $(FLAGS)

bench-codebook: install
	$(if $(PHOTOS),,$(error Name a directory of a few hundred photographs: make bench-codebook PHOTOS=path/to/photos))
	for name in encode projection fit algorithm memory update; do \
		$(BENCH) benchmarks/codebook/$$name.py "$(PHOTOS)" runs/bench || exit; \
	done

bench-haplovl: install
	$(if $(COCO),,$(error Name a small directory in COCO's layout: make bench-haplovl COCO=path/to/coco))
	$(BENCH) benchmarks/haplovl/conversion.py
	$(BENCH) benchmarks/haplovl/stages.py "$(COCO)" runs/bench/haplovl $(FLAGS)
	$(BENCH) benchmarks/haplovl/warm_start.py "$(COCO)" runs/bench/haplovl $(FLAGS)

bench-training: install
	$(if $(COCO),,$(error Name a small directory in COCO's layout: make bench-training COCO=path/to/coco))
	$(BENCH) benchmarks/training/lora.py "$(COCO)"
	$(BENCH) benchmarks/training/large_data.py "$(COCO)" runs/bench/large-data
	$(BENCH) benchmarks/training/memory_estimate.py "$(COCO)"
	$(BENCH) benchmarks/training/pixel_supervision.py "$(COCO)"

evidence: install
	$(if $(DATA),,$(error Name a directory that holds photos, coco, charts and pope: make evidence DATA=path/to/data))
	$(BIN)/python benchmarks/evidence/pixel_learning.py "$(DATA)" runs/evidence/learning
	$(BIN)/python benchmarks/evidence/study.py "$(DATA)" runs/evidence/study
	$(BIN)/python benchmarks/evidence/stock_families.py "$(DATA)" runs/evidence/stock
