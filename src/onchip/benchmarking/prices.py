"""What machines cost by the hour, and which price applies to this one. Imports no JAX."""

import dataclasses
import datetime
import io
import numbers
import os
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

from onchip.core.text import decode_text
from onchip.core.validation import from_dict
from onchip.hardware import host
from onchip.hardware.facts import Facts
from onchip.hardware.probe import probe
from onchip.runtime import notes
from onchip.runtime.errors import InputError, require, suggest

FORMAT = 1
BUILT_IN = Path(__file__).with_name("prices.toml")
VARIABLE = "ONCHIP_PRICES"
MAX_BYTES = 1 << 20
MAX_USD_PER_HOUR = 1e6

R = TypeVar("R", bound="Rates")

_SLICE = re.compile(r"(?:tpu-)?(v2|v3|v4|v5e|v5litepod|v5p|v6e)-([1-9][0-9]{0,4})")
_COUNTED_IN_CHIPS = ("v5e", "v6e")
_CHIP_COUNTS = (1, 4, 8, 16, 32, 64, 128, 256)


@dataclasses.dataclass(frozen=True)
class Slice:
    generation: str
    chips: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rates:
    """US dollars an hour."""

    on_demand: float | None = None
    spot: float | None = None

    def __post_init__(self) -> None:
        for key in ("on_demand", "spot"):
            if (usd := getattr(self, key)) is not None:
                check_usd(key, usd)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Offer(Rates):
    """A machine for rent. A TPU slice's name says what its hardware is."""

    name: str
    gpu: str | None = None
    count: int = 1
    vcpus: int | None = None
    linear: bool = False
    """Other slices of this TPU generation cost the same per chip."""
    region: str | None = None
    """Where `on_demand` and `spot` apply."""
    regions: dict[str, Rates] = dataclasses.field(default_factory=dict)
    """The rates elsewhere."""
    source: str | None = None
    read: str | None = None

    def __post_init__(self) -> None:
        require(bool(self.name.strip()), "name", self.name, "the instance's name")
        require(self.count >= 1, "count", self.count, "at least 1")
        require(self.vcpus is None or self.vcpus >= 1, "vcpus", self.vcpus, "at least 1")
        super().__post_init__()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Price:
    usd_per_hour: float
    source: str
    """Where the figure is from, in words: region, source and date included."""
    instance: str | None = None
    spot: bool = False


def lookup(instance: str, *, spot: bool = False, zone: str | None = None) -> Price | None:
    """The price of a whole machine or TPU slice.

    Args:
        instance: A machine type or a TPU slice.
        spot: Give the spot price.
        zone: A Google Cloud zone. If its region has no listed price, the highest of any region is
            given, so that a cost limit is not passed. Without a zone, the offer's own region.

    Returns:
        The price, or None if none is known.
    """
    if (offer := find_offer(instance)) is None:
        return None
    listed: dict[str | None, Rates] = {offer.region: offer}
    listed.update(offer.regions.items())
    known = {
        region: usd
        for region, rates in listed.items()
        if (usd := rates.spot if spot else rates.on_demand) is not None
    }
    region = where = zone.rpartition("-")[0].lower() if zone else offer.region
    if zone and known and region not in known:
        missing, region = region, max(known, key=known.__getitem__)
        where = region and f"none listed for {missing}, so the highest, that of {region}"
    if region not in known:
        return None
    read = offer.read and f"read {offer.read}"
    parts = (f"{offer.name} {'spot' if spot else 'on demand'}", where, offer.source, read)
    source = ", ".join(filter(None, parts))
    return Price(usd_per_hour=known[region], source=source, instance=offer.name, spot=spot)


def find_offer(instance: str) -> Offer | None:
    """The offer for `instance`. A TPU slice that is not listed gets one without prices."""
    table, wanted = offers(), tpu_slice(instance)
    if (key := _key(instance)) in table or wanted is None:
        return table.get(key)
    for row in reversed(table.values()):
        listed = tpu_slice(row.name)
        if row.linear and listed and listed.generation == wanted.generation:
            scale = wanted.chips / listed.chips
            regions = {region: _scaled(rates, scale) for region, rates in row.regions.items()}
            return dataclasses.replace(_scaled(row, scale), name=key, regions=regions)
    return Offer(name=key)


def _scaled(rates: R, factor: float) -> R:
    on_demand, spot = (usd and round(usd * factor, 6) for usd in (rates.on_demand, rates.spot))
    return dataclasses.replace(rates, on_demand=on_demand, spot=spot)


