#!/bin/sh
# The example loses rank 2 and then rank 0, on one host and across three.
#   check_survive.sh TUTTI EXAMPLE
set -eu

for hosts in 1 3; do
    output=$(ASAN_OPTIONS=verify_asan_link_order=0 timeout 120 "$1" run -n 5 --hosts $hosts --keep-going "$2" 2 0)
    echo "$output"
    # The steps count 5, 4, 3, 3 and 3 ranks, or one fewer where a victim's last data died with it.
    total=${output##* }
    [ "$total" -ge 16 ] && [ "$total" -le 18 ] || exit 1
    [ "$(echo "$output" | sort)" = "$(printf "rank %d ends as rank %d of 3, with a total of $total\n" 1 0 3 1 4 2)" ]
done
