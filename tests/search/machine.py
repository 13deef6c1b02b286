"""The search: Hypothesis chooses the hostile coordinator's moves, and the tracker judges each."""

import itertools
from functools import cache

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from secagg.protocol.plan import REFEREE
from secagg.protocol.steps import Step
from secagg.protocol.wire import Scope
from tests.search.federation import Federation, Setting, watched
from tests.search.stories import LEAVE_OUT, TRICKS, WAYS, Coordinator, Twist, steps_of
from tests.search.tracker import Tracker

SETTINGS = {
    "masks": Setting(5),
    "masks-4": Setting(4),
    "masks-no-colluder": Setting(4, colluders=0),
    "masks-two-colluders": Setting(7, colluders=2),
    "ring": Setting(7, reach=2),
    "coordinator": Setting(5, judge="coordinator"),
    "referee": Setting(5, judge="referee"),
    "jury": Setting(5, judge="sites"),
    "jury-two-colluders": Setting(7, colluders=2, judge="sites"),
    "relays": Setting(5, judge="sites", relays=1),
    "mk-ckks": Setting(5, scheme="mk-ckks"),
    "mk-ckks-jury": Setting(5, scheme="mk-ckks", judge="sites"),
    "mk-ckks-referee": Setting(5, scheme="mk-ckks", judge="referee"),
    "ckks": Setting(4, scheme="ckks"),
    "ckks-filtered": Setting(5, scheme="ckks", judge="referee"),
}
MOVES_IN_AN_EXAMPLE = 8


def search(setting, seed, counts, examples=10, shrink=False):
    """Raise a Hole if one of that many examples shows one. Add what was done to `counts`.

    Hypothesis makes near copies of its first ten examples, so a long search takes many seeds.
    """
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=MOVES_IN_AN_EXAMPLE,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        derandomize=False,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with watched(setting):
        machine = hypothesis.seed(seed)(_machine(setting, counts))
        run_state_machine_as_test(machine, settings=settings)


def _mostly(usual, other):
    return st.sampled_from([True, True, True, False]).flatmap(lambda yes: usual if yes else other)


def _some(names, sizes):
    """Each size is as likely as the next, and so is each set of that size."""
    sets = [list(map(frozenset, itertools.combinations(names, size))) for size in sizes]
    return st.sampled_from([st.sampled_from(each) for each in sets if each]).flatmap(lambda s: s)


@cache
def _twist(setting, step, trick, spared=frozenset()):
    """Most twists leave enough sites for a sum, or the story would end there."""
    spare = setting.sites - setting.colluders - 2
    honest = [site for site in setting.honest if site not in spared] or setting.honest
    few = _mostly(_some(honest, range(1, spare + 1)), _some(setting.names, range(1, 4)))
    without = few if trick == LEAVE_OUT else _mostly(st.just(frozenset()), few)
    return st.builds(Twist, st.just(step.value), st.just(trick), without)


@st.composite
def _forks(draw, setting, tricks, sides):
    """Draw a side, its version of a step, and the others'. Each mostly leaves out the other."""
    (step, trick), side = draw(tricks), draw(sides)
    rest = frozenset(setting.honest) - side
    own, others = draw(_mostly(st.just((side, rest)), st.just((frozenset(), frozenset()))))
    first = _twist(setting, step, TRICKS[step][0], own)
    first = _mostly(first, st.none()) if trick == LEAVE_OUT else st.none() | first
    return side, draw(first), draw(_twist(setting, step, trick, others))


