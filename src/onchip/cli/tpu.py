"""`onchip tpu list|start|stop|run`."""

import shlex
from typing import Annotated, Any

import typer

import onchip
from onchip.cli import common, train
from onchip.cli.common import Result, echo, echo_row, option

tpu = typer.Typer(
    help="Rent a TPU VM through your gcloud, and train on it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


Name = Annotated[
    str | None, typer.Argument(metavar="NAME", help="Default: the only TPU.", show_default=False)
]
Zone = Annotated[str | None, option("NAME", "Default: look in all zones; create in gcloud's.")]
Project = Annotated[str | None, option("ID", "Default: gcloud's.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and stop.")]


@tpu.command("list")
def list_(
    zone: Zone = None,
    project: Project = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Show each TPU VM's state, and which ones bill."""
    common.run_command(
        lambda: onchip.tpu("list", zone=zone, project=project),
        _show_list,
        as_json=as_json,
        debug=debug,
    )


@tpu.command()
def start(
    name: Name = None,
    zone: Zone = None,
    project: Project = None,
    dry_run: DryRun = False,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Start a stopped TPU VM. It bills until you stop it."""
    common.run_command(
        lambda: onchip.tpu("start", name, zone=zone, project=project, dry_run=dry_run),
        _show_change,
        as_json=as_json,
        debug=debug,
    )


@tpu.command()
def stop(
    name: Name = None,
    zone: Zone = None,
    project: Project = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete it and its disk, if onchip created it.")
    ] = False,
    dry_run: DryRun = False,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Stop a TPU VM. Its disk is kept."""
    common.run_command(
        lambda: onchip.tpu(
            "stop", name, zone=zone, project=project, delete=delete, dry_run=dry_run
        ),
        _show_change,
        as_json=as_json,
        debug=debug,
    )


@tpu.command(context_settings={"ignore_unknown_options": True})
def run(
    context: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="DATA", help="With any options of `onchip train`.", show_default=False
        ),
    ],
    type: Annotated[str | None, option("SLICE", "Create a TPU of this type, e.g. v5e-8.")] = None,
    spot: Annotated[bool, typer.Option("--spot", help="Create it as a spot TPU.")] = False,
    name: Annotated[str | None, option("TPU", "The TPU to use. Default: the only one.")] = None,
    zone: Zone = None,
    project: Project = None,
    out: Annotated[str | None, option("DIR", "The run's folder. Default: runs/NUMBER.")] = None,
    bucket: Annotated[
        str | None, option("gs://NAME", "For checkpoints. Default: a new one, removed afterwards.")
    ] = None,
    price: Annotated[
        float | None, option("USD", "The whole TPU's price an hour. Default: on demand.")
    ] = None,
    max_cost: Annotated[float | None, option("USD", "Save and stop before this is spent.")] = None,
    max_hours: Annotated[
        float, typer.Option(metavar="N", help="Save and stop before this long on TPUs.")
    ] = 24,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once training has begun.")
    ] = False,
    dry_run: DryRun = False,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Train on a TPU VM, and download the run. Repeat the command to re-attach."""
    options = _train_options(context, words) | {
        "type": type,
        "spot": spot,
        "name": name,
        "zone": zone,
        "project": project,
        "out": out,
        "bucket": bucket,
        "price": price,
        "max_cost": max_cost,
        "max_hours": max_hours,
        "detach": detach,
        "dry_run": dry_run,
    }
    common.run_command(
        lambda: onchip.tpu("run", **options), _show_run, as_json=as_json, debug=debug
    )


def _train_options(context: typer.Context, words: list[str]) -> dict[str, Any]:
    """Parsed by `train` itself, so that the two commands always take the same options."""
    parser = typer.Typer(add_completion=False)
    parser.command()(train.train)
    parsed = typer.main.get_command(parser).make_context(context.command_path, list(words))
    return {
        name: value
        for name, value in parsed.params.items()
        if getattr(parsed.get_parameter_source(name), "name", None) == "COMMANDLINE"
    }


def _show_list(result: Result) -> None:
    tpus = result["tpus"]
    if not tpus:
        where = f"zone {result['zone']}" if result["zone"] else "any zone"
        echo(f"Project {result['project']} has no TPU VMs in {where}.")
        return
    rows = (
        (t["name"], t["zone"], t["type"] + " spot" * t["spot"], _state(t), _bill(t)) for t in tpus
    )
    common.echo_table(("Name", "Zone", "Type", "State", "Bills"), rows, left=5)
    for row in (row for row in tpus if row["created_by_onchip"]):
        bills = "still bills" if row["billing"] else "is left over"
        echo(f"\n{row['name']} was created by `onchip tpu run`, and {bills}.")
        echo("Repeat that command to download its run, or delete the TPU and its files with:")
        place = f"--zone {row['zone']} --project {row['project']}"
        echo(f"  onchip tpu stop {row['name']} {place} --delete")


def _state(row: Result) -> str:
    healthy = row["health"] in (None, "HEALTHY", "HEALTH_UNSPECIFIED")
    return row["state"] if healthy else f"{row['state']} ({row['health']})"


def _bill(row: Result) -> str:
    if not row["billing"]:
        return "no"
    return "yes" if row["usd_per_hour"] is None else f"${row['usd_per_hour']:,.2f}/h"


def _show_change(result: Result) -> None:
    bills = "bills until it is stopped" if result["billing"] else "does not bill"
    echo(f"{result['name']} in {result['zone']} is {_state(result)}, and {bills}.")
    if result.get("dry_run"):
        echo(f"Would run: {result['commands'][0]}")


def _show_run(result: Result) -> None:
    from onchip.core.text import duration

    if result.get("dry_run"):
        send, commands = result["send"], result["commands"]
        steps = [
            f"install onchip, and upload {send['files']:,} files ({send['bytes'] / 1e6:,.1f} MB)",
            shlex.join(result["train"]),
            f"download the run to {result['path']}",
        ]
        echo("Nothing was changed. Without --dry-run:")
        for step in (*commands[:-1], *steps, *commands[-1:]):
            echo(f"  {step}")
        return
    if result.get("result"):
        train.show_run(result)
    if used := result["tpu"]:
        cost = "" if used["usd"] is None else f", counted as ${used['usd']:,.2f}"
        left = f"; it is now {used['left']}" if used["left"] else ""
        echo_row("TPU", f"{used['name']}: used for {duration(used['seconds'])}{cost}{left}.")
        if result.get("status") == "running" and used["left"] == "running":
            echo_row("Run", f"{result['path']}. Repeat the command, without --detach, to get it.")
