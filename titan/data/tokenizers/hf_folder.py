"""Reads a Hugging Face tokenizer folder with transformers. Nothing else in `titan.data` imports that library.

transformers decides what the settings mean: the added and special tokens, and where a space is put before a text. The
vocabulary and the rules for splitting text come from the folder's own file wherever that is complete. The model was
trained with those, and a class of transformers may replace them: SmolLM2 would lose its split at digits, and a
SentencePiece model the order of its merges.

The result is a tokenizer.json, whose hash is the fingerprint in token caches and checkpoints. So any change to it here
makes stored data unusable; `tests/data/test_stored_tokenizers.py` pins it.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from titan.data.tokenizers.export import add_markers_to_texts, splits_as_qwen, splitting_steps
from titan.data.tokenizers.files import ADDED_TOKENS, CONFIG, MODEL_CONFIG, SPECIAL_TOKENS
from titan.data.tokenizers.settings import (
    SPLITS_SPECIAL_TOKENS,
    Settings,
    merged_settings,
    read_optional,
    token_text,
)
from titan.data.tokenizers.tokenizer import JsonTokenizer, SentencePieceTokenizer, TiktokenTokenizer
from titan.spec.errors import InputError

_MARKER_ROLES = ("bos_token", "eos_token", "unk_token")
# Settings that name an EOS but no BOS mean "no BOS", except under these classes.
_CLASSES_WITH_A_DEFAULT_BOS = ("Llama", "CodeLlama", "Gemma", "GPT2", "GPTNeoX")
# The folders of these model types name Llama's class, but transformers runs their files as they are.
_MODELS_WITH_THE_GENERIC_CLASS = ("mistral", "mixtral")
# In the folder of any other model type, Qwen's class does not replace the file's rules for splitting.
_MODELS_WITH_THE_QWEN_CLASS = (None, "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")


def load_json_folder(path: Path, text: str, pipeline: tokenizers.Tokenizer, name: str) -> JsonTokenizer:
    """Applies the folder's settings to its tokenizer.json, which is given as `text` and as the parsed `pipeline`."""
    folder = _HfFolder(path, "tokenizer.json", text.encode(), is_complete=not _settings_contradict_file(path, text))
    if not folder.class_adds_no_rules:
        return folder.as_transformers_runs_it(name)
    before = _configurable_parts(pipeline)
    settings = folder.apply_to(pipeline, folder.settings)
    # A file that the settings do not change keeps its text, and so its fingerprint.
    return JsonTokenizer(text if _configurable_parts(pipeline) == before else pipeline.to_str(), settings, path, name)


def load_sentencepiece_folder(path: Path, model: SentencePieceTokenizer, name: str) -> JsonTokenizer:
    """Converts the folder's SentencePiece model to a tokenizer.json, and applies the settings to that."""
    folder = _HfFolder(path, "tokenizer.model", path.read_bytes(), is_complete=False)
    if not folder.class_adds_no_rules:
        return folder.as_transformers_runs_it(name)
    pipeline = model.converted(folder.settings, as_llama=folder.uses_llama_class)
    return _converted_tokenizer(
        pipeline, folder.apply_to(pipeline, model.named_markers() | folder.settings), path, name
    )


def load_tiktoken_folder(path: Path, model: TiktokenTokenizer, name: str) -> JsonTokenizer:
    """Converts the folder's tiktoken file to a tokenizer.json, and applies the settings to that."""
    pipeline = model.converted(merged_settings(path.parent))
    folder = _HfFolder(path, "tokenizer.json", pipeline.to_str().encode(), is_complete=False)
    if not folder.class_adds_no_rules:
        raise InputError(
            f"{path} is a tiktoken file, and the settings beside it name {type(folder.loaded).__name__}, which has "
            "other rules for splitting text than Llama 3's; give a tokenizer.json from its makers"
        )
    return _converted_tokenizer(pipeline, folder.apply_to(pipeline, folder.settings), path, name)


