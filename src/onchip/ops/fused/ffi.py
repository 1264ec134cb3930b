"""The parts of XLA's foreign function interface that the kernels use, and a check of them.

The numbers are offsets, in 8-byte words, into the structures of `xla/ffi/api/c_api.h`.
"""

import re
from pathlib import Path

import jax

API_VERSION = 0, 3
FRAME = {"extension_start": 1, "api": 2, "ctx": 3, "args.args": 9, "rets.rets": 14, "future": 21}
API = {
    "Error_Destroy": 8,
    "ThreadPool_Schedule": 17,
    "Future_Create": 19,
    "Future_SetAvailable": 20,
}
BUFFER_DATA, EXTENSION_METADATA, METADATA_VERSION, METADATA_TRAITS = 3, 3, 3, 4


def incompatibility() -> str | None:
    """Why the installed jaxlib cannot call the kernels, or None if it can.

    A wrong offset would crash the process, so those of a newer minor version are checked too.
    """
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    except OSError:
        return "jaxlib lacks the header of XLA's foreign function interface"
    version = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    offsets = {
        "CallFrame": FRAME,
        "Api": API,
        "Buffer": {"data": BUFFER_DATA},
        "Metadata": {"api_version": METADATA_VERSION, "traits": METADATA_TRAITS},
    }
    if API_VERSION <= version < (API_VERSION[0] + 1,) and all(
        _fields(header, structure)[offset : offset + 1] == [field]
        for structure, fields in offsets.items()
        for field, offset in fields.items()
    ):
        return None
    found, wanted = (".".join(map(str, own)) for own in (version, API_VERSION))
    return f"version {found} of XLA's foreign function interface is not compatible with {wanted}"


def _fields(header: str, structure: str) -> list[str]:
    """The name of the field in each word. Every field is a word, or is padded to one."""
    body = header.partition(f"\nstruct XLA_FFI_{structure} {{")[2].partition("};")[0]
    names = []
    for kind, name in re.findall(
        r"^ *(\w+)\b[^;/\n]*?(\w+)\)?;", body.replace("XLA_FFI_", ""), re.M
    ):
        if kind == "Api_Version":
            names += [f"{name}.size", f"{name}.extension", name]
        elif kind in ("Args", "Rets", "Attrs"):
            names += [f"{name}.{inner}" for inner in _fields(header, kind)]
        else:
            names.append(name)
    return names
