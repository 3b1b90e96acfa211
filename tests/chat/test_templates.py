"""The ids are those of `apply_chat_template`, and the loss mask covers the answers with their end markers."""

import base64
import itertools
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.chat.chats import TEMPLATES, answers_of, conversations_of, open_chats, turns, write_records, write_tokenizer
from titan.cli.main import main
from titan.data.tokenizers.load import load_tokenizer
from titan.spec.errors import InputError

# They repeat each other and the header, so a search for the text would go astray.
TALK = turns("assistant", "assistant", "<|im_start|>assistant\nthe 日本", " the naïve\n", system="assistant")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_transformers_and_only_answers_are_trained(name, chats_of, merging_tokenizer):
    corpus = chats_of([TALK], TEMPLATES[name], merging_tokenizer)
    reference = AutoTokenizer.from_pretrained(merging_tokenizer)
    [(ids, _)] = conversations_of(corpus)
    assert ids == reference.apply_chat_template(TALK, chat_template=TEMPLATES[name], return_dict=False)[:-1]
    marker = "</s>" if name in ("instructions", "no_prompt") else "<|im_end|>"
    thought = "<think></think>" * (name == "thinking")
    # A token that joins the header's line break to an answer's first space is trained.
    lead = "\n" if name in ("chatml", "tools") and reference.tokenize("\n the")[0] == "ĊĠ" else ""
    assert answers_of(corpus) == [f"assistant{marker}", f"{thought}{lead} the naïve\n{marker}"]
    assert corpus.stop_ids == (reference.convert_tokens_to_ids(marker),)


def test_the_loss_mask_of_generation_blocks_matches_transformers(chats_of, merging_tokenizer):
    marked = AutoTokenizer.from_pretrained(merging_tokenizer).apply_chat_template(
        TALK, chat_template=TEMPLATES["generation"], return_assistant_tokens_mask=True
    )
    [(_, labels)] = conversations_of(chats_of([TALK], TEMPLATES["generation"], merging_tokenizer))
    assert labels == [one if on else -100 for one, on in zip(marked.input_ids, marked.assistant_masks, strict=True)][1:]


TEXTS = st.lists(
    st.sampled_from(["a", " ", "\n", "assistant", "<|im_end|>", "<|im_start|>", "[", "é", "{{"]), max_size=5
)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(TEXTS.map("".join), min_size=2, max_size=6), st.sampled_from(["chatml", "in_a_macro", "generation"]))
def test_the_loss_mask_covers_exactly_the_answers_for_any_text(chats_of, contents, name):
    contents = [
        f"{one}." if place == 1 or one.rstrip().endswith("<|im_end|>") else one for place, one in enumerate(contents)
    ]
    assert answers_of(chats_of([turns(*contents)], TEMPLATES[name])) == [f"{one}<|im_end|>" for one in contents[1::2]]


def test_a_generation_block_that_takes_in_the_line_break_still_has_its_stop_id(chats_of):
    corpus = chats_of([turns("q", "a")], TEMPLATES["generation"].replace("{% endgeneration", "\n{% endgeneration"))
    assert (answers_of(corpus), corpus.stop_ids) == (["a<|im_end|>\n"], (3,))


