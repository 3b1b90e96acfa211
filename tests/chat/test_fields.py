"""Common SFT field names are read, and each field that affects the loss mask is obeyed or refused."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.chat.chats import TEMPLATES, answers_of, conversations_of, open_chats, samples_of, turns, write_records
from titan.cli.main import main
from titan.data.records.columns import BadRecord
from titan.data.records.conversations import conversation_of
from titan.spec.errors import InputError

END = "<|im_end|>"
METADATA = {"id": 7, "source": "a b", "score": 0.4, "loss": 2.5, "label": "math", "split": "train", "functions": ["f"]}


def retried(**flags):
    talk = turns("q", "wrong", "again", "right")
    talk[1] |= flags
    return talk


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input": "q", "output": "a"}, turns("q", "a")),
        ({"query": "q", "response": "a", **METADATA}, turns("q", "a")),
        ({"problem": "q", "solution": "it is 4", "answer": "4"}, turns("q", "it is 4")),
        ({"question": "q", "answer": 4}, turns("q", "4")),
        ({"context": "x y", "question": "q", "answer": "a"}, turns("q\n\nx y", "a")),
        ({"context": "x y", "prompt": "Given x y, q", "completion": "a"}, turns("Given x y, q", "a")),
        ({"instruction": "i", "question": "q", "answer": "a"}, turns("i\n\nq", "a")),
        ({"instruction": "q r", "output": "a", "prompt": "### Task: q r"}, turns("q r", "a")),
        ({"messages": turns("q"), "response": "a"}, turns("q", "a")),
        ({"messages": str(np.array(turns("q} {", "it's\n" * 30)))}, turns("q} {", "it's\n" * 30)),
        ({"context": "x y", "question": "q", "answers": {"text": ["y"], "answer_start": [2]}}, turns("q\n\nx y", "y")),
        ({"conversation": [{"input": "q", "output": "a"}, {"input": "r", "output": "b"}]}, turns("q", "a", "r", "b")),
        ({"system_instruction": "s", "user": "q", "assistant": "a"}, turns("q", "a", system="s")),
        ({"question": "q", "answer": True}, turns("q", "True")),
        ([{"from": "human", "value": "q"}, {"from": "chatgpt", "value": "a"}], turns("q", "a")),
        ({"messages": turns("q r", "a"), "instruction": "q r", **METADATA}, turns("q r", "a")),
        ({"messages": repr(turns("q", "it's"))}, turns("q", "it's")),
        ({"prompt": json.dumps(turns("q")), "completion": '[{"role": "CEO"}]'}, turns("q", '[{"role": "CEO"}]')),
        (turns([{"type": "text", "value": "q"}], [{"type": "output_text", "content": "a"}]), turns("q", "a")),
        ([{"role": "user", "text": "q"}, {"role": "model", "content": None, "refusal": "No"}], turns("q", "No")),
    ],
)
def test_common_record_shapes_are_parsed(record, expected):
    assert conversation_of(record).messages == expected


@pytest.mark.parametrize(
    "record",
    [
        *(retried(**flag) for flag in ({"loss": False}, {"loss_weight": 0.0}, {"masked": True}, {"Train": "false"})),
        {"prompt": retried()[:3], "completion": retried()[3:]},
        {"prompt": retried()[:3], "completion": "right"},
    ],
)
def test_a_flagged_answer_or_one_in_the_prompt_is_outside_the_loss_mask(chats_of, record):
    [sample] = samples_of(chats_of([record]))
    assert "\nwrong" in sample and sample.endswith(f"\n[right{END}]") and sample.count("[") == 1


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"label": "False"}, {"kto_tag": False}, {"weight": 0}, {"train": "No"}]
)
def test_a_rejected_record_is_never_trained(chats_of, mark):
    records = [{"prompt": "q", "completion": "bad", **mark}, {"prompt": "q", "completion": "good", "label": True}]
    assert answers_of(chats_of(records, max_left_out=0.5)) == [f"good{END}"]
    with pytest.raises(InputError, match=r"1 of 2 conversations would be left out.*rejected"):
        chats_of(records)


def test_labels_of_0_and_1_are_refused_unless_other_classes_show_that_they_are_classes(chats_of):
    records = [{"prompt": "q", "completion": "a", "label": label} for label in range(3)]
    assert len(conversations_of(chats_of(records))) == 3
    with pytest.raises(InputError, match="'label' of 0 or 1"):
        chats_of(records[:2])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (retried(loss_scale=2), "the loss_scale is 2"),
        (retried(train_detail=[{"begin_offset": 0}]), "'train_detail' may say what is trained"),
        (retried(weight=1, masked=True), "one flag says"),
        ([{"role": "user", "content": "q", "train": True}, *turns("", "a")[1:]], "user turn is marked as trained"),
        (turns("q", [{"type": "text", "text": "a", "weight": 0}]), "a part has its own loss flag"),
        ({"messages": retried(), "sample_weight": 0.3}, "the sample_weight is 0.3"),
        ({"messages": retried(), "labels": [-100, 5]}, "'labels' says what is trained"),
        ({"messages": retried(), "context": "Not in a turn"}, "text of 'context' is not in 'messages'"),
        ({"question": "q", "choices": ["red", "blue"], "answer": "B"}, "text of 'choices' is not in"),
        ({"question": "q", "reasoning": "step one", "answer": "a"}, "text of 'reasoning' is not in"),
        ({"ask": "q", "reply": "a"}, r"fields are 'ask', 'reply'.*training\.prompt_column and training\.answer_column"),
    ],
)
def test_an_unsupported_loss_field_is_refused(chats_of, record, message):
    with pytest.raises(InputError, match=rf"line 1: .*{message}"):
        chats_of([record])


def test_the_prompt_and_answer_columns_can_be_named_in_every_format(tmp_path, chat_tokenizer, chats_of, local_only):
    row = {"Ask": "q", "reply": "a", "other": "b"}
    (tmp_path / "hub").mkdir()
    (tmp_path / "a.csv").write_text("Our data\nAsk;reply;other\nq;a;b\n")
    pq.write_table(pa.Table.from_pylist([row]), table := tmp_path / "hub/train.parquet")
    sources = [(path, {}) for path in (write_records(tmp_path / "a.jsonl", [row]), tmp_path / "a.csv", table)]
    for answer in ("reply", "other"):  # the second must not find the first in the cache
        expected = conversations_of(chats_of([turns("q", row[answer])]))
        named = {"training.prompt_column": "ask", "training.answer_column": answer}
        for path, more in (*sources, ("", {"training.dataset": str(table.parent)})):
            assert conversations_of(open_chats(path, chat_tokenizer, named | more)) == expected
    with pytest.raises(InputError, match=r"there is no 'replies'.*training\.answer_column"):
        open_chats(table, chat_tokenizer, named | {"training.answer_column": "replies"})


@pytest.mark.parametrize("mixed", ["content", "turns"])
def test_a_table_with_the_json_type_gives_the_conversations_of_its_source(tmp_path, chat_tokenizer, chats_of, mixed):
    import datasets

    call = {"function": {"name": "f", "arguments": {"unit": None}}}
    talks = {
        "content": [turns([{"type": "text", "text": "q"}], 'é\n"a"'), turns("q", "1.50"), turns("q", '{"a":  [1]}')],
        "turns": [retried(weight=0), [*turns("q"), {"role": "assistant", "tool_calls": [call]}]],
    }[mixed]
    expected = conversations_of(chats_of(talks, TEMPLATES["tools"]))
    turn = datasets.Json() if mixed == "turns" else {"role": datasets.Value("string"), "content": datasets.Json()}
    table = datasets.Dataset.from_dict({"messages": talks}, datasets.Features(messages=datasets.List(turn)))
    table.to_parquet(tmp_path / "a.parquet")
    template = {"training.chat_template": str(tmp_path / "template.jinja")}
    assert conversations_of(open_chats(tmp_path / "a.parquet", chat_tokenizer, template)) == expected


@pytest.mark.parametrize(
    "mark", [{"rejected": True}, {"chosen": False}, {"masked": "true"}, {"ignore": True}, {"label": "rejected"}]
)
def test_other_flags_of_a_rejected_record_are_obeyed(mark):
    assert conversation_of({"messages": turns("q", "a"), **mark}).is_empty
    assert not conversation_of({"messages": turns("q", "a"), "rejected": "another answer", "ignore": False}).is_empty


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("q", "a"), "reasoning": "first this, then that"},
        {"messages": turns("q", "a"), "response": "quite another answer"},
        {"question": "Who?", "answer": "Ann", "story": "Ann rode home."},
        {"question": "Who?", "answer": "Ann", "Complex_CoT": "It must be her."},
        {"question": "Who?", "answer": "A", "A": "the rider", "B": "the cook"},
        {"messages": turns("q", "a"), "mask": [0, 0]},
        {"messages": retried(mask="true")},
        {"messages": turns("<image> What is it?", "A cat."), "image": "1.jpg"},
    ],
)
def test_conversation_text_in_an_unread_field_is_refused(record):
    with pytest.raises(BadRecord, match=r"would never see it|what is trained|text only"):
        conversation_of(record)


def test_instructions_in_a_variable_that_the_template_does_not_read_are_refused(chats_of):
    variables = {"custom_instructions": "Answer as a pirate would."}
    with pytest.raises(InputError, match="leaves out the variable 'custom_instructions'"):
        chats_of([{"messages": turns("q", "a"), "chat_template_kwargs": variables}])


def test_a_copy_of_the_record_in_another_template_is_ignored():
    record = {"instruction": "Name a tree.", "input": "", "output": "Oak.", "text": "### Task: Name a tree. ### Oak."}
    assert conversation_of(record).messages == turns("Name a tree.", "Oak.")


def test_prepared_data_does_not_replace_the_template_of_the_initial_weights(tmp_path, chat_tokenizer):
    data, out = write_records(tmp_path / "a.jsonl", [turns("q", "a")]), tmp_path / "prepared"
    words = ["--dataset-format=chat", "--chat-template=plain", "--tokenizer", chat_tokenizer, "--out", out]
    assert main(["prepare", data, *words]) == 0
    start = {"checkpoint.initial_load_path": "owner/instruct", "training.chat_template": "auto"}
    with pytest.raises(InputError, match="another chat template than that of owner/instruct"):
        open_chats(out, chat_tokenizer, start)
    open_chats(out, chat_tokenizer, start | {"training.chat_template": str(out / "tokenizer")})
