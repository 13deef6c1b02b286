"""What a run's config promises and what it does not. It says no more than the docs do."""

from collections.abc import Iterator
from dataclasses import dataclass

from secagg.config.model import NETWORK
from secagg.config.schema import Config
from secagg.filters.catalogue import NO_FILTER
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.judges.interface import Judge
from secagg.protocol.plan import SITES
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.schemes.traits import TRAITS
from secagg.reports.comparison import StoredRun


@dataclass(frozen=True)
class Guarantee:
    """One thing that a run did or did not protect."""

    held: bool
    title: str
    detail: str


def protection(config: Config) -> str:
    """The run's method, in a few words."""
    if config.baseline:
        return f"unprotected baseline: {config.baseline}"
    parts = [SCHEMES[config.aggregation.scheme].method]
    if not _filtered(config):
        parts.append("no filter")
    else:
        parts.append(f"filter {config.filter.rule}{'' if _enforced(config) else ' (not enforced)'}")
    if config.aggregation.has_referee:
        parts.append("a referee")
    elif _filtered(config) and config.aggregation.judge == SITES:
        parts.append("a jury")
    if config.privacy.epsilon:
        parts.append(f"differential privacy at ε = {config.privacy.epsilon:g}")
    return ", ".join(parts)


def trusted(config: Config) -> str:
    """Who must be trusted, and with what, in few enough words for a table."""
    if config.baseline == "alone":
        return "nobody: nothing is shared"
    if config.baseline == "pooled":
        return "whoever pools the data, with every record"
    if config.baseline:
        parts = ["coordinator, with every update"]
    elif _has_key_holder(config):
        parts = ["referee, with the sum and not to collude with the coordinator"]
    else:
        parts = [_judge(config).trusted] if _filtered(config) else []
    if not config.baseline:
        parts.append(f"sites, that at most {config.aggregation.colluders} will collude")
    if config.baseline == "fedavg" or not (config.baseline or _enforced(config)):
        relays = " and relay" * bool(config.relays and not _filtered(config))
        parts.append(f"every site{relays}, not to poison")
    return "; ".join(parts)


def guarantees(run: StoredRun) -> list[Guarantee]:
    if run.config.baseline:
        return list(_of_a_baseline(run.config))
    return [*_secrecy(run.config), *_noise(run), *_poison(run.config), *_identity(run)]


def _of_a_baseline(config: Config) -> Iterator[Guarantee]:
    if config.baseline == "alone":
        yield Guarantee(True, "Nothing was shared", "Each site trained a model on its own data.")
        yield Guarantee(False, "There is no joint model", "No site learned from another's data.")
        return
    if config.baseline == "pooled":
        yield Guarantee(False, "The data itself was pooled", "Its holder could read every record.")
    else:
        yield Guarantee(
            False,
            "Updates travelled in the clear",
            "The coordinator saw each site's update, from which records can be rebuilt.",
        )
    if config.baseline in ("fedavg", "pooled"):
        yield Guarantee(False, "Nothing was screened", "A hostile site could spoil the model.")
    yield Guarantee(False, "Nothing was signed", "A baseline has no identities and no audit log.")


