"""A service's log: one line for each event, as text or as JSON."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from enum import StrEnum
from logging.handlers import WatchedFileHandler
from pathlib import Path

from secagg.errors import ConfigError, logger

_OCCASION: ContextVar[tuple[str, Mapping[str, object]] | None] = ContextVar("during", default=None)


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def log_event(event: str, text: str, level: int = logging.INFO, **fields: object) -> None:
    """Log `text` for people. Programs go by the name of the `event`, and by its `fields`."""
    logger.log(level, "%s", text, extra={"event": event, "fields": fields})


@contextmanager
def during(occasion: str, **fields: object) -> Iterator[None]:
    """Whatever this thread logs within the block names the occasion, and has these fields."""
    token = _OCCASION.set((occasion, fields))
    try:
        yield
    finally:
        _OCCASION.reset(token)


def start_log(file: Path | None, form: LogFormat) -> None:
    """Send the process's log and its warnings to `file`, or else to standard error."""
    try:
        handler = _LogFile(file) if file else logging.StreamHandler()
    except OSError as error:
        raise ConfigError(f"--log: cannot write {file}: {error.strerror}") from None
    handler.setFormatter(_OneLine(form))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("flwr").handlers.clear()  # Flower's own logs every request
    logging.getLogger("flwr").setLevel(logging.WARNING)
    logger.setLevel(logging.INFO)


class _LogFile(WatchedFileHandler):
    """Is opened anew once it has been moved, so logrotate needs to send no signal."""

    def __init__(self, file: Path) -> None:
        if not file.exists():
            file.touch(0o640)  # a failure in training may quote the site's data
        super().__init__(file, encoding="utf-8")

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # a log that cannot be opened again must not stop the service
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(sys.exception(), OSError):
            print(self.format(record), file=sys.stderr, flush=True)
        else:
            super().handleError(record)


class _OneLine(logging.Formatter):
    def __init__(self, form: LogFormat) -> None:
        super().__init__()
        self._form = form

    def format(self, record: logging.LogRecord) -> str:
        occasion, fields = _OCCASION.get() or ("", {})
        text = record.getMessage().removeprefix("secagg: ")
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": when.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", "message"),
            "message": f"{occasion}: {text}" if occasion else text,
            **fields,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        if self._form is LogFormat.JSON:
            return json.dumps(entry)
        lines = f"{entry['message']}\n{entry.get('traceback', '')}".splitlines()
        # A peer's words must neither forge a line nor steer the terminal that shows it.
        line = " | ".join(filter(None, map(str.strip, lines)))
        shown = "".join(char if char.isprintable() else "?" for char in line)
        return f"{entry['time']} {entry['level']:7} {shown}"
