"""`onchip train` and `onchip recipe`."""

from typing import Annotated, Any

import typer

import onchip
from onchip.cli import common
from onchip.cli.common import Result, echo, echo_row, echo_table, fraction_or_path, option


def train(
    data: common.DataArgument,
    more_data: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MORE_DATA]...", help="To train on as well.", show_default=False),
    ] = None,
    recipe: Annotated[
        str | None, option("NAME|FILE", "How to train; see `onchip recipe`. Default: by the data.")
    ] = None,
    model: Annotated[
        str | None, option("NAME|FILE", "An architecture, a hub name, a run or a Keras file.")
    ] = None,
    out: Annotated[str | None, option("DIR", "The run's folder. Default: runs/NUMBER.")] = None,
    device: common.DeviceOption = "auto",
    val: Annotated[
        str | None, option("PATH|FRACTION", "Data to validate on, or a share of train.")
    ] = None,
    epochs: Annotated[float | None, option("N", "Passes over the training images.")] = None,
    minutes: Annotated[
        float | None, option("N", "Use up to N minutes in all for the best model.")
    ] = None,
    max_steps: Annotated[int | None, option("N", "Stop after N steps at the latest.")] = None,
    batch_size: Annotated[int | None, option("N", "Images a step, over all devices.")] = None,
    image_size: Annotated[int | None, option("N", "The side of the model's input.")] = None,
    lr: Annotated[float | None, option("X", "The peak learning rate.")] = None,
    seed: Annotated[int | None, option("N", "Decides weights, order and splits.")] = None,
    precision: common.PrecisionOption = "auto",
    devices: common.DevicesOption = None,
    classes: common.ClassesOption = None,
    task: common.TaskOption = None,
    label: common.LabelOption = None,
    encoding: common.EncodingOption = None,
    bands: common.BandsOption = None,
    fixes: Annotated[
        str | None, option("FILE", "Apply the choices saved by `onchip review` or `label`.")
    ] = None,
    teacher: Annotated[str | None, option("RUN", "Learn to answer as this run does.")] = None,
    unlabelled: Annotated[
        str | None, option("DIR", "More images, for the teacher to label.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Start, continue or confirm the run in --out.")
    ] = False,
    strict: common.StrictOption = False,
    group_by: common.GroupByOption = None,
    max_error: Annotated[
        float | None, option("RATE", "Refer answers to a person, until the others err this rarely.")
    ] = None,
    max_missed: Annotated[
        list[str] | None,
        option("CLASS=RATE", "Miss at most this share of a class. Can be repeated."),
    ] = None,
    drop_classes: Annotated[
        bool, typer.Option("--drop-classes", help="Forget --model's classes that the data lacks.")
    ] = False,
    augment: Annotated[
        str | None, option("LIST", "none, upright, or any of flip,vflip,turn,rotate.")
    ] = None,
    fine_tune: Annotated[
        bool | None,
        typer.Option(help="Train every pretrained layer. Default: large sets on an accelerator."),
    ] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Start from untrained weights.")
    ] = False,
    pixels: common.PixelsOption = None,
    model_classes: common.ModelClassesOption = None,
    model_config: common.ModelConfigOption = None,
    cache: common.CacheOption = None,
    accumulate: Annotated[int, option("N", "Take each batch in N parts, to save memory.")] = 1,
    checkpoint_every: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time between checkpoints.")
    ] = 60,
    profile: Annotated[
        bool, typer.Option("--profile", help="Trace some steps, for `onchip board` to show.")
    ] = False,
    coordinator: Annotated[
        str | None, option("HOST:PORT", "Where host 0 listens. TPU pods and Slurm need none.")
    ] = None,
    hosts: Annotated[int | None, option("N", "How many hosts train together.")] = None,
    host_index: Annotated[int | None, option("N", "Which of them this is, from 0.")] = None,
    price: common.PriceOption = None,
    instance: common.InstanceOption = None,
    spot: common.SpotOption = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="End with the whole receipt.")] = False,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """Train a classifier, and print which hardware did the work."""
    settings = {
        name: value
        for name, value in locals().items()
        if name not in ("verbose", "as_json", "debug")
    }
    settings["val"] = fraction_or_path(val)
    sources = settings.pop("data"), *(settings.pop("more_data") or ())
    common.run_command(
        lambda: onchip.train(*sources, **settings),
        lambda record: show_run(record, verbose),
        as_json=as_json,
        debug=debug,
    )


def show_run(record: Any, verbose: bool = False) -> None:
    """Print the end of the run of `record`; if `verbose`, with all its scores and its receipt."""
    from onchip.reporting import summary

    if not verbose:
        for heading, text in summary.short_rows(record, record["path"]):
            # A path or a command stays on one line, to be copied.
            echo(f"{heading:14}{text}") if heading in ("Run", "Next") else echo_row(heading, text)
        return
    echo_row("Result", summary.result_line(record))
    for heading, text in (*summary.decision_rows(record), *summary.result_rows(record)):
        echo_row(heading, text)
    echo_row("Run", record["path"])
    if rows := summary.receipt_rows(record):
        echo("Receipt")
    for heading, text in rows:
        echo_row(f"  {heading}", text)


def recipe(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Print this recipe's TOML.")
    ] = None,
    as_json: common.JsonOption = False,
    debug: common.DebugOption = False,
) -> None:
    """List the recipes, or print one to copy and change."""

    def show(result: Result) -> None:
        recipes = result["recipes"]
        if name is None:
            echo_table(("recipe", "what it is"), ((r["name"], r["summary"]) for r in recipes), 2)
        else:
            print(recipes[0]["toml"], end="")

    common.run_command(lambda: onchip.recipe(name), show, as_json=as_json, debug=debug)
