"""What a site's operator sees of its work: a line in its log for each answer, and its counters."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import Message
from prometheus_client import CollectorRegistry, Counter, Gauge

from secagg.errors import VerificationError, printable
from secagg.protocol.messages import Verdict
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import ENROLMENT_STEPS, Step
from secagg.protocol.wire import Packet, Signed
from secagg.services.events import during, log_event
from secagg.transports.flower import records
from secagg.transports.flower.failures import failure_in

_OTHER = "other"  # any request outside the protocol, so that no server can choose a label
_VERDICTS = ("accepted", "flagged", "rejected")


@dataclass(frozen=True)
class _Round:
    """One round of the protocol, which counts tallies and repeats as well as training."""

    protocol_round: int = 0
    training: int | None = None  # its number, as the coordinator's progress and reports give it
    tally: bool = False

    @classmethod
    def begun_by(cls, message: Message, packet: Packet) -> "_Round":
        settings = message.content.config_records.get("config")
        number = settings.get("server-round") if settings else None
        tally = message.metadata.message_type == records.TALLY
        return cls(packet.round, number if isinstance(number, int) and not tally else None, tally)

    def __str__(self) -> str:
        if self.tally:
            return "tally"
        return f"round {self.training}" if self.training else "a round"


class SiteWatch:
    """Logs and counts each request that a site is sent, and each change in its connection."""

    def __init__(self, site: str) -> None:
        self._site, self._round = site, _Round()
        self._last_step = ""  # that it has answered
        registry = self.registry = CollectorRegistry()

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"secagg_own_{name}", meaning, registry=registry)

        def counter(name: str, meaning: str, label: str) -> Counter:
            return Counter(f"secagg_own_{name}", meaning, [label], registry=registry)

        self._connected = gauge("connected", "1 while it is connected to the coordinator.")
        self._trained = gauge("round", "The latest round in which it trained.")
        self._busy = gauge("busy_since_timestamp_seconds", "When its work began, or 0 if idle.")
        self._answered = gauge("last_answer_timestamp_seconds", "When it last answered, or 0.")
        self._answers = counter("answers", "The requests that it has answered.", "step")
        self._seconds = counter("work_seconds", "The time that those answers took.", "step")
        self._sent = counter("sent_bytes", "The size of those answers.", "step")
        self._failures = counter("failures", "The requests that it did not answer.", "cause")
        self._verdicts = counter("verdicts", "The verdicts on its updates.", "verdict")
        # Prometheus sees no increase in a counter that first appears as 1.
        for cause in (Cause.FAILED, Cause.DECLINED, Cause.REFUSED, Cause.UNFIT):
            self._failures.labels(cause)
        for verdict in _VERDICTS:
            self._verdicts.labels(verdict)

    def connection(self, connected: bool, news: str) -> None:
        self._connected.set(connected)
        if connected:
            log_event("connected", news)
        else:
            log_event("disconnected", news, logging.WARNING)

    def answering(self, message: Message, answer: Callable[[], Message]) -> Message:
        """Return what `answer` replies to `message`. Whoever fails in there logs the cause."""
        request = _packet_in(message)
        step = request.step if request and request.step in tuple(Step) else _OTHER
        if request and step == Step.TRAIN:
            self._round = _Round.begun_by(message, request)
        occasion, fields = step, dict[str, object](step=step)
        if request and step not in (*ENROLMENT_STEPS, _OTHER):
            known = request.round == self._round.protocol_round  # not if it has just restarted
            round_ = self._round if known else _Round(request.round)
            occasion = f"{round_}, {step}"
            fields |= {"round": round_.training, "protocol_round": round_.protocol_round}
        started = time.monotonic()
        self._busy.set_to_current_time()
        with during(occasion, **fields):
            if step == Step.TRAIN and not self._round.tally:  # the one step that may take hours
                log_event("training", "asked to train")
            reply = answer()
            self._busy.set(0)
            if reply.has_error():
                self._failures.labels(failure_in(reply.error).cause).inc()
                return reply
            self._note_answer(step, _packet_in(reply), time.monotonic() - started)
            if request and step == Step.CONFIRM and not self._round.tally:
                # The site has answered it, and so has verified it.
                self._note_verdict(Verdict.unpack(Signed.unpack(request.message).body))
            if (self._last_step, step) == (Step.TRAIN, Step.CLOSE):
                text = "its update was not taken up; the coordinator's page says why"
                log_event("passed_over", text, logging.WARNING)
            self._last_step = step
        return reply

    def _note_answer(self, step: str, reply: Packet | None, seconds: float) -> None:
        size = reply.size if reply else 0
        self._answered.set_to_current_time()
        self._answers.labels(step).inc()
        self._seconds.labels(step).inc(seconds)
        self._sent.labels(step).inc(size)
        if step == Step.TRAIN and self._round.training:
            self._trained.set(self._round.training)
        text = f"answered with {size:,} bytes, in {seconds:.2f} s"
        log_event("answered", text, bytes=size, seconds=round(seconds, 3))

    def _note_verdict(self, verdict: Verdict) -> None:
        reason = verdict.rejected.get(self._site) or verdict.flagged.get(self._site)
        event = "flagged" if reason else "accepted"
        event = event if self._site in verdict.accepted else "rejected"
        self._verdicts.labels(event).inc()
        sites = len(verdict.accepted)
        if event == "accepted":
            log_event(event, f"its update was accepted, as one of {sites}", sites=sites)
        else:
            reason = printable(reason or "no reason was given")
            text = f"its update was {event}: {reason}"
            log_event(event, text, logging.WARNING, sites=sites, reason=reason)


def _packet_in(message: Message) -> Packet | None:
    try:
        return records.read_packet(message.content)
    except VerificationError:
        return None
