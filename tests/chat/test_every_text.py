"""Every text of a record reaches the model as it would at inference, or the record is refused."""

import json

import pytest
from transformers import AutoTokenizer

from tests.chat.chats import (
    ASKING,
    TEMPLATES,
    answers_of,
    conversations_of,
    open_chats,
    samples_of,
    turns,
    write_tokenizer,
)
from titan.spec.errors import InputError
from titan.spec.load import load_config

END = "<|im_end|>"
CALL = {"function": {"name": "weigh", "arguments": '{"fruit":"pear"}'}}


def chatml(body, asking=ASKING):
    """ChatML around `body`, which writes the message `m`."""
    return "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n{% endfor %}" + asking


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


WITH_A_THINKING_KEY = chatml(
    "{% if m.role == 'assistant' %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think></think>' if quick }}{% endif %}",
)
CUTTING = chatml("{{ m.content.split('</think>') | last }}")


@pytest.fixture(scope="module")
def prompt_at_inference(chat_tokenizer):
    reference = AutoTokenizer.from_pretrained(chat_tokenizer)

    def prompt(messages, template, **variables):
        return reference.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False, **variables
        )

    return prompt


def test_each_answer_sees_a_system_text_that_the_template_puts_only_in_the_last_question(chats_of, prompt_at_inference):
    template = (
        "{% set has_system = messages[0].role == 'system' %}{% for m in messages[has_system | int:] %}"
        "{{ messages[0].content ~ '. ' if has_system and loop.last and m.role == 'user' }}"
        "{{ m.content }}{{ eos_token if m.role == 'assistant' else '?' }}{% endfor %}"
    )
    talk = turns("One", "Uno", "Two", "Dos", system="Use Spanish")
    expected = [f"{prompt_at_inference(talk[:at], template)}[{talk[at]['content']}</s>]" for at in (2, 4)]
    assert expected[1] == "One?Uno</s>Use Spanish. Two?[Dos</s>]"
    assert samples_of(chats_of([talk], template)) == sorted(expected)


def test_reasoning_that_later_turns_drop_is_trained_in_a_sample_of_its_own(chats_of, prompt_at_inference):
    talk = turns("one?", "<think>long thought</think>first", "two?", "<think>hm</think>second")
    template = TEMPLATES["thinking"]
    expected = [f"{prompt_at_inference(talk[:at], template)}[{talk[at]['content']}{END}]" for at in (1, 3)]
    assert "long thought" not in expected[1]
    assert samples_of(chats_of([talk], template)) == sorted(expected)


def test_the_samples_of_a_conversation_are_held_out_together(tmp_path, chats_of, chat_tokenizer):
    talks = [turns(f"q{n}", "<think>x</think>a", "more", "<think>y</think>b") for n in range(5)]
    chats_of(talks, TEMPLATES["thinking"])
    settings = {"training.chat_template": str(tmp_path / "template.jinja"), "validation.enable": True}
    held = open_chats(tmp_path / "chats.jsonl", chat_tokenizer, settings | {"validation.holdout": 0.1}, "validation")
    first, second = (sample.split(END)[0] for sample in samples_of(held))
    assert first == second


@pytest.mark.parametrize("opens", ["", "<think>\n"])
def test_reasoning_that_a_template_always_cuts_is_trained_after_the_generation_prompt(
    chats_of, prompt_at_inference, opens
):
    template = CUTTING.replace("assistant\n{% endif", f"assistant\n{opens}{{% endif")
    written = "<think>\nodd\n</think>\n\nodd"
    expected = f"{prompt_at_inference(turns('3?'), template)}[{written.removeprefix(opens)}{END}]"
    for last in (answer(written), answer("odd", reasoning="odd")):
        assert samples_of(chats_of([[*turns("3?"), last]], template)) == [expected]


@pytest.mark.parametrize(
    "last",
    [
        answer("yes", reasoning_content="it is"),
        answer("yes", reasoning="it is"),
        answer("<think>it is</think>yes"),
        answer([{"type": "thinking", "thinking": "it is"}, {"type": "text", "text": "yes"}]),
    ],
)
def test_reasoning_goes_under_the_key_that_the_template_reads(chats_of, last):
    assert answers_of(chats_of([[*turns("q"), last]], WITH_A_THINKING_KEY)) == [f"<think>it is</think>yes{END}"]


@pytest.mark.parametrize("marked", [False, True])
def test_what_a_records_variables_add_to_the_prompt_is_not_trained(chats_of, prompt_at_inference, marked):
    template = WITH_A_THINKING_KEY
    if marked:
        template = template.replace(
            "<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}",
            "{% generation %}<think></think>{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}",
        )
    corpus = chats_of([{"messages": turns("q", "a"), "chat_template_kwargs": {"quick": True}}], template)
    assert samples_of(corpus) == [f"{prompt_at_inference(turns('q'), template, quick=True)}[a{END}]"]


