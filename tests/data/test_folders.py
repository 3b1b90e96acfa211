"""Which files of a folder are read: saved data sets, splits by name, and folders of many files."""

import hashlib

import datasets
import numpy as np
import pytest

from titan.cli.main import main
from titan.data import file_hashes
from titan.data.open_split import open_corpus
from titan.data.sources.resolve import path_source
from titan.data.sources.skipped_files import check_skipped_files
from titan.spec.errors import InputError
from titan.spec.load import load_config

pytestmark = pytest.mark.usefixtures("local_only")
TEXTS = [f"story {number}" for number in range(6)]


@pytest.fixture
def validation_of(byte_tokenizer):
    settings = {"model.tokenizer_path": str(byte_tokenizer)}
    return lambda path: open_corpus(
        load_config(None, settings | {"validation.dataset_path": str(path)}), 258, "validation"
    )


def test_only_the_files_that_a_saved_data_set_lists_are_read(tmp_path, corpus_of, ids_of, packed):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(folder := tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(str(folder)).map(lambda row: {"length": len(row["text"])})
    assert ids_of(corpus_of(folder / "*.arrow")) == packed(TEXTS)
    (folder / "notes.txt").write_text("not listed")
    for path in (folder, folder / "**"):
        assert ids_of(corpus_of(path)) == packed(datasets.load_from_disk(str(folder))["text"])
    (folder / "notes.txt").unlink()
    with pytest.raises(InputError, match=r"save_to_disk.*dataset_path"):
        corpus_of(dataset=str(folder))
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r"lists data-00001-of-00002\.arrow as its data, and it is missing"):
        corpus_of(folder)


def test_a_saved_dataset_dict_gives_each_split_its_own_files(tmp_path, corpus_of, validation_of, ids_of, packed):
    parts = {"train": TEXTS[:3], "validation": TEXTS[3:5], "extra": TEXTS[5:]}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": part}) for name, part in parts.items()})
    splits.save_to_disk(tmp_path / "all")
    assert ids_of(corpus_of(tmp_path / "all")) == packed(parts["train"])
    assert ids_of(validation_of(tmp_path / "all")) == packed(parts["validation"])
    datasets.DatasetDict(train=splits["extra"]).save_to_disk(tmp_path / "one")
    assert ids_of(validation_of(tmp_path / "one")) == packed(parts["extra"])


def test_split_folders_are_kept_apart(tmp_path, corpus_of, validation_of, ids_of, packed, write_jsonl, caplog):
    folder = tmp_path / "data"
    write_jsonl(folder / "train/part.jsonl", TEXTS[:4])
    write_jsonl(folder / "test/part.jsonl", TEXTS[4:5])
    assert ids_of(corpus_of(folder)) == packed(TEXTS[:4]) == ids_of(corpus_of(dataset=str(folder)))
    assert "left out as other splits" in caplog.text
    with pytest.raises(InputError, match="splits test, train, and does not say which is for validation"):
        validation_of(folder)
    assert ids_of(corpus_of(folder / "*")) == packed(TEXTS[:4])
    write_jsonl(folder / "val/part.jsonl", TEXTS[5:])
    assert ids_of(validation_of(folder)) == packed(TEXTS[5:]) == ids_of(validation_of(folder / "*/*.jsonl"))


def files_of(folder, names, split="train", pattern=""):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(2000))
    check_skipped_files(source := path_source(str(folder / pattern), split), 0.05)
    return " ".join(str(file.relative_to(folder)) for file in source.files)


@pytest.mark.parametrize(
    ("training", "validation", "rest"),
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("train.bin", "val.bin", "input.txt prepare.py"),
        ("wiki.train.txt", "wiki.valid.txt", "wiki.test.txt README.md"),
        ("data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", "data/dev-00000-of-00001.parquet", ""),
        ("web_train_000001.bin web_train_000002.bin", "web_val_000000.bin", ""),
        ("Train_v2.csv", "final_eval.csv", "TEST.csv"),
        ("train_sft.jsonl.gz", "validation_sft.jsonl.gz", "test_sft.jsonl.gz test_gen.jsonl.gz"),
        ("de/train.txt en/train.txt", "de/dev.txt en/dev.txt", "en/test.txt"),
        ("train/dev_tips.md train/test_pilots.md", "val/a.md", "test/training.md"),
        ("shard_0.bin shard_1.bin", "val.bin", ""),
        ("train.txt", "my_val.txt", "test_data.txt"),
        ("corpus.txt", "validation_data.txt", "test_set.txt"),
        ("data/a.txt", "eval/a.txt", ""),
        ("train.jsonl", "held-out.jsonl", "tests.jsonl"),
        ("trainData.csv", "valData.csv", "testdata.csv"),
        ("training/a.md", "evaluation/a.md", "testing/a.md"),
        ("train.md", "valid.md", "test.md"),
        ("stories.jsonl", "stories_val.jsonl", "stories_test.jsonl"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "**"])
def test_only_the_training_split_of_a_folder_or_glob_is_trained(tmp_path, training, validation, rest, pattern):
    names = f"{training} {validation} {rest}"
    assert files_of(tmp_path, names, "train", pattern) == training
    assert files_of(tmp_path, names, "validation", pattern) == validation


