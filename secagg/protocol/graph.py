"""Who masks with whom, and whether a set of sites stays connected without some of its members."""

import math
from collections.abc import Collection, Mapping, Sequence

from secagg.protocol import derivations

Graph = Mapping[str, Collection[str]]


def reach(sites: int, colluders: int) -> int | None:
    """How many places each way along the ring are neighbours. None where all sites are."""
    places = math.ceil(math.log2(max(sites, 2))) + 2 * colluders
    return places if sites - 1 > 4 * places else None


def harary(context: bytes, cohort: Sequence[str], places: int) -> dict[str, set[str]]:
    """Return each site's neighbours in a ring. Its order spreads dropouts, and is no defence."""
    ring = sorted(cohort, key=lambda site: derivations.ring_place(context, site))
    wrapped = ring[-places:] + ring + ring[:places]
    return {site: {*wrapped[at : at + 2 * places + 1]} - {site} for at, site in enumerate(ring)}


def stranded(graph: Graph, colluders: int) -> list[str]:
    """Return the sites that may be cut off when any `colluders` members are removed.

    A core starts as `colluders + 1` sites that are all neighbours, and takes in each site with that
    many neighbours in it. Whichever are then removed, the rest of the start is connected, and every
    later site still has an earlier neighbour.
    """
    best: set[str] = set()
    for start in graph:
        if start not in best:
            best = max(best, _core(graph, start, colluders + 1), key=len)
        if 2 * len(best) > len(graph):
            break
    return [site for site in graph if site not in best]


def _core(graph: Graph, start: str, needed: int) -> set[str]:
    core = {start}
    for site in graph[start]:
        if len(core) < needed and core <= set(graph[site]):
            core.add(site)
    if len(core) < needed:
        return set()
    links, fresh = dict.fromkeys(graph, 0), list(core)
    while fresh:
        for site in graph[fresh.pop()]:
            links[site] += 1
            if links[site] >= needed and site not in core:
                core.add(site)
                fresh.append(site)
    return core
