#!/usr/bin/env bash
# Runs Python for 64-bit Arm Linux, with onchip installed, under QEMU on another processor.
#
#   scripts/arm_under_qemu.sh -m onchip train sample --recipe mnist-mlp --device cpu
#   cd BUNDLE && .../arm_under_qemu.sh -m onchip_runtime predict photo.jpg
#
# It needs micromamba, uv and Debian's qemu-user. The first call installs about 2 GB in $ONCHIP_ARM.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
home=${ONCHIP_ARM:-${XDG_CACHE_HOME:-$HOME/.cache}/onchip-arm}
packages=$home/lib/python3.12/site-packages system=$home/aarch64-conda-linux-gnu/sysroot
export TPU_SKIP_MDS_QUERY=1 AWS_EC2_METADATA_DISABLED=true NO_GCE_CHECK=true
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

if [ ! -e "$home/ready" ]; then
    micromamba create -y -q -p "$home" --platform linux-aarch64 -c conda-forge \
        python=3.12 'sysroot_linux-aarch64>=2.28' libstdcxx
    uv pip install --quiet --python-version 3.12 --python-platform aarch64-manylinux_2_28 \
        --target "$packages" "$project[onnx,serve]"
    # The checkout takes the place of the installed copy.
    rm -r "$packages/onchip"
    # QEMU shows this in place of the real file, on which ONNX Runtime would crash.
    mkdir -p "$system/proc"
    for core in $(seq 0 $(($(nproc --all) - 1))); do
        printf '%s\t: %s\n' processor "$core" Features 'fp asimd' 'CPU implementer' 0x41 \
            'CPU architecture' 8 'CPU variant' 0x0 'CPU part' 0xd08 'CPU revision' 3
        echo
    done >"$system/proc/cpuinfo"
    touch "$home/ready"
fi
echo "$project/src" >"$packages/onchip.pth"
# A Raspberry Pi 4's core.
exec qemu-aarch64 -cpu cortex-a72 -L "$system" -E "LD_LIBRARY_PATH=$home/lib" "$home/bin/python3.12" "$@"
