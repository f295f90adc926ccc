# Each target sets up .venv first, if it is missing or out of date.
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses=4 --dist=loadgroup
# The tests compile hundreds of small steps and hardly run them, so XLA skips tuning its machine code.
QUICK_XLA := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false \
	--xla_cpu_parallel_codegen_split_count=1
CPU_FEATURES := import numpy; print(*numpy.show_config("dicts")["SIMD Extensions"].get("found", []))

.PHONY: demo test test-slow test-plain-cpu test-tfx lint setup

demo: $(READY)
	$(BIN)/tfdpsc run --output_dir=out/demo

test: $(READY)
	XLA_FLAGS='$(QUICK_XLA)' $(PYTEST) -m 'not slow'

# The slow tests, and the engines' again, compiled as they are for users.
test-slow: $(READY)
	$(PYTEST) -k 'slow or clipping'

# What is stored must not rest on last bits. So again, without NumPy's code for this processor.
test-plain-cpu: $(READY)
	NPY_DISABLE_CPU_FEATURES="$$($(BIN)/python -c '$(CPU_FEATURES)')" XLA_FLAGS='$(QUICK_XLA)' \
		$(PYTEST) -m 'not slow' tests/compatibility tests/data/test_cache_keys.py \
		tests/selection/test_class_certificates.py::test_no_lead_can_equal_an_edge

# The TFX component, on the real TFX. That pins other versions, so it gets a venv of its own.
test-tfx:
	XLA_FLAGS='$(QUICK_XLA)' .ci/tfx

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(READY)

# uv uses the machine's Python 3.11, or downloads one: the newest that tensorflow-privacy supports.
$(READY): pyproject.toml setup.py constraints.txt
	.ci/uv venv --quiet --allow-existing --python 3.11 .venv
	.ci/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
		--constraint constraints.txt --editable '.[dev,hub]'
	touch $@
