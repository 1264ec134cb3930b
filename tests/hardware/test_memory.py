import dataclasses
import re

import jax
import pytest
from hardware.setups import needs_libtpu, setup_for
from hypothesis import given
from hypothesis import strategies as st

import onchip
from onchip.hardware import chips, compile_cache
from onchip.hardware.target import Target
from onchip.planning.tpu_topology import tpu_topology
from onchip.training import memory
from onchip.training.memory import MemoryEstimate

MIB = 2**20
OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")
WIDE = """
[model]
architecture = "stack"
options.layers = [{ type = "dense", units = 4096, activation = "relu" }]

[[phase]]
steps = 2
batch_size = 1000
optimizer = { name = "sgd" }
schedule = { rate = 0.05 }
"""


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    cpu = Target("cpu", "float32", tuple(jax.devices("cpu")[:1]))
    return setup_for(cpu, tmp_path_factory.mktemp("setup"), WIDE, side=2)


@pytest.mark.slow
def test_the_advice_fits_by_the_compilers_analysis(setup, monkeypatch):
    monkeypatch.setattr(chips, "memory_bytes", lambda target: 8 * MIB)
    error = memory.explain_out_of_memory(OUT_OF_MEMORY, setup)
    assert re.match(r"The CPU ran out of memory: at a batch of 1,000 .* has 8.0 MiB", error.cause)
    parts, batch = map(int, re.findall(r"--(?:accumulate|batch-size) (\d+)", error.fix))
    assert 1000 % parts == 0
    assert 64 <= batch < 500
    finder = memory.BatchSizeFinder(setup, 8 * MIB)
    # The hidden layer alone takes 4 bytes a unit and example.
    assert 4 * 4096 * batch < finder.measure(batch, 1).bytes < 8 * MIB
    assert 4 * 4096 * 1000 / parts < finder.measure(1000, parts).bytes < 8 * MIB


@pytest.mark.slow
def test_xla_takes_the_options_that_a_gpus_step_is_measured_with(setup):
    as_gpu = dataclasses.replace(setup, target=Target("gpu", "float32", setup.target.devices))
    assert memory.BatchSizeFinder(as_gpu, MIB).measure(1, 1).within(MIB)


@pytest.mark.slow
def test_weights_that_fill_the_device_leave_no_batch_to_name(setup, monkeypatch):
    monkeypatch.setattr(chips, "memory_bytes", lambda target: 1000)
    assert "No batch size fits" in memory.explain_out_of_memory(OUT_OF_MEMORY, setup).fix


def test_a_step_that_fits_is_not_blamed(setup):
    assert "something else holds" in memory.explain_out_of_memory(OUT_OF_MEMORY, setup).cause


@pytest.mark.parametrize(
    "failure",
    [
        KeyboardInterrupt(),
        jax.errors.JaxRuntimeError("INTERNAL: no kernel image"),
        onchip.InputError("out of memory.jpg cannot be read."),
    ],
)
def test_other_failures_are_left_alone(setup, failure):
    assert memory.explain_out_of_memory(failure, setup) is None


@given(
    fixed=st.integers(1, 2 * 10**9),
    each=st.integers(1, 10**8),
    start=st.integers(1, 2**16),
    says_how_much=st.booleans(),
)
def test_the_search_names_only_what_it_measured(fixed, each, start, says_how_much):
    room, asked = 10**9, []

    def measure(size):
        asked.append(size)
        need = fixed + each * size
        if need <= room:
            return MemoryEstimate(True, need, fixed // 2)
        return MemoryEstimate(False, need if says_how_much else None)

    sizes = [2**power for power in range(17)]
    low, high = memory.search(measure, start, sizes, room, compiles=4)
    fitting = [size for size in sizes if fixed + each * size <= room]
    assert len(asked) == len(set(asked)) <= (5 if says_how_much else 10)
    assert (low is None) == (not fitting)
    assert low is None or (low in asked and fixed + each * low <= room)
    assert high is None or (high in asked and fixed + each * high > room)
    if says_how_much and fitting:
        assert low >= fitting[-1]


@pytest.mark.slow
@needs_libtpu
def test_the_tpu_compiler_tells_what_a_program_needs_whether_or_not_it_fits():
    def spread(rows):
        return sum(jax.lax.optimization_barrier([rows[: 2**18] + n for n in (1, 2, 3)]))[:8]

    def need(gibibytes):
        on_chip = tpu_topology("v5e", 1).replicated
        rows = jax.ShapeDtypeStruct((gibibytes * 2**18, 1024), "float32", sharding=on_chip)
        with compile_cache.paused():
            found = memory.estimate_program(jax.jit(spread).lower(rows).compile)
        return found.compiled, round(found.bytes / 2**30, 1)

    assert (need(8), need(14)) == ((True, 8 + 3), (False, 14 + 3))


def test_an_older_refusal_is_read_too():
    refusal = "Ran out of memory in memory space hbm. Used 20.50G of 15.75G hbm. Exceeded hbm"
    assert memory.requested_bytes(refusal) == 20.5 * 2**30
    assert memory.requested_bytes("Used 17.00M of 16.00M vmem") is None
