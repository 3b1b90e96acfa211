"""The real presets at their real world sizes, as one rank, on tensors that have no memory."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from titan.batch import Batch
from titan.optim.optimizer import ShardOptimizer
from titan.parallel.apply import parallelize
from titan.parallel.mesh import Mesh
from titan.runtime.world import join_world
from titan.spec.check import check_job
from titan.spec.load import load_config
from titan.spec.model import flavor_shape
from titan.train.build import allocate
from titan.train.trainer import Trainer
from titan.workloads.decoder import DecoderWorkload

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("preset", "ranks"), [("llama_8b", 8), pytest.param("llama_70b", 64, marks=pytest.mark.thorough)]
)
def test_a_preset_takes_a_step_on_fake_tensors(preset, ranks):
    config = load_config(preset, {"compile.enable": False, "training.default_accumulation": 1})
    layout, shape = check_job(config, ranks), flavor_shape(config.model)
    world = join_world("cpu", 60, simulated_size=ranks)
    try:
        workload = DecoderWorkload(config, shape, "flash", layout=layout)
        model = parallelize(workload, config, Mesh(world, layout), torch.bfloat16)
        with FakeTensorMode(allow_non_fake_inputs=True):
            allocate(model, workload)
            optimizer = ShardOptimizer(model.shards, config.optimizer)
            trainer = Trainer(config, world, layout, torch.bfloat16, workload, model, optimizer, None, None, None)
            tokens = torch.zeros(layout.local_batch_size, layout.seq_len, dtype=torch.long)
            trainer.backward(Batch(tokens, tokens))
            trainer.update()
        assert sum(shard.grad.numel() * ranks / shard.copies for shard in model.shards) == shape.parameters
        assert (trainer.step, trainer.tokens_seen) == (1, layout.dp * layout.local_batch_size * 8192)
    finally:
        world.close()
