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
from onchip.cloud import download, lifecycle
from onchip.cloud.gcloud import check_bucket, check_name
from onchip.cloud.job import MODEL_OPTIONS, PATH_OPTIONS, RemoteJob
from onchip.cloud.ledger import Ledger, Limits
from onchip.cloud.lifecycle import Scope
from onchip.cloud.run import TpuRequest, run_job
from onchip.config import TrainConfig
from onchip.hardware.select import check_device
from onchip.runs.folder import RunFolder
from onchip.runtime.errors import InputError, require, suggest
from onchip.storage.bucket import is_address

Result = dict[str, Any]
SET_BY_THE_TPU = ("instance", "coordinator", "hosts", "host_index")


def tpu(action: str, subject: Any = None, /, **options: Any) -> Result:
    """List, start or stop TPU VMs, or train on one, through gcloud.

    Args:
        action: "list", "start", "stop" or "run".
        subject: For "start" and "stop", the TPU's name, by default that of the only one. For "run",
            the data, as for `train`.
        **options: For every action, `project` (by default gcloud's) and `zone` (by default all are
            searched, and a TPU is created in gcloud's). For all but "list", `dry_run`: only say
            what would be done. For "stop", `delete`: delete a TPU that onchip created.

            For "run", the arguments of `train` that are not Python objects, and:
            `type`, such as "v5e-8": create a TPU of this type. `spot`: create it as a spot TPU.
            `name`: the TPU to use or create. `out`: the run's local folder. `bucket`: a gs://
            address to which the VM copies each checkpoint, by default a bucket created for the run.
            `price`: US dollars an hour for the whole TPU, in place of the listed on-demand price.
            `max_cost` and `max_hours` (24): save and stop before this much is spent.
            `detach`: return once training has begun.

    Returns:
        For "list", the TPUs under `tpus`. For "start" and "stop", the TPU's state and the gcloud
        `commands`. For "run", what `train` returns, with the TPU and its cost under `tpu`.

    Raises:
        InputError: An argument or the data cannot be used.
        HardwareError: gcloud failed, or the TPU could not be set up.
        Interrupted: A limit or a signal stopped the run, which was saved.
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
    return lifecycle.list_tpus(Scope.from_flags(project, zone))


def _start(
    name: str | None = None,
    *,
    zone: str | None = None,
    project: str | None = None,
    dry_run: bool = False,
) -> Result:
    return lifecycle.start(Scope.from_flags(project, zone), name, dry_run)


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
    return lifecycle.stop(Scope.from_flags(project, zone), name, delete, dry_run)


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
    check_name("--name", name)
    check_bucket(bucket)
    if price is not None:
        check_usd("--price", price)
    for flag, limit in (("--max-cost", max_cost), ("--max-hours", max_hours)):
        require(limit is None or 0 < limit < math.inf, flag, limit, "more than 0")
    options = _training_options({"data": data, **training})
    if is_address(out):
        raise InputError(
            "tpu run downloads the run to a local folder.",
            "Give --out a local folder. To keep a copy in a bucket meanwhile, add --bucket.",
        )
    config, job = _config(options), RemoteJob.from_options(options)
    folder = download.default_folder(job.arguments) if out is None else Path(out).expanduser()
    _check_folder(folder, config, resume)
    request = TpuRequest(
        name=name, type=type, spot=spot, zone=zone, project=project, price=price, bucket=bucket
    )
    limits = Limits(max_hours, max_cost)
    return run_job(job, folder, request, limits, dry_run=dry_run, detach=detach)


def _training_options(given: dict[str, Any]) -> dict[str, Any]:
    """The options that differ from `train`'s defaults, checked before anything is rented."""
    known = {n: p for n, p in inspect.signature(train).parameters.items() if n != "more_data"}
    for name, value in given.items():
        if name == "augment" and isinstance(value, list | tuple):
            value = given[name] = TrainConfig(augment=value).augment
        if name not in known:
            raise InputError(f"tpu run has no option {name!r}.", suggest(name, known))
        if name in SET_BY_THE_TPU and value is not None:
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
    for name in MODEL_OPTIONS:
        _check_model(name, options.get(name))
    return options


def _check_model(option: str, model: Any) -> None:
    if model is None or is_address(model) or Path(model).expanduser().exists():
        return
    from onchip.models.pretrained import is_pretrained
    from onchip.models.registry import ARCHITECTURES

    if is_pretrained(os.fspath(model)):
        return
    if option == "teacher":
        raise InputError(f"The teacher {model} does not exist.", "Give a finished run's folder.")
    if model not in ARCHITECTURES:
        raise InputError(f"There is no model {model!r}.", suggest(str(model), ARCHITECTURES))


def _config(options: dict[str, Any]) -> TrainConfig:
    names = {field.name for field in dataclasses.fields(TrainConfig)}
    return TrainConfig(**{name: value for name, value in options.items() if name in names})


def _check_folder(folder: Path, config: TrainConfig, resume: bool) -> None:
    run, has_ledger = RunFolder(folder), Ledger.read(folder) is not None
    if run.holds_run():
        if not (has_ledger or resume):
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
    elif not has_ledger and any(not entry.name.startswith(".") for entry in folder.glob("*")):
        raise InputError(f"{folder} holds other files.", "Give --out a new or empty folder.")
