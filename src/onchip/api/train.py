"""`onchip.train`."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from onchip.benchmarking.prices import Rental
from onchip.config import PathLike, TrainConfig
from onchip.core import allocator
from onchip.distributed import cluster, sync
from onchip.distributed.cluster import ClusterSpec
from onchip.distributed.group import ProcessGroup, joined_already
from onchip.hardware.chips import describe
from onchip.hardware.probe import probe
from onchip.hardware.select import check_device, select
from onchip.hardware.target import Target
from onchip.reporting.notebook import with_report
from onchip.reporting.summary import describe_classes
from onchip.results import TrainResult
from onchip.runs.folder import Checkpoint
from onchip.runs.record import RunRecord
from onchip.runs.writer import RunWriter
from onchip.runtime import notes
from onchip.runtime.errors import HardwareError, Interrupted, require
from onchip.training.callbacks import Callback, ProgressCallback
from onchip.training.context import TrainContext
from onchip.training.signals import Stop


def train(
    data: Any,
    *more_data: Any,
    recipe: PathLike | Mapping[str, Any] | None = None,
    model: Any = None,
    out: PathLike | None = None,
    device: str = "auto",
    val: Any = None,
    epochs: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    lr: float | None = None,
    seed: int | None = None,
    precision: str = "auto",
    devices: int | None = None,
    classes: Any = None,
    resume: bool = False,
    strict: bool = False,
    group_by: str | None = None,
    augment: str | Sequence[str] | Callable[..., Any] | None = None,
    fine_tune: bool | None = None,
    from_scratch: bool = False,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: PathLike | None = None,
    cache: PathLike | None = None,
    accumulate: int = 1,
    checkpoint_every: float = 60.0,
    price: float | None = None,
    instance: str | None = None,
    spot: bool = False,
    profile: bool = False,
    coordinator: str | None = None,
    hosts: int | None = None,
    host_index: int | None = None,
    loss: Callable[..., Any] | None = None,
    callbacks: Sequence[Callback] = (),
    task: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    fixes: PathLike | None = None,
    teacher: PathLike | None = None,
    unlabelled: Any = None,
    minutes: float | None = None,
    drop_classes: bool = False,
    max_error: float | None = None,
    max_missed: Mapping[str, float] | Sequence[str] | None = None,
) -> TrainResult:
    """Train a classifier, and record which hardware did the work.

    Args:
        data: A built-in name, a path, a bucket address, `(images, labels)` arrays, or the two pairs
            that Keras's `load_data` returns.
        more_data: Further data, whose images and classes are added to those of `data`.
        recipe: How to train: a built-in recipe's name, a TOML file, or a dict with the same keys.
            By default one is chosen from the data and the device.
        model: An architecture, a hub name, an earlier run, a Keras file, a `flax.nnx.Module` or a
            Keras model. The last two are left holding the trained weights.
        out: The run's folder or bucket address. By default the next number under `runs/`.
        device: `auto`, `cpu`, `gpu` or `tpu`.
        val: Data to validate on, in any form that `data` takes, or the share of train to hold out.
        epochs: Passes over the training images in the recipe's last phase on pixels.
        max_steps: Stop after this many steps, without changing the learning rate schedule.
        batch_size: Images in a step, over all devices.
        image_size: The side of the model's input, in pixels.
        lr: The peak learning rate.
        seed: Decides the initial weights, the order of the examples and the splits.
        precision: `auto`, `bfloat16`, `float16` or `float32`.
        devices: How many devices to use. By default all; on a CPU they are simulated.
        classes: Names for numbered classes: a list, or a file of them.
        resume: Continue the run in `out` if there is one.
        strict: Refuse unreadable images instead of leaving them out with a warning.
        group_by: `folder` or a table's column, whose groups each stay on one side of the split
            like those that are found without it. `none` looks for no groups.
        augment: `none`, `upright`, or any of `flip`, `vflip`, `turn` and `rotate`, as a list or
            joined by commas. Or a JAX function `augment(images, key)` that replaces the recipe's
            augmentation: it gets a float32 batch of pixels from 0 to 255 with the shape (batch,
            height, width, channels) and a random key, and returns a batch of the same shape.
        fine_tune: Train every pretrained layer. By default from 1,000 images, on an accelerator.
        from_scratch: Start from untrained weights.
        pixels: The range of pixel values that a Keras model takes, such as `0..1`.
        model_classes: The names of a Keras model's outputs: a list, or a file of them.
        model_config: The JSON file of a Keras model whose file holds only weights.
        cache: A folder for decoded images, or `off`.
        accumulate: Take each batch in this many parts, to save memory.
        checkpoint_every: Seconds between checkpoints.
        price: What this machine costs, in US dollars an hour.
        instance: This machine's type in the price table, in place of `price`.
        spot: Use the spot price of `instance`.
        profile: Trace some steps for TensorBoard's profile viewer.
        coordinator: `HOST:PORT` at which host 0 listens, when several hosts train together.
        hosts: How many hosts train together.
        host_index: Which of them this is, from 0.
        loss: A JAX function `loss(logits, labels)` that replaces the training loss. It gets float32
            logits (batch, outputs) and the labels, and returns one loss for each example. Labels
            are int32 (batch,); for `multi`, 0 or 1 (batch, classes); for `number`, float32 (batch,)
            and standardised like the output. Validation and test losses stay the task's own.
        callbacks: Instances of `onchip.Callback`, which observe the run and may stop it.
        task: `single` for one label an image, `multi` for several, `number`, or `anomaly` to
            learn from good images alone. By default it is inferred where the data leaves no doubt.
        label: The column of a table that holds the labels.
        encoding: Of tables and lists that are not in Unicode, such as `cp1251`.
        bands: Which bands of a TIFF to show as red, green and blue, counted from 1.
        fixes: The CSV file that the page of `review` saves. Its choices are applied and recorded.
        teacher: A run whose answers the model learns. The default model is then `mobile`.
        unlabelled: More images for the teacher to label, in any form that `data` takes.
        minutes: The time that the whole run may take. It buys a search among pretrained
            networks, and sets the length of the last phase.
        drop_classes: Let a continued run lose the classes of which the data has no images.
        max_error: Refer doubtful answers to a person, so that at most this share of the others is
            wrong. For anomalies, the share of good images that may be flagged.
        max_missed: By class name, the share of its images that may get another label unreferred.

    Returns:
        What the run's `run.json` holds, and its `path`. A notebook shows it as the report.

    Raises:
        InputError: The data, a file or an argument cannot be used.
        HardwareError: The device cannot be used, or did not do the work.
        Interrupted: A signal stopped the run, which was saved.
    """
    config = TrainConfig(**locals())
    context = TrainContext()
    valid = isinstance(callbacks, Sequence) and all(isinstance(c, Callback) for c in callbacks)
    require(valid, "callbacks", callbacks, "a list of instances of onchip.Callback")
    rental = Rental(price, instance, spot)
    listed = cluster.from_flags(coordinator, hosts, host_index)
    check_device(device)
    detect = hosts is None and cluster.may_be_detected(probe(ask_driver=False), device)
    group, signals, target = context.group, context.signals, None

    with contextlib.ExitStack() as stack:
        context.notes = stack.enter_context(notes.collect())
        stack.enter_context(group.sharing_failures())
        # Several hosts must first learn which of them writes the run. One host checks the folder
        # first, so that a refusal need not wait for JAX to load.
        if listed or detect or joined_already():
            target = _start_devices(config, group, listed, detect)
        writer, earlier = stack.enter_context(sync.claim_run(group, out, resume))
        if earlier:
            config = config.resuming(earlier)
        if earlier and earlier["status"] == "finished":
            target = target or _start_devices(config, group)
            _check_same_data(config, context, target, writer, earlier)
            notes.say(f"The run in {writer.location} has already finished.")
            return cast(TrainResult, with_report(writer, earlier))
        stack.enter_context(signals.installed())
        try:
            with signals.held():  # An import that is cut short looks like a broken install.
                target = target or _start_devices(config, group)
            with allocator.advising() if target.platform == "cpu" else contextlib.nullcontext():
                record = _run(config, context, target, rental, writer, earlier)
        except Stop as stop:
            raise Interrupted(
                f"{stop} stopped the run before its first step, so no work was lost.",
                "To continue, repeat the command.",
            ) from None
    result = with_report(writer, record)
    if result["receipt"]["verdict"] == "contradicted":
        raise HardwareError(
            f"The hardware check failed. {result['receipt']['reason']}",
            "The model was kept. Run `onchip doctor` before you rely on this machine.",
            result=result,
        )
    return cast(TrainResult, result)


def _start_devices(
    config: TrainConfig, group: ProcessGroup, hosts: ClusterSpec | None = None, detect: bool = False
) -> Target:
    """Join the other hosts and start JAX. Nothing may import it before `select` has probed."""

    def join() -> None:
        group.join(cluster.detect(probe(), config.device) if detect else hosts)

    target = select(
        config.device, count=config.devices, precision=config.precision, before_backend=join
    )
    group.check(len({device.process_index for device in target.devices}))
    return target


def _check_same_data(
    config: TrainConfig,
    context: TrainContext,
    target: Target,
    writer: RunWriter,
    finished: RunRecord,
) -> None:
    """A finished run's result must not be returned for other data."""
    from onchip.pipeline.prepare import build_setup
    from onchip.pipeline.resume import check_same_data, stored_splits

    stored = stored_splits(writer, finished, context.group)
    setup = build_setup(config, target, context, earlier=finished, stored=stored)
    check_same_data(finished, stored, setup)


