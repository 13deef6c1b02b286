"""Checks to take out of the protocol, one at a time, to see that the search then finds a hole."""

import inspect
import pkgutil
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Removal:
    """An edit to one function under `secagg.protocol`, and a setting in which it shows."""

    setting: str
    function: str
    check: str
    instead: str = "False"

    def edited(self):
        """Return the function, and its code without the check."""
        found = pkgutil.resolve_name(f"secagg.protocol.{self.function}")
        function = getattr(found, "func", found)  # of a cached property
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(self.check) == 1, f"{self.function} has changed: update its removal"
        module = compile(source.replace(self.check, self.instead), self.function, "exec")
        return function, next(each for each in module.co_consts if inspect.iscode(each))

    @contextmanager
    def applied(self):
        function, code = self.edited()
        original, function.__code__ = function.__code__, code
        try:
            yield
        finally:
            function.__code__ = original


_SITE, _JUROR = "schemes.masks.site:", "judges.jury.juror:Juror."
REMOVALS = {
    "quorum": Removal("masks", "turn:Turn.require_quorum", "given < needed"),
    "colluders-in-the-quorum": Removal(
        "masks", "plan:Plan.quorum", "(cohort + self.colluders)", "cohort"
    ),
    "one-transcript": Removal("masks", "turn:Turn.require_quorum", "said.transcript != transcript"),
    "one-answer": Removal(
        "masks",
        "site.machine:Site._act",
        "step not in state.answers:\n        require_turn(step, state.answers)",
        "True:",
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
    "whole-total": Removal("jury", f"{_JUROR}_accepted_shares", "not accepted <= set(held)"),
    "signed-share": Removal(
        "jury", f"{_JUROR}_given", "not trial.is_committed(dealer, dealt, site, bulk[span])"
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
    "checksum": Removal("ckks", "schemes.ckks:_decrypted", "checksum(block) == wanted", "True"),
    "referees-fewest-sites": Removal(
        "ckks", "judges.verdict:decide", "len(accepted) >= plan.min_sites", "accepted"
    ),
}
