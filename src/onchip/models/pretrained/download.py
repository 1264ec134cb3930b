"""Downloads weights from the hub, after naming their size. Of two towers, only one is taken."""

import dataclasses
import json
import struct
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from huggingface_hub import constants, errors, utils

from onchip.core.files import replacing
from onchip.core.progress import progress
from onchip.core.text import format_bytes
from onchip.runtime.notes import say

TEXT_TOWER = ("text_model.", "logit_")
"""How the names of the tensors begin that only a comparison with text needs."""
MAX_HEADER_BYTES = 16 * 2**20
REQUEST_BYTES = 16 * 2**20
"""The most that is held in memory, and that a failed request has to fetch again."""

_LENGTH = struct.Struct("<Q")
"""A safetensors file holds the length of a JSON header, the header, and the tensors' bytes."""


def download_weights(
    name: str, file: str, commit: str | None, tower: Path | None, text: bool = False
) -> Path:
    """Download a safetensors file.

    Args:
        name: The model's name on the hub.
        file: The file's name.
        commit: The revision, or None for the main branch.
        tower: For a model with two towers, where to save a file of just one. From a server that
            cannot send parts of a file, the whole one is downloaded.
        text: Whether that is the text tower.

    Returns:
        `tower`, or the whole file in the hub's cache.
    """
    url = huggingface_hub.hf_hub_url(name, file, revision=commit)
    headers = _request("HEAD", url, {}, max_retries=0).headers
    if tower and headers.get("Accept-Ranges") == "bytes":
        _save_tower(name, url, tower, text)
        return tower
    size = headers.get("Content-Length")
    say(f"Downloading {name} ({format_bytes(int(size)) if size else 'size unknown'}), once.")
    return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))


@dataclasses.dataclass
class _Span:
    start: int
    end: int


def _save_tower(name: str, url: str, path: Path, text: bool) -> None:
    (length,) = _LENGTH.unpack(_read(url, 0, _LENGTH.size))
    if length > MAX_HEADER_BYTES:
        raise ValueError("its weights are not a safetensors file")
    body = _LENGTH.size + length
    table, spans = _one_tower(json.loads(_read(url, _LENGTH.size, body)), text)
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)  # Aligns the tensors.
    size = sum(span.end - span.start for span in spans)
    kind = "text" if text else "image"
    say(f"Downloading the {kind} tower of {name} ({format_bytes(size)}), once.")
    with replacing(path) as scratch, progress("Downloading", size) as advance:
        with scratch.open("wb") as file:
            file.write(_LENGTH.pack(len(header)) + header)
            for span in spans:
                for start in range(span.start, span.end, REQUEST_BYTES):
                    end = min(start + REQUEST_BYTES, span.end)
                    advance(file.write(_read(url, body + start, body + end)))
        with safetensors.safe_open(scratch, "np"):  # Keeps a damaged file out of the cache.
            pass


def _one_tower(header: dict[str, Any], text: bool) -> tuple[dict[str, Any], list[_Span]]:
    """The header of the smaller file, and the ranges of the tensors' bytes that it is made of."""
    kept = [
        name for name in header if name != "__metadata__" and name.startswith(TEXT_TOWER) == text
    ]
    table, spans, size = {}, list[_Span](), 0
    for name in sorted(kept, key=lambda name: header[name]["data_offsets"]):
        start, end = header[name]["data_offsets"]
        table[name] = header[name] | {"data_offsets": [size, size + end - start]}
        size += end - start
        if spans and spans[-1].end == start:
            spans[-1].end = end
        else:
            spans.append(_Span(start, end))
    return table, spans


def _read(url: str, start: int, end: int) -> bytes:
    content = _request("GET", url, {"Range": f"bytes={start}-{end - 1}"}).content
    if len(content) != end - start:
        raise ValueError(f"the server sent {len(content):,} bytes when asked for {end - start:,}")
    return content


def _request(method: str, url: str, headers: dict[str, str], **options: Any) -> Any:
    """A response through the hub's client, with the errors that `hf_hub_download` raises."""
    headers = {**utils.build_hf_headers(), "Accept-Encoding": "identity", **headers}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    try:
        response = utils.http_backoff(method, url, headers=headers, timeout=timeout, **options)  # type: ignore[arg-type]
    except Exception as error:  # Its HTTP library, and so its errors, differ between releases.
        raise errors.LocalEntryNotFoundError(str(error)) from error
    utils.hf_raise_for_status(response)
    return response
