"""Loading a user's Task, and showing them their own errors."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

from secagg.config.schema import Config
from secagg.errors import ConfigError, SecAggError
from secagg.training.task import Task

_HERE = Path(__file__).parent


@contextmanager
def showing_errors(name: str | None) -> Iterator[None]:
    """The text may quote the user's data. SecureMod keeps every ConfigError on the site."""
    try:
        yield
    except SecAggError:
        raise
    except Exception as error:
        if name is None:
            raise
        trace = traceback.TracebackException.from_exception(error)
        theirs = [frame for frame in trace.stack if Path(frame.filename).parent != _HERE]
        trace.stack = traceback.StackSummary.from_list(theirs[1:] or trace.stack[-1:])
        raise ConfigError(f"the task {name} failed:\n{''.join(trace.format()).rstrip()}") from None


def load_task(config: Config) -> Task:
    if (name := config.task.import_string) is None:
        return Task()
    with showing_errors(name):
        module, _, attribute = name.rpartition(":")
        loaded = resolve_name(f"{module}:")
        try:
            kind = attrgetter(attribute)(loaded)
        except AttributeError:
            raise ConfigError(f"task.name: {module} has no class {attribute!r}") from None
        if not (isinstance(kind, type) and issubclass(kind, Task)):
            raise ConfigError(f"task.name: {name} is not a subclass of secagg.Task")
        signature = inspect.signature(kind)
        try:
            signature.bind(**config.task.options)
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "none"
            raise ConfigError(f"task.options: {error}; {attribute} takes {takes}") from None
        return kind(**config.task.options)
