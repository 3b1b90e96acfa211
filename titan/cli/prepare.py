"""`titan prepare`: tokenizes files or a hub data set once, ahead of training."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from titan.cli.arguments import CONFIG_OPTIONS, at_least, new_parser, print_json, split_overrides
from titan.data.precheck import check_validation_data
from titan.data.sources.resolve import is_dataset_name, matching_paths
from titan.data.tokenizers.files import named_tokenizer
from titan.mlperf.requirements import check_task_data
from titan.runtime.signals import exit_on_termination
from titan.spec.check import check_conversation_keys
from titan.spec.config import JobConfig, TokenDtype
from titan.spec.load import load_config
from titan.spec.model import model_shape
from titan.spec.overrides import parse_overrides
from titan.train.resume.start import first_start

if TYPE_CHECKING:
    from titan.data.prepare import PrepareResult

# Short names for the config keys that matter here.
SHORTCUTS = {
    "tokenizer": "model.tokenizer_path",
    "text_column": "training.text_column",
    "prompt_column": "training.prompt_column",
    "answer_column": "training.answer_column",
    "text_unit": "training.text_unit",
    "token_dtype": "training.token_dtype",
    "dataset_format": "training.dataset_format",
    "chat_template": "training.chat_template",
}


def _parser() -> argparse.ArgumentParser:
    about = "Tokenize files or a hub data set once. Training finds local files in the cache by their content."
    parser = new_parser("prepare", about)
    parser.usage = "titan prepare [SOURCE] [options] [--section.key value ...]"
    parser.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a file, folder, quoted glob or URL, c4, or OWNER/NAME[:SUBSET[:SPLIT]] (default: the config's data)",
    )
    parser.add_argument(*CONFIG_OPTIONS, help="a TOML file or preset, for its tokenizer and data")
    parser.add_argument("--tokenizer", help="builtin, a file, a folder or a hub name (default: the config's)")
    parser.add_argument("--text-column", help='the column that holds the text (default: "text", or the only one)')
    parser.add_argument("--prompt-column", help="for SFT: the column that holds the prompt")
    parser.add_argument("--answer-column", help="for SFT: the column that holds the answer")
    parser.add_argument(
        "--text-unit", choices=("file", "paragraph", "line"), help="what one document is in a plain text file"
    )
    parser.add_argument(
        "--token-dtype", choices=get_args(TokenDtype), help="the type of the ids in token files that do not state it"
    )
    parser.add_argument(
        "--dataset-format",
        choices=("text", "chat"),
        help="text for pre-training, chat for SFT (default: the config's, or text)",
    )
    parser.add_argument(
        "--chat-template", help="chatml, llama3, plain, a file or a tokenizer (default: the tokenizer's own)"
    )
    parser.add_argument(
        "--show",
        type=at_least(1),
        nargs="?",
        const=3,
        default=0,
        metavar="N",
        help="print the first N conversations (default 3), with their loss mask marked",
    )
    parser.add_argument("--out", type=Path, help="a new folder to write, instead of the cache")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def run(argv: Sequence[str]) -> int:
    args, config, has_seq_len = _parse(argv)
    from titan.data.prepare import PrepareRequest, prepare_sources  # after parsing, so that --help stays fast

    shape = model_shape(config.model)
    if named_tokenizer(config) in (None, "builtin"):  # Initial weights may bring a tokenizer, or the size for one.
        start = first_start(config, thorough=False)
        config, shape = start.config, start.shape
    with exit_on_termination():
        results = prepare_sources(PrepareRequest(config, shape.vocab_size, args.out, args.show, has_seq_len))
    if args.json:
        print_json({"prepared": [result.as_json() for result in results]})
    else:
        for result in results:
            _print_result(result, config.is_chat)
    return 0


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, JobConfig, bool]:
    """Returns the options, the config that they describe, and whether the user chose a sequence length."""
    own, overrides = split_overrides(argv)
    parser = _parser()
    args, extra = parser.parse_known_args(own)
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra[:3])} (there is one SOURCE; put a glob in quotes)")
    if not (args.source or args.config or overrides):
        parser.error("give a SOURCE or --config")
    shortcuts = {key: getattr(args, name) for name, key in SHORTCUTS.items() if getattr(args, name)}
    settings = parse_overrides(overrides) | shortcuts
    if args.source:
        key = "training.dataset" if is_dataset_name(args.source) else "training.dataset_path"
        settings |= {"training.mixture": [], "training.dataset_path": "", "training.phases": [], key: args.source}
        settings |= {"validation.enable": False}
    config = load_config(args.config, settings)
    if (args.show or args.chat_template) and not config.is_chat:
        parser.error("--show and --chat-template are for conversations; add --dataset-format chat")
    check_conversation_keys(config)
    check_task_data(config, matching_paths, trains=True)
    check_validation_data(config)
    return args, config, bool(args.config) or "training.seq_len" in settings


def _print_result(result: "PrepareResult", is_chat: bool) -> None:
    from titan.data.sft_preview import CLOSE, OPEN, as_marked_text

    for number, conversation in enumerate(result.preview, 1):
        print(f"--- conversation {number}; {OPEN}this{CLOSE} is trained ---\n{as_marked_text(conversation)}\n")
    print(f"{result.source}: {result.size}")
    if result.manifest:
        print(f"  tokenizer {result.manifest.tokenizer_name}")
    section = "training" if result.split == "train" else "validation"
    flags = f"--{section}.dataset_path {shlex.quote(result.path)}"
    if is_chat:
        flags += " --training.dataset_format chat"
    print(f"  use it with {flags}")
