"""A user's module trains in every layout as it would in a plain PyTorch loop."""

import pkgutil
import random

import numpy as np
import pytest
import torch

from tests.custom.models import own
from tests.ranks import on_device_of, run_ranks
from tests.tiny import tiny_config
from titan.data.loader import TrainLoader
from titan.optim.schedule import lr_factor
from titan.runtime.agreement import Disagreement
from titan.spec.model import model_shape
from titan.train.build import build_trainer
from titan.verify.judge import verify
from titan.verify.trace import trace_trainer

pytestmark = pytest.mark.slow

BASE = {"training.global_batch_size": 8, "training.steps": 3, "training.max_norm": 0.1}
FULL = {"activation_checkpoint.mode": "full"}
PER_OP = {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}
TRACED = {"compile.enable": True, "compile.backend": "aot_eager"}
REPLICAS = {"parallelism.data_parallel_replicate_degree": 2}
HF = {
    "model.name": "examples.transformers_model:build",
    "model.args.hidden_size": 32,
    "model.args.num_hidden_layers": 2,
}
HF |= {"model.args.intermediate_size": 64, "model.args.tie_word_embeddings": True}
CASES = {
    "fsdp": own(),
    "ddp": own() | REPLICAS | PER_OP,
    "odd": own("odd") | FULL,
    "odd, kept": own("odd") | {"parallelism.fsdp_reshard_after_forward": "never"},
    "lazy table": own("lazy"),
    "compiled": own("odd") | FULL | TRACED,
    "convolution and lstm": {"model.name": "tests.custom.models:mixed"},
    "transformers": HF | FULL | TRACED,
} | ({"routed": own("routed")} if torch.__version__ >= "2.13" else {})
VERIFIED = {
    "meta": own("meta") | FULL,
    "dropout": own("dropout") | FULL,
    "muon": own("odd") | {"optimizer.name": "Muon"},
    "bfloat16": own() | {"training.mixed_precision_param": "bfloat16"},
    "bfloat16, unused": own("odd") | REPLICAS | {"training.mixed_precision_param": "bfloat16"},
    "epsilon": own("epsilon"),
    "only float32": own("only_float32"),
    "bfloat16 weights": HF | {"training.dtype": "bfloat16", "training.mixed_precision_param": "bfloat16"},
    "changed block": {"model.name": "examples.changed_block:build", "training.loss_chunks": 2} | TRACED,
}


def plain_loop(config, corpus):
    """The first gradients and all losses, with nothing of titan's between the module and torch."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = pkgutil.resolve_name(config.model.name)(config)
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.1)
    losses, first = [], None
    with TrainLoader(corpus, seq_len=32, global_batch_size=8, dp_rank=0, dp_size=1, seed=0) as loader:
        for step in (1, 2, 3):
            batch = next(loader)
            tokens, labels = batch.tokens, batch.labels
            for weight in weights.values():
                weight.grad = torch.zeros_like(weight)
            (loss := model(tokens, labels) / labels.numel()).backward()
            first = first or {name: weight.grad.clone() for name, weight in weights.items()}
            torch.nn.utils.clip_grad_norm_(weights.values(), 0.1)
            optimizer.param_groups[0]["lr"] = config.optimizer.lr * lr_factor(step, 3, config.lr_scheduler)
            optimizer.step()
            losses.append(loss.item())
    return first, losses


def traced(world, settings):
    torch._dynamo.reset()
    trainer = build_trainer(config := tiny_config(BASE, settings, on_device_of(world)), world)
    trace = trace_trainer(trainer)
    return trace.gradients, trace.losses, plain_loop(config, trainer.corpus) if world.rank == 0 else None


def on_two_ranks(world):
    found = {case: traced(world, settings) for case, settings in CASES.items()}
    for case, settings in VERIFIED.items():
        config = tiny_config(BASE, on_device_of(world), settings)
        found[case] = verify(config, model_shape(config.model), world)
    for name in ("llama3", "tests.custom.models:stock"):
        settings = {"model.name": name, "training.matmul_backend": "blas", "training.loss_chunks": 2}
        found[name] = trace_trainer(build_trainer(tiny_config(BASE, settings, on_device_of(world)), world)).losses
    with pytest.raises(Disagreement, match=r"initial values.*global generators"):
        build_trainer(tiny_config(own("unseeded"), on_device_of(world)), world)
    return found


@pytest.fixture(scope="module")
def two_ranks():
    return run_ranks(on_two_ranks, 2, gpus=True)[0]


def assert_as_plain(gradients, losses, plain):
    expected, expected_losses = plain
    assert gradients.keys() == expected.keys()
    whole = torch.cat([grad.flatten() for grad in expected.values()]).norm()
    for name, grad in expected.items():
        # Where the true gradient is zero, both sides hold only rounding.
        scale = whole if name.endswith(("k.bias", "k_proj.bias")) else grad.norm()
        assert (gradients[name].flatten() - grad.flatten()).norm() <= 1e-4 * scale, name
    assert losses == pytest.approx(expected_losses, abs=1e-5)


@pytest.mark.multi_gpu
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_as_a_plain_loop_does(two_ranks, case):
    assert_as_plain(*two_ranks[case])


@pytest.mark.multi_gpu
def test_hsdp_trains_as_a_plain_loop_does():
    assert_as_plain(*run_ranks(traced, 4, own("odd") | REPLICAS | {"training.local_batch_size": 1}, gpus=True)[0])


@pytest.mark.multi_gpu
def test_one_rank_trains_as_a_plain_loop_does():
    assert_as_plain(*run_ranks(traced, 1, own("odd"), gpus=True)[0])


@pytest.mark.multi_gpu
@pytest.mark.parametrize("case", VERIFIED)
def test_verify_passes_a_custom_model(two_ranks, case):
    assert two_ranks[case]["passed"], two_ranks[case]["first_off"]
    assert two_ranks[case]["dropout_off"] == (case == "dropout")
    assert two_ranks[case]["reference_dtype"] == ("float32" if case in ("only float32", "epsilon") else "float64")


@pytest.mark.multi_gpu
def test_the_unchanged_decoder_gives_the_losses_of_the_built_in_one(two_ranks):
    assert two_ranks["tests.custom.models:stock"] == pytest.approx(two_ranks["llama3"], abs=1e-6)
