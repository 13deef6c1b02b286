"""A plan made from a config and the organisations' bulletins, and a plan put in plain words."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from secagg.config.defaults import with_defaults_of
from secagg.config.loading import load_config
from secagg.config.model import STATS, TREES
from secagg.config.schema import Config
from secagg.enrolment.code_pins import import_strings
from secagg.enrolment.public_files import Bulletin
from secagg.errors import ConfigError, logger
from secagg.identity.evidence import allowed_kinds
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.plan import COORDINATOR, REFEREE, RELAY, Plan, PlannedSite
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.training.catalogue import load_trainer, resolved
from secagg.validation import as_config_error

_REPEATS = (
    "  It holds for each sum alone. A coordinator that repeats a request without one site can",
    "  subtract the two sums, and learn that site's update, blurred only by training's randomness.",
    "  A site logs a model that it is sent again, and max_repeats in its policy makes it refuse,",
    "  but a slightly changed model passes. A crafted model can also silence the other sites.",
    "  Only differential privacy bounds what many sums show together.",
)
_RELAYS = (
    "  A relay SEES the model, and the hidden uploads of the sites that choose to use it, as the",
    "  coordinator does. For privacy it counts as the coordinator.",
)
_ALTERS = {
    True: "cannot change the sum unnoticed, unless a site helps it",
    False: "is trusted to report the sum truly",
}
_HISTOGRAMS = {
    TREES: (
        "  HISTOGRAMS of all sites' rows are opened in every round: for each node of a tree, the",
        "  rows in each bin of each column, and their errors. Small counts are among them. From",
        "  many rounds the coordinator can rebuild pooled rows, to the bins' width, with labels.",
        "  A round that lacks a site, beside one that has it, shows that site's own histograms.",
        "  Whoever can READ a site's 512 measurements, as said above, can read those too.",
    ),
    STATS: (
        "  HISTOGRAMS of all sites' rows are opened, for each column and class. The result hides",
        "  counts below stats.min_count, but the coordinator SEES them, and can find single values",
        "  such as the largest. A sum that lacks a site, beside one with it, shows that site's.",
    ),
}


def organisations_of(bulletins: Mapping[str, Bulletin]) -> dict[str, str]:
    """Return each enrolled party's organisation."""
    homes: dict[str, str] = {}
    for organisation, bulletin in sorted(bulletins.items()):
        for name in bulletin.members:
            if homes.setdefault(name, organisation) != organisation:
                raise ConfigError(f"both {homes[name]} and {organisation} have enrolled {name}")
    if COORDINATOR not in homes or homes.keys() <= {COORDINATOR, REFEREE, *relays_of(bulletins)}:
        what = "a site" if COORDINATOR in homes else "a coordinator"
        raise ConfigError(f"no bulletin lists {what}: enrol one with `secagg org enrol`")
    return homes


def relays_of(bulletins: Mapping[str, Bulletin]) -> list[str]:
    """Return the names of the enrolled relays."""
    listings = (each for bulletin in bulletins.values() for each in bulletin.members.items())
    return sorted(name for name, listing in listings if listing.request.role == RELAY)


def config_for(path: Path, overrides: Sequence[str], bulletins: Mapping[str, Bulletin]) -> Config:
    """Return a config as it holds for the parties that the bulletins list."""
    return load_config(path, overrides, organisations_of(bulletins), relays_of(bulletins))


