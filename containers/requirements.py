"""Prints the requirements of one role: the package's own, less those that the role never imports.

Run it as `python containers/requirements.py ROLE`, and give its output to `pip install -r`.
"""

import re
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).parent.parent / "pyproject.toml"

_TRAINING = {"flwr", "pandas", "pyarrow", "scikit-learn", "torch"}
_PAGES = {"jinja2", "prometheus-client", "starlette", "uvicorn"}
# What is left out is listed, so that a new dependency reaches every role until someone decides.
LEFT_OUT = {
    "coordinator": set(),
    "site": set(),
    "referee": _TRAINING | _PAGES,
    "issuer": _TRAINING | _PAGES,
}


def requirements(role: str) -> list[str]:
    listed = tomllib.loads(PROJECT.read_text("utf-8"))["project"]["dependencies"]
    # This extra of Flower's is Ray, on which no deployed party runs.
    without_ray = (each.replace("flwr[simulation]", "flwr") for each in listed)
    return [each for each in without_ray if re.split(r"[^\w-]", each)[0] not in LEFT_OUT[role]]


if __name__ == "__main__":
    if (role := " ".join(sys.argv[1:])) not in LEFT_OUT:
        sys.exit(f"error: ROLE must be one of {', '.join(LEFT_OUT)}")
    print(*requirements(role), sep="\n")
