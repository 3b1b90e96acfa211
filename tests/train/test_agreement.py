"""Two ranks that get different settings or files are refused. One pair of ranks runs every case."""

import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.jobs import token_file, train, train_in, word_tokenizer
from tests.ranks import run_ranks
from tests.tiny import tiny_config
from titan.cli.main import main
from titan.runtime.agreement import Disagreement, require_same
from titan.runtime.handshake import shake_hands, software
from titan.spec.errors import InputError
from titan.train.agreement import job_facts

pytestmark = pytest.mark.slow

INITIAL, DATA, TOKENIZER = "checkpoint.initial_load_path", "training.dataset_path", "model.tokenizer_path"
QUICK = {"metrics.peak_tflops": 1, "training.steps": 1, "checkpoint.enable": False}
# What rank 1 has instead of the tiny job's setting, and the words of the refusal.
SETTINGS = [
    ({"debug.seed": 3}, "debug.seed is 0 on rank 0 but 3 on rank 1"),
    ({"training.seq_len": 16}, "training.seq_len is 32 on rank 0 but 16 on rank 1"),
    ({"quantize.linear.float8.emulate": True}, "float8.emulate is false on rank 0 but true on rank 1"),
    ({TOKENIZER: "owner/name"}, 'the tokenizer from the hub is null on rank 0 but "owner/name" on rank 1'),
    ({INITIAL: "/weights"}, f'{INITIAL} is "unset" on rank 0 but "set" on rank 1'),
    ({"job.dump_folder": "/other", "job.description": "second", "metrics.enable_tensorboard": True}, None),
]
# The key, each rank's folder or file, and the words of the refusal.
FILES = [
    (DATA, "a.npy", "a-copy.npy", None),
    (DATA, "a.npy", "b.npy", "disagree: the train data is"),
    (TOKENIZER, "w", "w-copy", None),
    (TOKENIZER, "w", "v", "disagree: the tokenizer is"),
    (INITIAL, "a", "a-copy", None),
    (INITIAL, "a", "b", f'the content of {INITIAL} is "step 1 ['),
    (INITIAL, "a", "a/checkpoint/step-1", '"a folder of checkpoints" on rank 0 but "a checkpoint" on rank 1'),
    (INITIAL, "a-hf", "a", '"a Hugging Face model" on rank 0 but "a folder of checkpoints" on rank 1'),
    (INITIAL, "a-hf", "a-hf-copy", None),
    (INITIAL, "a-hf", "b-hf", f"the content of {INITIAL} is"),
    ("checkpoint.folder", "one", "other", "the checkpoint folder of rank 1"),
    ("checkpoint.folder", "a/checkpoint", "b/checkpoint", 'the checkpoint to resume is "step 1 ['),
]


def refusal(call, *args):
    try:
        call(*args)
    except InputError as error:
        return str(error)
    return None


def meet(world, name, facts):
    return refusal(shake_hands, dist.PrefixStore(name, world.store), world.rank, world.size, facts)


def every_case(world, root):
    found = {}
    for number, (overrides, _) in enumerate(SETTINGS):
        found["settings", number] = meet(world, str(number), job_facts(tiny_config(overrides if world.rank else {})))
    with mock.patch.object(torch, "__version__", f"2.1{world.rank}"):
        found["torch"] = meet(world, "torch", software())
    for number, (key, *names, _) in enumerate(FILES):
        overrides = {DATA: str(root / "a.npy"), "checkpoint.enable": key == "checkpoint.folder"}
        overrides[key] = str(root / names[world.rank])
        found["files", number] = refusal(train_in, world, root / "out", QUICK, overrides)
    own = {INITIAL: str(root / ["a", "a-copy"][world.rank]), "checkpoint.enable": True}
    found["resumed"] = [train_in(world, root / "again", QUICK, own, {"training.steps": n}) for n in (1, 2)][1]
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")
    for seed, name in enumerate("ab"):
        data = {DATA: token_file(root / f"{name}.npy", 4000, seed)}
        train(root / name, QUICK, data, {"checkpoint.enable": True, "debug.seed": seed})
        assert main(["export", root / name, root / f"{name}-hf"]) == 0
    for stem in "wv":
        word_tokenizer(root / stem, stem=stem)
    shutil.copy(root / "a.npy", root / "a-copy.npy")
    for name in ("a", "a-hf", "w"):
        shutil.copytree(root / name, root / f"{name}-copy")
    return run_ranks(every_case, 2, root)


@pytest.mark.parametrize(
    ("case", "said"),
    [
        *((("settings", number), case[-1]) for number, case in enumerate(SETTINGS)),
        *((("files", number), case[-1]) for number, case in enumerate(FILES)),
        ("torch", 'torch\'s version is "2.10" on rank 0 but "2.11" on rank 1'),
    ],
)
def test_ranks_are_refused_where_they_differ_and_only_there(found, case, said):
    for rank in found:
        assert rank[case] is None if said is None else said in str(rank[case])


def test_a_run_resumes_although_its_nodes_had_the_first_weights_in_different_places(found):
    assert found[0]["resumed"]["applied"]["first_step"] == 2


def test_the_message_stays_short_at_thousands_of_ranks():
    with pytest.raises(Disagreement) as caught:
        require_same([{"seed": rank // 8, "steps": 5} for rank in range(4096)], "Mend it")
    assert str(caught.value).endswith("2 on ranks 16, 17, 18, 19, 20, 21, 22, 23 and 509 more. Mend it")
