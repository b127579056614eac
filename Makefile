# `make demo` and `make test` need only Python 3.14 or newer. Each keeps its own virtual environment.

# 3.14 comes first, since the extras cuda and onnxruntime have no build for 3.15.
PYTHON ?= $(shell for python in python3.14 python3 python3.15 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null && echo $$python && break; done)
SOURCES = api compiler differential frontends manual proofs reference spec
PYTEST_ARGS ?= -q -n auto --maxprocesses 4 --dist worksteal

extras-demo = [triton]
extras-test = [test]
extras-site = [docs]
extras-all = [benchmarks,browser,cuda,cvc5,dask,docs,lint,onnxruntime,test,triton]

.PHONY: demo test test-extras lint docs site clean FORCE
.PRECIOUS: .venv-%/bin/pip .venv-%/installed

demo: .venv-demo/published .venv-demo/installed
	@echo "== Operators, proved for every size and rank"
	.venv-demo/bin/opsem prove tile softmax attention paged_attention
	@echo; echo "== A Triton softmax: a check finds its fault, and the mended one is proved"
	.venv-demo/bin/python examples/triton_softmax.py
	@echo; echo "== Two published kernels: one has a fault, and the other is proved"
	.venv-demo/bin/python examples/published_kernels.py

.venv-demo/published: .venv-demo/bin/pip
	.venv-demo/bin/python -m pip install --quiet --no-deps liger-kernel==0.8.7 packaging
	touch $@

test: .venv-test/installed
	.venv-test/bin/pytest $(PYTEST_ARGS)

# The files in which `make test` skips something for want of an optional library.
test-extras: .venv-all/installed
	.venv-all/bin/pytest $(PYTEST_ARGS) $$(grep -rlE 'importorskip|pytest\.skip|skipif' tests --include 'test_*.py')

# mypy also reads the optional libraries.
lint: .venv-all/installed
	.venv-all/bin/ruff check .
	.venv-all/bin/ruff format --check .
	.venv-all/bin/mypy --strict -p opsem
	.venv-all/bin/lint-imports --no-cache

docs: .venv-test/installed
	.venv-test/bin/opsem docs --out docs/operators --no-site

site: .venv-site/installed
	.venv-site/bin/opsem docs --out site --site

clean:
	rm -rf .venv-all .venv-demo .venv-site .venv-test build site opsem.egg-info

.venv-%/bin/pip:
	@test -n "$(PYTHON)" || { echo "opsem needs Python 3.14 or newer: install it, or set PYTHON." >&2; exit 1; }
	$(PYTHON) -m venv .venv-$*

# A strict editable install is a tree of links under build/, so it is redone when the list of files changes.
.venv-%/installed: .venv-%/bin/pip FORCE
	@state=$$({ find $(SOURCES) -name '*.py' | sort; cat pyproject.toml; } | cksum); \
	if [ "$$state" != "$$(cat $@ 2>/dev/null)" ] || [ ! -d build ]; then \
		echo "Installing opsem in .venv-$*"; \
		.venv-$*/bin/python -m pip install --quiet -e ".$(extras-$*)" --config-settings editable_mode=strict \
		&& echo "$$state" > $@; \
	fi
