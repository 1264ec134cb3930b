"""Reads a DICOM image as a viewer shows it (DICOM PS3.3, section C.11)."""

import dataclasses
import io
import re
import zlib
from typing import Any

import numpy as np
from PIL import Image

from . import extras, raster
from .raster import Raster, Unreadable

# Old files have no preamble, and start with an element of group 2 or 8.
SIGNATURE = re.compile(
    rb".{128}DICM|[\x02\x08]\0[\0-\x16]\0(?:[A-Z]{2}|[\x02-\x80]\0\0\0[ -~\0])", re.DOTALL
)
# Pillow decodes 8-bit JPEG and JPEG 2000 for pydicom. These decode the rest of the JPEG family.
PLUGINS = "pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg"


def opened(content: bytes) -> Raster:
    """Read the header of a DICOM file.

    Args:
        content: The file.

    Returns:
        Its first frame. With a window, a VOI table or a palette it decodes to 8 bits, and
        otherwise to its rescaled values, with NaN for padding.
    """
    pydicom = extras.optional("pydicom")
    _limit_inflated_size(io.BytesIO(content))
    header = pydicom.dcmread(io.BytesIO(content), force=True)
    if not header.get("Rows"):
        raise Unreadable("it is a DICOM file without an image")
    is_grey = header.PhotometricInterpretation.startswith("MONOCHROME")
    shape = header.Rows, header.Columns, 1 if is_grey else 3
    return dataclasses.replace(
        raster.of_channels(shape, 8, lambda: _values(header)),
        format="DICOM",
        inverted=header.PhotometricInterpretation == "MONOCHROME1",
        profile=header.get("ICCProfile"),
        is_stack=int(header.get("NumberOfFrames") or 1) > 1,
        first_decoding=lambda: Image.fromarray(_by_own_range(header)),
    )


def _limit_inflated_size(file: io.BytesIO) -> None:
    """pydicom inflates a deflated file whole, whatever its size, before it reads the header."""
    from pydicom import filereader, uid

    filereader.read_preamble(file, force=True)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while block := file.read(2**14):
            if (size := size + len(inflater.decompress(block))) > raster.MAX_DECODED_BYTES:
                raise Unreadable(raster.TOO_MANY_BYTES)


def _values(header: Any) -> np.ndarray:
    stored = _stored(header)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return _to_bytes(_palette_colours(stored, header))
    if stored.ndim == 3:
        return stored
    values, padding = _rescaled(stored, header), _padding(stored, header)
    if (shown := _windowed(values, header)) is not None:
        return _to_bytes(
            np.where(padding, header.PhotometricInterpretation == "MONOCHROME1", shown)
        )
    needs_floats = padding.any() or header.BitsStored < 8  # uint8 would be shown unscaled.
    return np.where(padding, np.float32("nan"), values) if needs_floats else values


def _by_own_range(header: Any) -> np.ndarray:
    """The image as uint8 under `Preprocess.decoding` 1."""
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return _values(header)
    if (stored := _stored(header)).ndim == 3:
        return _to_bytes(stored / (2**header.BitsStored - 1))
    values = _rescaled(stored, header)
    if (shown := _windowed(values, header)) is None:
        values = values.astype(np.float32)
        shown = (values - values.min()) / (np.ptp(values) or 1)
    return _to_bytes(1 - shown if header.PhotometricInterpretation == "MONOCHROME1" else shown)


def _to_bytes(shown: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(np.nan_to_num(shown), 0, 1) * 255).astype(np.uint8)


def _stored(header: Any) -> np.ndarray:
    from pydicom import pixels, uid

    if "TransferSyntaxUID" not in header.file_meta:
        implicit = header.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        header.file_meta.TransferSyntaxUID = syntax
    syntax = header.file_meta.TransferSyntaxUID
    if "JPEG" in syntax.name:
        plugins = set(pixels.get_decoder(syntax).available_plugins)
        if syntax == uid.JPEGExtended12Bit and header.BitsStored > 8:
            plugins &= {"pylibjpeg"}
        if not plugins:
            raise Unreadable(f"its DICOM compression, {syntax.name}, needs: pip install {PLUGINS}")
    return pixels.pixel_array(header, index=0)


