#!/bin/sh
# Checks our declarations of HIP against the headers in $ROCM_PATH, or in /opt/rocm.
set -eu
here=$(dirname "$0")
include=${ROCM_PATH:-/opt/rocm}/include
if [ ! -e "$include/hip/hip_ext.h" ]; then
    echo "Skipped: there are no HIP headers in $include"
    exit 77
fi
"${CXX:-c++}" -std=c++17 -fsyntax-only -D__HIP_PLATFORM_AMD__ -isystem "$include" -I"$here/../../src" "$here/abi.cpp"
