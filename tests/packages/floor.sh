#!/bin/bash
# Builds with the oldest that we support, GCC 8, glibc 2.28 and the headers of Linux 4.18, and runs on that glibc.
# They come from conda-forge, and are kept in the build folder.
#   floor.sh BUILD_FOLDER
floor=$(realpath "$1")/floor
# shellcheck source=tests/packages/common.sh
. "$(dirname "$0")/common.sh"

if [ "$(uname -m)" != x86_64 ] || ! command -v micromamba >/dev/null; then
    echo "Skipped the build for glibc 2.28: it needs x86-64, and micromamba to install the sysroot"
    exit 77
fi
cc=$floor/bin/x86_64-conda-linux-gnu-gcc
[ -x "$cc" ] || quietly micromamba create --yes --prefix "$floor" --channel conda-forge \
    gcc_impl_linux-64=8 sysroot_linux-64=2.28 kernel-headers_linux-64=4.18 expat=2.2.10 json-c=0.16 rdma-core

libc=$(realpath "$("$cc" -print-sysroot)/lib64")
quietly cmake -S "$root" -B build -G Ninja -DCMAKE_BUILD_TYPE=None -DTUTTI_WERROR=ON -DTUTTI_CUDA=OFF -DTUTTI_HIP=OFF \
    -DTUTTI_TESTS=OFF -DCMAKE_C_COMPILER="$cc" -DCMAKE_PREFIX_PATH="$floor" -DCMAKE_SHARED_LINKER_FLAGS=-Wl,--no-undefined \
    -DCMAKE_EXE_LINKER_FLAGS="-Wl,--dynamic-linker=$libc/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath=$libc"
quietly cmake --build build

loaded=$(LD_TRACE_LOADED_OBJECTS=1 build/bin/tutti)
[[ $loaded == *"$libc/libc.so.6"* ]] || fail "the command does not run on the old glibc: $loaded"
check_command build/bin/tutti
passed "GCC $("$cc" -dumpfullversion), glibc 2.28"
