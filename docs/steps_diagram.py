"""Draws the table in secagg/protocol/steps.py as the diagram of steps in docs/protocol.md.

`make docs` runs this, and tests/test_docs.py fails while the page is out of date.
"""

from pathlib import Path

from secagg.protocol.steps import (
    ENROLMENT_STEPS,
    FIRST_STEPS,
    MOVES,
    REFEREE_STEPS,
    RELAY_STEPS,
    Step,
)

PAGE = Path(__file__).with_name("protocol.md")
BEGIN = "<!-- `make docs` draws this diagram from secagg/protocol/steps.py. -->\n"
END = "<!-- The drawn diagram ends here. -->\n"


def diagram() -> str:
    """Return a Mermaid flowchart with a box for each step of a round, and an arrow to each next."""
    steps = [step for step in MOVES if step not in ENROLMENT_STEPS + RELAY_STEPS]
    lines = [
        "start((start))",
        *map(_box, steps),
        *(f"start --> {step}" for step in FIRST_STEPS),
        *(f"{step} --> {later}" for step in steps for later in MOVES[step].then),
    ]
    return "```mermaid\nflowchart TD\n" + "".join(f"    {line}\n" for line in lines) + "```\n"


def redrawn(page: str) -> str:
    """Return the page's text with a fresh diagram between the two markers."""
    start, end = page.index(BEGIN) + len(BEGIN), page.index(END)
    return page[:start] + diagram() + page[end:]


def _box(step: Step) -> str:
    label = f"<b>{step}</b>" + (f"<br>{when}" if (when := MOVES[step].when) else "")
    return f'{step}(["{label}"])' if step in REFEREE_STEPS else f'{step}["{label}"]'


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text("utf-8")), "utf-8")
