# A thin front for CMake. Each target first installs the packages that it lacks.
#
#   make                                    build into build/
#   make bench                              and run the all-reduce sweep
#   make test FILTER="all_reduce float16"   and run the tests, or only those that match
#   make clients                            run PyTorch, JAX and CuPy on the drop-in; CLIENTS=... picks cases
#   make test-torch                         test and train with the back end for PyTorch, on the CPU
#   make wheel                              build the manylinux wheel for all GPUs, and try it
#   make install PREFIX=/opt/tutti          build, and install there
#   make test-packages                      check the installed forms, pip, and the oldest glibc
#   make test-verbs                         run the collectives over soft RoCE, in qemu
#   make test-aarch64                       cross-compile the host's code, and run the protocols' tests under qemu
#   make compare NCCL=.../libnccl.so.2 NCCL_TESTS=.../build   measure beside the peers, for docs/performance.md
#   make lint
#   make clean
#
# CUDA_ARCHS="80 90" and HIP_ARCHS=gfx942 pick the GPUs to build for,
# CMAKE_FLAGS go to CMake, and BUILD names another folder.

BUILD ?= build
PREFIX ?= /usr/local
TORCH_PYTHON ?= $(BUILD)/torch/bin/python

empty :=
list = $(if $($1),'-DTUTTI_$1=$(subst $(empty) $(empty),;,$(strip $($1)))')
archs := $(call list,CUDA_ARCHS) $(call list,HIP_ARCHS)

.PHONY: all configure bench test clients install test-packages test-verbs test-aarch64 compare lint clean
.PHONY: test-torch wheel

all: configure
	@cmake --build $(BUILD)

configure:
	@scripts/install-packages build
	@$(if $(filter test,$(MAKECMDGOALS)),scripts/install-packages test)
	@cmake -S . -B $(BUILD) $(if $(wildcard $(BUILD)/CMakeCache.txt),,-G Ninja) $(archs) $(CMAKE_FLAGS)

bench: configure
	@cmake --build $(BUILD) --target product
	$(BUILD)/bin/tutti bench

test: export TEST_FILTER = $(FILTER)
test: all
	ctest --test-dir $(BUILD) --no-tests=error $(if $(FILTER),--verbose -R '^collectives\.',--output-on-failure)

clients: all
	tests/clients/run.py $(BUILD) $(CLIENTS)

$(BUILD)/torch/bin/python:
	@scripts/install-packages packages
	python3 -m venv $(BUILD)/torch
	$@ -m pip install --quiet torch numpy expecttest || { rm -r $(BUILD)/torch; false; }

test-torch: configure $(TORCH_PYTHON)
	@scripts/install-packages test
	@cmake --build $(BUILD) --target tutti_python
	for file in test_torch_calls test_torch_training torch_suite; do \
	    TUTTI_DEVICE=cpu PYTHON=$(TORCH_PYTHON) tests/python/run.sh $(BUILD) 1 $$file || exit; done

wheel: $(TORCH_PYTHON)
	@$(if $(findstring TUTTI_HIP=OFF,$(CMAKE_FLAGS)),,HIP_ARCHS=all) scripts/install-packages build
	CMAKE_ARGS="$(CMAKE_FLAGS)" scripts/build-wheel $(BUILD)
	tests/packages/wheel.sh $(BUILD)/wheel/dist/*.whl $(TORCH_PYTHON)

install: configure
	@cmake --build $(BUILD) --target product
	cmake --install $(BUILD) --prefix "$(PREFIX)"

test-packages: configure
	@scripts/install-packages packages
	tests/packages/install.sh $(BUILD)
	tests/packages/pip.sh
	tests/packages/floor.sh $(BUILD) || [ $$? = 77 ]

test-verbs: configure
	@scripts/install-packages verbs
	@cmake --build $(BUILD) --target test_net_puts test_net_verbs test_collectives
	tests/net/soft_roce.sh $(BUILD) || [ $$? = 77 ]

test-aarch64:
	@scripts/install-packages build
	tests/packages/aarch64.sh $(BUILD) || [ $$? = 77 ]

compare: configure
	@cmake --build $(BUILD) --target product
	tests/support/share_gpu.sh benchmarks/compare.py $(BUILD)/compare --build $(BUILD) \
	    $(if $(NCCL),--nccl "$(NCCL)") $(if $(NCCL_TESTS),--nccl-tests "$(NCCL_TESTS)") $(if $(RUNS),'$(RUNS)'); \
	status=$$?; benchmarks/tables.py $(BUILD)/compare docs/performance.md --build $(BUILD) && exit $$status

lint: configure
	@scripts/install-packages lint
	scripts/lint $(BUILD)

clean:
	rm -rf $(BUILD)
