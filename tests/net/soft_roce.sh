#!/bin/bash
# Runs the tests of verbs, and the collectives, over Linux's soft RoCE in an emulated machine with no network.
# The kernel is Debian's, and is kept in the build folder.
#   soft_roce.sh BUILD_FOLDER [GUEST_SCRIPT]
set -euo pipefail

build=$(realpath "$1")
guest=${2:-$(dirname "$0")/soft_roce_guest.sh}
kernel=$build/soft-roce
modules=(crc32_generic veth udp_tunnel ip6_udp_tunnel ib_core ib_uverbs rdma_rxe) # each after those that it needs

if [ "$(uname -m)" != x86_64 ] || ! grep -qx ID=debian /etc/os-release; then
    echo "Skipped soft RoCE: it needs Debian on x86-64, for its kernel"
    exit 77
fi
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

if [ ! -e "$kernel/vmlinuz" ]; then
    package=$(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: //p')
    (cd "$root" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package")
    mkdir -p "$kernel"
    patterns=("${modules[@]/#/*/}")
    dpkg-deb --fsys-tarfile "$root"/*.deb |
        tar -x -C "$kernel" --transform 's|.*/||;s|^vmlinuz.*|partial|' --wildcards '*/vmlinuz-*' "${patterns[@]/%/.ko*}"
    rm "$root"/*.deb
    mv "$kernel/partial" "$kernel/vmlinuz"
fi

# Copies programs to the same paths in the guest, with their libraries.
carry() {
    { printf '%s\n' "$@" && ldd "$@" | grep -o '/[^ ]* (' | cut -d' ' -f1; } | sort -u | xargs -d'\n' cp -L --parents -t "$root"
}

mkdir -p "$root"/{bin,dev,proc,sys,tmp,modules}
libraries=$(dirname "$(cc -print-file-name=libibverbs.so.1 | xargs realpath)")
carry "$build"/bin/{test_net_puts,test_net_verbs,test_collectives} "$(command -v rdma)" \
    "$libraries"/libgcc_s.so.1 "$libraries"/libibverbs/librxe-rdmav*.so
cp --parents /etc/libibverbs.d/rxe.driver "$root"
cp "$(command -v busybox)" "$root/bin/busybox"
cp "$kernel"/*.ko* "$root/modules"
cp "$guest" "$root/guest.sh"
cat >"$root/init" <<END
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH="/bin:/usr/bin:/usr/sbin:$build/bin"
mount -t proc proc /proc && mount -t sysfs sysfs /sys && mount -t devtmpfs devtmpfs /dev
for module in ${modules[*]}; do insmod /modules/\$module.ko*; done
sh -e /guest.sh && echo "The guest has passed"
reboot -f
END
chmod +x "$root/init"
(cd "$root" && find . | busybox cpio -o -H newc 2>/dev/null) >"$kernel/initrd"

timeout --foreground 600 qemu-system-x86_64 -accel tcg -cpu qemu64 -smp 1 -m 2048 -nodefaults -display none -serial stdio -no-reboot \
    -kernel "$kernel/vmlinuz" -initrd "$kernel/initrd" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0' </dev/null | tee "$kernel/log"
grep -q '^The guest has passed' "$kernel/log"
