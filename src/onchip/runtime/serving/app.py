"""The HTTP routes: predictions, health, the page and the OpenAPI description."""

import asyncio
import base64
import hashlib
import re
import secrets
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException

from .. import __version__
from ..errors import OnchipError
from . import schema
from .batcher import Batcher, Rejection
from .limits import Refused, overloaded

MAX_FILES = 64
MAX_WAITING_IMAGES = 128
HOW_TO_SEND = (
    "Send an image file as the body (curl --data-binary @photo.jpg), or files as multipart form "
    "data (curl -F file=@photo.jpg). Paths and URLs are not accepted."
)

Upload = tuple[str | None, bytes]
"""A file's name, if it came with one, and its content."""


def create_app(batcher: Batcher, name: str) -> FastAPI:
    """The app that serves the model of `batcher`, which its page calls `name`."""
    # FastAPI's documentation pages would load scripts from the internet.
    app = FastAPI(title="onchip", version=__version__, docs_url=None, redoc_url=None)
    for kind in (Refused, HTTPException, RequestValidationError, OnchipError):
        app.add_exception_handler(kind, _error_response)
    predictor, waiting = batcher.predictor, 0
    page = Path(__file__).with_name("page.html").read_text("utf-8")
    page_headers = {"Content-Security-Policy": _content_policy(page), "Cache-Control": "no-store"}
    instance = secrets.token_hex(8)

    @app.post("/predict", responses=schema.PREDICT_RESPONSES, openapi_extra=schema.PREDICT_BODY)
    async def predict(
        request: Request,
        top: Annotated[int, Query(ge=1, description="How many classes to list in `top`.")] = 1,
        heatmap: Annotated[
            bool, Query(description="Also draw where each answer came from.")
        ] = False,
    ) -> JSONResponse:
        """Predict one image sent as the body, or several sent as multipart files."""
        nonlocal waiting
        uploads = await _uploads(request)
        if waiting + len(uploads) > MAX_WAITING_IMAGES:
            raise overloaded()
        waiting += len(uploads)
        try:
            predictions = await _predictions(batcher, uploads, top)
            for prediction, (_, content) in zip(predictions, uploads, strict=True):
                if heatmap:
                    prediction["heatmap"] = await asyncio.wrap_future(batcher.explain(content))
            return JSONResponse({"predictions": predictions}, headers={"Onchip-Instance": instance})
        finally:
            waiting -= len(uploads)

    @app.get("/health")
    async def health() -> schema.Health:
        """Describe the model, and count what it has answered."""
        return schema.Health(
            model=name,
            instance=instance,
            task=predictor.label_space.task,
            classes=predictor.classes,
            decimals=predictor.label_space.decimals,
            input=list(predictor.preprocess.shape),
            device=predictor.forward.device,
            images=batcher.images,
            batches=batcher.batches,
            waiting=waiting,
            drift=schema.Drift(**batcher.monitor.report()),
        )

    @app.get("/", include_in_schema=False)
    async def index() -> HTMLResponse:
        return HTMLResponse(page, headers=page_headers)

    return app


async def _uploads(request: Request) -> list[Upload]:
    body = await request.body()
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data":  # Clients label a raw body in all sorts of ways.
        return [(None, body)]
    # The parser would silently drop a last file that does not end.
    if b"--%s--" % options.get(b"boundary", b"\0") not in body:
        raise Refused(400, "The multipart data is cut short, or lacks its boundary.", HOW_TO_SEND)
    try:
        async with request.form(max_files=MAX_FILES) as form:
            parts = [part for _, part in form.multi_items() if not isinstance(part, str)]
            uploads = [(part.filename, await part.read()) for part in parts]
    except FormParserError as error:
        raise Refused(400, f"The multipart data is damaged: {error}.", HOW_TO_SEND) from None
    if not uploads:
        raise Refused(400, "The form holds no files.", HOW_TO_SEND)
    return uploads


async def _predictions(batcher: Batcher, uploads: list[Upload], top: int) -> list[dict[str, Any]]:
    futures = [batcher.submit(content, top) for _, content in uploads]
    predictions = []
    try:
        for (name, _), future in zip(uploads, futures, strict=True):
            answer = await asyncio.wrap_future(future)
            if isinstance(answer, Rejection):
                cause = f"Cannot read {name or 'the image'}: {answer.reason}."
                if answer.too_large:
                    raise Refused(413, cause, "Send a smaller image.")
                raise Refused(400, cause, HOW_TO_SEND)
            predictions.append({**answer, "path": name})
    finally:
        for future in futures:
            future.cancel()
    return predictions


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, Refused):
        return error.response()
    if isinstance(error, OnchipError):
        return Refused(500, error.cause, error.fix).response()
    if isinstance(error, HTTPException):
        fix = "The routes are POST /predict, GET /health, GET /openapi.json and GET /."
        fix = HOW_TO_SEND if error.status_code == 400 else fix
        response = Refused(error.status_code, f"{error.detail.rstrip('.')}.", fix).response()
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError) and "heatmap" in error.errors()[0]["loc"]:
        return Refused(422, "heatmap must be true or false.", "Try ?heatmap=true.").response()
    return Refused(422, "top must be a whole number, 1 or more.", "Try ?top=3.").response()


def _content_policy(page: str) -> str:
    """Allows the page's own script, and connections to this server alone."""
    (script,) = re.findall(r"<script>(.*?)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; frame-ancestors 'none'"
    )
