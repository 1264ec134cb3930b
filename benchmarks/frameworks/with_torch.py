"""PyTorch on its best settings, with batches that are already normalised and on the device.

`nchw`, `channels-last` and `bfloat16` are for a CPU. On a GPU all use channels_last and autocast:
`eager`, `compiled` (torch.compile with its CUDA graphs), and `graphed` (torch.compile, and the
whole step with the optimiser captured as one CUDA graph).
"""

import itertools
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.cases import Case, normalised
from benchmarks.frameworks import Runner
from benchmarks.frameworks.torch_models import loss_of, model_for, optimizer_for
from onchip.hardware.host import usable_cores
from onchip.recipes.recipe import Phase

Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
BATCHES = 4
RATE = 1e-4
"""Low enough that random labels cannot make a model diverge."""


def configure() -> None:
    torch.set_num_threads(usable_cores())
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")


def fast_precision() -> torch.autocast:
    """bfloat16, on a CPU that has instructions for it."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())


def prepare(case: Case, variant: str, device: str, batch: int) -> Runner:
    configure()
    recipe, on_gpu = case.settings(batch, device), device == "gpu"
    place = "cuda" if on_gpu else "cpu"
    layout = torch.contiguous_format if variant == "nchw" else torch.channels_last
    pixels, labels = case.examples(batch * BATCHES)
    images = torch.from_numpy(normalised(pixels, recipe)).to(place).permute(0, 3, 1, 2)
    dtype = _half() if on_gpu else torch.bfloat16 if variant == "bfloat16" else torch.float32
    images = images.clone(memory_format=layout).to(dtype)
    targets = torch.from_numpy(labels).long().to(place)
    batches = itertools.cycle(list(zip(images.split(batch), targets.split(batch), strict=True)))
    model = model_for(recipe, case.shape, case.classes)
    if case.training:
        step = _training(model.to(place, memory_format=layout), recipe.phase[0], variant, on_gpu)
    else:
        step = _inference(_folded(model).to(place, images.dtype, memory_format=layout), variant)
    if variant == "graphed":
        step = _captured(step, *next(batches))

    def advance(steps: int) -> int:
        for _ in range(steps):
            if variant == "compiled":
                torch.compiler.cudagraph_mark_step_begin()
            result = step(*next(batches))
        if not result.isfinite().all().item():
            raise FloatingPointError("The result is not finite.")
        return steps * batch

    return Runner(advance, {"precision": str(images.dtype)}, torch.cuda.empty_cache)


def _half() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


def _as_variant(function: Callable, variant: str) -> Callable:
    modes = {"compiled": "reduce-overhead", "graphed": "default"}
    return torch.compile(function, mode=modes[variant]) if variant in modes else function


def _training(model: nn.Module, phase: Phase, variant: str, on_gpu: bool) -> Step:
    optimizer = optimizer_for(model, phase, RATE, in_graph=variant == "graphed")
    place, half = ("cuda", _half()) if on_gpu else ("cpu", torch.bfloat16)
    loss = _as_variant(lambda images, labels: loss_of(model(images), labels, phase), variant)
    weights = [w.detach() for w in model.state_dict().values() if w.is_floating_point()]
    averages = [weight.clone() for weight in weights if phase.ema_decay]

    def step(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(place, half, enabled=images.dtype == half, cache_enabled=False):
            value = loss(images, labels)
        value.backward()
        if limit := phase.optimizer.clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=True)
        optimizer.step()
        if averages:
            torch._foreach_lerp_(averages, weights, 1 - phase.ema_decay)
        return value.detach()

    return step


def _folded(model: nn.Module) -> nn.Module:
    """With each BatchNorm folded into the convolution before it."""
    from torch.fx.experimental.optimization import fuse

    has_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    return (fuse(model.eval()) if has_norms else model.eval()).requires_grad_(False)


def _inference(model: nn.Module, variant: str) -> Step:
    forward = _as_variant(model, variant)
    return torch.no_grad()(lambda images, _: forward(images))


def _captured(step: Step, *first: torch.Tensor) -> Step:
    inputs = [tensor.clone() for tensor in first]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step(*inputs)

    def replay(*batch: torch.Tensor) -> torch.Tensor:
        for fixed, tensor in zip(inputs, batch, strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return result

    # The graph holds only addresses, so the model and optimiser must be kept alive.
    replay.captured = step
    return replay
