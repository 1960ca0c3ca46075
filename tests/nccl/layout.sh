#!/usr/bin/env bash
# Compares our nccl.h with NVIDIA's, of 2.28 or later, where that is installed; and from 2.32 on, nccl_newer.h too.
#   layout.sh CC OUR_INCLUDE_FOLDER [NVIDIA_INCLUDE_FOLDER]
set -euo pipefail
cc=$1 ours=$2
here=$(dirname "$0")
cuda=${CUDA_HOME:-/usr/local/cuda}/include

theirs=
for folder in "${3:-$cuda}" /usr/include; do
    if [[ -z $theirs ]] && grep -qs NVIDIA "$folder/nccl.h" && grep -q nvlinkCentricSched "$folder/nccl.h"; then
        theirs=$folder
    fi
done
if [[ -z $theirs ]] || ! command -v "$cc" >/dev/null || [[ ! -e $cuda/cuda_runtime.h && ! -e $theirs/cuda_runtime.h ]]; then
    echo "Skipped: this needs a compiler, the CUDA toolkit, and NVIDIA's nccl.h of 2.28 or later"
    exit 77
fi

headers=("$ours/nccl.h") newer=-UNEWER
if grep -q launchCompletionEvent "$theirs/nccl.h"; then
    headers+=("$ours/nccl_newer.h") newer=-DNEWER
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$cc" $newer -I"$ours" "$here/layout.c" -o "$scratch/ours"
"$cc" $newer -I"$theirs" -I"$cuda" "$here/layout.c" -o "$scratch/theirs"
"$scratch/ours" >"$scratch/ours.txt"
"$scratch/theirs" | diff "$scratch/ours.txt" -

# Our prototypes, repeated after their header: the compiler refuses any that differs.
{
    printf '#include <nccl.h>\n#define NCCL_STREAM cudaStream_t\n'
    awk '/^(ncclResult_t |const char \*)nccl/ { inside = 1 } inside { print } /;$/ { inside = 0 }' "${headers[@]}"
} >"$scratch/prototypes.c"
grep -q ncclAllReduce "$scratch/prototypes.c"
"$cc" -I"$theirs" -I"$cuda" -fsyntax-only "$scratch/prototypes.c"