def propose(config: Config, bulletins: Mapping[str, Bulletin], earlier: Plan | None = None) -> Plan:
    """Return the config's plan. To compare, it takes the id, format and judge of `earlier`."""
    if config.baseline:
        raise ConfigError("baseline: it is unprotected, and cannot be deployed")
    _require_own_data_is_read(config)
    homes, config = organisations_of(bulletins), resolved(config)
    if earlier and earlier.experiment:
        config = with_defaults_of(config, Config.of_plan(earlier))
    relays = relays_of(bulletins)
    if config.relays and not relays:
        raise ConfigError(
            "the config asks for relays, and no bulletin lists one: enrol one, or set relays = 0"
        )
    names = sorted(homes.keys() - {COORDINATOR, REFEREE, *relays})
    plan = config.plan(names=names, organisations=homes, relays=relays[: config.relays])
    if earlier:
        plan = plan.replace(format=earlier.format, federation=earlier.federation)
        plan = plan.replace(tagged=earlier.tagged) if plan.tagged else plan
        plan = plan if config.aggregation.judge or plan.referee else plan.replace(jury=earlier.jury)
    if plan.referee and REFEREE not in homes:
        raise ConfigError(
            "the config needs a referee, and no bulletin lists one: enrol one, "
            "or use masks with aggregation.referee = false"
        )
    if idle := sorted(bulletins.keys() - set(plan.organisations)):
        raise ConfigError(f"{idle[0]} has enrolled nobody who has a part: leave its bulletin out")
    shares: Sequence[int | None] = [None] * len(names)
    if config.data.split != "own":
        trainer = load_trainer(config)
        shares, plan = trainer.weights, plan.with_statistics(trainer.float_buffers)
    elif config.task.name and plan.grouped:
        plan = plan.with_statistics(_buffers_if_known(config))
    sites = {
        name: PlannedSite(
            organisation=homes[name], weight=bulletins[homes[name]].members[name].weight or share
        )
        for name, share in zip(names, shares, strict=True)
    }
    roots = {name: bulletins[name].fingerprint for name in plan.organisations}
    with as_config_error():
        return Plan.model_validate({**dict(plan), "sites": sites, "roots": roots})


def _buffers_if_known(config: Config) -> list[str]:
    """Return the task's float buffers. With the sites' own data, a proposer may lack its code."""
    try:
        return load_trainer(config).float_buffers
    except ConfigError as error:
        logger.warning(
            "secagg: the task's model cannot be built here, so its buffers other than batch "
            "norm's are judged as parameters unless filter.statistics names them (%s)",
            str(error).splitlines()[-1],
        )
        return []


def _require_own_data_is_read(config: Config) -> None:
    """Or the plan would speak of the sites' own data, and be about a shipped set."""
    data = config.data
    if data.split == "own" and data.name == "digits" and not config.task.name:
        raise ConfigError('data.split: "own" needs data.name = "table", or a task of your own')
    if data.split == "own" and data.name == "table" and not (data.path or data.columns):
        raise ConfigError(
            "data.path: name a sample with the sites' columns, or declare data.columns"
        )


def in_plain_words(plan: Plan) -> str:
    return "\n".join([*_parties(plan), "", *_promises(plan), "", *_experiment(plan)])


def _parties(plan: Plan) -> Iterator[str]:
    yield f"Plan {plan.federation}"
    yield ""
    yield "Who takes part:"
    for organisation in plan.organisations:
        parts = [
            f"the site {name}" + (f" (weight {site.weight:,g})" if site.weight else "")
            for name, site in plan.sites.items()
            if site.organisation == organisation
        ]
        parts += ["the coordinator"] * (organisation == plan.coordinator)
        parts += ["the referee"] * (organisation == plan.referee)
        parts += [f"the relay {name}" for name, own in plan.relays.items() if own == organisation]
        yield f"  {organisation} runs {' and '.join(parts)}"
        yield f"    root {plan.roots.get(organisation)}"
        kinds = " or ".join(allowed_kinds(plan.evidence, organisation))
        yield f"    its tokens may rest on {kinds} evidence"


