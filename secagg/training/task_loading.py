"""Loading the task that a config names, and showing its author their own errors."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

from secagg.config.schema import Config
from secagg.errors import ConfigError, SecAggError
from secagg.training.task import ImageTask, Task

_LIBRARY = Path(__file__).parents[1]


@contextmanager
def user_traceback(name: str | None, what: str = "task") -> Iterator[None]:
    """Turn an error in the task `name` into a ConfigError, with a traceback of the user's frames.

    The text may quote the user's data. SecureMod keeps every ConfigError on the site.
    """
    try:
        yield
    except SecAggError:
        raise
    except Exception as error:
        if name is None:
            raise
        trace = traceback.TracebackException.from_exception(error)
        theirs = [frame for frame in trace.stack if _LIBRARY not in Path(frame.filename).parents]
        trace.stack = traceback.StackSummary.from_list(theirs or trace.stack[-1:])
        raise ConfigError(
            f"the {what} {name} failed:\n{''.join(trace.format()).rstrip()}"
        ) from None


def load_task(config: Config, kinds: tuple[type, ...]) -> object:
    """Return the task in `task.name`, which must extend one of `kinds`, or else a shipped one."""
    if (name := config.task.import_string) is None:
        return ImageTask() if config.has_test_set else Task()
    with user_traceback(name):
        module, _, attribute = name.rpartition(":")
        loaded = resolve_name(f"{module}:")
        try:
            kind = attrgetter(attribute)(loaded)
        except AttributeError:
            raise ConfigError(f"task.name: {module} has no class {attribute!r}") from None
        if not (isinstance(kind, type) and issubclass(kind, kinds)):
            raise ConfigError(f"task.name: {name} is not a subclass of secagg.Task")
        signature = inspect.signature(kind)
        try:
            signature.bind(**config.task.options)
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "none"
            raise ConfigError(f"task.options: {error}; {attribute} takes {takes}") from None
        return kind(**config.task.options)
