"""Take every measurement that needs an NVIDIA GPU or many cores, and print it as Markdown.

    python scripts/measure_gpu.py PHOTOS --out figures.json

It needs Linux, a checkout with the `peers` and `test` extras, and about 1,000 labelled photos.
`--small` tries the script itself on a CPU, at sizes too small for the figures to mean anything.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import datasets  # noqa: E402
from benchmarks.processes import Failed, python, train  # noqa: E402
from benchmarks.report import Report  # noqa: E402
from onchip.hardware import host  # noqa: E402
from onchip.hardware.probe import probe  # noqa: E402
from onchip.models.pretrained.source import ModelFiles  # noqa: E402
from onchip.recipes import load  # noqa: E402

AUTOTUNING = {
    "as onchip chooses": "",
    "off": "--xla_gpu_autotune_level=0",
    "on": "--xla_gpu_autotune_level=1",
    "first deterministic algorithm": (
        "--xla_gpu_autotune_level=1 --xla_gpu_exclude_nondeterministic_ops=true"
    ),
}
TIMM_DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
SMALL_VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
SMALL_SIDE = 32


def tests(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    """The tests that need a GPU. Without one they are skipped."""
    report.add("Tests on the GPU", {"result": _pytest(ROOT / "tests" / "gpu")}, {})


def autotuning(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    """What each setting costs in compiling, and gains in the steps."""
    recipes = ["fashion-fast", "mnist-lenet", "fashion-cnn"]
    flags = ["--device", options.device]
    if options.small:
        recipes, flags = ["mnist-mlp"], [*flags, "--max-steps", 2]
    for recipe in recipes:
        for name, xla_flags in AUTOTUNING.items():
            with _continuing(report, f"{recipe} with autotuning {name}"):
                cells, figures = _cold_run(
                    "sample", "--recipe", recipe, *flags, XLA_FLAGS=xla_flags
                )
                report.add("Autotuning", {"recipe": recipe, "autotuning": name, **cells}, figures)


def photos(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    """The default job, the small network with and without a teacher, and the same job in timm."""
    folder = datasets.as_folders(options.photos, scratch / "photos")
    recipe, flags = load.load("finetune"), ["--device", options.device]
    ours, theirs, side = recipe.model.pretrained, TIMM_DINOV2, recipe.input.size
    epochs, model = round(recipe.phase[-1].epochs), []
    if options.small:
        ours, theirs, side, epochs = SMALL_VIT, SMALL_VIT, SMALL_SIDE, 1
        flags, model = [*flags, "--image-size", side, "--max-steps", 2], ["--model", ours]
    for name in (ours, theirs):
        for file in ("config.json", "model.safetensors"):
            ModelFiles(name).file(file)
    # Untimed: it downloads the small network's weights.
    train(folder, "--model", "mobile", "--image-size", SMALL_SIDE, "--max-steps", 1, *flags[:2])
    jobs = {
        "no flags": model,
        "--model mobile": ["--model", "mobile"],
        "--model mobile --teacher": ["--model", "mobile", "--teacher", scratch / "run-0"],
    }
    for number, (job, job_flags) in enumerate(jobs.items()):
        with _continuing(report, job):
            cells, figures = _cold_run(folder, *job_flags, *flags, out=scratch / f"run-{number}")
            report.add("Photos", {"job": job, **cells}, figures)
    peer = _in_child(fine_tune_in_timm, folder, theirs, side, epochs, options.device)
    cells = {"job": "timm", "whole process": f"{peer.seconds:.1f} s"}
    figures = {"seconds": peer.seconds, "accuracy": peer.result}
    report.add("Photos", cells | {"accuracy": f"{peer.result:.1%}"}, figures)


def steps(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    """Step speed, with each framework at the batch size that is best for it."""
    cases = {"mnist-lenet": [64], "resnet50": [128, 256, 512], "inception-v3": [128, 256]}
    for model, sizes in ({"mnist-mlp": [8, 16]} if options.small else cases).items():
        best: dict[str, tuple[float, int]] = {}
        for size in sizes:
            with _continuing(report, f"{model} at a batch of {size}"):
                flags = "--device", options.device, "--models", model, "--batch-size", size
                for name, rate in _step_rates(options, report, scratch, *flags)[model].items():
                    best[name] = max(best.get(name, (0, 0)), (rate, size))
        cells = {name: f"{rate:,.0f} ({size})" for name, (rate, size) in best.items()}
        cells["ratio"] = _ratio({name: rate for name, (rate, _) in best.items()})
        report.add("Images/s at the best batch size", {"model": model, **cells}, best)


def profile(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    """The kernels that take longest in a step."""
    for model, size in (
        {"mnist-mlp": 8} if options.small else {"resnet50": 256, "mnist-lenet": 64}
    ).items():
        for kernel, ms in _in_child(profile_step, model, size, options.device).result:
            cells = {"kernel": kernel[:100], "ms a step": f"{ms:.3f}"}
            report.add(f"Profile of {model} at a batch of {size}", cells, {"ms": ms})


def cores(options: argparse.Namespace, report: Report, scratch: Path) -> None:
    """The fused kernels' results and speed on several numbers of cores."""
    flags = ["--device", "cpu", *(["--models", "mnist-lenet"] if options.small else [])]
    only = ["-k", "which_thread"] if options.small else []
    for count in (1, 2) if options.small else (4, 8, 16):
        if count > host.usable_cores():
            report.fail(f"{count} cores were not measured: there are {host.usable_cores()}.")
            continue
        with _continuing(report, f"{count} cores"), _pinned_to(count):
            result = _pytest(*ROOT.glob("tests/**/test_fused*.py"), *only, JAX_PLATFORMS="cpu")
            report.add("Tests of the fused kernels", {"cores": str(count), "result": result}, {})
            for model, rates in _step_rates(options, report, scratch, *flags).items():
                cells = {name: f"{rate:,.1f}" for name, rate in rates.items()}
                cells = {"cores": str(count), "model": model, **cells, "ratio": _ratio(rates)}
                report.add("Images/s by cores", cells, rates)


