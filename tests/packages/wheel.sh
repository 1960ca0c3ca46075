#!/bin/bash
# A wheel runs the benchmark and a PyTorch job outside the checkout, with no compiler on the path.
#   wheel.sh WHEEL PYTHON_WITH_PYTORCH
wheel=$(realpath "$1") python=$(realpath -s "$2")
# shellcheck source=tests/packages/common.sh
. "$(dirname "$0")/common.sh"

quietly "$python" -m pip install --no-deps --target site "$wheel"
export PYTHONPATH=$scratch/site
check_command site/bin/tutti
paths=$(readelf -d site/tutti/{_native.abi3.so,bin/tutti,lib/libtutti.so.1,lib/tutti/lib*} | grep -E 'R(UN)?PATH')
[[ $paths != *[:\[]/* ]] || fail "a binary looks for libraries on the machine that built it: $paths"
# It does not import tutti, so PyTorch must find the entry point.
sed '/import tutti/d' "$root/examples/torch_ddp.py" >job.py
quietly env PATH=/nowhere "$python" -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 \
    --master-port $((20000 + $$ % 10000)) job.py
passed "$(basename "$wheel")"