def test_with_thinking_off_every_answer_follows_the_empty_block(chats_of, prompt_at_inference):
    template = TEMPLATES["thinking"].replace(
        "assistant\n{% endif", "assistant\n{{ '<think></think>' if quick }}{% endif"
    )
    talk = turns("a", "b", "c", "d")
    expected = [f"{prompt_at_inference(talk[:at], template, quick=True)}[{talk[at]['content']}{END}]" for at in (1, 3)]
    assert samples_of(chats_of([{"messages": talk, "chat_template_kwargs": {"quick": True}}], template)) == sorted(
        expected
    )


def test_a_switch_in_the_system_text_is_consumed_and_changes_the_prompt(chats_of):
    template = "{% set quick = '/quick' in messages[0].content %}" + WITH_A_THINKING_KEY.replace(
        "{{ m.content }}", "{{ m.content.replace('/quick', '') }}"
    )
    assert answers_of(chats_of([turns("q", "a", system="Be /quick kind")], template)) == [f"a{END}"]


@pytest.mark.parametrize(
    "call", ["{{ c.function.name + c.function.arguments }}", "{{ c.function.name }}{{ c.function.arguments }}"]
)
def test_a_template_that_takes_arguments_as_a_string_gets_json(chats_of, call):
    template = chatml("{% if m.content is none %}{% for c in m.tool_calls %}CALL{% endfor %}{% else %}{{ m.content }}{% endif %}")  # fmt: skip
    as_object = {"function": {"name": "weigh", "arguments": {"fruit": "pear"}}}
    for one, written in ((CALL, '{"fruit":"pear"}'), (as_object, '{"fruit": "pear"}')):
        corpus = chats_of([[*turns("q"), answer("", tool_calls=[one])]], template.replace("CALL", call))
        assert answers_of(corpus) == [f"weigh{written}{END}"]


def test_each_answer_gets_a_stop_token_if_the_template_writes_one_only_at_the_end(chats_of):
    template = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}{{ '(assistant)' if add_generation_prompt else eos_token }}"  # fmt: skip
    assert samples_of(chats_of([turns("a", "b", "c", "d")], template)) == [
        "(user)a(assistant)[b</s>]",
        "(user)a(assistant)b(user)c(assistant)[d</s>]",
    ]


@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        (chatml("{{ m.content if m.role != 'system' }}"), turns("q", "a", system="Be brief"), "system text of turn 1"),
        (chatml("{{ m.content[:20] }}"), turns("a question of quite some length", "a"), "user text of turn 1"),
        (chatml("{{ m.content.split('###')[0] }}"), turns("q", "kept ### lost"), "answer of turn 2"),
        (None, [*turns("q"), answer("even", reasoning="even")], "reasoning of turn 2"),
        (None, {"messages": turns("q", "a"), "tools": [{"name": "weigh"}]}, "tool 'weigh'"),
        (None, {"messages": turns("q", "a"), "documents": [{"text": "Pears float"}]}, "'documents'"),
        (
            chatml("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"),
            [*turns("q"), answer("", tool_calls=[CALL])],
            "arguments for 'weigh'",
        ),
        (
            chatml("{{ m.content if m.role != 'tool' }}"),
            [*turns("q", "wait"), {"role": "tool", "content": "170 g"}, answer("light")],
            "tool text of turn 3",
        ),
    ],
)
def test_a_text_that_the_template_leaves_out_is_refused(chats_of, template, record, lost):
    with pytest.raises(InputError, match=rf"line 1: .* leaves out the {lost}"):
        chats_of([record], template)


def test_a_template_may_trim_and_quote_a_text(chats_of):
    text = ' "Café"\nau lait '
    corpus = chats_of([turns(text, text)], chatml("{{ m.content | trim | tojson(ensure_ascii=true) }}"))
    assert answers_of(corpus) == [json.dumps(text.strip()) + END]


@pytest.mark.parametrize("template", ["chatml", "plain"])
def test_markers_that_a_record_has_already_are_not_doubled(chats_of, template):
    marked = {"chatml": turns(f"q{END}", f"a{END}\n"), "plain": turns("<s>q", "a</s>")}[template]
    clean, found = (chats_of([talk], chat_template=template) for talk in (turns("q", "a"), marked))
    assert conversations_of(found) == conversations_of(clean)


def test_auto_takes_the_models_template_and_plain_only_for_a_model_without_one(tmp_path, chats_of):
    choice = load_config("finetune_135m").training.chat_template
    base = write_tokenizer(tmp_path / "base", template=None)
    assert answers_of(chats_of([turns("q", "a")], chat_template=choice)) == [f"a{END}"]
    assert samples_of(chats_of([turns("q", "a")], tokenizer=base, chat_template=choice)) == [
        "<s>User: q\nAssistant:[ a</s>]"
    ]
