#!/bin/bash
# pip gives the module, the command and the drop-ins: from a folder, from git, and from a wheel. The builds leave out
# CUDA and optimisation, and only the first compiles: the others find its objects in a cache.
# shellcheck source=tests/packages/common.sh
. "$(dirname "$0")/common.sh"
export CMAKE_ARGS="-DTUTTI_CUDA=OFF -DTUTTI_HIP=OFF" SKBUILD_CMAKE_BUILD_TYPE=None PIP_DISABLE_PIP_VERSION_CHECK=1
# The build folder lies at the same place in pip's clone as in the checkout, so the cache sees the same relative paths.
export SKBUILD_BUILD_DIR=build/pip CMAKE_C_COMPILER_LAUNCHER=ccache CCACHE_DIR=$scratch/cache CCACHE_BASEDIR=$root
rm -rf "${root:?}/$SKBUILD_BUILD_DIR"

python3 -m venv venv
PATH=$scratch/venv/bin:$PATH

check_pip() {
    quietly pip install "$1"
    check_command tutti
    check_example tutti python "$root/examples/all_reduce.py"
    passed "pip install $1"
}

TMPDIR=$scratch CCACHE_BASEDIR=$scratch check_pip "git+file://$root"
quietly pip uninstall --yes tutti-ccl

check_pip "$root"
quietly pip uninstall --yes tutti-ccl

quietly pip wheel --no-deps --wheel-dir wheels "$root"
rm -r "${root:?}/$SKBUILD_BUILD_DIR"
unset SKBUILD_BUILD_DIR
check_pip wheels/tutti_ccl-*-cp39-abi3-*.whl
check_prefix "$(python -c 'import tutti; print(tutti.__path__[0])')"
quietly python -m tutti.bench -e 64K
quietly tutti run -n 3 python -B "$root/tests/python/test_calls.py"
passed "C programs, the benchmark and the module's tests on the wheel"

if CMAKE_ARGS="-DCMAKE_FIND_ROOT_PATH=$scratch/nothing -DCMAKE_FIND_ROOT_PATH_MODE_LIBRARY=ONLY" \
    pip wheel --no-deps "$root" >log 2>&1 || ! grep -q libexpat1-dev log || ! grep -q libjson-c-dev log; then
    cat log
    fail "a build without the parsers must name their packages"
fi
passed "missing packages are named"
