#!/bin/sh
# libtutti exports exactly what its public headers declare, needs only libc, and has no switch for tests.
#   check_library.sh LIBRARY HEADER_FOLDER
set -eu

exported=$(nm -D --defined-only --format=just-symbols "$1" | sed 's/@.*//' | sort)
declared=$(sed -n 's/^TUTTI_API .*[ *]\(tutti_[a-z0-9_]*\)(.*/\1/p' "$2"/*.h | sort)
odd=$(printf '%s\n' "$exported" "$declared" | sort | uniq -u)
if [ -z "$declared" ] || [ -n "$odd" ]; then
    printf 'Exported but not declared, or declared but not exported:\n%s\n' "$odd"
    exit 1
fi

# Before glibc 2.34, threads and dlopen were separate parts of libc.
if objdump -p "$1" | grep NEEDED | grep -Ev ' (libc|libpthread|libdl|ld-linux[-a-z0-9]*)\.so'; then
    echo "The library needs more than libc"
    exit 1
fi

if strings -a "$1" | grep 'TUTTI_TEST_[A-Z]'; then
    echo "The library that is installed has a switch for tests"
    exit 1
fi

# Profilers' tools count a kernel as communication only if its name matches this.
if strings -a "$1" | grep -E 'tutti_(packets|staged|unrolled|plan)_[a-z_]*float32' | grep -v 'nccl.*Kernel' ||
    ! strings -a "$1" | grep -q '^nccl.*Kernel'; then
    echo "Some kernels are not named as NCCL's are"
    exit 1
fi
