#!/bin/sh
# Checks our declarations of NCCL's net and tuner plugins against the headers of NCCL's source in $NCCL_SOURCE.
set -eu
here=$(dirname "$0")
include=${NCCL_SOURCE:-}/src/include
if [ -z "${NCCL_SOURCE:-}" ] || [ ! -e "$include/plugin/net/net_v12.h" ]; then
    echo "Skipped: NCCL_SOURCE does not name the source of NCCL 2.30 or later"
    exit 77
fi
# NCCL's build generates nccl.h, so ours stands in for it.
"${CXX:-c++}" -std=c++17 -fsyntax-only -isystem "$include/plugin" -isystem "$include" -I"$here/../../src" \
    -I"$here/../../src/nccl/include" "$here/plugin_abi.cpp"
