"""`onchip.tpu`."""

import contextlib
import dataclasses
import inspect
import math
import os
from pathlib import Path
from typing import Any

from onchip.api.train import train
from onchip.benchmarking.prices import check_usd
from onchip.cloud import find, home, job, manage
from onchip.cloud.ledger import Ledger, Limits
from onchip.cloud.node import check_bucket, check_word
from onchip.cloud.order import PATH_OPTIONS, order
from onchip.config import TrainConfig
from onchip.core.errors import InputError, suggest
from onchip.core.validation import require
from onchip.hardware.select import check_device
from onchip.runs.folder import RunFolder
from onchip.storage.bucket import is_address

Result = dict[str, Any]
DECIDED = ("instance", "coordinator", "hosts", "host_index")


def tpu(action: str, subject: Any = None, /, **options: Any) -> Result:
    """List, start or stop TPU VMs, or train on one, through gcloud.

    `action` is "list", "start", "stop" or "run". `subject` is the TPU's name for "start" and
    "stop", and DATA for "run". Every other argument is the flag of the same name; "run" also
    takes those of `train`, and returns what `train` does, with the TPU and its bill under `tpu`.
    """
    actions: dict[str, Any] = {"list": _list, "start": _start, "stop": _stop, "run": _run}
    if action not in actions:
        raise InputError(f"There is no action {action!r}.", suggest(str(action), actions))
    given = () if subject is None else (subject,)
    try:
        inspect.signature(actions[action]).bind(*given, **options)
    except TypeError as error:
        raise InputError(f"tpu {action}: {error}.", f"See `onchip tpu {action} --help`.") from None
    result: Result = actions[action](*given, **options)
    return result


def _list(*, zone: str | None = None, project: str | None = None) -> Result:
    return manage.listing(find.scope(project, zone))


def _start(
    name: str | None = None,
    *,
    zone: str | None = None,
    project: str | None = None,
    dry_run: bool = False,
) -> Result:
    return manage.start(find.scope(project, zone), name, dry_run)


def _stop(
    name: str | None = None,
    *,
    zone: str | None = None,
    project: str | None = None,
    delete: bool = False,
    dry_run: bool = False,
) -> Result:
    if delete and name is None:
        raise InputError("--delete needs the TPU's name.", "`onchip tpu list` shows it.")
    return manage.stop(find.scope(project, zone), name, delete, dry_run)


def _run(
    data: Any,
    *,
    name: str | None = None,
    type: str | None = None,
    spot: bool = False,
    zone: str | None = None,
    project: str | None = None,
    out: str | os.PathLike[str] | None = None,
    bucket: str | None = None,
    resume: bool = False,
    price: float | None = None,
    max_cost: float | None = None,
    max_hours: float = 24.0,
    detach: bool = False,
    dry_run: bool = False,
    **training: Any,
) -> Result:
    check_word("--name", name)
    check_bucket(bucket)
    if price is not None:
        check_usd("--price", price)
    for flag, limit in (("--max-cost", max_cost), ("--max-hours", max_hours)):
        require(limit is None or 0 < limit < math.inf, flag, limit, "more than 0")
    options = _training_options({"data": data, **training})
    if is_address(out):
        raise InputError(
            "tpu run brings the run home to a folder.",
            "Give --out a local folder. To keep a copy in a bucket meanwhile, add --bucket.",
        )
    flags, wanted = _config(options), order(options)
    folder = home.choose(wanted.arguments) if out is None else Path(out).expanduser()
    _check_folder(folder, flags, resume)
    wish = job.TpuRequest(
        name=name, type=type, spot=spot, zone=zone, project=project, price=price, bucket=bucket
    )
    limits = Limits(max_hours, max_cost)
    return job.run(wanted, folder, wish, limits, dry_run=dry_run, detach=detach)


def _training_options(given: dict[str, Any]) -> dict[str, Any]:
    """Those that differ from `train`'s defaults. What the VM would refuse is refused here."""
    known = inspect.signature(train).parameters
    for name, value in given.items():
        if name == "augment" and isinstance(value, list | tuple):
            value = given[name] = TrainConfig(augment=value).augment
        if name not in known:
            raise InputError(f"tpu run has no option {name!r}.", suggest(name, known))
        if name in DECIDED and value is not None:
            flag = name.replace("_", "-")
            raise InputError(f"tpu run works out --{flag} from the TPU.", "Leave it out.")
        if not isinstance(value, str | int | float | os.PathLike | None):
            raise InputError(
                f"{name} is a Python object, which cannot be sent to a TPU VM.",
                "Save it to a file and give the path, or call onchip.train on the VM itself.",
            )
    options = {n: v for n, v in given.items() if v is not None and v != known[n].default}
    with contextlib.suppress(ValueError, TypeError):
        options["val"] = float(options.get("val", ""))
    check_device(options.setdefault("device", "tpu"))
    _check_model(options.get("model"))
    return options


def _check_model(model: Any) -> None:
    if model is None or is_address(model) or Path(model).expanduser().exists():
        return
    from onchip.models.pretrained import is_pretrained
    from onchip.models.registry import ARCHITECTURES

    if model not in ARCHITECTURES and not is_pretrained(os.fspath(model)):
        raise InputError(f"There is no model {model!r}.", suggest(str(model), ARCHITECTURES))


def _config(options: dict[str, Any]) -> TrainConfig:
    names = {field.name for field in dataclasses.fields(TrainConfig)}
    return TrainConfig(**{name: value for name, value in options.items() if name in names})


def _check_folder(folder: Path, config: TrainConfig, resume: bool) -> None:
    run, ours = RunFolder(folder), Ledger.read(folder) is not None
    if run.holds_run():
        if not (ours or resume):
            raise InputError(
                f"{folder} already holds a run, which was left as it is.",
                "Add --resume to continue it on the TPU, or choose another --out.",
            )
        record = run.record()
        # The record spells paths as the VM saw them, so the VM is left to compare those.
        paths: dict[str, Any] = {
            n: None
            for n in PATH_OPTIONS
            if n != "recipe" and isinstance(getattr(config, n, None), str)
        }
        dataclasses.replace(config, **paths).resuming(record)
    elif not ours and any(not entry.name.startswith(".") for entry in folder.glob("*")):
        raise InputError(f"{folder} holds other files.", "Give --out a new or empty folder.")
