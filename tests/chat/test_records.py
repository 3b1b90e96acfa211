"""Every shape of SFT record, in every file format, is parsed to the right conversation."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.chat.chats import TEMPLATES, answers_of, conversations_of, open_chats, turns, write_records
from titan.cli.main import main
from titan.data.encoding import conversations
from titan.data.precheck import check_inputs
from titan.data.records.conversations import conversation_of
from titan.spec.errors import InputError
from titan.spec.load import load_config

FIXTURE = Path(__file__).parent / "fixtures/prepared_v2"
PAIRS = [{"prompt": 'Say "a, b"; then\nstop', "completion": "a, b"}, {"prompt": "1/2", "completion": "0,5 é"}]
TALKS = [turns(*pair.values()) for pair in PAIRS]


def shared(*said):
    return [{"from": role, "value": text} for role, text in said]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (turns("q", "a"), turns("q", "a")),
        ({"id": 3, "prompt": "q", "messages": turns("q", "a", system="s")}, turns("q", "a", system="s")),
        ({"messages": json.dumps(turns("q", "a"))}, turns("q", "a")),
        ({"messages": turns([{"type": "text", "text": "q"}, {"type": "text", "text": "?"}], "a")}, turns("q?", "a")),
        ({"conversations": shared(("Human", "q"), ("gpt", "a")), "system": "s"}, turns("q", "a", system="s")),
        ({"prompt": "q", "completion": "a"}, turns("q", "a")),
        ({"question": "q", "answer": "a"}, turns("q", "a")),
        ({"messages": None, " Prompt": "q", "Completion": "a"}, turns("q", "a")),
        ({"prompt": turns("q", system="s"), "completion": turns("q", "a")[1:]}, turns("q", "a", system="s")),
        ({"instruction": "q", "input": "x", "output": "a", "text": "ignored"}, turns("q\n\nx", "a")),
        ({"instruction": "q", "input": float("nan"), "output": "a", "system": None}, turns("q", "a")),
        ({"instruction": "q", "output": None, "response": "a"}, turns("q", "a")),
        ({"instruction": "q", "context": "x", "response": "a"}, turns("q\n\nx", "a")),
        ({"instruction": "q", "input": "", "output": "a", "history": [["h", "i"]]}, turns("h", "i", "q", "a")),
    ],
)
def test_each_record_shape_is_parsed_to_its_turns(record, expected):
    assert conversation_of(record).messages == expected


def test_no_turn_of_sharegpt_is_lost_and_an_unknown_role_is_an_error(chats_of):
    said = [("system", "s"), ("human", "1"), ("gpt", "2"), ("user", "3"), ("assistant", "4")]
    record = {"conversations": shared(*said)}
    assert conversation_of(record).messages == turns("1", "2", "3", "4", system="s")
    with pytest.raises(InputError, match=r"chats\.jsonl, line 2: in turn 6, the role 'narrator' is unknown"):
        chats_of([record, {"conversations": shared(*said, ("narrator", "5"))}])


def calling(arguments):
    return [
        *turns("q"),
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
    ]


def test_tool_arguments_are_encoded_once_and_without_the_keys_of_other_rows(
    chats_of, tmp_path, chat_tokenizer, local_only
):
    arguments = [{"a": 1}, {"b": "<é>"}]
    for one, text in zip(arguments, ['{"a": 1}', '{"b": "<é>"}'], strict=True):
        said = {"conversations": shared(("human", "q"), ("function_call", json.dumps({"name": "f", "arguments": one})))}
        for record in (calling(one), calling(json.dumps(one)), said):
            assert answers_of(chats_of([record], TEMPLATES["tools"])) == [f"f({text})<|eom|>"]
    records = [{"messages": talk} for talk in (*map(calling, arguments), turns("q", "a"))]
    expected = conversations_of(chats_of(records, TEMPLATES["tools"]))
    (tmp_path / "hub").mkdir()
    pq.write_table(pa.Table.from_pylist(records), table := tmp_path / "hub/train.parquet")
    assert pq.read_table(table).to_pylist()[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {
        "a": 1,
        "b": None,
    }
    template = {"training.chat_template": str(tmp_path / "template.jinja")}
    assert conversations_of(open_chats(table, chat_tokenizer, template)) == expected
    assert (
        conversations_of(open_chats("", chat_tokenizer, template | {"training.dataset": str(table.parent)})) == expected
    )


def write_csv(path, rows, **dialect):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


WRITERS = {
    "a.json": lambda path: path.write_text(json.dumps(PAIRS, indent=2), "utf-16"),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\r\n\r\n".join(map(json.dumps, PAIRS)).encode())),
    "a.csv": lambda path: write_csv(
        path, [["Our data"], [], PAIRS[0], *(p.values() for p in PAIRS), ["", ""]], delimiter=";"
    ),
    "a.tsv": lambda path: write_csv(
        path, [["n", "messages"], *([7, json.dumps(talk)] for talk in TALKS)], delimiter="\t"
    ),
    "a.parquet": lambda path: pq.write_table(
        pa.Table.from_pylist([{"messages": t, "input_ids": [1]} for t in TALKS]), path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_gives_the_same_conversations(name, tmp_path, chats_of, chat_tokenizer):
    WRITERS[name](tmp_path / name)
    assert open_chats(tmp_path / name, chat_tokenizer).fingerprint == chats_of(TALKS).fingerprint


def test_the_column_can_be_named(chats_of):
    talk = turns("q", "good")
    for prompt, chosen in (("q", "good"), (talk[:1], talk[1:]), ("q", talk), ("q", json.dumps(talk))):
        assert conversation_of({"prompt": prompt, "chosen": chosen}, "chosen").messages == talk
    assert answers_of(
        chats_of([{"chosen": turns("q", "good"), "rejected": turns("q", "bad")}], text_column="chosen")
    ) == ["good<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("hello", "not an object"),
        ({"text": "hello"}, "not a conversation .its fields are 'text'"),
        ({"prompt": "q"}, "not a conversation"),
        ({"prompt": "q", "completion": 4.5}, "'completion' is of type float"),
        ({"prompt": None, "completion": "a"}, "'prompt' is null"),
        ({"prompt": "q", "completion": "a", "PROMPT": "r"}, "differ only in case"),
        ({"prompt": "q\ud83d", "completion": "a"}, "half of a surrogate pair"),
        ({"messages": "[{'role': 'user'"}, "not valid JSON"),
        ({"messages": {"role": "user"}}, "not a list of turns"),
        ({"messages": [{"role": "user", "says": "q"}]}, "in turn 1, there is no content"),
        ({"messages": turns([{"type": "image"}], "a")}, "text only"),
        ({"messages": turns("q", "a", system="s"), "system": "other"}, "differs from the system turn"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "the weight is 0.5"),
        ({"messages": calling("{a: 1}")}, "'arguments' is text, but not valid JSON"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(chats_of, record, message):
    with pytest.raises(InputError, match=rf"chats\.jsonl, line 3: .*{message}"):
        chats_of([*TALKS, record])


def test_a_bad_row_of_a_table_is_named(tmp_path, chat_tokenizer):
    (tmp_path / "a.csv").write_text("prompt,completion\nq,a\nq,a, b\n")
    with pytest.raises(InputError, match=r"a\.csv, line 3: the row has 3 fields"):
        open_chats(tmp_path / "a.csv", chat_tokenizer)
    pq.write_table(pa.Table.from_pylist([PAIRS[0], {"prompt": None, "completion": "a"}]), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet, row 2: 'prompt' is null"):
        open_chats(tmp_path / "a.parquet", chat_tokenizer)


def test_records_without_an_answer_are_counted(chats_of, caplog):
    empty = [[], turns("q"), turns("q", " "), {"prompt": "q", "completion": None}]
    assert conversations_of(chats_of([*empty, *TALKS], max_left_out=0.7)) == conversations_of(chats_of(TALKS))
    assert "hold no answer: 4" in caplog.text
    with pytest.raises(InputError, match=r"4 of 6 conversations would be left out.*max_left_out=0\.67 to train"):
        chats_of([*empty, *TALKS])
    with pytest.raises(InputError, match="holds no conversation with an answer"):
        chats_of(empty)


def test_the_cache_follows_the_content_and_the_template_but_not_the_length(chats_of, monkeypatch):
    first = chats_of(TALKS)
    with monkeypatch.context() as patch:
        patch.setattr(conversations, "ChatEncoder", lambda *_: pytest.fail("tokenized again"))
        assert chats_of(TALKS, seq_len=99).fingerprint == first.fingerprint
    assert chats_of(TALKS, TEMPLATES["no_prompt"]).fingerprint != first.fingerprint


def test_a_prepared_folder_brings_its_tokenizer_and_template(tmp_path, chat_tokenizer, chats_of):
    expected = chats_of(TALKS, TEMPLATES["no_prompt"])
    words = ["--tokenizer", chat_tokenizer, "--dataset-format=chat", "--chat-template", tmp_path / "template.jinja"]
    out = tmp_path / "out"
    assert main(["prepare", tmp_path / "chats.jsonl", *words, "--out", out]) == 0
    assert open_chats(out, "").fingerprint == open_chats(out, chat_tokenizer).fingerprint == expected.fingerprint
    with pytest.raises(InputError, match="another chat template"):
        open_chats(out, "", {"training.chat_template": "chatml"})
    with pytest.raises(InputError, match="prepared from conversations"):
        open_chats(out, "", {"training.dataset_format": "text"})
    (out / "trained.bin").write_bytes(b"\1" * (out / "trained.bin").stat().st_size)
    with pytest.raises(InputError, match=r"trained\.bin is missing, cut short or changed"):
        open_chats(out, "")


def test_a_folder_of_format_version_2_still_opens(tmp_path):
    corpus = open_chats(shutil.copytree(FIXTURE, tmp_path / "prepared"), "")
    assert answers_of(corpus) == ["Hello<|im_end|>"] and corpus.stop_ids == (3,)


def test_the_wrong_dataset_format_is_refused_with_the_right_one(tmp_path, chat_tokenizer):
    for records in (TALKS, PAIRS):
        with pytest.raises(InputError, match=r'set training\.dataset_format="chat"'):
            open_chats(
                write_records(tmp_path / "a.jsonl", records), chat_tokenizer, {"training.dataset_format": "text"}
            )
    (tmp_path / "a.txt").write_text("User: hello")
    with pytest.raises(InputError, match="plain text, which has no turns"):
        open_chats(tmp_path / "a.txt", chat_tokenizer)
    chat = {"training.dataset_format": "chat", "training.dataset_path": str(tmp_path / "a.jsonl")}
    with pytest.raises(InputError, match=r"set validation\.dataset_path or validation\.holdout"):
        check_inputs(load_config(None, chat | {"validation.enable": True}))
