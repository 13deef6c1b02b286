"""The one version of Flower whose internals we know, and the error under any other."""

from collections.abc import Iterator
from contextlib import contextmanager

import flwr

from secagg.errors import ConfigError

SUPPORTED = "1.42"  # as in constraints.txt


def unsupported(user: str, cause: str = "") -> ConfigError:
    return ConfigError(
        f"{user} needs Flower {SUPPORTED}, and this is {flwr.__version__}{cause}: "
        f"pip install 'flwr=={SUPPORTED}.*'"
    )


@contextmanager
def flower_internals() -> Iterator[None]:
    """Guard imports and patches. In another version a patch could silently check nothing."""
    user = "a deployment, like the `local` engine,"
    if not f"{flwr.__version__}.".startswith(f"{SUPPORTED}."):
        raise unsupported(user)
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise unsupported(user, f", which lacks an internal ({error})") from error
