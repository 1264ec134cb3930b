"""The HTTP routes of `label`."""

import io
import secrets
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from onchip.labelling.checking import Checker
from onchip.labelling.choices import Action, Change
from onchip.labelling.commands import Commands
from onchip.labelling.page import PAGES
from onchip.labelling.session import Session
from onchip.runtime.decode import Unreadable
from onchip.runtime.errors import InputError, OnchipError
from onchip.runtime.labels import has_label
from onchip.runtime.notes import printable
from onchip.runtime.serving.limits import Refused

MAX_COUNT, FIRST_FEATURES_S = 1000, 30.0
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",  # No other page may show the photos.
    "X-Content-Type-Options": "nosniff",
}

Count = Annotated[int, Query(ge=1, le=MAX_COUNT)]


class Choice(BaseModel):
    path: str
    label: str | list[str] | None = None
    action: Action | None = None
    """By default "relabel", or without a label "clear"."""
    seen: str | None = None
    """If it is given, the image is left alone unless this is still its label."""


class Choices(BaseModel):
    labels: list[Choice]


class ClassChange(BaseModel):
    """With only `to` it adds a class, and with only `name` it removes an empty one."""

    name: str | None = None
    to: str | None = None


def create_app(session: Session, commands: Commands) -> FastAPI:
    """The app of the page for `session`, whose buttons run `commands`."""
    app = FastAPI(openapi_url=None)
    for kind in (Refused, HTTPException, RequestValidationError, OnchipError):
        app.add_exception_handler(kind, _error_response)
    choices, photos, instance = session.choices, session.photos, secrets.token_hex(8)
    checker = Checker(session, lambda row: f"api/image/{instance}/{row}")

    @app.middleware("http")
    async def add_headers(request: Request, call_next: Any) -> Response:
        # A page from before a restart knows other rows, and perhaps other photos.
        if request.headers.get("Onchip-Instance", instance) != instance:
            return Refused(409, "The command was started again.", "Reload the page.").response()
        response: Response = await call_next(request)
        response.headers.update(HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def undoing(changes: list[Change]) -> dict[str, Any]:
        undo = [
            {
                "path": choices.paths[row],
                "action": action,
                "label": label,
                "seen": choices.text(row),
            }
            for row, action, label in changes
        ]
        return {"saved": len(changes), "undo": undo, "version": choices.version}

    def check_row(row: int) -> int:
        if not 0 <= row < len(choices):
            raise Refused(404, "There is no such photo.", "Reload the page.")
        return row

    @app.get("/api/state")
    def state() -> dict[str, Any]:
        with session.lock:
            return {
                "instance": instance,
                "source": printable(choices.dataset.source),
                "file": printable(str(choices.file)),
                "task": choices.space.task,
                "version": choices.version,
                "total": len(choices),
                "ready": int(photos.ready.sum()),
                "unreadable": int(photos.unreadable.sum()),
                "finished": photos.finished,
                "failure": photos.failure,
                "labelled": int(has_label(choices.labels).sum()),
                "classes": [
                    {"name": choices.space.names[i], "count": n} for i, n in choices.in_use()
                ],
                "words": session.words is not None,
                "commands": commands.state(),
                **session.quality(),
            }

    @app.get("/api/next")
    def next_images(count: Count = 1, random: bool = False) -> dict[str, Any]:
        photos.started.wait(FIRST_FEATURES_S)
        with session.lock:
            return {"images": session.next(count, random)}

    @app.get("/api/groups")
    def groups() -> dict[str, Any]:
        with session.lock:
            return {"groups": session.groups()}

    @app.get("/api/confirm")
    def confirm(label: str | None = None, count: Count = 24) -> dict[str, Any]:
        with session.lock:
            return session.to_confirm(label, count)

    @app.get("/api/images")
    def images(
        shown: Literal["all", "unlabelled", "dropped", "skipped"] = "all",
        label: str | None = None,
        text: Annotated[str, Query(max_length=500)] = "",
        like: int | None = None,
        words: bool = False,
        start: Annotated[int, Query(ge=0)] = 0,
        count: Count = 60,
    ) -> dict[str, Any]:
        with session.lock:
            rows = session.find(
                shown, label, text, None if like is None else check_row(like), words
            )
            return {"total": len(rows), "images": session.describe(rows[start : start + count])}

    @app.get("/api/findings")
    def findings() -> dict[str, Any]:
        return {"findings": checker.findings()}

    @app.post("/api/labels")
    def labels(body: Choices) -> dict[str, Any]:
        changes = []
        for choice in body.labels:
            if (
                row := choices.rows.get(
                    choice.path.replace("\\", "/"), choices.rows.get(choice.path)
                )
            ) is None:
                raise InputError(
                    f"The data has no image {choice.path!r:.300}.", "Start a path at its top."
                )
            if isinstance(label := choice.label, list):
                if choices.space.exclusive and len(label) != 1:
                    raise InputError(
                        "Each image has one label.", "For several, start with --task multi."
                    )
                label = ";".join(label)
            changes.append(
                Change(row, choice.action or ("clear" if label is None else "relabel"), label or "")
            )
        with session.lock:
            current = [
                change
                for change, choice in zip(changes, body.labels, strict=True)
                if "seen" not in choice.model_fields_set or choice.seen == choices.text(change.row)
            ]
            return undoing(choices.apply(current))

    @app.post("/api/classes")
    def classes(body: ClassChange) -> dict[str, Any]:
        with session.lock:
            if body.name is None:
                return undoing(choices.apply([], offered=[body.to or ""]))
            return undoing(choices.rename(body.name, body.to))

    @app.post("/api/run/{name}")
    def run(name: Literal["train", "sort"]) -> dict[str, Any]:
        with session.lock:
            choices.apply([])  # The file may not exist yet.
        commands.start(name)
        return commands.state()

    @app.get("/api/image/{since}/{row}")
    def image(since: str, row: int, side: Annotated[int, Query(ge=32, le=2048)] = 320) -> Response:
        try:
            picture = photos.picture(check_row(row if since == instance else -1), side)
        except Unreadable as why:
            raise Refused(404, f"Cannot read {choices.paths[row]}: {why}.") from None
        kind = "jpeg" if max(picture.size) > 128 else "png"
        picture.save(buffer := io.BytesIO(), kind, quality=85)
        return Response(
            buffer.getvalue(),
            headers={"Cache-Control": "private, max-age=3600"},
            media_type=f"image/{kind}",
        )

    files = {path.name: path.read_bytes() for path in PAGES.iterdir() if path.suffix in TYPES}

    @app.get("/")
    @app.get("/{name}")
    def page(name: str = "label.html") -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], media_type=TYPES[Path(name).suffix])

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, OnchipError):
        status = 400 if isinstance(error, InputError) else 500
        return Refused(status, printable(error.cause), error.fix).response()
    if isinstance(error, HTTPException):
        return Refused(error.status_code, f"{error.detail}.").response()
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        cause = f"In {'.'.join(map(str, first['loc']))}: {first['msg']}."
        return Refused(422, printable(cause), "docs/label.md describes the routes.").response()
    assert isinstance(error, Refused)
    return error.response()
