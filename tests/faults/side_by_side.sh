#!/bin/bash
# Runs test commands at once, since they spend most of their time waiting for timeouts. Each one's output comes whole.
#   side_by_side.sh COMMAND [-- COMMAND]...
set -u

folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
words=() commands=() pids=()
for word in "$@" --; do
    if [ "$word" != -- ]; then
        words+=("$word")
        continue
    fi
    "${words[@]}" >"$folder/${#pids[@]}" 2>&1 &
    pids+=($!)
    commands+=("${words[*]}")
    words=()
done

result=0
for i in "${!pids[@]}"; do
    wait "${pids[i]}"
    status=$?
    cat "$folder/$i"
    echo "== ${commands[i]}: status $status"
    [ $status = 0 ] || [ $status = 77 ] || result=1
done
exit $result
