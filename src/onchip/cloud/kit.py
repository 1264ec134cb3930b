"""The one file that a worker needs: the agent, the job, and a wheel of this very onchip."""

import base64
import hashlib
import importlib.metadata
import io
import json
import sys
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onchip
from onchip.runs.formats import FORMAT

PACKAGE = Path(__file__).parents[1]
PINNED = ("jax", "flax", "optax")

_WHEEL = b"Wheel-Version: 1.0\nGenerator: onchip\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_MAIN = b"from onchip.cloud.vm.agent import main\n\nmain()\n"


def wheel() -> tuple[str, bytes]:
    """Made from the files that are running, so it needs neither a checkout nor a package index."""
    stem = f"onchip-{onchip.__version__}"
    files = {
        path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes()
        for path in sorted(PACKAGE.rglob("*"))
        if path.is_file() and path.parent.name != "__pycache__" and not path.name.startswith(".")
    }
    files[f"{stem}.dist-info/METADATA"] = _metadata().encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    return f"{stem}-py3-none-any.whl", _zipped(files)


def _metadata() -> str:
    """An editable install's own metadata is as old as the install, so its checkout is asked."""
    checkout = PACKAGE.parents[1] / "pyproject.toml"
    project = tomllib.loads(checkout.read_text("utf-8")).get("project") if checkout.exists() else {}
    if not project or project.get("name") != "onchip":
        return importlib.metadata.distribution("onchip").read_text("METADATA") or ""
    lines = ["Metadata-Version: 2.1", "Name: onchip", f"Version: {onchip.__version__}"]
    lines += [f"Requires-Dist: {needed}" for needed in project["dependencies"]]
    for extra, needs in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        for needed, _, when in (text.partition(";") for text in needs):
            also = f" and ({when.strip()})" if when else ""
            lines.append(f'Requires-Dist: {needed}; extra == "{extra}"{also}')
    return "\n".join([*lines, ""])


def kit(job: Mapping[str, Any], wheel: tuple[str, bytes]) -> bytes:
    """A zip file that Python runs. The user's words travel in it, and never through a shell."""
    name, content = wheel
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    setup = {"wheel": name, "python": python, "pins": _pins(), "extras": job["extras"]}
    build = _digest(content + json.dumps(setup).encode())
    files = {
        "__main__.py": _MAIN,
        "onchip/__init__.py": b"",
        "onchip/cloud/__init__.py": b"",
        "job.json": json.dumps({"format": FORMAT, **job, **setup, "build": build}).encode(),
        name: content,
    }
    for path in sorted((PACKAGE / "cloud" / "vm").glob("*.py")):
        files[f"onchip/cloud/vm/{path.name}"] = path.read_bytes()
    return _zipped(files)


def _pins() -> list[str]:
    """The releases that are in use here. A build of one's own is not on any index."""
    versions = {name: importlib.metadata.version(name) for name in PINNED}
    return [f"{name}=={v}" for name, v in versions.items() if v.replace(".", "").isdecimal()]


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def _zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # No date, so that it is repeatable.
    return buffer.getvalue()