def _rescaled(stored: np.ndarray, header: Any) -> np.ndarray:
    settings = _first_frame_group(header, "PixelValueTransformationSequence")
    if tables := settings.get("ModalityLUTSequence"):
        return _look_up(stored, tables[0].LUTDescriptor, _table(tables[0], header))
    slope, intercept = settings.get("RescaleSlope") or 1, settings.get("RescaleIntercept") or 0
    return stored if (slope, intercept) == (1, 0) else stored * float(slope) + float(intercept)


def _padding(stored: np.ndarray, header: Any) -> np.ndarray:
    """A mask of the pixels that the file declares to be outside the image."""
    given = (header.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit"))
    # Some files write a negative value as an unsigned one.
    ends = np.array([value for value in given if isinstance(value, int)]).astype(stored.dtype)
    if not len(ends):
        return np.zeros(stored.shape, bool)
    return (stored >= ends.min()) & (stored <= ends.max())


def _first_frame_group(header: Any, name: str) -> Any:
    """Enhanced multi-frame files keep the rescale and the window in functional groups."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if (frames := header.get(groups)) and (group := frames[0].get(name)):
            return group[0]
    return header


def _windowed(values: np.ndarray, header: Any) -> np.ndarray | None:
    """Values scaled from 0 to 1 by the first window or VOI table. None if there is neither."""
    settings = _first_frame_group(header, "FrameVOILUTSequence")
    centre, width = (
        float(np.ravel(settings.get(name) or 0)[0]) for name in ("WindowCenter", "WindowWidth")
    )
    if width > 0:
        values, function = values.astype(np.float32), settings.get("VOILUTFunction")
        if function == "SIGMOID":
            return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
        if function == "LINEAR_EXACT":
            return (values - centre) / width + 0.5
        return (values - (centre - 0.5)) / max(width - 1, 1e-6) + 0.5
    if tables := settings.get("VOILUTSequence"):
        descriptor = tables[0].LUTDescriptor
        return _look_up(values, descriptor, _shares(_table(tables[0], header), descriptor))
    return None


def _palette_colours(stored: np.ndarray, header: Any) -> np.ndarray:
    from pydicom import pixels

    descriptor = header.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" in header:
        names = (f"{colour}PaletteColorLookupTableData" for colour in ("Red", "Green", "Blue"))
        table = np.stack([_entries(header.get(name), descriptor, header) for name in names], -1)
    else:  # A segmented palette.
        indices = descriptor[1] + np.arange(descriptor[0] or 2**16)
        table = pixels.apply_color_lut(indices, header)[:, :3]
    return _look_up(stored, descriptor, _shares(table, descriptor))


# pydicom's own look-ups keep the index in the entries' type, so 8-bit tables wrap around at 256.
def _look_up(values: np.ndarray, descriptor: Any, table: np.ndarray) -> np.ndarray:
    return table.take(np.rint(values).astype(np.int32) - descriptor[1], axis=0, mode="clip")


def _table(item: Any, header: Any) -> np.ndarray:
    return _entries(item.LUTData, item.LUTDescriptor, header)


def _entries(data: Any, descriptor: Any, header: Any) -> np.ndarray:
    """The entries of a table. 8-bit ones are stored either one or two to a 16-bit word."""
    count = descriptor[0] or 2**16
    if isinstance(data, bytes):
        data = np.frombuffer(data, "<u2" if header.original_encoding[1] else ">u2")
    words = np.ravel(data).astype("<u2")
    return words[:count] if len(words) >= count else words.view(np.uint8)[:count]


def _shares(table: np.ndarray, descriptor: Any) -> np.ndarray:
    """Entries from 0 to 1. Files also put 8-bit entries in either byte of a word."""
    top, declared = int(table.max()), 2 ** descriptor[2] - 1
    return table / np.float32(255 if top <= 255 else declared if top <= declared else 65535)
