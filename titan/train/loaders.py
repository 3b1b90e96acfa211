"""Builds a rank's data loaders, with the process groups over which ranks share a streamed dataset."""

import logging

import torch.distributed as dist

from titan.data.corpus import Corpus
from titan.data.loader import LoaderGroup, TrainLoader, ValidationLoader
from titan.data.sampler.gloo_peers import GlooPeers
from titan.data.sampler.peers import SINGLE_RANK, Peers
from titan.parallel.mesh import Mesh
from titan.runtime.world import World
from titan.spec.config import Validation

log = logging.getLogger(__name__)


def host_peers(world: World) -> Peers:
    """Returns the other ranks, for use from the main thread."""
    return SINGLE_RANK if world.host_group is None else GlooPeers(world.host_group)


def train_loader(corpus: Corpus, mesh: Mesh, seed: int, total_rows: int | None = None) -> TrainLoader:
    world, layout, group = mesh.world, mesh.layout, None
    rows, dp_rank, dp_size = layout.global_batch_size, mesh.dp_rank, layout.dp
    if corpus.is_streamed and world.simulated:
        # To get its true rows it would have to tokenize for all ranks, which no real rank does.
        log.info("simulated: with no peers to share the stream, this rank reads only as many rows as it trains on")
        rows, dp_rank, dp_size = rows // dp_size, 0, 1
    elif corpus.is_streamed and world.host_group is not None:
        # Messages from the loading thread would interleave with those of training on any shared group.
        process_group = dist.new_group(backend="gloo", timeout=world.timeout, group_desc="data")
        group = LoaderGroup(GlooPeers(process_group), world.gather(dp_rank))
    return TrainLoader(
        corpus,
        seq_len=layout.seq_len,
        global_batch_size=rows,
        dp_rank=dp_rank,
        dp_size=dp_size,
        seed=seed,
        pin_memory=world.device.type == "cuda",
        group=group,
        total_rows=total_rows,
    )


def validation_loader(corpus: Corpus, mesh: Mesh, settings: Validation) -> ValidationLoader:
    return ValidationLoader(
        corpus,
        seq_len=mesh.layout.seq_len,
        local_batch_size=mesh.layout.local_batch_size,
        dp_rank=mesh.dp_rank,
        dp_size=mesh.layout.dp,
        steps=settings.steps,
        sequences=settings.sequences,
        group=LoaderGroup(host_peers(mesh.world), mesh.world.gather(mesh.dp_rank)) if corpus.is_streamed else None,
    )
