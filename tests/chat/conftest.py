import pytest

from tests.chat.chats import open_chats, write_records, write_tokenizer


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("chat_tokenizer"))


@pytest.fixture(scope="session")
def merging_tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("merging_tokenizer"), merges=True)


@pytest.fixture
def chats_of(tmp_path, chat_tokenizer):
    """Opens records, under the tokenizer's template or the source of another."""

    def open_them(records, template=None, tokenizer=chat_tokenizer, **training):
        if template:
            (tmp_path / "template.jinja").write_text(template)
            training["chat_template"] = str(tmp_path / "template.jinja")
        settings = {f"training.{key}": value for key, value in training.items()}
        return open_chats(write_records(tmp_path / "chats.jsonl", records), tokenizer, settings)

    return open_them
