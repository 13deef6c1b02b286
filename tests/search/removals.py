"""Checks to take out of the protocol, one at a time, to see that the search then finds a hole."""

import inspect
import pkgutil
import textwrap
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Removal:
    """An edit to one function under `secagg.protocol`, and a setting in which it shows."""

    setting: str
    function: str
    check: str
    instead: str = "False"
    also: "Removal | None" = None  # a second check, where either is enough

    def edited(self):
        """Return the function, and its code without the check."""
        found = pkgutil.resolve_name(f"secagg.protocol.{self.function}")
        function = getattr(found, "func", getattr(found, "fget", found))  # of a property
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(self.check) == 1, f"{self.function} has changed: update its removal"
        module = compile(source.replace(self.check, self.instead), self.function, "exec")
        return function, next(each for each in module.co_consts if inspect.iscode(each))

    @contextmanager
    def applied(self):
        function, code = self.edited()
        original, function.__code__ = function.__code__, code
        try:
            with self.also.applied() if self.also else nullcontext():
                yield
        finally:
            function.__code__ = original


_SITE, _JUROR = "schemes.masks.site:", "judges.jury.juror:Juror."
_SEEDS_LOCK = "schemes.masks.unmasking:seeds_lock"
_PROPOSED = Removal(
    "masks", "terms:Terms.proposal_suits", "each.suits(self.weights, scale)", "True"
)
REMOVALS = {
    "quorum": Removal("masks", "turn:Turn.require_quorum", "given < needed"),
    "colluders-in-the-quorum": Removal(
        "masks", "plan:Plan.quorum", "(cohort + self.colluders)", "cohort"
    ),
    "one-transcript": Removal("masks", "turn:Turn.require_quorum", "said.transcript != transcript"),
    "one-answer": Removal(
        "masks",
        "site.machine:Site._act",
        "step not in state.answers",
        "True",
        Removal("", "site.machine:Site._answer", "require_turn(step, round_.state.answers)", ""),
    ),
    "one-train": Removal(
        "masks", "site.machine:Site._act", "and request.round > progress.round", ""
    ),
    "fewest-sites": Removal("masks-4", "session:require_minimum", "sites < plan.min_sites"),
    "connected": Removal("masks", "admission:_loosely_joined", "< needed", "< 0"),
    "connected-ring": Removal("ring", "admission:_loosely_joined", "if apart", "if False"),
    "rejected-self-seed": Removal("masks", "terms:Terms.releasable", "site not in accepted"),
    "allowed-shares": Removal("masks", f"{_SITE}Masking._open", "other in allowed", "True"),
    "threshold": Removal("masks", f"{_SITE}Masking.deal_shares", "colluders + 1", "colluders"),
    "fresh-pair-seeds": Removal("masks", "derivations:pair_seed", '"pair seed", context', '""'),
    "coarse-scales": Removal("masks-4", "coarseness:coarseners", "0 < weight * size < needed"),
    "conflict": Removal("coordinator", f"{_SITE}MasksAtSite._disclose", "ours == its"),
    "sealed-sketch": Removal(
        "referee", "judges.referee:RefereeJudge.wrap", "round_.seal_to_referee(what, data)", "data"
    ),
    "jurors-quorum": Removal(
        "jury", f"{_JUROR}total", "self.require_quorum(quorum, case.cohort, transcript)", ""
    ),
    "whole-total": Removal("jury", f"{_JUROR}_shares_of", "not set(accepted) <= set(held)"),
    "signed-share": Removal(
        "jury",
        f"{_JUROR}_given",
        "not trial.is_committed(dealer, said[dealer], site, envelopes[dealer])",
    ),
    "seed-for-each-dealer": Removal(
        "jury", "session:Session.juror_seed", ", self.pair_keys(site, dealer)", ""
    ),
    "lock-quorum": Removal("jury", "judges.jury.trial:Trial.lock", "self.quorum", "3"),
    "lock-transcript": Removal("jury", "derivations:lock_pad", "step, transcript, ", "step, "),
    "jury-degree": Removal(
        "jury-two-colluders", "plan:Plan.jury_degree", "1, self.colluders,", "1,"
    ),
    "one-number": Removal(
        "jury",
        f"{_SITE}MasksAtSite._claim",
        "terms.plan.judge == SITES else [None]",
        "False else [None, *places]",
    ),
    "voters": Removal("masks", f"{_SITE}MasksAtSite._unmask", "voters", "cohort"),
    "seeds-lock-quorum": Removal("masks", _SEEDS_LOCK, "terms.quorum", "terms.quorum - 1"),
    "seeds-lock-transcript": Removal(
        "masks", _SEEDS_LOCK, "UNMASK, transcript", "UNMASK, terms.context"
    ),
    "early-weights": Removal(
        "coordinator",
        "early:obstacle",
        "not terms.weights.items() <= terms.proposal.weights.items()",
    ),
    "early-scales": replace(
        _PROPOSED, also=Removal("", "early:may_upload", "each.holds(terms.weights, scale)", "True")
    ),
    "proposed-scales": _PROPOSED,
    "early-context": Removal("masks", "derivations:early_context", "plan, train)", "plan)"),
    "torn-update": Removal("masks-4", "site.contribution:read_change", ".tag() == tag", ".tag()"),
    "checksum": Removal("ckks", "schemes.ckks:_decrypted", "checksum(block) == wanted", "True"),
    "referees-fewest-sites": Removal(
        "ckks", "judges.verdict:decide", "len(accepted) >= plan.min_sites", "accepted"
    ),
}