def tpu_slice(name: str) -> Slice | None:
    """The number in a slice's name counts chips on v5e and v6e, and cores on the others."""
    if not (found := _SLICE.fullmatch(name.strip().lower())):
        return None
    generation, size = found[1].replace("litepod", "e"), int(found[2])
    if generation in _COUNTED_IN_CHIPS:
        return Slice(generation, size) if size in _CHIP_COUNTS else None
    return Slice(generation, size // 2) if size % 8 == 0 else None


def offers() -> dict[str, Offer]:
    """The built-in table, then the file that ONCHIP_PRICES names, whose rows win."""
    table = read_table(BUILT_IN)
    if own := os.environ.get(VARIABLE):
        added = read_table(Path(own).expanduser())
        table = {key: row for key, row in table.items() if key not in added} | added
    return table


def read_table(path: Path) -> dict[str, Offer]:
    document = _toml(path)
    if (version := document.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{path} has format {version!r}, not {FORMAT}.", "Upgrade onchip.")
    rows = document.pop("offer", [])
    if document or not isinstance(rows, list):
        raise InputError(
            f"{path} has {next(iter(document), 'offer')!r} where an [[offer]] should be.",
            "Start each machine with the line [[offer]], in double brackets.",
        )
    table: dict[str, Offer] = {}
    for number, row in enumerate(rows, start=1):
        if isinstance(row, dict) and isinstance(row.get("read"), datetime.date):
            row["read"] = row["read"].isoformat()
        found = from_dict(Offer, row, f"{path}: offer {number}")
        if _key(found.name) in table:
            raise InputError(f"{path} lists {found.name} twice.", "Keep one, or rename the other.")
        table[_key(found.name)] = dataclasses.replace(
            found, name=found.name.strip(), source=found.source or path.name
        )
    return table


def check_usd(name: str, usd: float) -> None:
    require(0 <= usd <= MAX_USD_PER_HOUR, name, usd, "US dollars an hour, from 0 to 1,000,000")


def _key(name: str) -> str:
    name = name.strip().lower()
    return name.removeprefix("tpu-").replace("litepod", "e") if tpu_slice(name) else name


def _toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"The price table {path} cannot be read: {error.strerror}.",
            f"Correct {VARIABLE}, or unset it.",
        ) from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a price table.", "Give a TOML file.")
    text = decode_text(raw, path)
    try:
        return tomllib.loads(io.StringIO(text, newline=None).read())  # TOML forbids a lone CR.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.", "Correct that line.") from None


UNNAMED_GPU = "NVIDIA GPU"


@dataclasses.dataclass(frozen=True)
class Rental:
    """--price, --instance and --spot: what the user says this machine costs."""

    price: float | None = None
    instance: str | None = None
    spot: bool = False

    def __post_init__(self) -> None:
        if self.price is not None:
            require(isinstance(self.price, numbers.Real), "--price", self.price, "a number")
            check_usd("--price", self.price)
        if self.instance is not None:
            require(isinstance(self.instance, str), "--instance", self.instance, "a name")
        elif self.spot:
            raise InputError(
                "--spot needs --instance.", "Name the instance, or give its spot rate as --price."
            )

    def here(self, hosts: int = 1) -> Price | None:
        """The price of all the hosts together. Refuses an instance that this machine is not."""
        offer = None if self.instance is None else find_offer(self.instance)
        if offer:
            check_hardware(offer, probe(), host.usable_cores(), hosts)
        if self.price is not None:
            usd = float(self.price)
            return Price(usd_per_hour=usd, source="--price", instance=self.instance, spot=self.spot)
        if self.instance is None:
            return None
        if (found := lookup(self.instance, spot=self.spot)) is None:
            self._warn_unknown(self.instance, listed=offer is not None)
        elif hosts > 1 and not tpu_slice(self.instance):
            usd, source = found.usd_per_hour * hosts, f"{hosts} x {found.source}"
            return dataclasses.replace(found, usd_per_hour=usd, source=source)
        return found

    def _warn_unknown(self, instance: str, listed: bool) -> None:
        guess = "" if listed else suggest(instance, offers())
        notes.warn(
            f"No {'spot ' * self.spot}price is known for {instance!r}, so the cost stays unknown. "
            f"Give --price, or add it to the file that {VARIABLE} names. {guess}".strip()
        )


def check_hardware(offer: Offer, facts: Facts, cores: int, hosts: int = 1) -> None:
    """Refuse an offer whose hardware differs from the machine's, whether that is used or not."""
    gpus = [gpu.name for gpu in facts.gpus]
    if facts.has_gpu and not gpus:
        gpus = [UNNAMED_GPU] * max(1, len(facts.nvidia_cards))
    tpus = [f"TPU {generation}" for generation in facts.tpu_chips] * hosts
    found = _listed([*gpus, *tpus]) or f"{cores} cores and no accelerator"
    if tpu := tpu_slice(offer.name):
        wanted = [f"TPU {tpu.generation}"] * tpu.chips
        has, agrees = _listed(wanted), tpus == wanted
    elif offer.gpu:
        alike = all(name == UNNAMED_GPU or _is_model(name, offer.gpu) for name in gpus)
        has, agrees = f"{offer.count} x {offer.gpu}", alike and len(gpus) == offer.count
    elif offer.vcpus:
        has = f"{offer.vcpus} vCPUs and no accelerator"
        agrees = not (gpus or tpus) and cores <= offer.vcpus
        if agrees and cores < offer.vcpus:  # A container may be given only some of them.
            notes.note(f"Only {cores} of the {offer.vcpus} vCPUs of {offer.name} can be used.")
    else:
        return
    if not agrees:
        raise InputError(
            f"--instance {offer.name} has {has}, but this machine has {found}.",
            "Name the instance that this is, or give what it costs as --price instead. "
            "If an accelerator is missing, `onchip doctor` says why.",
        )


def _is_model(card: str, model: str) -> bool:
    """By whole words: an L40S is not an L4, nor an A10G an A10."""
    card_words, model_words = (set(re.findall(r"\w+", text.lower())) for text in (card, model))
    return model_words <= card_words


def _listed(names: list[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in Counter(names).items())
