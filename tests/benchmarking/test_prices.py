import contextlib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onchip import InputError
from onchip.benchmarking import prices
from onchip.benchmarking.prices import Rental, check_hardware
from onchip.hardware.facts import Facts, Gpu

OWN = """
[[offer]]
name = "Lab box"
gpu = "RTX 4090"
on_demand = 0.4
read = 2026-03-01

[[offer]]
name = "v5litepod-1"
on_demand = 1
linear = true
"""


def gpus(name, count=1):
    return Facts(gpus=(Gpu(name),) * count)


@pytest.fixture
def own_table(tmp_path, monkeypatch):
    monkeypatch.setenv("ONCHIP_PRICES", str(tmp_path / "own.toml"))
    return tmp_path / "own.toml"


@pytest.mark.parametrize(
    ("instance", "on_demand", "spot"),
    [
        ("g4dn.xlarge", 0.526, 0.219),
        (" G4DN.xlarge ", 0.526, 0.219),
        ("p5.4xlarge", 6.88, None),
        ("v5e-8", 9.6, 1.96),
        ("v5litepod-8", 9.6, 1.96),
        ("v6e-16", 43.2, 9.168),
        ("v5p-16", 33.6, 7.428),
        ("v4-8", 12.88, 3.686),
        ("v4-16", None, None),
        ("v5e-3", None, None),
        ("m7.huge", None, None),
    ],
)
def test_lookup(instance, on_demand, spot):
    found = (prices.lookup(instance, spot=kind) for kind in (False, True))
    assert [price and price.usd_per_hour for price in found] == [on_demand, spot]


@pytest.mark.parametrize(
    ("instance", "zone", "on_demand", "spot"),
    [
        ("v5e-8", "us-west4-a", 9.6, 3.84),
        ("v5litepod-256", "europe-west4-b", 399.36, 103.55968),
        ("v5p-16", "us-south1-a", 38.232, 11.699),
        ("v6e-8", "asia-south1-b", 25.92, 18.16),
        ("v2-8", "asia-east1-c", 5.22, 1.566),
        ("v6e-1", "southamerica-west1-a", 2.7, 2.27),
        ("v6e-1", "asia-east1-c", 3.24, 2.27),
        ("v3-32", "europe-west4-a", None, None),
    ],
)
def test_a_zone_has_its_regions_price_or_else_the_highest(instance, zone, on_demand, spot):
    found = (prices.lookup(instance, spot=kind, zone=zone) for kind in (False, True))
    assert [price and price.usd_per_hour for price in found] == [on_demand, spot]


def test_every_built_in_price_has_its_region_source_and_date():
    for offer in prices.offers().values():
        assert all(f in prices.lookup(offer.name).source for f in (offer.region, offer.read))
        assert "catalog" in offer.source
        assert offer.gpu or offer.vcpus or prices.tpu_slice(offer.name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_own_table_extends_and_overrides(own_table, encoding, newline):
    own_table.write_text(OWN, encoding, newline=newline)
    assert prices.lookup("lab box").source == "Lab box on demand, own.toml, read 2026-03-01"
    assert prices.lookup("v5e-4").usd_per_hour == 4
    assert prices.lookup("v5e-4", spot=True) is None
    assert prices.lookup("v5e-4", zone="us-west4-a").usd_per_hour == 4
    assert prices.lookup("g5.xlarge").usd_per_hour == 1.006


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (OWN.replace("0.4", "-1"), "on_demand must be US dollars"),
        (OWN.replace("0.4", "nan"), "must be a number"),
        (OWN.replace("0.4", '"$0.40"'), "must be a number"),
        (OWN.replace("0.4", "0,4"), "line 5"),
        (OWN.replace("on_demand", "ondemand"), "Did you mean 'on_demand'"),
        (OWN.replace("Lab box", "v5e-1"), "twice"),
        ("[offer]\nname = 'a'", "double brackets"),
        ("format = 2", "Upgrade"),
        ("#" * (2**20 + 1), "too large"),
    ],
    ids=lambda value: value[-20:],
)
def test_faults_in_own_table_are_named(own_table, text, cause):
    own_table.write_text(text)
    with pytest.raises(InputError, match=cause):
        prices.lookup("v5e-8")


def test_missing_table_is_an_error(own_table):
    with pytest.raises(InputError, match="ONCHIP_PRICES"):
        prices.lookup("v5e-8")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(OWN)), st.integers(0, 6), st.binary(max_size=4))
@pytest.mark.slow
def test_damaged_table_is_read_or_refused(own_table, at, cut, insert):
    own_table.write_bytes(OWN.encode()[:at] + insert + OWN.encode()[at + cut :])
    with contextlib.suppress(InputError):
        assert prices.lookup("g5.xlarge").usd_per_hour == 1.006


@pytest.mark.parametrize(
    ("instance", "facts", "hosts", "agrees"),
    [
        ("g4dn.xlarge", gpus("Tesla T4"), 1, True),
        ("g4dn.xlarge", Facts(nvidia_cards=("0x1eb8",)), 1, True),
        ("g4dn.xlarge", Facts(), 1, False),
        ("g6.xlarge", gpus("NVIDIA L40S"), 1, False),
        ("p3.2xlarge", gpus("Tesla V100-SXM2-16GB"), 1, True),
        ("p5.48xlarge", gpus("NVIDIA H100 80GB HBM3"), 1, False),
        ("p5.48xlarge", gpus("NVIDIA H100 80GB HBM3", 8), 2, True),
        ("r5ad.2xlarge", Facts(), 1, True),
        ("r5ad.2xlarge", gpus("Tesla T4"), 1, False),
        ("v5litepod-8", Facts(tpu_chips=("v5e",) * 8), 1, True),
        ("v5e-8", Facts(tpu_chips=("v6e",) * 8), 1, False),
        ("v5e-16", Facts(tpu_chips=("v5e",) * 4), 4, True),
        ("v5e-16", Facts(tpu_chips=("v5e",) * 4), 1, False),
        ("v4-16", Facts(tpu_chips=("v4",) * 4), 2, True),
        ("v4-16", Facts(), 1, False),
    ],
)
def test_instance_against_hardware(instance, facts, hosts, agrees):
    refused = pytest.raises(InputError, match="but this machine has")
    with contextlib.nullcontext() if agrees else refused:
        check_hardware(prices.find_offer(instance), facts, 8, hosts)


def test_more_cores_than_the_instance_has():
    with pytest.raises(InputError, match="8 vCPUs"):
        check_hardware(prices.find_offer("r5ad.2xlarge"), Facts(), 64)


def test_hosts_multiply_a_machine_but_not_a_slice(monkeypatch):
    monkeypatch.setattr(prices, "probe", lambda: gpus("Tesla T4"))
    assert Rental(instance="g4dn.xlarge").here(hosts=2).usd_per_hour == 1.052
    assert Rental(0.3, "g4dn.xlarge").here(hosts=2).usd_per_hour == 0.3
    monkeypatch.setattr(prices, "probe", lambda: Facts(tpu_chips=("v5e",) * 4))
    assert Rental(instance="v5e-16").here(hosts=4).usd_per_hour == 19.2


def test_unknown_price_stays_unknown(capsys):
    assert Rental().here() is None
    assert Rental(instance="g4dn.xlarg").here() is None
    assert "Did you mean 'g4dn.xlarge'" in capsys.readouterr().err
    assert Rental(0).here().usd_per_hour == 0


@pytest.mark.parametrize("given", [{"price": -1}, {"price": float("nan")}, {"spot": True}])
def test_bad_options(given):
    with pytest.raises(InputError, match=f"--{next(iter(given))}"):
        Rental(**given)
