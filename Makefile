# make setup          build .venv
# make demo           fine-tune flan-t5-small on examples/, or on TRAIN=train.tsv DEV=dev.tsv
# make test           style, types and tests, on both stacks
# make test-newest    the tests on the newest release of every library
# make test-processors    the AVX-512 and NEON kernels, emulated
# make bench          DATA=folder: speed and memory against transformers and CTranslate2

PYTHON ?= python3
CLASSIC_PYTHON ?= $(shell .ci/find-classic-python)
CONSTRAINTS = constraints/$$(.venv/bin/python .ci/stack.py).txt
NEWEST ?= .venv-newest
TRAIN ?= examples/train.tsv
DEV ?= examples/dev.tsv

C_FILES = $(wildcard allennlp_t5heads/engine/*.[ch])
INSTALL_INPUTS = setup.py allennlp_t5heads.pth $(C_FILES) $(wildcard constraints/*.txt)
ALLENNLP = --no-deps allennlp==2.10.1 allennlp-models==2.10.1
CLASSIC_TESTS = $(shell grep '^tests/' tests/classic.txt)
ONE_THREAD = OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false

.PHONY: setup demo test lint test-current test-classic test-newest test-processors bench

setup: .venv/.installed

.venv/.installed: $(INSTALL_INPUTS)
	@test -x .venv/bin/pip || { $(PYTHON) .ci/stack.py >/dev/null && $(PYTHON) -m venv .venv; }
	.venv/bin/pip install --progress-bar off -c $(CONSTRAINTS) -e '.[test,lint]'
	.venv/bin/pip install --quiet $(ALLENNLP)
	touch $@

.venv-classic/.installed: $(INSTALL_INPUTS)
	test -x .venv-classic/bin/pip || "$(CLASSIC_PYTHON)" -m venv .venv-classic
	.venv-classic/bin/pip install --quiet --upgrade pip
	.venv-classic/bin/pip install --quiet -c constraints/classic.txt -e '.[test]'
	touch $@

demo: setup
	@test "$(filter file,$(origin TRAIN))" = "$(filter file,$(origin DEV))" || \
	    { echo "Give both files: make demo TRAIN=train.tsv DEV=dev.tsv" >&2; exit 2; }
	@n=1; while test -e runs/demo-$$n; do n=$$((n + 1)); done; set -x; \
	TRAIN="$(TRAIN)" DEV="$(DEV)" .venv/bin/allennlp train examples/demo.jsonnet -s runs/demo-$$n

test:
	@$(MAKE) --no-print-directory --jobs=2 --keep-going test-current test-classic lint

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(C_FILES)
	.venv/bin/mypy

test-current: setup
	$(ONE_THREAD) .venv/bin/python -m pytest -q --numprocesses=2 --dist=loadfile

# Its report is printed in one piece, as the other stack is printing too.
test-classic:
	@if [ -z "$(CLASSIC_PYTHON)" ]; then \
	    echo "THE CLASSIC STACK WAS NOT TESTED: no Python 3.8, 3.9 or 3.10 is on PATH or under pyenv."; \
	    echo "Name one with: make test CLASSIC_PYTHON=/path/to/python"; \
	    exit 0; \
	fi; \
	$(MAKE) --no-print-directory --silent .venv-classic/.installed || exit; \
	report=$$($(ONE_THREAD) .venv-classic/bin/python -m pytest -q -p no:cacheprovider $(CLASSIC_TESTS) 2>&1); \
	status=$$?; \
	printf '\nThe classic stack, %s:\n%s\n' "$$(.venv-classic/bin/python --version)" "$$report"; \
	exit $$status

# Not part of `make test`: its result changes from day to day. uv, as it upgrades all in seconds.
test-newest:
	test -x $(NEWEST)/bin/pip || $(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade uv
	$(NEWEST)/bin/python -m uv pip install --upgrade -e '.[test]'
	$(NEWEST)/bin/python -m uv pip install $(ALLENNLP)
	$(ONE_THREAD) $(NEWEST)/bin/python -m pytest -q $(or $(TESTS),--numprocesses=2 --dist=loadfile)

# It needs qemu-aarch64 and aarch64-linux-gnu-gcc.
test-processors: setup
	for kernels in avx512 neon; do \
	    TEST_ENGINE=$$kernels .venv/bin/python -m pytest -q tests/engine/test_against_modules.py || exit; \
	done

bench: setup
	@test -n "$(DATA)" || { echo "Say where the data is: make bench DATA=folder" >&2; exit 2; }
	.venv/bin/pip install --quiet -c $(CONSTRAINTS) -e '.[bench]'
	.venv/bin/python benchmarks/decode.py --data "$(DATA)"
	.venv/bin/python benchmarks/search_options.py --data "$(DATA)"
	.venv/bin/python benchmarks/serve.py --data "$(DATA)"
	.venv/bin/python benchmarks/train.py --data "$(DATA)"
	.venv/bin/python benchmarks/lora.py --data "$(DATA)"
	.venv/bin/python benchmarks/billion.py --data "$(DATA)"
	.venv/bin/python benchmarks/sharding.py --data "$(DATA)"
	.venv/bin/python benchmarks/memory.py --data "$(DATA)"
