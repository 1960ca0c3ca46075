#!/bin/sh
# The programs of examples/kernels print what they should, on the back end that $TUTTI_DEVICE names.
#   examples.sh FOLDER_OF_PROGRAMS [SANITIZED]
set -eu
bin=$1

# The preloaded drop-in comes before ASan's runtime, which is harmless as it replaces nothing of libc.
export ASAN_OPTIONS=verify_asan_link_order=0 TUTTI_TIMEOUT="${TEST_TIMEOUT:-60}"

if [ "$TUTTI_DEVICE" != cpu ] && ! "$bin/kernel_all_reduce_$TUTTI_DEVICE" 2>&1 | grep -qv 'cannot run\|not found'; then
    echo "Skipped: there is no GPU, or the examples were not built for one"
    exit 77
fi

# expect RANKS NAME LINE...
expect() {
    output=$(timeout 120 "$bin/tutti" run -n "$1" "$bin/kernel_$2_$TUTTI_DEVICE")
    shift 2
    echo "$output"
    [ "$(echo "$output" | sort)" = "$(printf '%s\n' "$@")" ]
}

expect 2 ping_pong 'rank 0 last received 2000' 'rank 1 last received 1999'
expect 3 all_reduce 'rank 0 has 3 6 9 ...' 'rank 1 has 3 6 9 ...' 'rank 2 has 3 6 9 ...'
expect 3 tiles 'rank 0 has 0 4 8 ...' 'rank 1 has 0 3 6 ...' 'rank 2 has 0 5 10 ...'

# The benchmark checks its own copies. Under a sanitizer it would take long.
if [ "${2-0}" = 0 ]; then
    timeout 120 "$bin/tutti" run -n 2 "$bin/kernel_bench_$TUTTI_DEVICE"
fi
