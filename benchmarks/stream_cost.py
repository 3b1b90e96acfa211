"""Measures what a streamed data set costs a rank, at several rank counts with the same rows a rank.

    python benchmarks/stream_cost.py --tokenizer path/to/llama3/tokenizer.model --ranks 8 512

Each rank is a thread, so that hundreds fit on one machine. They run the trainer's stream on gzipped JSON Lines shaped
like C4's. Their messages are pickled, copied and counted, but pass through queues: the time of sockets is left out.
The figures are CPU time. `mean` is the process's, with Arrow's threads, over the ranks; `tokenizing` is part of it.
`rest_median` and `rest_busiest` are what else a rank's own thread does: reading, parsing and passing on.
Exits 1 if the mean at the most ranks is over 1.25 times that at the fewest.
"""

import argparse
import gzip
import json
import os
import pickle
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from titan.data.records.builtin import builtin_documents
from titan.data.records.hub import HubDataset
from titan.data.sampler.gloo_peers import GlooPeers
from titan.data.sampler.peers import T
from titan.data.sampler.stream import Stream
from titan.data.tokenizers.load import load_tokenizer
from titan.data.tokenizers.tokenizer import Tokenizer
from titan.spec.files import write_atomically

RECORD_CHARACTERS = 2200
SEQ_LEN = 8192
SHARDS = 8
# One rank runs at a time. Hundreds of threads that wait for the interpreter lock burn CPU time, as no real rank does.
RUNNING = threading.Lock()


def write_shards(folder: Path, megabytes: int) -> None:
    """Writes shards of the builtin text, repeated. They are all links to one file."""
    text = "".join(builtin_documents("train"))
    records = [text[start : start + RECORD_CHARACTERS] for start in range(0, len(text), RECORD_CHARACTERS)]
    lines = [json.dumps({"text": each, "timestamp": "2019-04-25T12:57:54Z", "url": "u" * 60}) for each in records]
    member = gzip.compress("".join(f"{line}\n" for line in lines).encode(), 6)
    (first := folder / "train-0.json.gz").write_bytes(member * max(round(megabytes * 10**6 / len(text)), 1))
    for shard in range(1, SHARDS):
        os.link(first, folder / f"train-{shard}.json.gz")


@contextmanager
def waiting() -> Iterator[None]:
    RUNNING.release()
    try:
        yield
    finally:
        RUNNING.acquire()