def test_a_tool_result_within_an_answer_is_refused(chats_of):
    template = """{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}\
{{ call.function.name }}={{ messages[2].content }}{% endfor %}<|im_end|>{% endfor %}"""
    talk = [*turns("1?"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
    with pytest.raises(InputError, match=r"line 2: .* writes a tool's result within"):
        chats_of([turns("q", "a"), talk], template)


def test_the_generation_prompt_is_outside_the_loss_mask(chats_of):
    template = TEMPLATES["thinking"].replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    talk = turns("one?", "<b>first", "two?", "<think>hm</think>second")
    assert answers_of(chats_of([talk], template)) == ["<b>first<|im_end|>", "hm</think>second<|im_end|>"]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss_mask": 0}])
def test_an_answer_of_weight_0_is_outside_the_loss_mask(chats_of, flag):
    talk = turns("one?", "wrong", "two?", "right")
    talk[1] |= flag
    for name in ("chatml", "generation"):
        assert answers_of(chats_of([talk], TEMPLATES[name])) == ["right<|im_end|>"]


def test_a_tool_call_is_trained_with_its_own_marker_and_its_result_is_not(chats_of, chat_tokenizer):
    talk = [
        *turns("1?"),
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
        *turns("", "ok")[1:],
    ]
    tools = [{"name": "add", "description": "<a & é>"}]
    corpus = chats_of([{"messages": talk, "tools": tools}], TEMPLATES["tools"])
    assert answers_of(corpus) == ['add({"a": 1})<|eom|>', "ok<|im_end|>"]
    assert sorted(corpus.stop_ids) == [3, 4]
    reference = AutoTokenizer.from_pretrained(chat_tokenizer)
    expected = reference.apply_chat_template(talk, tools, chat_template=TEMPLATES["tools"], return_dict=False)
    assert conversations_of(corpus)[0][0] == expected[:-1]
    with pytest.raises(InputError, match=r"line 1: .* leaves out the call of 'add'"):
        chats_of([talk])


@pytest.fixture(scope="module")
def llama3_ranks(tmp_path_factory):
    """As many ranks as Llama 3 has, so its special tokens have their true ids."""
    pieces = (bytes(one) for size in (1, 2, 3) for one in itertools.product(range(256), repeat=size))
    lines = (
        f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in zip(range(128_000), pieces, strict=False)
    )
    path = tmp_path_factory.mktemp("llama3") / "tokenizer.model"
    path.write_text("".join(lines))
    return path


@pytest.mark.slow
def test_llama_3_gets_exactly_one_bos(tmp_path, llama3_ranks):
    data = write_records(tmp_path / "a.jsonl", [turns("Hi", "Ho")])
    corpus = open_chats(data, llama3_ranks, {"training.chat_template": "llama3"})
    [(ids, labels)] = conversations_of(corpus)
    assert ids[:2] == [128000, 128006] and ids.count(128000) == 1
    assert labels[-1] == 128009 and corpus.stop_ids == (128009,)
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    assert corpus.tokenizer.decode(ids) == f"<|begin_of_text|>{header('user')}Hi<|eot_id|>{header('assistant')}Ho"


@pytest.mark.slow
def test_a_sentencepiece_model_gives_the_ids_of_its_export(tmp_path):
    talk = turns("What is it?", "A list.", "And this?", "A set.")
    corpus = open_chats(write_records(tmp_path / "a.jsonl", [talk]), "builtin", {"training.chat_template": "plain"})
    corpus.tokenizer.export_hf(tmp_path / "hf")
    corpus.templates.save(tmp_path / "hf")
    [(ids, labels)] = conversations_of(corpus)
    assert [*ids, 2] == AutoTokenizer.from_pretrained(tmp_path / "hf").apply_chat_template(talk, return_dict=False)
    encode = corpus.tokenizer.encode
    assert [label for label in labels if label >= 0] == [*encode(" A list."), 2, *encode(" A set."), 2]


def test_the_template_comes_from_a_name_a_file_or_another_tokenizer(tmp_path, chat_tokenizer):
    base = write_tokenizer(tmp_path / "base", template=None)
    data = write_records(tmp_path / "a.jsonl", [TALK])
    with pytest.raises(InputError, match=r"has no chat template.*set training\.chat_template"):
        open_chats(data, base)
    (tmp_path / "windows.jinja").write_text(TEMPLATES["chatml"], "utf-8-sig", newline="\r\n")
    newer = shutil.copytree(write_tokenizer(tmp_path / "old", "outdated"), tmp_path / "newer")
    (newer / "chat_template.jinja").write_text(TEMPLATES["chatml"])
    expected = conversations_of(open_chats(data, chat_tokenizer))
    for name in ("chatml", tmp_path / "windows.jinja", newer, f"{chat_tokenizer}/tokenizer_config.json"):
        assert conversations_of(open_chats(data, base, {"training.chat_template": str(name)})) == expected
    with pytest.raises(InputError, match="holds no chat template"):
        open_chats(data, chat_tokenizer, {"training.chat_template": base})


def test_a_record_with_tools_takes_the_template_for_them(tmp_path):
    named = [{"name": "default", "template": TEMPLATES["chatml"]}, {"name": "tool_use", "template": TEMPLATES["tools"]}]
    folder, tools = write_tokenizer(tmp_path / "two", named), [{"name": "add"}]
    corpus = open_chats(write_records(tmp_path / "a.jsonl", [TALK, {"messages": TALK, "tools": tools}]), folder)
    reference = AutoTokenizer.from_pretrained(folder)
    expected = [reference.apply_chat_template(TALK, one, return_dict=False)[:-1] for one in (None, tools)]
    assert [ids for ids, _ in conversations_of(corpus)] == sorted(expected)


def test_the_date_is_pinned_and_a_record_can_set_variables(chats_of):
    template = "{{ strftime_now('%d %b %Y') }} {{ mood }}" + TEMPLATES["chatml"]
    corpus = chats_of([{"messages": TALK, "chat_template_kwargs": {"mood": "calm"}}], template)
    assert corpus.tokenizer.decode(conversations_of(corpus)[0][0]).startswith("26 Jul 2024 calm<|im_start|>")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("\n{% for m in messages %}", r"template\.jinja, line 2"),
        ("{{ messages[0].content }}{{ messages[-1].content }}", "put {% generation %}"),
        ("{% for n in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "more than 16,000,000 characters"),
        (
            "{{ raise_exception('No system') if messages[0].role == 'system' }}" + TEMPLATES["chatml"],
            r"chats\.jsonl, line 1: .*No system",
        ),
        (TEMPLATES["chatml"].replace("in messages", "in messages[:4]"), "writes 1 assistant turns for the record's 2"),
    ],
)
def test_an_unusable_template_is_refused(chats_of, template, message):
    with pytest.raises(InputError, match=message):
        chats_of([TALK], template)


@pytest.mark.parametrize("ending", [" END\n", "\n", ""])
def test_a_template_with_no_stop_token_is_refused(chats_of, ending):
    with pytest.raises(InputError, match=r"no special token.*eos_token"):
        chats_of([turns("a", "b")], "{% for m in messages %}{{ m.role }}: {{ m.content }}" + ending + "{% endfor %}")


def test_prepare_show_prints_the_loss_mask(tmp_path, chat_tokenizer, capsys):
    data = write_records(tmp_path / "a.jsonl", [turns("Hi\x1b[2J", "Hö"), turns("not", "shown")])
    command = ["prepare", data, "--dataset-format", "chat", "--tokenizer", chat_tokenizer, "--show", "1"]
    assert main(command) == 0
    out = capsys.readouterr().out
    assert "user\nHi\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦Hö<|im_end|>⟧\n" in out and "shown" not in out.replace(
        data, ""
    )
    assert main([*command, "--json"]) == 0
    [shown] = json.loads(capsys.readouterr().out)["prepared"][0]["shown"]
    assert (
        load_tokenizer(chat_tokenizer).decode(list(itertools.compress(shown["ids"], shown["trained"])))
        == "Hö<|im_end|>"
    )
