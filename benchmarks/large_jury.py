"""The jury's own work among 200 sites, without the enrolment and the masks around it.

    .venv/bin/python benchmarks/large_jury.py

Every site deals a random sketch, a panel of the 33 jurors answers, and the decoded inner products
are compared with the true ones.
"""

import secrets
import statistics
import time

import numpy as np

from secagg.crypto.sealing import SealingKey
from secagg.crypto.shared_vectors import entries
from secagg.crypto.signing import verify_once
from secagg.enrolment.planning import draft_plan, parties_in_memory
from secagg.protocol import messages as say
from secagg.protocol.judges.jury.findings import agreed_products
from secagg.protocol.judges.jury.juror import Juror, Seat
from secagg.protocol.judges.jury.trial import Trial, seated
from secagg.protocol.session import Link, Member, Session
from secagg.protocol.steps import Step
from secagg.protocol.store import MemoryStore
from secagg.protocol.wire import Scope
from secagg.tensors import sketch

SITES, SCOPE, DIGEST = 200, Scope(bytes(24), 1), bytes(32)


def timed(act, *arguments):
    verify_once.cache_clear()  # real sites do not share a process
    started = time.process_time()
    return act(*arguments), time.process_time() - started


def main():
    plan = draft_plan(SITES, scheme="mask", filter="auto", colluders=1, min_sites=None)
    parties, names = parties_in_memory(plan, time.time()), tuple(plan.sites)
    jurors, key = seated(plan, DIGEST, names), SealingKey.generate()
    link = Link(keys=b"", halves={}, share_secret=secrets.token_bytes(32))
    session = Session.model_construct(
        sealing_key=key.raw,
        members={
            name: Member(key=parties[name].key.public.raw, expires=0, sealing_key=key.public)
            for name in names
        },
    )
    case = say.Case(
        context=DIGEST, draw=DIGEST, cohort=names, dealers=names, jurors=jurors, groups=1
    )
    trial = Trial(plan, case)
    values = np.random.default_rng(0).integers(-(2**22), 2**22, (SITES + 1, sketch.SIZE))
    dealings, dealing = zip(
        *(timed(trial.deal, session, name, own) for name, own in zip(names, values, strict=False)),
        strict=True,
    )
    reports = {
        name: say.SketchReport.said(
            SCOPE, name, context=DIGEST, draw=DIGEST, sketch=DIGEST, dealt=dealt
        ).sign(parties[name].key)
        for name, (dealt, _) in zip(names, dealings, strict=True)
    }
    trend = sketch.to_bytes(values[-1])
    request = say.ProductsRequest.said(
        SCOPE, "coordinator", case=case, reports=reports, trend=trend
    )
    said, judging = {}, []
    for seat, name in enumerate(jurors[: 3 * trial.degree + 1]):
        size = trial.sealed_bytes
        bulk = b"".join(sealed[seat * size :][:size] for _, sealed in dealings)
        own = session.replace(links=dict.fromkeys(set(jurors) - {name}, link))
        juror = Juror(parties[name], MemoryStore(), own, SCOPE, Seat(case=case))
        said[name], seconds = timed(juror.answer, request, DIGEST, bulk)
        judging.append(seconds)

    def decode():
        answers = trial.lock(Step.JURY, DIGEST).open({n: each.locked for n, each in said.items()})
        return agreed_products(trial, names, {n: each.held for n, each in said.items()}, answers)

    (_, agreed), decoding = timed(decode)
    counted = values[:, sketch.COUNTED]
    print("exact:", agreed.values == (counted[:-1] @ counted.T)[entries(SITES)].tolist())
    print(f"a dealer: {statistics.median(dealing):.3f} s, sends {len(dealings[0][1]):,} bytes")
    received, sent = len(bulk) + len(request.pack()), len(said[name].pack())
    print(f"a juror: {statistics.median(judging):.3f} s, gets {received:,} bytes, sends {sent:,}")
    print(f"the coordinator's decoding: {decoding:.2f} s")


if __name__ == "__main__":
    main()