class CountingTokenizer:
    """Tokenizes for all ranks in one thread, and counts its time. Many threads would thrash the library's caches."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.bos_id, self.eos_id, self.tokens = tokenizer.bos_id, tokenizer.eos_id, 0
        self.adds_bos = self.adds_eos = True
        self.plain_text_markers, self.decode = tokenizer.plain_text_markers, tokenizer.decode
        self._tokenizer, self._thread, self.seconds = tokenizer, ThreadPoolExecutor(1), 0.0

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._thread.submit(self._encode, texts).result()

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        began = time.thread_time()
        ids = self._tokenizer.encode_batch(texts)
        self.seconds += time.thread_time() - began
        self.tokens += sum(len(each) + 1 + (self.bos_id is not None) for each in ids)
        return ids


class QueuePeers(GlooPeers):
    """Passes messages through queues. Hundreds of gloo endpoints in one process would mostly spend time polling."""

    def __init__(self, rank: int, size: int, wires: dict[tuple[int, int], SimpleQueue]) -> None:
        self.rank, self.size, self._wires = rank, size, wires
        self.messages = self.bytes = 0

    def _send(self, data: bytes, rank: int) -> None:
        self.messages, self.bytes = self.messages + 1, self.bytes + len(data)
        self._wires.setdefault((self.rank, rank), SimpleQueue()).put(data)

    def _receive(self, rank: int) -> bytes:
        with waiting():
            data = self._wires.setdefault((rank, self.rank), SimpleQueue()).get(timeout=1800)
        self.messages, self.bytes = self.messages + 1, self.bytes + len(data)
        return data

    def exchange(self, outgoing: Mapping[int, np.ndarray], incoming: Mapping[int, np.ndarray]) -> None:
        for rank, data in outgoing.items():
            self._send(data.tobytes(), rank)
        for rank, into in incoming.items():
            into[:] = np.frombuffer(self._receive(rank), into.dtype)

    def broadcast(self, value: T, root: int) -> T:
        """Sends the size and then the content down a binary tree."""
        place, data = (self.rank - root) % self.size, pickle.dumps(value)
        for message in (bytes(8), data):
            data = self._receive(((place - 1) // 2 + root) % self.size) if place else message
            for child in range(2 * place + 1, min(2 * place + 3, self.size)):
                self._send(data, (child + root) % self.size)
        return pickle.loads(data)


def measure(dataset: HubDataset, tokenizer: Tokenizer, ranks: int, rows: int, steps: int) -> dict[str, float]:
    """Returns a rank's costs for a million tokens. The first step, which opens a shard, is not measured."""
    wires, counting, clock = {}, CountingTokenizer(tokenizer), []
    all_peers = [QueuePeers(rank, ranks, wires) for rank in range(ranks)]
    together = threading.Barrier(ranks, lambda: clock.append((time.process_time(), counting.tokens, counting.seconds)))

    def work(rank: int) -> float:
        stream = Stream(dataset, counting).sampler(SEQ_LEN, 0, all_peers[rank])
        for step in range(steps + 1):
            firsts = [(step * ranks + each) * rows for each in range(ranks)]
            stream.fetch(firsts, [first + rows for first in firsts])
            for row in range(rows):
                stream.row(firsts[rank] + row)
            stream.state_after((step + 1) * ranks * rows)
            if step == 0:
                with waiting():
                    together.wait()
                all_peers[rank].messages = all_peers[rank].bytes = 0
                began = time.thread_time()
        return time.thread_time() - began

    def work_in_turn(rank: int) -> float:
        with RUNNING:
            seconds = work(rank)
        together.wait()
        return seconds

    with ThreadPoolExecutor(ranks) as pool:
        seconds = list(pool.map(work_in_turn, range(ranks)))
    cpu_s, tokens, tokenizing_s = (after - before for before, after in zip(*clock, strict=True))
    # The stream runs up to a round and a block ahead, so a short trial makes more or fewer tokens than it takes.
    millions = tokens / ranks / 1e6
    if not millions:
        sys.exit(f"{ranks} ranks took only what the first step had read ahead; raise --steps")
    return {
        "mean": cpu_s / ranks / millions,
        "tokenizing": tokenizing_s / ranks / millions,
        "rest_median": statistics.median(seconds) / millions,
        "rest_busiest": max(seconds) / millions,
        "messages": statistics.mean(peers.messages for peers in all_peers) / millions,
        "megabytes": statistics.mean(peers.bytes for peers in all_peers) / millions / 1e6,
        "made_over_taken": millions * 1e6 / (steps * rows * SEQ_LEN),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="builtin", help="as model.tokenizer_path")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 512], help="the rank counts, in this order")
    parser.add_argument("--rows", type=int, default=16, help=f"a rank's rows of {SEQ_LEN} tokens in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=780, help="of text in a shard; the default is C4's")
    parser.add_argument("--out", type=Path, help="write the figures here as JSON")
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"TITAN_CACHE": f"{scratch}/.cache", "HF_HOME": f"{scratch}/.hub", "HF_HUB_OFFLINE": "1"}
        write_shards(Path(scratch), args.megabytes)
        dataset, tokenizer = HubDataset(scratch, "train", None), load_tokenizer(args.tokenizer)
        print("CPU-seconds and traffic of a rank, for each million tokens of its share")
        for ranks in args.ranks:
            figures = measure(dataset, tokenizer, ranks, args.rows, args.steps)
            results.append({"ranks": ranks} | figures)
            print(f"{ranks:>4} ranks:", ", ".join(f"{name} {value:.3g}" for name, value in figures.items()), flush=True)
    few, many = (
        statistics.median(result["mean"] for result in results if result["ranks"] == choose(args.ranks))
        for choose in (min, max)
    )
    met = many <= 1.25 * few
    print(f"{'ok    ' if met else 'MISSED'} {max(args.ranks)} over {min(args.ranks)} ranks: {many / few:.2f}")
    if args.out:
        write_atomically(args.out, json.dumps({"settings": sys.argv[1:], "results": results}, indent=2) + "\n")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