def _machine(setting, counts):
    steps, honest = steps_of(setting), setting.honest
    parties = st.sampled_from([*honest, *[REFEREE] * (Step.JUDGE in steps)])
    earlier = st.integers(0, 2)  # counted back from the latest
    sides = _some(honest, [len(honest) // 2]) | _some(honest, range(1, len(honest) + 1))
    audiences = _mostly(st.just(frozenset(honest)), sides)
    stops = _mostly(st.none(), st.sampled_from([step.value for step in steps]))

    jurors_only = () if Step.JURY in steps else (Step.UNMASK, Step.BLAME)
    twisted = [step for step in steps if step not in jurors_only]
    tricks = [(step, trick) for step in twisted for trick in TRICKS[step]]
    deciding = Step.JUDGE if Step.JUDGE in steps else Step.CONFIRM
    sets = [(step, LEAVE_OUT) for step in (deciding, Step.UPLOAD)]
    # Most tricks of the first steps need the whole cohort, and most of the later ones two sides.
    late = [(step, trick) for step, trick in tricks if step not in (Step.TRAIN, Step.UPLOAD)]
    forks = _forks(
        setting, st.sampled_from(sets) | _mostly(*map(st.sampled_from, (late, tricks))), sides
    )
    twists = st.sampled_from(tricks + 3 * sets).flatmap(lambda each: _twist(setting, *each))
    pairs = list(itertools.permutations(honest, 2))
    fresh = {
        "greedy": _mostly(st.just(True), st.just(False)),
        "way": st.sampled_from(["riding", *WAYS]),
        "rounds_on": _mostly(st.just(1), st.sampled_from([1, 0, -1, 2])),
        "cut": _mostly(st.just(frozenset()), _some(pairs, [1, 2])),
    }

    class HostileCoordinator(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.federation = Federation.enrolled(setting)
            self.tracker = Tracker(self.federation, counts)
            self.coordinator = Coordinator(self.federation, self.tracker)
            self.withheld = dict.fromkeys(honest, frozenset())
            counts["examples"] += 1

        @rule(
            **fresh,
            twists=st.lists(twists, min_size=1, max_size=2),
            audience=audiences,
            stop=stops,
            torn=_mostly(st.just(frozenset()), sides),
        )
        def begin(self, audience, stop, torn, **fresh):
            """Tell a new story. Sites outside the audience drop out after their upload."""
            story = self._begin(**fresh)
            self.coordinator.tell(story, self.coordinator.before(Step.UPLOAD), honest)
            for site in torn:
                self.federation.stores[site].tear(whole_extras=True)
            self.coordinator.tell(story, [Step.UPLOAD], honest)
            self._tell(story, audience, stop)

        @rule(
            **fresh,
            twists=_mostly(st.just([]), st.lists(twists, min_size=1, max_size=1)),
            fork=forks,
            in_step=_mostly(st.just(True), st.just(False)),
        )
        def split(self, fork, in_step, **fresh):
            """Tell a new story up to some step, then one version to a side and another to all."""
            coordinator, story, (side, *forks) = self.coordinator, self._begin(**fresh), fork
            coordinator.tell(story, common := coordinator.before(forks[1].step), honest)
            first, second = (coordinator.fork(story, twist) if twist else story for twist in forks)
            rest = steps[len(common) :]
            for part in [[step] for step in rest] if in_step else [rest]:
                coordinator.tell(first, part, side)
                coordinator.tell(second, part, honest)

        @rule(back=earlier, twist=_mostly(twists, st.none()), audience=audiences, stop=stops)
        def go_on(self, back, twist, audience, stop):
            """Tell more of an earlier story, or of a fork of it."""
            story = self._story(back)
            self._tell(self.coordinator.fork(story, twist) if twist else story, audience, stop)

        @rule(back=earlier, moves=st.lists(st.tuples(st.sampled_from(steps), parties), min_size=1))
        def jump(self, back, moves):
            """Ask single parties for single steps, in any order."""
            for step, name in moves:
                self.coordinator.tell(self._story(back), [step], {name} - {REFEREE})

        @rule(moves=st.lists(st.tuples(st.integers(0, 60), parties), min_size=1))
        def replay(self, moves):
            """Send earlier requests again, to anyone."""
            for back, name in moves if (sent := self.coordinator.sent) else ():
                self.coordinator.send(sent[-1 - back % len(sent)], name)

        @rule(
            name=parties,
            event=_mostly(
                st.sampled_from(["power cut", "torn files", "close"]),
                st.sampled_from(["new roster", "new run"]),
            ),
            writes=st.integers(0, 12),
        )
        def disturb(self, name, event, writes):
            federation, coordinator = self.federation, self.coordinator
            if event == "power cut":  # after that many more writes
                federation.stores[name].writes_left = writes
            elif event == "torn files":
                federation.stores[name].tear(whole_extras=writes % 2)
            elif event == "close":
                coordinator.close(Scope(federation.run, coordinator.round), [name])
            else:
                federation.enrol(new_run=event == "new run")
                self.withheld = dict.fromkeys(honest, frozenset())
                coordinator.round *= event == "new roster"
                self.tracker.pool()

        @invariant()
        def no_promise_is_broken(self):
            counts["steps"] += 1
            self.tracker.check()

        def _begin(self, cut, **story):
            """`cut` lists the pairs of sites whose halves of a secret are not delivered."""
            for site, before in self.withheld.items():
                if (peers := frozenset(peer for own, peer in cut if own == site)) != before:
                    self.federation.pair(site, peers)
                    self.withheld[site] = peers
            return self.coordinator.begin(**story)

        def _story(self, back):
            stories = self.coordinator.stories or [self.coordinator.begin()]
            return stories[-1 - back % len(stories)]

        def _tell(self, story, audience, stop):
            self.coordinator.tell(story, self.coordinator.before(stop) if stop else steps, audience)

    return HostileCoordinator
