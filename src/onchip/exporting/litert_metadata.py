"""Adds the standard metadata to a .tflite file, without which MediaPipe and ML Kit refuse it.

It is a FlatBuffer of TensorFlow Lite Support's `metadata_schema.fbs`. A table's fields are given
here by their positions in that schema.
"""

import io
import zipfile
from typing import Any, NamedTuple

import numpy as np

from onchip.exporting.interface import output_names
from onchip.runs.formats import dump_json
from onchip.runs.model import ModelCard
from onchip.runtime.onnx_file import INPUT

IDENTIFIER, BUFFER_NAME, PARSER_VERSION = b"M001", b"TFLITE_METADATA", "1.0.0"
FEATURE_PROPERTIES, IMAGE_PROPERTIES, NORMALIZATION, TENSOR_AXIS_LABELS = 1, 2, 1, 2
COLOUR_SPACES = {3: 1, 1: 2}

Table = dict[int, Any]
"""Values by field number: a byte, a string, a float32 array, a table, or a list of tables."""


class _Output(NamedTuple):
    name: str
    file: str
    labels: list[str]


def add_metadata(content: bytes, card: ModelCard, metadata: dict[str, Any]) -> bytes:
    """Finish a file.

    Args:
        content: The converted model.
        card: Gives the classes and the input.
        metadata: onchip's own, which is stored as `onchip.json`.

    Returns:
        The model with its metadata, followed by a zip archive of the files that this names.
    """
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    names = [" ".join(c.name.splitlines()) for c in card.classes]
    outputs = [_Output(card.label_space.output_name, "labels.txt", names)]
    others = output_names(card.label_space, "unknown_threshold" in metadata)[1:]
    outputs += [_Output(name, f"{name}.txt", [name]) for name in others]
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    buffer, entry = schema.BufferT(), schema.MetadataT()
    buffer.data = np.frombuffer(_encoded(_description(card, outputs)), np.uint8)
    entry.name, entry.buffer = BUFFER_NAME, len(model.buffers)
    model.buffers, model.metadata = [*model.buffers, buffer], [*(model.metadata or ()), entry]
    file = io.BytesIO(flatbuffer_utils.convert_object_to_bytearray(model))
    file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file, "w") as archive:
        for output in outputs:
            archive.writestr(zipfile.ZipInfo(output.file), "".join(f"{n}\n" for n in output.labels))
        archive.writestr(zipfile.ZipInfo("onchip.json"), dump_json(metadata, indent=None))
    return file.getvalue()


def _description(card: ModelCard, outputs: list[_Output]) -> Table:
    """The schema's ModelMetadata. The file scales pixels itself, so they are left as they are."""
    content = {0: IMAGE_PROPERTIES, 1: {0: COLOUR_SPACES[card.preprocess.channels]}}
    unscaled = {0: NORMALIZATION, 1: {0: np.zeros(1, "f4"), 1: np.ones(1, "f4")}}
    ends = {0: np.full(1, 255, "f4"), 1: np.zeros(1, "f4")}
    pixels = {0: INPUT, 3: content, 4: [unscaled], 5: ends}
    scores = [
        {0: name, 3: {0: FEATURE_PROPERTIES, 1: {}}, 6: [{0: file, 2: TENSOR_AXIS_LABELS}]}
        for name, file, _ in outputs
    ]
    subgraph = {2: [pixels], 3: scores}
    return {0: "ImageClassifier", 3: [subgraph], 6: [{0: "onchip.json"}], 7: PARSER_VERSION}


def _encoded(root: Table) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()

    def write(value: Any) -> int:
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            tables = list(map(write, value))
            builder.StartVector(4, len(tables), 4)
            for table in reversed(tables):
                builder.PrependUOffsetTRelative(table)
            return builder.EndVector()
        offsets = {slot: write(x) for slot, x in value.items() if not isinstance(x, int)}
        builder.StartObject(max(value, default=-1) + 1)
        for slot, field in value.items():
            if slot in offsets:
                builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
            else:
                builder.PrependUint8Slot(slot, field, 0)
        return builder.EndObject()

    builder.Finish(write(root), IDENTIFIER)
    return bytes(builder.Output())
