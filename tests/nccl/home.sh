#!/usr/bin/env bash
# Builds and runs home.c as a user would, with nothing but NCCL_HOME.
#   home.sh CC NCCL_HOME [FLAG...]
set -euo pipefail
cc=$1 home=$2
shift 2
if ! command -v "$cc" >/dev/null; then
    echo "Skipped: there is no $cc"
    exit 77
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for pair in nccl.h:nccl nccl_device.h:nccl nccl_newer.h:nccl rccl.h:rccl rccl/rccl.h:rccl; do
    "$cc" -std=c99 -Wall -Wextra -Wpedantic -Werror "$@" "-DHEADER=<${pair%:*}>" -I"$home/include" "$(dirname "$0")/home.c" \
        -L"$home/lib" "-l${pair#*:}" -o "$scratch/program"
    TUTTI_DEVICE=cpu LD_LIBRARY_PATH=$home/lib "$scratch/program"
done