def _promises(plan: Plan) -> Iterator[str]:
    sites, fewest, scheme = len(plan.sites), plan.min_sites, SCHEMES[plan.scheme]
    yield "What is protected:"
    yield f"  {scheme.promise}"
    if plan.traits.key_holder:
        yield f"  The referee {_ALTERS[bool(plan.tagged)]}."
    yield f"  A sum holds at least {fewest} of the {sites} sites."
    yield f"  This holds while at most {plan.colluders} of them collude with the coordinator."
    yield from _shared_owners(plan)
    yield from _REPEATS
    yield from _RELAYS if plan.relays else ()
    yield f"  Up to {sites - fewest} may be missing or rejected in a round; with more, it is void."
    if (needed := scheme.must_remain(plan, sites)) > fewest:
        yield f"  If all begin a round, up to {sites - needed} may drop out during it."
    if plan.filtered:
        effect = "can reject it" if plan.filter.enforce else "only reports"
        yield from (f"  {line}" for line in JUDGES[plan.judge].in_plan(plan))
        if plan.grouped:
            yield "  Every party learns how much each site changed each tensor, to within 19%."
        yield f"  The filter {effect}: {_quoted(plan.filter.model_dump(exclude={'enforce'}))}"
        if import_strings(plan.filter.rule):
            yield "  That rule is code, which whoever judges will RUN, once its policy pins it."
    else:
        yield "  There is no filter, so one hostile site can spoil the model."
        yield from ["  So can a relay, and nothing would show it."] * bool(plan.relays)
    yield f"  A site shows its weight, the metric {_quoted(plan.weight_key)}, in the clear."
    if privacy := plan.privacy:
        budget = f"ε = {privacy.epsilon:g}, δ = {privacy.delta:g}"
        yield f"  Sites clip their updates to {privacy.clip:g}, add noise, and stop at {budget}."
        if plan.filtered:
            yield "  The filter's measurements and verdicts are OUTSIDE ε, and noise hides poison."
    else:
        yield "  No noise is added, so the sums and the model can reveal something of the data."
    if plan.max_km:
        yield f"  A site is left out of a round unless its key is within {plan.max_km:,} km of the"
        yield "  coordinator, going by how fast it answers. A slow link makes it seem farther."
        yield "  That is the coordinator's word, and says nothing of where the site's data is."
    if plan.trust_weights:
        yield "  Whatever weight a site claims counts in full."
    yield f"  A site may be asked for up to {plan.max_scalars} scores at a time, in the clear."
    yield "  Only max_clear_scalars in its own policy limits how many it gives in all."


def _shared_owners(plan: Plan) -> Iterator[str]:
    """Every threshold counts sites, so say what one organisation's sites can do together."""
    owned = Counter(site.organisation for site in plan.sites.values())
    for organisation, count in sorted(owned.items()):
        if organisation == plan.coordinator or count > 1:
            own = " and the coordinator" * (organisation == plan.coordinator)
            yield f"  That counts sites, not organisations: {organisation} runs {count}{own}."
        if count > max(plan.colluders, organisation != plan.coordinator) and len(owned) > 1:
            ally = "alone" if organisation == plan.coordinator else "with the coordinator"
            yield f"  WARNING: so {organisation}, {ally}, could READ another site's update."
            yield f"  To prevent that, aggregation.colluders must be at least {count}."


def _experiment(plan: Plan) -> Iterator[str]:
    if plan.experiment is None:
        yield "The plan does not say what is trained."
        return
    config = Config.of_plan(plan)
    data = "each site's OWN data" if config.data.split == "own" else "data that all sites hold"
    yield f"What is trained, on {data}:"
    rounds = f"{config.rounds} round{'s' * (config.rounds > 1)}"
    yield f"  A run has {rounds}. Only max_rounds in a site's policy limits the runs."
    if (sums := config.most_sums) > config.rounds:
        yield f"  With its census and scores, a run counts as up to {sums}, unless one is repeated."
    usual = Config().experiment()
    for table, settings in config.experiment().items():
        if table not in ("rounds", "attack") and (settings != usual.get(table) or table == "data"):
            yield f"  {table}: {_quoted(settings)}"
    if plan.opens_histograms:
        yield from _HISTOGRAMS[config.model.kind]
        yield "  A site takes part only if its policy has share_histograms = true."
    elif not config.has_test_set:
        yield "  Sums over the sites of their features, classes and held-out scores are opened."
    if count := config.attack.count:
        attack = _quoted(config.attack.model_dump())
        hostile = ", ".join(list(plan.sites)[-count:])
        yield f"  As a drill, {hostile} will ATTACK the model: {attack}"
    for name in config.site_imports:
        yield f"  Sites RUN the code {_quoted(name)}, once their policy pins it."
    if config.strategy.is_own:
        name = _quoted(config.strategy.name)
        yield f"  The coordinator alone RUNS the code {name}, once its policy pins it."


def _quoted(value: object) -> str:
    """Whole, and unable to steer a terminal."""
    return json.dumps(value)
