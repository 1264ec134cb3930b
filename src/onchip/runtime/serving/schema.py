"""The bodies of requests and responses, as the OpenAPI description shows them."""

from typing import Any, Literal

from pydantic import BaseModel, Field


class RankedClass(BaseModel):
    label: str
    confidence: float
    id: str


class Prediction(BaseModel):
    path: str | None = Field(description="The uploaded file's name, if it had one.")
    label: str | None = Field(None, description="The likeliest class.")
    confidence: float | None = Field(None, description="Its probability, from 0 to 1.")
    id: str | None = Field(None, description="Its identifier in the training data.")
    top: list[RankedClass] = Field([], description="The likeliest classes, in order.")
    labels: list[str] = Field([], description="For several labels: those that apply.")
    confidences: list[float] = Field([], description="For several labels: one for each of them.")
    value: float | None = Field(None, description="For a number: its value.")
    score: float | None = Field(None, description="For anomalies: above 1, the image is one.")
    refer: bool = Field(description="Whether a person should decide.")
    heatmap: str | None = Field(None, description="If asked for: a JPEG, as a data URL.")
    probabilities: dict[str, float] = Field({}, description="Of every class, by name.")
    distance: float | None = Field(None, description="From the training images.")
    first_frame_only: bool = Field(False, description="Present if the file has further frames.")
    unknown: bool | None = Field(
        description="Whether the image is unlike the training images; null if the run cannot tell."
    )


class Predictions(BaseModel):
    predictions: list[Prediction]


class Error(BaseModel):
    cause: str
    fix: str


class Failure(BaseModel):
    error: Error


class Drift(BaseModel):
    detected: bool | None = Field(description="Null while the images are too few to tell.")
    count: int = Field(description="How many of the latest images were compared.")
    differences: list[str] = Field(description="How they differ from the training images.")


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    model: str
    instance: str = Field(description="Changes at each start, like the header Onchip-Instance.")
    task: str
    classes: list[str]
    decimals: int | None = Field(description="For a number: how many decimals are worth showing.")
    input: list[int] = Field(description="Height, width and channels, which images are resized to.")
    device: dict[str, Any]
    images: int = Field(description="How many have been answered.")
    batches: int = Field(description="In how many batches.")
    waiting: int = Field(description="How many images are in progress.")
    drift: Drift


FAILURES = {
    400: "A file is not a readable image, or the Host header is not this server's.",
    403: "The request comes from another site's page.",
    408: "The upload stalled or was too slow.",
    413: "The request or an image is too large.",
    422: "`top` is not a positive whole number, or `heatmap` neither true nor false.",
    503: "The server is overloaded.",
}
PREDICT_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": Predictions, "description": "One prediction for each image, in order."},
    **{status: {"model": Failure, "description": text} for status, text in FAILURES.items()},
}
_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": {"type": "array", "items": _FILE}}}
PREDICT_BODY = {
    "requestBody": {
        "required": True,
        "content": {"image/*": {"schema": _FILE}, "multipart/form-data": {"schema": _FORM}},
    }
}