def _secrecy(config: Config) -> Iterator[Guarantee]:
    colluders = config.aggregation.colluders
    allies = f"at most {colluders} {'site colludes' if colluders == 1 else 'sites collude'} with it"
    yield Guarantee(
        True,
        f"Each site's update was {SCHEMES[config.aggregation.scheme].participle}",
        f"The coordinator could open only sums over {colluders + 2} sites or more, provided that "
        f"{allies}{' and the referee does not' if _has_key_holder(config) else ''}.",
    )
    if _has_key_holder(config):
        yield Guarantee(
            False,
            "The referee held the key",
            "It learned each sum. With a site's help, or under a plan with no tags, it could have "
            "changed one. Together with the coordinator it could have read every update.",
        )
    if config.relays:
        spoils = "" if _filtered(config) else " With no filter, it could have spoilt the model."
        yield Guarantee(
            False,
            "Relays could see what the coordinator saw",
            "A relay saw the model, and the hidden uploads of the sites that used it. For privacy "
            f"it counts as the coordinator.{spoils}",
        )
    if _filtered(config):
        yield Guarantee(False, _judge(config).seen, _judge(config).caveat)
    if config.model.kind != NETWORK:
        yield Guarantee(
            False,
            "Histograms were opened",
            "The coordinator saw how many of all sites' rows fell in narrow bins, small counts "
            "included. That can tell of single rows, and a dishonest coordinator can find out at "
            "which site they are.",
        )
    if not config.privacy.epsilon:
        yield Guarantee(
            False,
            "Sums can be compared",
            "A coordinator that repeats a request without one site, or crafts a model that "
            "silences the others, can learn that site's update from the sums.",
        )
    sizes = "" if config.privacy.epsilon else " and the rough size of its update"
    yield Guarantee(
        False,
        "The coordinator ran the rounds",
        f"It learned each site's weight{sizes}. It could stop the run, leave out any site, and "
        "hand out any model.",
    )


def _noise(run: StoredRun) -> Iterator[Guarantee]:
    privacy = run.config.privacy
    if privacy.epsilon is None:
        yield Guarantee(
            False,
            "No differential privacy",
            "No noise was added, so the sums and the model can reveal something of the data.",
        )
        return
    spent = [report.epsilon for report in run.summary.rounds if report.epsilon is not None]
    used = f", of which {max(spent):.3g} was spent" if spent else ""
    yield Guarantee(
        True,
        "Noise limited what the model reveals of one site",
        f"Site-level differential privacy, with δ = {privacy.delta:g} and a budget of "
        f"ε = {privacy.epsilon:g}{used}. It holds against replacing one site's updates by zero, "
        f"with at most {run.config.aggregation.colluders} of the sites colluding.",
    )
    if _filtered(run.config):
        yield Guarantee(
            False,
            "Sketches and verdicts fall outside ε",
            "What the filter saw and decided is not counted in the privacy budget, and the noise "
            "can hide poison from the filter.",
        )


def _poison(config: Config) -> Iterator[Guarantee]:
    if not _filtered(config):
        yield Guarantee(False, "Updates were not screened", "A hostile site could spoil the model.")
    elif not _enforced(config):
        yield Guarantee(
            False,
            "The filter only watched",
            "The updates that its rule flagged still counted, and could spoil the model.",
        )
    else:
        judges = _judge(config).must_be_honest
        yield Guarantee(
            True,
            "Updates were screened before they counted",
            f"Under an honest {judges}, each sum had exactly the sketch that the filter accepted, "
            "or the round was void.",
        )
        yield Guarantee(
            False,
            "The filter is not a proof of honesty",
            "Some attacks get through, such as a small, patient backdoor, and honest sites can be "
            "wronged. Integer tensors, metrics and tallies are not judged.",
        )


def _identity(run: StoredRun) -> Iterator[Guarantee]:
    yield Guarantee(
        True,
        "Messages were authenticated",
        "The network could delay or drop a message of the protocol. It could not forge, alter or "
        "replay one, or read an update.",
    )
    if run.simulated:
        yield Guarantee(
            False,
            "The parties were not independent",
            "This was a simulation on one machine, where one person held every key and could "
            "read every site's data.",
        )
    else:
        yield Guarantee(
            False,
            "Software was taken on trust",
            "A token proves that an organisation vouched for a key. Every promise assumes that "
            "a site runs only code that it has checked.",
        )


def _has_key_holder(config: Config) -> bool:
    return TRAITS[config.aggregation.scheme].key_holder


def _judge(config: Config) -> Judge:
    return JUDGES[config.aggregation.judged_by]


def _filtered(config: Config) -> bool:
    return config.filter.rule != NO_FILTER


def _enforced(config: Config) -> bool:
    return _filtered(config) and config.filter.enforce
