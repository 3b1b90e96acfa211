import numpy as np

from tests.bench.records import write_runs
from titan.report.document import to_text
from titan.report.ranking import as_blocks
from titan.results.groups import group_launches
from titan.results.ranking import rank_cases
from titan.results.read import load_results

NOISE = np.array([1, 1.01, 0.99, 1, 1])


def ranked(folder):
    groups = group_launches(load_results(folder).launches)
    rankings = rank_cases(groups)
    return rankings, to_text(as_blocks(rankings, len(groups)))


def test_a_winner_beats_every_case_that_did_the_same_work(tmp_path):
    for case, rate in {"slow": 80, "fast": 120, "usual": 100}.items():
        write_runs(tmp_path, rate * NOISE, case=case)
    write_runs(tmp_path, 500 * NOISE, case="smaller", applied__shape__dim=8)
    [ranking], text = ranked(tmp_path)
    assert (ranking.winner, ranking.cases) == ("fast", ["fast", "usual", "slow"])
    assert 'is "fast", at 1.200' in text and "Not ranked: 1 of 4" in text

    write_runs(tmp_path, [60, 130, 70, 140, 75], case="erratic")
    [ranking], text = ranked(tmp_path)
    assert (ranking.winner, ranking.close) == (None, ["erratic"]) and 'not significantly faster than "erratic"' in text


def test_single_launches_have_no_winner_and_a_shorter_step_is_faster(tmp_path):
    for case, seconds in {"a": 2.0, "b": 1.0}.items():
        write_runs(tmp_path, [1], case=case, kind="optimizer", summary__step_time_s=seconds)
    [ranking], _ = ranked(tmp_path)
    assert (ranking.winner, ranking.cases, ranking.lead.value) == (None, ["b", "a"], 2)