@pytest.mark.parametrize(
    "names",
    [
        "contest.jsonl latest.jsonl trainers.jsonl values.jsonl",
        "dev_notes.md guide.md test_driven_design.md training_tips.md",
        "docs/a.md src/test/a.md",
        "a.jsonl train.jsonl",
        "api.md evaluation.md intro.md training.md validation.md",
        "hr/pay/a.txt hr/testing/a.txt hr/training/a.txt law/a.txt",
        "dev/a.jsonl physics/a.jsonl training/a.jsonl",
        "dev_blog.jsonl news.jsonl",
        "a.txt b.txt blood_test.txt c.txt d.txt",
        "test-0.jsonl test-1.jsonl",
    ],
)
def test_names_that_only_resemble_splits_leave_nothing_out(tmp_path, names):
    assert files_of(tmp_path, names) == names


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("all.jsonl test.jsonl train.jsonl", "50% of the bytes belong to none of its splits by name.*all.jsonl"),
        ("physics/a.jsonl test/a.jsonl train/a.jsonl", "belong to none of its splits.*split_by_name=false"),
        ("corpus.txt wiki_test.txt", "wiki_test.txt, which may be held-out data"),
        ("blogs.jsonl maths_test.jsonl", "maths_test.jsonl, which may be held-out data"),
        ("test.txt valid.txt", "does not say which is for training"),
        ("a.txt b.pdf c.html", "67% of the bytes are in no known format.*b.pdf, c.html.*max_left_out"),
        ("a.jsonl b.jsonl.xz", "50% of the bytes are in no known format"),
    ],
)
def test_a_folder_with_ambiguous_splits_or_many_skipped_files_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        files_of(tmp_path, names)


def test_a_dump_folder_among_the_data_is_ignored(tmp_path):
    assert files_of(tmp_path, "a.rst b.markdown metadata.json outputs/runs/1/run.json") == "a.rst b.markdown"


def test_every_split_is_read_on_request(tmp_path, corpus_of, ids_of, packed, write_jsonl):
    for split in ("test", "train"):
        write_jsonl(tmp_path / f"{split}.jsonl", [split])
    assert ids_of(corpus_of(tmp_path, split_by_name=False)) == packed(["test", "train"])


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_a_column_with_training_and_held_out_records_is_refused(tmp_path, corpus_of, ids_of, packed, ending):
    table = datasets.Dataset.from_dict({"text": TEXTS[:3], "split": ["train", "train", "test"]})
    getattr(table, "to_json" if ending == "jsonl" else f"to_{ending}")(path := tmp_path / f"a.{ending}")
    assert ids_of(corpus_of(path, split_by_name=False)) == packed(TEXTS[:3])
    with pytest.raises(InputError, match="'split' has both 'train' and 'test'"):
        corpus_of(path)


def test_a_column_that_is_nearly_always_empty_is_refused(tmp_path, corpus_of, write_jsonl):
    corpus_of(write_jsonl(tmp_path / "lines.jsonl", ["", "a", ""]))
    with pytest.raises(InputError, match="57 of 60 records hold no text"):
        corpus_of(path := write_jsonl(tmp_path / "a.jsonl", [""] * 57 + TEXTS[:3]))
    assert main(["prepare", path]) == 2 == main(["prepare", path, "--out", tmp_path / "out"])
    assert not (tmp_path / "out").exists()


def test_pictures_and_scripts_beside_the_data_are_no_reason_to_refuse(tmp_path):
    assert files_of(tmp_path, "a.md b.md make.py one.png two.jpg tokenizer.model") == "a.md b.md"


def test_files_come_in_the_order_of_their_paths(tmp_path):
    paths = [tmp_path / name for name in ("a-b.txt", "a/z.txt", "a.txt", "B.txt", "a/test/x.txt", "a b/c.txt")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for name in (tmp_path, tmp_path / "*", tmp_path / "**"):
        assert path_source(str(name)).files == tuple(sorted(paths))


@pytest.mark.parametrize("ending", ["txt", "jsonl", "bin"])
def test_the_cache_does_not_grow_with_the_number_of_files(tmp_path, corpus_of, ids_of, packed, monkeypatch, ending):
    entries = []
    for count in (2, 40):
        monkeypatch.setenv("TITAN_CACHE", str(store := tmp_path / f"cache{count}"))
        (folder := tmp_path / str(count)).mkdir()
        for text in (texts := [f"{number:02}" for number in range(count)]):
            content = {"txt": text.encode(), "jsonl": f'"{text}"'.encode(), "bin": np.array(packed([text]), "<u2")}
            (folder / f"{text}.{ending}").write_bytes(content[ending])
        assert ids_of(corpus_of(folder)) == packed(texts)
        entries.append(len(list(store.rglob("*"))))
    assert entries[0] == entries[1]


def test_a_large_file_is_not_read_again_when_its_neighbour_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "LARGE_FILE_BYTES", 5)
    paths, studied = [tmp_path / "large", tmp_path / "small"], []
    paths[0].write_bytes(b"many bytes")
    for content in (b"a", b"a", b"bb"):
        if not paths[1].exists() or paths[1].read_bytes() != content:
            paths[1].write_bytes(content)
        file_hashes.cached_for_each_file(paths, ["topic"] * 2, studied.append)
        assert file_hashes.content_hashes(paths) == [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    assert studied == [0, 1, 1]


def test_an_error_never_suggests_the_training_split_for_validation(tmp_path, validation_of):
    datasets.Dataset.from_dict({"text": TEXTS}).train_test_split(2, seed=0).save_to_disk(tmp_path / "all")
    with pytest.raises(InputError, match=r"such as \S+/all/test$"):
        validation_of(tmp_path / "all")


def test_a_glob_over_a_saved_data_set_reads_its_data_alone(tmp_path, corpus_of, ids_of, packed):
    datasets.Dataset.from_dict({"text": TEXTS}).train_test_split(2, shuffle=False).save_to_disk(tmp_path / "all")
    assert ids_of(corpus_of(tmp_path / "all/*")) == packed(TEXTS[:4])
    assert ids_of(corpus_of(tmp_path / "all/train/*")) == packed(TEXTS[:4])