PARTS = {part.__name__: part for part in (tests, autotuning, photos, steps, profile, cores)}


@contextlib.contextmanager
def _continuing(report: Report, what: str) -> Iterator[None]:
    """Report a failed measurement, and go on to the next."""
    try:
        yield
    except Failed as failure:
        report.fail(f"{what} failed: {failure}")


@contextlib.contextmanager
def _pinned_to(count: int) -> Iterator[None]:
    """Child processes get `count` CPUs, on separate physical cores as far as there are any."""

    def is_second_thread(cpu: int) -> bool:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return host.read(siblings).replace("-", ",").split(",")[0] not in ("", str(cpu))

    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(sorted(allowed), key=is_second_thread)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _pytest(*arguments: object, **environment: str) -> str:
    """Its summary line. A failure raises with the end of its output."""
    # Its output goes to standard error too, which is what `Failed` quotes.
    code = (
        "import contextlib, io, sys, pytest\n"
        "with contextlib.redirect_stdout(io.StringIO()) as text: status = pytest.main()\n"
        "print(text.getvalue()); print(text.getvalue(), file=sys.stderr); sys.exit(status)"
    )
    return python("-c", code, "-q", *arguments, **environment).output.strip().splitlines()[-1]


def _cold_run(
    *arguments: object, out: Path | None = None, **environment: str
) -> tuple[dict[str, str], dict[str, Any]]:
    """`onchip train` with an empty cache, as a table's cells and their figures."""
    with tempfile.TemporaryDirectory() as scratch:
        command = "-m", "onchip", "train", *arguments, "--out", out or f"{scratch}/run", "--json"
        process = python(*command, ONCHIP_CACHE=f"{scratch}/cache", **environment)
    record = json.loads(process.output)
    cells = {
        "whole process": f"{process.seconds:.1f} s",
        **{part: f"{record['timing'][f'{part}_s']:.1f} s" for part in ("compile", "steps")},
        "accuracy": f"{record['result']['accuracy']:.1%}",
        "receipt": record["receipt"]["verdict"],
    }
    return cells, {"seconds": process.seconds, **{k: record[k] for k in ("timing", "result")}}


def _step_rates(
    options: argparse.Namespace, report: Report, scratch: Path, *flags: object
) -> dict[str, dict[str, float]]:
    """Images/s by model and framework, from `python -m benchmarks steps`."""
    (out := scratch / "steps.json").unlink(missing_ok=True)
    length = ("--rounds", 1, "--seconds", 0.05) if options.small else ("--limit", 600)
    try:
        python("-m", "benchmarks", "steps", "--peers", "torch", "--out", out, *length, *flags)
    except Failed as failure:
        if not out.exists():
            raise
        report.fail(f"A framework failed: {failure}")  # The others' figures still count.
    rates: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for rows in json.loads(out.read_text())["tables"].values():
        for measured in (row["measured"] for row in rows):
            for name, result in measured["frameworks"].items():
                if result["images_per_s"]:
                    rates[measured["model"]][name] = max(result["images_per_s"])
    return rates


