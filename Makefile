# Every target installs what it needs into .venv, or through apt where it says so.
PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES := $(shell find custom_ops tests benchmarks examples -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := $(filter custom_ops/%,$(CXX_SOURCES)) $(wildcard paddle_ext/_build/*.py)
PYTEST := $(BIN)/python -m pytest -q -rfEs -n 2 --dist loadgroup
# Python then compiles only the modules that are imported, once each, and pip compiles none.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install -q --no-compile
APT := $(if $(filter 0,$(shell id -u)),,sudo) apt-get
apt_install = dpkg -s $(1) >/dev/null 2>&1 || { $(APT) update -qq && $(APT) install -y -qq $(1); }

.PHONY: quick test lint docs format demo cpp-demo bench example-data package-check portability sanitize math-error cuda-check gpu-objects

quick: .venv/dev
	$(MAKE) --no-print-directory -j2 lint .venv/library
	$(PYTEST) -m "not slow"

# Installing keeps only one core busy, so the GPU kernels compile beside it.
test:
	$(MAKE) --no-print-directory -j2 .venv/dev gpu-objects
	$(MAKE) --no-print-directory -j2 lint docs .venv/library build/emulated_gpu/ops.so
	$(PYTEST)
	EMULATED_GPU=1 $(PYTEST)

build/emulated_gpu/ops.so: .venv/dev .venv/library $(filter tests/emulator/%,$(CXX_SOURCES))
	$(BIN)/python tests/emulated_gpu.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

# Zensical fails on a broken link, but only logs a malformed docstring.
docs: .venv/dev
	@mkdir -p build
	$(BIN)/zensical build --strict --clean >build/docs.log 2>&1 || { cat build/docs.log; false; }
	@! grep 'griffe:' build/docs.log

format: .venv/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_SOURCES)

demo: .venv/library
	$(BIN)/python examples/demo.py

cpp-demo: .venv/library
	test -f output/detect_cars.json || $(BIN)/python examples/detect_cars.py
	$(BIN)/python -m paddle_ext library build/library --objects build/objects
	$(BIN)/cmake -S examples/cpp -B build/cpp -Dpaddle_ext_DIR=$(CURDIR)/build/library -DPython3_EXECUTABLE=$(CURDIR)/$(BIN)/python
	$(BIN)/cmake --build build/cpp
	build/cpp/detect_cars output/detect_cars output/detect_cars.bin 3 0

bench: .venv/library
	$(BIN)/python benchmarks $(CASES)

example-data: .venv/library
	$(call apt_install,wordnet-base asterisk-core-sounds-en asterisk-core-sounds-en-wav)

package-check: .venv/dev
	$(call apt_install,g++-11 debian-archive-keyring)
	$(BIN)/python tests/package_check.py

portability:
	$(call apt_install,qemu-user g++-aarch64-linux-gnu clang)
	$(PYTHON) tests/native/standalone.py $@

sanitize math-error cuda-check:
	$(PYTHON) tests/native/standalone.py $@

gpu-objects:
	nice -n 19 $(PYTHON) tests/native/standalone.py $@

.venv/paddle:
	$(PYTHON) -m venv .venv
	$(INSTALL) paddlepaddle==3.3.1 'setuptools>=70.1'
	@touch $@

.venv/examples .venv/dev: .venv/paddle pyproject.toml setup.py
	@echo "Compiling the kernels, which takes about two minutes the first time"
	$(INSTALL) --no-build-isolation -e '.[examples,$(@F)]'
	@touch .venv/examples $@ .venv/library

# After the first install, only the files that changed are compiled.
.venv/library: $(BUILD_INPUTS) | .venv/examples
	@test -z "$$(find $(BUILD_INPUTS) -newer $@ 2>&1)" || $(BIN)/python setup.py -q build_ext --inplace
	@touch $@
