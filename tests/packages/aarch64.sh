#!/bin/bash
# Cross-compiles the host's code for aarch64, and runs the protocols' tests under qemu. The emulator keeps x86's order of
# memory, so this finds no missing fence; ThreadSanitizer does. Debian's arm64 libraries are unpacked in the build folder.
#   aarch64.sh BUILD_FOLDER
arm=$(realpath -m "$1")/aarch64
# shellcheck source=tests/packages/common.sh
. "$(dirname "$0")/common.sh"

if [ "$(uname -m)" != x86_64 ] || ! grep -qx ID=debian /etc/os-release; then
    echo "Skipped the build for aarch64: it needs Debian on x86-64"
    exit 77
fi
"$root/scripts/install-packages" aarch64 >/dev/null

# An apt with lists of its own leaves the system's architectures as they are.
packages=(libexpat1-dev libjson-c-dev libibverbs-dev libcmocka0 libcmocka-dev)
if [ "$(cat "$arm/packages" 2>/dev/null)" != "${packages[*]}" ]; then
    mkdir -p "$arm" lists/partial
    apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o Dir::State::status=/dev/null
        -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Acquire::Languages=none)
    "${apt[@]}" update >/dev/null 2>&1 || true # another vendor's source may have no arm64
    quietly "${apt[@]}" download "${packages[@]}"
    for package in *.deb; do
        dpkg-deb --extract "$package" "$arm/root"
    done
    echo "${packages[*]}" >"$arm/packages"
fi

cc=aarch64-linux-gnu-gcc
quietly cmake -S "$root" -B "$arm/build" -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=$cc -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS="-Og -idirafter $arm/root/usr/include/aarch64-linux-gnu" \
    -DCMAKE_FIND_ROOT_PATH="$arm/root" -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY}=ONLY \
    -DTUTTI_WERROR=ON -DTUTTI_{CUDA,HIP,PYTHON}=OFF -DTUTTI_TEST_HOOKS=ON
quietly cmake --build "$arm/build" --target product test_collectives
if [ -e /usr/local/cuda/include/cuda.h ]; then
    quietly $cc -fsyntax-only -Wall -Wextra -Werror -D_GNU_SOURCE -DHAVE_CUDA=1 -I"$root"/{src,include} \
        -isystem /usr/local/cuda/include "$root"/src/device/cuda/*.c
fi
passed "built for aarch64"

on_arm() {
    scratch=$(mktemp -d -p "$scratch") quietly qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu \
        "$arm/build/bin/$1" "${@:2}"
}

{
    on_arm test_collectives random_calls_with_random_delays ranks=2
    on_arm test_collectives failures ranks=3
    on_arm tutti bench --ranks 3 -d all -o all -b 4100 -e 4100 -n 1 -w 0
} &
on_arm test_collectives every_plan_runs_with_both_protocols ranks=2
on_arm test_collectives messages_of_every_type_and_size_arrive -threads
on_arm tutti bench --ranks 2 -R 1 -m 2 -b 8 -e 1M -f 256 -n 1 -w 0
on_arm tutti bench --ranks 4 --hosts 2 -b 8 -e 512K -f 256 -n 1 -w 0
wait $!
passed "the protocols, under qemu"
