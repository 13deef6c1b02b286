"""Fuzz the parsers of messages, tokens, revocation lists and log records, from a run's audit log.

python fuzz/messages.py RUN_FOLDER -max_total_time=120
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

from secagg.tensors.layout import Layout

with atheris.instrument_imports(include=["secagg"]):
    from secagg.audit.records import AUDIT_LOG, Line
    from secagg.audit.verifier import Verifier
    from secagg.errors import VerificationError
    from secagg.identity.revocation import RevocationList
    from secagg.identity.tokens import Claims
    from secagg.protocol.messages import Train
    from secagg.protocol.steps import MOVES
    from secagg.protocol.wire import Signed

STATEMENTS = [kind for move in MOVES.values() for kind in (move.request, move.reply)]
PARSERS = [
    Line.split,
    lambda data: Line(data, b"").parse(),
    lambda data: Verifier(
        Line(data, b""), None
    ),  # it reads a plan and a token before it can verify
    lambda data: Claims.peek(data.decode(errors="replace")).key(),
    lambda data: Claims.parse(data).key(),
    lambda data: RevocationList.trusted(bytes(3373) + data),
    lambda data: Layout(Train.unpack(data).tensors),
    Signed.unpack,
    *(kind.unpack for kind in STATEMENTS),
]


def parse(data: bytes) -> None:
    for parser in PARSERS:
        with suppress(VerificationError):  # anything else is a finding
            parser(data)


def seeds(run: Path) -> list[bytes]:
    lines = [Line.split(text) for text in (run / AUDIT_LOG).read_bytes().splitlines()]
    opening, *rest = (line.parse() for line in lines)
    round_ = next(record for record in rest if record.kind == "round")
    signed = [round_.train, round_.verdict, *round_.announcements.values(), rest[-1].leave]
    token = [opening.token.encode(), Claims.peek(opening.token).model_dump_json().encode()]
    bodies = [Signed.unpack(each).body for each in signed]
    return [lines[1].text.strip(), lines[0].body, lines[1].body, signed[0], *token, *bodies]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(Path(sys.argv[1]))):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], parse)
        atheris.Fuzz()
