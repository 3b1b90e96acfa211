"""Limits on a template's time and size, very long conversations, and the share that may be left out."""

import json
import random

import pytest
from transformers import AutoTokenizer

from tests.chat.chats import TEMPLATES, WORDS, conversations_of, turns, write_records
from titan.cli.main import main
from titan.data.sft import long_text, loss_mask, rendering
from titan.data.tokenizers.load import load_tokenizer
from titan.spec.errors import InputError

DOUBLING = "{% set n = namespace(x=START) %}{% for i in range(99) %}{% set n.x = NEXT %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}", "runs for more"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", "runs for more"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "too deeply"),
        ("{{ " + "(" * 3000 + "1" + ")" * 3000 + " }}", "too deeply"),
        ("{% for m in messages %}" * 30 + "{% endfor %}" * 30, "too deeply"),
        ("{{ 'x' * 10 ** 11 }}", "makes more than"),
        ("{{ 9 ** (9 ** 9) }}", "makes a number"),
        ("{{ range(10 ** 11) | list }}", "Range too big"),
        ("{{ 'x' | center(99999999999) }}", "a width"),
        ("{{ 'x'.ljust(99999999999) }}", "a width"),
        ("{{ '%99999999999s' % 'x' }}", "width"),
        ("{{ '{:99999999999}'.format('x') }}", "width"),
        ("{% set s = 'x' * 999999 %}{{ s.replace('x', s) }}", "makes more than"),
        ("{% set s = 'x' * 999999 %}{{ range(99999) | join(s) }}", "makes more than"),
        (
            "{% set s = 'x' * 999999 %}{% set t %}{% for i in range(9999) %}{{ s }}{% endfor %}{% endset %}",
            "makes more",
        ),
        *(
            (DOUBLING.replace("START", "'x' * 999").replace("NEXT", doubled), "makes more than")
            for doubled in ("n.x ~ n.x", "n.x + n.x", "[n.x, n.x]")
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_past_its_time_or_size_limit_is_refused(chats_of, monkeypatch, template, message):
    monkeypatch.setattr(rendering, "_SECONDS", 0.1 if "runs" in message else 2)
    with pytest.raises(InputError, match=message):
        chats_of([turns("q", "a")], template + TEMPLATES["chatml"])


def long_answer(words):
    return " ".join(random.Random(0).choices([*WORDS, "\n\n", "  ", "1984", "</s>"], k=words))


@pytest.fixture
def small_windows(monkeypatch):
    for module in (long_text, loss_mask):
        monkeypatch.setattr(module, "WINDOW_CHARACTERS", 500)
    monkeypatch.setattr(long_text, "_OVERLAP", 100)


def test_a_long_conversation_gets_the_ids_and_labels_of_transformers(chats_of, merging_tokenizer, small_windows):
    talk = turns(long_answer(400), long_answer(300) + ".", "the" * 600, "日本" * 600)
    expected = AutoTokenizer.from_pretrained(merging_tokenizer).apply_chat_template(
        talk, chat_template=TEMPLATES["generation"], return_assistant_tokens_mask=True
    )
    [(ids, labels)] = conversations_of(chats_of([talk], TEMPLATES["generation"], merging_tokenizer, seq_len=9999))
    assert ids == expected.input_ids[:-1]
    assert [label >= 0 for label in labels] == list(map(bool, expected.assistant_masks[1:]))


def test_a_tokenizer_that_puts_a_space_before_each_window_still_gives_the_ids_of_the_whole(small_windows):
    tokenizer, text = load_tokenizer("builtin", 2048).as_exported()[0], long_answer(500) + "a" * 1500 + long_answer(200)
    sizes = []

    class Watched:
        def encode_batch(self, texts, **options):
            sizes.append(len(texts[0]))
            return tokenizer.encode_batch(texts, **options)

    assert long_text.tokens_of_long_text(Watched(), text).ids.tolist() == tokenizer.encode(text, None, False, False).ids
    assert max(sizes) < len(text)


def test_samples_that_would_grow_with_the_square_of_the_turns_are_refused(chats_of, monkeypatch):
    monkeypatch.setattr("titan.data.sft.samples.MAX_RECORD_CHARACTERS", 20_000)
    with pytest.raises(InputError, match=r"needs its own copy.*split the record"):
        chats_of([turns(*["q", "<think>hm</think>a"] * 50)], TEMPLATES["thinking"])


def mostly_long(long):
    """Under ChatML, a short one takes 22 positions and a long one 121."""
    return [turns("q" * (100 if number < long else 1), "a") for number in range(20)]


def test_more_than_a_small_share_of_long_conversations_is_refused_with_remedies_that_work(chats_of):
    assert len(conversations_of(chats_of(mostly_long(1), seq_len=64))) == 19
    with pytest.raises(
        InputError, match=r"2 of 20 .* raise training\.seq_len to 121, or set training\.max_left_out=0\.1 "
    ):
        chats_of(mostly_long(2), seq_len=64)
    assert len(conversations_of(chats_of(mostly_long(2), seq_len=121))) == 20
    assert len(conversations_of(chats_of(mostly_long(2), seq_len=64, max_left_out=0.1))) == 18


def test_prepare_enforces_seq_len_only_if_the_user_set_it(tmp_path, chat_tokenizer, capsys):
    data = write_records(tmp_path / "a.jsonl", [turns("q" * 3000, "a"), turns("q", "a")])
    command = ["prepare", data, "--dataset-format=chat", "--tokenizer", chat_tokenizer, "--out", tmp_path / "out"]
    assert main([*command, "--training.seq_len=64"]) == 2
    assert "raise training.seq_len to 3,021" in capsys.readouterr().err
    assert main([*command, "--show", "--json"]) == 0
    [result] = json.loads(capsys.readouterr().out)["prepared"]
    assert result["too_long"] == 0 and result["size"].endswith("training.seq_len=3021")
