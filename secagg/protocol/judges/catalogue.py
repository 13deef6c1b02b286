"""Each judge, by the name that `Plan.judge` gives."""

from secagg.protocol.judges.coordinator import CoordinatorJudge
from secagg.protocol.judges.interface import Judge
from secagg.protocol.judges.jury.judge import JuryJudge
from secagg.protocol.judges.referee import RefereeJudge
from secagg.protocol.plan import COORDINATOR, REFEREE, SITES

JUDGES: dict[str, Judge] = {
    COORDINATOR: CoordinatorJudge(),
    REFEREE: RefereeJudge(),
    SITES: JuryJudge(),
}