def _ratio(rates: dict[str, float]) -> str:
    """onchip's speed over that of PyTorch's fastest variant."""
    peers = [rate for name, rate in rates.items() if name != "onchip"]
    return f"{rates['onchip'] / max(peers):.2f}x" if peers and "onchip" in rates else ""


def _in_child(function: Any, *arguments: object) -> Any:
    code = (
        f"import json, sys; from scripts.measure_gpu import {function.__name__} as function; "
        "print('\\n' + json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    return python("-c", code, json.dumps(arguments, default=str))


def profile_step(model: str, batch_size: int, device: str) -> list[tuple[str, float]]:
    """Milliseconds a step: in all, in the device's kernels together, and in the 20 longest."""
    import jax

    from benchmarks.cases import CASES
    from benchmarks.frameworks.with_onchip import prepare

    runner = prepare(CASES[model], "", device, batch_size)
    runner.advance(10)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            start = time.perf_counter()
            count = runner.advance(10) / batch_size
            whole_ms = (time.perf_counter() - start) * 1e3 / count
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    plane_name, line_name = ("/device:GPU", "Stream") if device == "gpu" else ("/host:CPU", "tf_")
    spent: collections.Counter[str] = collections.Counter()
    for plane in (plane for plane in trace.planes if plane.name.startswith(plane_name)):
        for line in (line for line in plane.lines if line.name.startswith(line_name)):
            for event in line.events:
                spent[event.name] += event.duration_ns / 1e6 / count
    if not spent:
        sys.exit(f"The profile has no {line_name} line on a {plane_name} plane.")
    return [("the whole step", whole_ms), ("all kernels", spent.total()), *spent.most_common(20)]


def fine_tune_in_timm(folder: str, name: str, side: int, epochs: int, device: str) -> float:
    """The `finetune` recipe's last phase, in eager PyTorch. Returns the test accuracy.

    `torch.compile` would take longer than a job of this size.
    """
    import timm
    import torch
    from torchvision.datasets import ImageFolder

    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    on_gpu, phase = device == "gpu", load.load("finetune").phase[-1]
    place = "cuda" if on_gpu else "cpu"
    classes = len(list(Path(folder, "train").iterdir()))
    model = timm.create_model(f"hf-hub:{name}", True, num_classes=classes, img_size=side).to(place)
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, side, side)}

    def loader(split: str) -> Any:
        training = split == "train"
        transform = timm.data.create_transform(**config, is_training=training, scale=(0.4, 1.0))
        return torch.utils.data.DataLoader(
            ImageFolder(Path(folder, split), transform),
            phase.batch_size,
            shuffle=training,
            num_workers=host.usable_cores(),
            persistent_workers=training,
            pin_memory=on_gpu,
        )

    def logits(images: Any) -> Any:
        half = torch.bfloat16 if not on_gpu or torch.cuda.is_bf16_supported(False) else None
        with torch.autocast(place, half, enabled=on_gpu and half is not None):
            return model(images.to(place, non_blocking=True))

    head = list(model.get_classifier().parameters())
    body = [weight for weight in model.parameters() if all(weight is not own for own in head)]
    batches, rates = loader("train"), [phase.schedule.lr, 1e-3]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head}], fused=on_gpu)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, epochs * len(batches))
    for _ in range(epochs):
        for images, labels in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits(images), labels.to(place)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.inference_mode():
        right = [logits(images).argmax(1).cpu() == labels for images, labels in loader("test")]
    return float(torch.cat(right).float().mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", metavar="PHOTOS", nargs="?", help="for the part `photos`")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--small", action="store_true", help="try the script on a CPU")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="rewritten after each row")
    options = parser.parse_args()
    options.device = "cpu" if options.small or options.parts == ["cores"] else "gpu"
    if "photos" in options.parts and not options.photos:
        parser.error("give PHOTOS, or leave `photos` out of --parts")
    if options.device == "gpu" and not probe().has_gpu:
        parser.error("no NVIDIA GPU was found; pass --parts cores or --small")
    report = Report(options)
    if options.small:
        report.note("This was a trial of the script on a CPU. Its figures mean nothing.")
    needs = {
        "tests": ["pytest"],
        "photos": ["timm"],
        "steps": ["torch"],
        "cores": ["pytest", "torch"],
    }
    try:
        for name in options.parts:
            with tempfile.TemporaryDirectory() as scratch:
                measure = functools.partial(PARTS[name], options, report, Path(scratch))
                report.attempt(name, needs.get(name, []), measure)
    finally:
        print(report.markdown())
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
