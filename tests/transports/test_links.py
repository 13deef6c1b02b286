import pytest

from secagg.transports.links import LinkWatch, Trip


def flagged_rounds(measure, values):
    watch, usual = LinkWatch(), {"seconds": 1.0, "request_bytes": 1, "reply_bytes": 1000}
    trips = [Trip(site="a", step="train", **usual | {measure: value}) for value in values]
    return [number for number, trip in enumerate(trips, 1) if watch.report(number, [trip]).flags]


@pytest.mark.parametrize(
    ("measure", "values", "rounds"),
    [
        ("seconds", [1] * 5 + [9] * 4 + [1], [8, 9]),
        ("reply_bytes", [1000] * 5 + [90_000] * 3, [8]),
        ("seconds", [1] * 5 + [60, 60, 1, 60], []),  # it does not last
        ("seconds", [0.01] * 5 + [0.5] * 5, []),  # too small to matter
        ("seconds", [1] * 4 + [9] * 20, [7, 8, 9, 10]),  # it becomes the usual
        ("reply_bytes", [0] * 5 + [90_000] * 3, []),  # a site that was away
    ],
)
def test_only_a_lasting_jump_is_flagged(measure, values, rounds):
    assert flagged_rounds(measure, values) == rounds


@pytest.mark.parametrize(
    ("milliseconds", "rounds"),
    [
        ([2] * 5 + [42] * 4 + [2], [8, 9]),
        ([80] * 5 + [120] * 3, [8]),  # a detour on a long way
        ([80] * 5 + [95] * 3, []),
        ([2] * 5 + [9] * 3, []),
        ([2] * 5 + [42, 42, 2, 42], []),
    ],
)
def test_a_lasting_rise_in_the_least_round_trip_is_flagged(milliseconds, rounds):
    watch = LinkWatch()
    reports = [watch.report(n, [], {"a": 1000 * each}) for n, each in enumerate(milliseconds, 1)]
    assert [report.round for report in reports if report.flags] == rounds
