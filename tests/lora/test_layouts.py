"""LoRA on real ranks: against PEFT for every family, against one process with dropout, and across a change of layout."""

import shutil
from functools import cache

import pytest
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.chat.chats import chat_settings, random_conversations, write_records, write_tokenizer
from tests.checkpoint.jobs import curve, train
from tests.lora.adapters import MODELS, VOCABULARY, from_both, save_both
from tests.lora.ranks import RESUMED, config_of, run_all
from tests.parallel.layouts import assert_same_training
from tests.ranks import run_ranks
from titan.data.loader import TrainLoader
from titan.data.open_split import open_corpus
from titan.train.requirements import has_zero_bubble
from titan.workloads.hf.peft_weights import peft_state_dict

pytestmark = pytest.mark.slow

SPLIT_BACKWARD = "zerobubble" if has_zero_bubble() else "interleaved"
# The ranks of one start, and what they run: (model, layout) against PEFT, and layouts against one process.
GROUPS = {
    2: (
        [("llama", "tp+op+chat"), ("qwen2", "pp+chunked"), ("qwen3", "cp+full+chat"), ("mistral", "ddp+accumulation"),
         ("mixtral", "fsdp+accumulation+chunked"), ("qwen3_moe", "ep+full"), ("deepseek_v3", "tp+ep+pointwise"), ("gpt_oss", "cp+ep+op+chat"),
         ("deepseek_frozen_experts", f"pp+{SPLIT_BACKWARD}")],
        ["lora+dropout+tp+uneven+traced+op", "deepseek+lora+dropout+tp+ep", "deepseek+lora+onlyshared+pp"],
    ),
    4: (
        [("llama", "fsdp+tp+chunked"), ("deepseek_v3", f"fsdp+pp+ep+{SPLIT_BACKWARD}"), ("deepseek_v3", "tp+cp+ep+pointwise+chat")],
        ["lora+dropout+fsdp+cp+accumulation+full+documents"],
    ),
}  # fmt: skip
EVERY_LAYOUT = {
    1: ["plain", "inductor+op+chat", "full+chunked"],
    2: ["ddp", "fsdp+accumulation", "tp+op+chat", "tp+wholehead", "cp+full+chat", "pp", f"pp+{SPLIT_BACKWARD}", "tp+ep+inductor"],
    4: ["ddp+fsdp+ep", "tp+cp+pointwise", "fsdp+tp+ep+chat", "fsdp+pp+ep+interleaved+accumulation"],
    8: ["fsdp+tp+pp+ep"],
}  # fmt: skip
THOROUGH_DROPOUT = {
    1: ["lora+dropout+inductor+op", "lora+dropout+inductor+budget"],
    2: ["lora+dropout+pp+tied+chunked", "gptoss+lora+dropout+cp+ep+full", "deepseek+lora+onlydense+pp", "deepseek+lora+onlyshared+ep", "moe+lora+routed+tp+muon"],
    8: ["deepseek+lora+dropout+fsdp+tp+pp+ep"],
}  # fmt: skip


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    write_records(root / "chats.jsonl", random_conversations(200, longest=1))
    write_tokenizer(root / "tokenizer")
    return root


@cache
def adapted(root, model):
    # GPT-OSS's gradient jumps at its clamp. With the tiny model's limit of 1.5, some of the millions of values here lie
    # within rounding of it, and one that a layout rounds to the other side moves the gradients by 1e-3. So this has the
    # published limit; test_peft.py has fewer values and the low one.
    published = {"swiglu_limit": 7.0} if model == "gpt_oss" else {}
    return save_both(model, root / model, num_hidden_layers=4, **published)


def settings_of(root, model, layout):
    adapted(root, model)
    settings = from_both(root / model) | {"training.steps": 1, "model.tokenizer_path": "builtin"}
    if layout.endswith("+chat"):
        settings |= chat_settings(root / "chats.jsonl", root / "tokenizer") | {"training.seq_len": 128}
    return settings | ({"model.moe_aux_loss_weight": 0} if has_experts(model) else {})


def has_experts(model):
    return model not in ("llama", "qwen2", "qwen3", "mistral")


@cache
def of_peft(root, model, layout):
    """The first step's loss, and its gradients by PEFT's names. Each conversation is run by itself."""
    corpus = open_corpus(config_of("plain", 1, settings_of(root, model, layout)), VOCABULARY, "train")
    seq_len = 128 if corpus.is_chat else 32
    with TrainLoader(corpus, seq_len=seq_len, global_batch_size=24, dp_rank=0, dp_size=1, seed=0) as loader:
        batch = next(loader)
    tokens, labels, theirs = batch.tokens, batch.labels, adapted(root, model)
    if corpus.is_chat:
        places = [(row, ids == one) for row, ids in enumerate(batch.document_ids) for one in ids.unique()]
        assert len(places) > 1.5 * len(tokens), "nothing was packed"
        tokens, labels = (
            pad_sequence([whole[place] for place in places], batch_first=True, padding_value=padding)
            for whole, padding in ((tokens, 0), (labels, -100))
        )
    theirs.zero_grad()
    loss = F.cross_entropy(theirs(tokens).logits.flatten(0, 1).double(), labels.flatten())
    loss.backward()
    trained = {name: weight.grad for name, weight in theirs.named_parameters() if weight.requires_grad}
    return loss.item(), {name.replace(".default", ""): grad for name, grad in trained.items()}