def _run(
    config: TrainConfig,
    context: TrainContext,
    target: Target,
    rental: Rental,
    writer: RunWriter,
    earlier: RunRecord | None,
) -> RunRecord:
    """The part of `train` that needs JAX: set up, find the starting point, and train."""
    group, signals, clock = context.group, context.signals, context.clock
    with signals.held():
        from onchip.data.examples import content_id
        from onchip.models.loading import write_back
        from onchip.pipeline import prepare
        from onchip.pipeline.candidates import with_best_network
        from onchip.pipeline.recorder import RunRecorder, new_record
        from onchip.pipeline.resume import check_same_data, store_splits, stored_splits
        from onchip.pipeline.run import train_and_save
        from onchip.reporting.callback import ReportCallback
    signals.check()

    price = rental.here(hosts=group.count)
    stored = stored_splits(writer, earlier, group) if earlier else None
    setup = prepare.build_setup(config, target, context, earlier=earlier, stored=stored)
    if not earlier:
        setup = with_best_network(setup, context)
    record = earlier or new_record(setup)
    settings = setup.recipe, setup.card, config.max_steps, config.accumulate, target.precision
    splits = [content_id(store.ids().tobytes()) for store in setup.stores.values()]
    sync.check_same_setup(group, {"data": (setup.data.fingerprint, splits), "settings": settings})
    start: Any = None
    if group.is_main and earlier:
        check_same_data(earlier, stored, setup)
        if start := writer.newest_checkpoint():
            notes.say(f"Resuming {writer.location} from step {start.step:,}.")
        else:
            start = prepare.with_imported_weights(setup).initial_variables()
    elif group.is_main:
        start = setup.initial_variables()
    start = sync.broadcast_start(group, start)

    devices = setup.target.devices
    counts = ", ".join(f"{len(store):,} {split}" for split, store in setup.stores.items())
    notes.say(f"Data: {setup.data.source}, {describe_classes(record)}; {counts}.")
    for line in setup.data.reading:
        notes.say(f"  {line}")
    work, precision = f"Training {setup.recipe_name}", str(target.precision)
    if not setup.schedules:
        work = f"Fitting a classifier on the features of {setup.recipe.model.pretrained}"
        if setup.card.task == "anomaly":
            work = f"Storing good patches from {setup.recipe.model.pretrained}"
        precision = setup.embedder.compute.precision
    notes.say(
        f"{work} on {len(devices)} x {describe(devices[0])} in {precision}, into {writer.location}."
    )
    built_in = [ProgressCallback(), ReportCallback(setup, writer, record, clock)]
    callbacks = [*(built_in if group.is_main else []), *config.callbacks]
    with signals.held():
        signals.synchronise()
        step = start.step if isinstance(start, Checkpoint) else 0
        hourly = dataclasses.asdict(price) if price else None
        recorder = RunRecorder(writer, record, step, clock, context.use, hourly)
        if not stored:
            store_splits(writer, setup)
        model = train_and_save(setup, context, start, recorder, callbacks)
    write_back(config.model, model, setup.init_model)
    return record
