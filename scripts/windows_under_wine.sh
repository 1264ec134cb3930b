#!/usr/bin/env bash
# Runs Windows Python, with onchip installed, under Wine on x86-64 Linux. By default it runs the tests.
#
#   scripts/windows_under_wine.sh
#   scripts/windows_under_wine.sh -m onchip train sample --device cpu
#
# It needs micromamba, uv, and Debian's wine, wine64 and gcc-mingw-w64-x86-64-win32. The first call
# installs about 2 GB in $ONCHIP_WINE.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
home=${ONCHIP_WINE:-${XDG_CACHE_HOME:-$HOME/.cache}/onchip-wine}
python=$home/python packages=$home/python/Lib/site-packages
windows() { echo "Z:${1//\//\\}"; }

export WINEPREFIX=$home/wine WINEDEBUG=-all
WINEPATH="$(windows "$python");$(windows "$python/Library/bin")"
export WINEPATH WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b;mscoree,mshtml='
export TPU_SKIP_MDS_QUERY=1 AWS_EC2_METADATA_DISABLED=true NO_GCE_CHECK=true
unset PYTHONPATH PYTHONDONTWRITEBYTECODE ONCHIP_CACHE HF_HUB_ETAG_TIMEOUT

if [ ! -e "$home/ready" ]; then
    micromamba create -y -q -p "$python" --platform win-64 -c conda-forge python=3.12
    uv pip install --quiet --python-version 3.12 --python-platform windows --target "$packages" \
        "$project[onnx,serve,tables,test,video]"
    # The checkout takes the place of the installed copy.
    rm -r "$packages/onchip"
    wine winecfg -v win10
    # Wine 8 lacks WMI, CopyFile2, symbolic links (which it pretends to make), the final names of
    # long paths, and the source of random numbers that Rust's libraries use.
    rm "$python/DLLs/_wmi.pyd"
    cat >"$packages/sitecustomize.py" <<'PYTHON'
import _winapi, ntpath, os
def no_links(*arguments, **options):
    raise OSError(22, "A required privilege is not held by the client", None, 1314)
os.symlink = no_links
del _winapi.CopyFile2
final_name = ntpath._getfinalpathname
def long_final_name(path):
    try:
        return final_name(path)
    except OSError as error:
        if error.winerror != 234:
            raise
        return ntpath.abspath(path)
ntpath._getfinalpathname = long_final_name
PYTHON
    x86_64-w64-mingw32-gcc -shared -x c - -ladvapi32 \
        -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" <<'C'
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) {
    return SystemFunction036(data, (ULONG)size);
}
C
    touch "$home/ready"
fi
windows "$project/src" >"$packages/onchip.pth"

[ $# -gt 0 ] || { cd "$project" && set -- -m pytest -n auto; }
# Python does not start under Wine if a standard stream is a file.
: | wine "$python/python.exe" "$@" 2>&1 | cat