def _converted_tokenizer(pipeline: tokenizers.Tokenizer, settings: Settings, path: Path, name: str) -> JsonTokenizer:
    # Beside a tokenizer.json, transformers ignores add_bos_token and add_eos_token. So they go into the file itself.
    bos = token_text(settings.get("bos_token")) if settings.get("add_bos_token") else None
    eos = token_text(settings.get("eos_token")) if settings.get("add_eos_token") else None
    add_markers_to_texts(pipeline, bos, eos)
    return JsonTokenizer(pipeline.to_str(), settings, path, name)


def _settings_contradict_file(path: Path, text: str) -> bool:
    """Whether the settings name a class, and with it explicitly ask for other splitting than the tokenizer.json has."""
    config = read_optional(path.parent / CONFIG)
    if not config.get("tokenizer_class"):
        return False
    description = json.loads(text)
    prefixes = [step["add_prefix_space"] for step in splitting_steps(description) if step["type"] == "ByteLevel"]
    wanted = config.get("add_prefix_space")
    if wanted is not None and prefixes and bool(wanted) != any(prefixes):
        return True
    model_type = read_optional(path.parent / MODEL_CONFIG).get("model_type")
    names_qwen_class = config["tokenizer_class"] in ("Qwen2Tokenizer", "Qwen2TokenizerFast")
    return names_qwen_class and model_type in _MODELS_WITH_THE_QWEN_CLASS and not splits_as_qwen(description)


def _configurable_parts(pipeline: tokenizers.Tokenizer) -> str:
    """Describes the parts of a pipeline that settings can change."""
    added = sorted(pipeline.get_added_tokens_decoder().items())
    return repr((added, pipeline.normalizer, pipeline.pre_tokenizer))


