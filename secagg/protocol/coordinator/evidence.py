"""What the coordinator keeps of a lie, so that someone else can do the sums again."""

from secagg.crypto.hashing import sha256
from secagg.protocol.coordinator.enrolment import signed_half, signed_join
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.messages import Disclosure, Products
from secagg.protocol.steps import Step
from secagg.protocol.wire import Record, Signed, stored

EVIDENCE = "evidence"


class Evidence(Record):
    """The signed statements that convict a liar. Keep it as private as the rest of the store."""

    liars: dict[str, str]
    nonce: bytes
    train: Signed
    verdict: Signed | None
    joins: dict[str, Signed]  # with the tokens that the signatures verify under
    replies: dict[str, dict[str, Signed]]  # by step and sender
    halves: tuple[Signed, ...]  # of the pair secrets and the jurors' keys that were opened


def keep_evidence(ledger: Ledger) -> None:
    state, store = ledger.state, ledger.store
    replies = {step.value: ledger.all_signed(step, ledger.answered(step)) for step in Step}
    opened = [
        (site, other) for site, said in ledger.replies(Disclosure).items() for other in said.halves
    ]
    shown = [(juror, s) for juror, said in ledger.replies(Products).items() for s in said.shown]
    halves = [*(ends for pair in opened for ends in (pair, pair[::-1])), *shown]
    place = _place(ledger)
    for site in {dealer for _, dealer in shown}:
        store.put(f"{place}/shares-{site}", ledger.dealt(site))
    for site in filter(ledger.has_hidden, state.liars):  # a juror need not have one
        store.put(f"{place}/upload-{site}", ledger.hidden(site))
    Evidence(
        liars=state.liars,
        nonce=state.nonce,
        train=state.train,
        verdict=state.verdict,
        joins={who: signed_join(store, who) for by_sender in replies.values() for who in by_sender},
        replies=replies,
        halves=tuple(signed_half(store, *ends) for ends in halves),
    ).save(store, f"{place}/statements")


def evidence_digest(ledger: Ledger) -> bytes:
    """Return the SHA-256 of the stored statements, which cover the uploads beside them."""
    return sha256(stored(ledger.store, f"{_place(ledger)}/statements"))


def _place(ledger: Ledger) -> str:
    return f"{EVIDENCE}/{ledger.scope.run.hex()}-{ledger.scope.round}"
