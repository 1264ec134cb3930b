"""`predict` and `serve` for the ONNX file beside this package: the commands of a bundle."""

import argparse
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import drift, formats, load, notes, serving, video
from .errors import InputError, OnchipError
from .images import inputs, noting, refuse

BUNDLE = Path(__file__).resolve().parents[1]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description="Use this model.")
    commands = parser.add_subparsers(required=True)
    predict = commands.add_parser("predict", help="Predict images, folders of them, and videos.")
    predict.add_argument("files", nargs="+", metavar="FILE")
    predict.add_argument("--top", type=int, default=1, metavar="N", help="List N classes.")
    predict.add_argument("--every", type=float, metavar="SECONDS", help="Between a video's frames.")
    predict.add_argument("--strict", action="store_true", help="Refuse unreadable files.")
    serve = commands.add_parser("serve", help="Answer over HTTP, until Ctrl-C.")
    serve.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets other machines connect.")
    serve.add_argument("--port", type=int, default=8000, help="0 takes any that is free.")
    serve.add_argument("--allow-host", action="append", default=[], metavar="NAME")
    for command, function in ((predict, _predict), (serve, _serve)):
        command.add_argument("--model", type=Path, default=BUNDLE, metavar="FILE.onnx")
        command.add_argument("--json", action="store_true", help="Print one JSON object.")
        command.set_defaults(command=function)
    return parser


def _files(names: list[str]) -> Iterator[str]:
    """The named files, and the images in the named folders."""
    for name in names:
        if not (path := Path(name).expanduser()).exists():
            raise InputError(f"{name} does not exist.", "Give image files or folders.")
        if not path.is_dir():
            yield name
            continue
        for inner in sorted(path.rglob("*")):
            hidden = any(part.startswith(".") for part in inner.relative_to(path).parts)
            if not hidden and inner.is_file() and inner.suffix[1:].lower() in formats.SUFFIXES:
                yield str(inner)


def _predict(options: argparse.Namespace) -> None:
    video.check_every(options.every)
    model, files = load(options.model), list(_files(options.files))
    space, kept, count = model.label_space, [], 0
    skipped: list[dict[str, str]] = []
    skip = refuse if options.strict else noting(skipped)
    images = inputs(files, model.preprocess, options.every, skip)
    monitor = drift.Monitor(model.baseline)
    for image, prediction in model.stream(images, options.top):
        count += 1
        if not image.frame:
            monitor.add(image.pixels, prediction)
        if options.json:
            kept.append(prediction)
            continue
        when = f" at {prediction['time']:.3f} s" if "time" in prediction else ""
        ranked = [f"{e['label']} {e['confidence']:.0%}" for e in prediction["top"][1:]]
        remarks = [
            space.describe(prediction),
            *ranked,
            *(f for f in ("unknown", "refer") if prediction.get(f)),
        ]
        print(notes.printable(f"{prediction['path']}{when}  {'; '.join(remarks)}"))
    if not count:
        raise InputError("None of the images could be read.", "Give image files that open.")
    if (found := monitor.report())["detected"]:
        notes.warn(drift.describe(found))
    if options.json:
        about = {"count": count, "decimals": space.decimals, "task": space.task, "skipped": skipped}
        _print_json({"predictions": kept, **about, "drift": found, "device": model.forward.device})


def _serve(options: argparse.Namespace) -> None:
    name, address = options.model.resolve().name, (options.host, options.port, options.allow_host)
    server = serving.start(lambda: load(options.model), name, *address)
    server.run_until_signal(
        lambda: _print_json(server) if options.json else print(server["url"], flush=True)
    )


def _print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False), flush=True)


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    options = _parser().parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A legacy code page lacks most letters.
    try:
        options.command(options)
    except OnchipError as error:
        notes.say(f"{error.heading}: {error}")
        if options.json:
            _print_json({"error": {"cause": error.cause, "fix": error.fix}})
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