class _HfFolder:
    """The settings beside the tokenizer file `path`, and the tokenizer that transformers has `loaded` from them."""

    def __init__(self, path: Path, file_name: str, content: bytes, is_complete: bool) -> None:
        """transformers gets the tokenizer file as `content`, under `file_name`.

        If the file `is_complete`, the generic class loads it. Only Llama's class still has something to add to it.
        """
        self._path = path
        self._is_json = file_name == "tokenizer.json"
        self._files = {name: read_optional(path.parent / name) for name in (CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)}
        self._refuse_remote_code()
        for key, token in self._files[CONFIG].items():
            if key.endswith("_token") and isinstance(token, dict) and "content" in token:
                token.setdefault("__type", "AddedToken")  # Hand-written files often lack this tag.
        model = read_optional(path.parent / MODEL_CONFIG)
        self._files[MODEL_CONFIG] = {key: model[key] for key in ("model_type", "tokenizer_class") if key in model}

        self._class_name = str(self._files[CONFIG].get("tokenizer_class")).removesuffix("Fast")
        if self._class_name == "LlamaTokenizer" and model.get("model_type") in _MODELS_WITH_THE_GENERIC_CLASS:
            self._class_name = "TokenizersBackend"
        self.uses_llama_class = self._class_name == "LlamaTokenizer"
        if self.uses_llama_class:
            self.loaded = self._load(LlamaTokenizer, file_name, content)
        elif is_complete or self._class_name in _GENERIC_CLASSES:
            self.loaded = self._load(PreTrainedTokenizerFast, file_name, content)
        else:
            from transformers import AutoTokenizer  # It imports torch, which takes three more seconds.

            self.loaded = self._load(AutoTokenizer, file_name, content)
        self.settings = merged_settings(path.parent, self.loaded.all_special_tokens)

    @property
    def class_adds_no_rules(self) -> bool:
        """Whether the file and the settings say all about the tokenizer. Other classes have rules in their code."""
        return type(self.loaded) in (PreTrainedTokenizerFast, LlamaTokenizer)

    def as_transformers_runs_it(self, name: str) -> JsonTokenizer:
        """Returns the whole pipeline that the class of transformers has built."""
        if not isinstance(self.loaded, PreTrainedTokenizerFast):
            raise InputError(
                f"transformers runs {self._path} with {type(self.loaded).__name__}, which cannot be saved as a "
                "tokenizer.json; give a tokenizer.json from its makers"
            )
        settings = self._with_split_flag(self._markers() | self.settings)
        return JsonTokenizer(self.loaded.backend_tokenizer.to_str(), settings, self._path, name)

    def apply_to(self, pipeline: tokenizers.Tokenizer, settings: Settings) -> Settings:
        """Copies into `pipeline` what transformers made of the settings. Returns `settings` with their defaults."""
        # Many byte-level tokenizers name Llama's class too, whose way of splitting would garble them.
        if self.uses_llama_class and getattr(pipeline.model, "byte_fallback", False):
            # `legacy` and `add_prefix_space` say where Llama puts a space, and many files do not match them.
            backend = self.loaded.backend_tokenizer
            pipeline.normalizer = backend.normalizer
            pipeline.pre_tokenizer = backend.pre_tokenizer
            pipeline.decoder = backend.decoder
            vocabulary = pipeline.get_vocab()
            known = {role: token for role, token in self._markers().items() if role in settings or token in vocabulary}
            settings = known | {"padding_side": self.loaded.padding_side} | settings
        if "eos_token" in settings and not self._class_name.startswith(_CLASSES_WITH_A_DEFAULT_BOS):
            settings = {"bos_token": None} | settings
        self._add_tokens(pipeline, settings)
        return self._with_split_flag(settings)

    def _add_tokens(self, pipeline: tokenizers.Tokenizer, settings: Settings) -> None:
        """Adds the tokens that the settings name. The generic class does just that; others also add their own."""
        generic = self.loaded
        if not (self._is_json and type(generic) is PreTrainedTokenizerFast):
            defaults = {
                role: settings[role] for role in _MARKER_ROLES if role in settings.keys() - self.settings.keys()
            }
            generic = self._load(PreTrainedTokenizerFast, "tokenizer.json", pipeline.to_str().encode(), **defaults)
        present = pipeline.get_added_tokens_decoder()
        wanted = sorted(generic.backend_tokenizer.get_added_tokens_decoder().items())
        pipeline.add_tokens([token for token_id, token in wanted if present.get(token_id) != token])

    def _markers(self) -> Settings:
        return {role: getattr(self.loaded, role) for role in _MARKER_ROLES}

    def _with_split_flag(self, settings: Settings) -> Settings:
        return settings | {SPLITS_SPECIAL_TOKENS: True} if self.loaded.split_special_tokens else settings

    def _load(self, loader: Any, file_name: str, content: bytes, **defaults: Any) -> Any:
        """Loads from a temporary copy, so that transformers reads exactly this file, in UTF-8, and finds no code."""
        with tempfile.TemporaryDirectory() as copy:
            Path(copy, file_name).write_bytes(content)
            for name, values in self._files.items():
                if values:
                    Path(copy, name).write_text(json.dumps(values))
            try:
                return loader.from_pretrained(copy, trust_remote_code=False, local_files_only=True, **defaults)
            except Exception as error:  # The errors of transformers and tokenizers share no base class.
                cause = " ".join(str(error).split())[:300]
                raise InputError(
                    f"transformers cannot load the settings beside {self._path} ({type(error).__name__}: {cause}); "
                    "download them again"
                ) from None

    def _refuse_remote_code(self) -> None:
        code = self._files[CONFIG].get("auto_map")
        if isinstance(code, dict):
            code = code.get("AutoTokenizer")
        if code:
            raise InputError(
                f"{self._path.parent / CONFIG} names tokenizer code of its own under auto_map, which titan does not "
                "run; give a tokenizer.json from its makers, or if the files here give the right ids without that "
                "code, remove auto_map in a copy of the folder"
            )
