#!/bin/sh
# The example loses rank 2 and then rank 0, across two hosts, and replaces both. So every step counts 4 ranks.
#   check_replace.sh TUTTI EXAMPLE
set -eu

output=$(ASAN_OPTIONS=verify_asan_link_order=0 timeout 120 "$1" run -n 4 --hosts 2 --keep-going "$2" 2 0)
echo "$output"
[ "$(echo "$output" | sort)" = "$(printf "a %s ends as rank %d of 4, with a total of 20\n" \
    "first rank" 0 "first rank" 1 replacement 2 replacement 3)" ]
