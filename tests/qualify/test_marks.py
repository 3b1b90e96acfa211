import pytest

from titan.spec.errors import InputError
from titan.spec.marks import load_marks

H100 = "NVIDIA H100 80GB HBM3"


def test_the_h100_marks_are_sourced_and_for_that_card_alone():
    marks = load_marks("h100", H100, gpu=True)
    assert marks.given and all(marks.checks[name].source.startswith("https://") for name in marks.given)
    for other in ("NVIDIA H100 PCIe", "NVIDIA H200", "AMD EPYC"):
        with pytest.raises(InputError, match=f"marks for H100, and this node has {other}"):
            load_marks("h100", other, gpu=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_changes_only_the_defaults_that_it_names(tmp_path, encoding):
    (path := tmp_path / "marks.toml").write_text("[tolerance]\r\nranks = 0.3\r\n[drift]\r\nat_least = 95\r\n", encoding)
    marks = load_marks(str(path), H100, gpu=True)
    assert (marks.tolerance.ranks, marks.tolerance.baseline) == (0.3, 0.05)
    assert {name: mark.bound for name, mark in marks.checks.items()} == {"drift": 95, "stragglers": 70}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets no mark"),
        ("[matmull]\nat_least = 1", "did you mean matmul.at_least"),
        ("matmul = 600", "a mark is a table"),
        ("[matmul]\nat_most = 1", "unknown key matmul.at_most"),
        ("[matmul]\nsource = 'x'", "lacks at_least"),
        ("[matmul]\nat_least = '600'", "matmul.at_least='600'"),
        ("[matmul]\nat_least = nan", "finite"),
        ("[matmul]\nat_least = -1", "greater than 0"),
        ("[scaling]\nat_least = 0.9", "is in percent"),
        ("[matmul]\nat_least = 600e12", "give it in TFLOP/s"),
        ("[tolerance]\nranks = 10", "tolerance.ranks=10"),
        ("[all_reduce_within_nodes]\nat_least = 400", "lacks ranks and message_mib"),
    ],
)
def test_a_wrong_mark_is_refused_by_name(tmp_path, text, message):
    (path := tmp_path / "marks.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_marks(str(path), H100, gpu=True)