def run_group(root, ranks, against_peft, against_plain, moving=None):
    settings = {case: settings_of(root, *case) for case in against_peft}
    first, *others = run_ranks(run_all, ranks, settings, against_plain, moving)
    return {key: value for found in (*others, first) for key, value in found.items()}


@cache
def results_on(root, ranks):
    if ranks == 4:  # it goes on from the checkpoint of the two ranks
        results_on(root, 2)
    return run_group(root, ranks, *GROUPS[ranks], root / "moving")


def assert_as_peft(root, model, layout, result):
    """Returns the errors of the loss and of the worst gradient."""
    trace, lora, shape = result
    loss, expected = of_peft(root, model, "+chat" if layout.endswith("+chat") else "")
    found = peft_state_dict(lora, shape, trace.gradients.__getitem__)
    assert found.keys() == expected.keys() and len(found) == len(trace.gradients)
    errors = {name: float((found[name] - one).norm() / one.norm()) for name, one in expected.items()}
    assert abs(trace.losses[0] - loss) < 1e-5
    assert {name: error for name, error in errors.items() if not error < 1e-4} == {}
    return abs(trace.losses[0] - loss), max(errors.values())


def on(ranks, *case):
    return pytest.param(ranks, *case, marks=[pytest.mark.thorough] if ranks > 2 else [])


@pytest.mark.parametrize(("ranks", "model", "layout"), [on(n, *case) for n in GROUPS for case in GROUPS[n][0]])
def test_the_loss_and_every_adapter_gradient_are_those_of_peft(root, ranks, model, layout):
    assert_as_peft(root, model, layout, results_on(root, ranks)[model, layout])


@pytest.mark.thorough
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("ranks", EVERY_LAYOUT)
def test_every_family_is_as_peft_in_every_layout(root, ranks, model, record_property):
    cases = [(model, one if has_experts(model) else one.replace("+ep", "")) for one in EVERY_LAYOUT[ranks]]
    results = run_group(root, ranks, cases, [])
    record_property("errors", [assert_as_peft(root, *case, results[case]) for case in cases])


@pytest.mark.parametrize(("ranks", "case"), [on(n, case) for n in GROUPS for case in GROUPS[n][1]])
def test_initial_values_and_dropout_do_not_depend_on_the_layout(root, ranks, case):
    assert_same_training(*results_on(root, ranks)[case], max_norm=0)


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", THOROUGH_DROPOUT)
def test_more_layouts_train_as_one_process(root, ranks):
    for traces in run_group(root, ranks, [], THOROUGH_DROPOUT[ranks]).values():
        assert_same_training(*traces, max_norm=0)


@pytest.mark.parametrize("ranks", [on(2), on(4)])
def test_a_run_resumes_on_other_ranks_with_the_same_dropout(root, ranks, tmp_path):
    records = [results_on(root, earlier)["moving"] for earlier in GROUPS if earlier <= ranks]
    checkpoint = f"checkpoint/step-{3 * len(records)}"
    shutil.copytree(root / "moving" / checkpoint, tmp_path / "moved" / checkpoint)
    records.append(train(tmp_path / "moved", RESUMED))
    straight, undropped = (
        train(tmp_path / "straight", RESUMED),
        train(tmp_path / "undropped", RESUMED, {"lora.dropout": 0}),
    )
    assert [record["applied"]["first_step"] for record in records] == [1, 4, 7][: len(records)]
    assert curve(*records, key="grad_norm") == pytest.approx(curve(straight, key="grad_norm"), rel=1e-4)
    assert curve(*records) == pytest.approx(curve(straight), abs=1e-5, rel=0)
    assert curve(undropped) != pytest.approx(curve(straight), abs=1e-3, rel=0)


def test_nodes_with_their_own_paths_to_a_base_checkpoint_resume(root):
    assert results_on(root, 2)["two paths"] == [1, 2]


def test_verify_passes_lora_and_names_a_factor_whose_gradient_is_not_summed(root):
    right, wrong = results_on(root, 2)["verdicts"]
    assert right["passed"], right["first_off"]
    assert wrong["first_off"]["what"] == "gradient" and wrong["first_off"]["name"] == "layers.0.attention.wq.lora_a"
