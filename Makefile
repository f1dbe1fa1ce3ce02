# Each target installs what it needs into its own virtual environment.
PYTHON ?= python3
# The Hopper kernel needs a JAX that needs Python 3.12 or later.
NEW_PYTHON ?= python3.12

# Whole training runs that are slow to compile.
LONG_RUNS = $(patsubst %,tests/train/test_%.py,distillation causal ltx2 wan22)

.PHONY: demo test lint test-runs test-main-job test-docs test-new-jax test-notebook test-hosts test-kills quality benchmark compile-gpu

demo: .venv/.product
	.venv/bin/jaxvideo demo

test: .venv/.checks
	.venv/bin/pytest -q -n 2 --dist loadfile $(addprefix --ignore=,tests/quality tests/hosts tests/slow tests/docs/test_examples.py $(LONG_RUNS))

test-runs: .venv/.checks
	.venv/bin/pytest -q -n 2 --dist loadfile $(LONG_RUNS) tests/slow

lint: .venv/.checks
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/pyrefly check --python-interpreter-path .venv/bin/python
	.venv/bin/lint-imports

# The Pallas kernels in the interpreters, on the newest JAX.
test-new-jax: .venv-new/.installed
	.venv-new/bin/pytest -q -n 2 tests/attention

# From an installed wheel, through each sparse kernel. On an accelerator, install its extra in .venv-new first.
test-main-job: .venv-new/.installed
	.venv-new/bin/pip install -q --force-reinstall --no-deps .
	.venv-new/bin/python -I scripts/check_main_job.py

# The examples in the README and the manual, on tiny-wan, and their links.
test-docs: .venv/.checks
	.venv/bin/pytest -q -n 2 tests/docs

test-notebook: .venv/.checks
	.venv/bin/python scripts/run_notebook.py notebooks/quickstart.ipynb

# Real processes on loopback.
test-hosts: .venv/.checks
	.venv/bin/pytest -q tests/hosts -k "not killed_at_random"

test-kills: .venv/.checks
	KILLS=20 .venv/bin/pytest -q -s tests/hosts -k killed_at_random

quality: .venv/.checks
	.venv/bin/pytest -q -s tests/quality

benchmark: .venv/.checks
	.venv/bin/python -m benchmarks all --minutes 60

compile-gpu: .venv-gpu/.installed
	.venv-gpu/bin/python -m scripts.compile_gpu
	.venv-gpu/bin/python -m scripts.inference_memory

.venv/.product: pyproject.toml constraints/default.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -c constraints/default.txt -e .
	touch $@

.venv/.checks: .venv/.product
	.venv/bin/pip install -q -c constraints/default.txt -e ".[test,lint]"
	touch $@

.venv-new/.installed: pyproject.toml constraints/new-jax.txt
	$(NEW_PYTHON) -m venv .venv-new
	.venv-new/bin/pip install -q -c constraints/new-jax.txt . pytest pytest-xdist scikit-video
	touch $@

.venv-gpu/.installed: pyproject.toml constraints/gpu.txt
	$(NEW_PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -q -c constraints/gpu.txt -e ".[cuda]" nvidia-cuda-nvdisasm
	touch $@
