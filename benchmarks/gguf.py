"""How long it takes to size a llama.cpp model whose header is as large as they come."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.report import Row
from sidecar.core.launches import Command
from sidecar.core.readings import Gpu
from sidecar.core.settings import ModelSettings
from sidecar.core.units import GIB, MIB
from sidecar.launch.shapes import resolve
from sidecar.sim.gguf import write_gguf
from sidecar.state.store import Store

TOKENS, MERGES, LAYERS = 262_144, 514_906, 62
MOST_SECONDS = 0.2


def measure_gguf(bench: Bench) -> Iterator[Row]:
    shape = {"block_count": LAYERS, "context_length": 131072, "embedding_length": 5376, "attention.head_count": 32}
    keys = {"general.architecture": "llama", **{f"llama.{name}": value for name, value in shape.items()}}
    keys["tokenizer.ggml.tokens"] = [f"token{number}" for number in range(TOKENS)]
    keys["tokenizer.ggml.merges"] = [f"to ken{number}" for number in range(MERGES)]
    tensors = {f"blk.{layer}.part{part}.weight": [4 * MIB] for layer in range(LAYERS) for part in range(13)}
    model, runs = write_gguf(bench.scratch() / "large.gguf", keys, tensors), bench.scaled(5)
    stores = [Store(str(bench.scratch())) for _ in range(runs)]
    first, later = (min(_time(model, store) for store in stores) for _ in range(2))
    yield Row(
        f"Sizing a GGUF with {TOKENS:,} tokens",
        f"{first * 1000:.0f} ms, and {later * 1000:.1f} ms once it is on record",
        f"{MOST_SECONDS * 1000:.0f} ms",
        first < MOST_SECONDS,
        f"With {MERGES:,} merges and {len(tensors)} tensors, in the page cache; best of {runs}.",
    )


def _time(model: Path, store: Store) -> float:
    command = Command(argv=["llama-server", "-m", str(model)], env={}, cwd="/")
    cards = [Gpu(index=0, uuid="GPU-0", name="card", total=80 * GIB, free=80 * GIB)]
    began = time.perf_counter()
    demand = resolve(command, ModelSettings(), cards, store).demand
    if not demand or demand.unknown or not demand.need({0: cards[0].free}).total:
        raise RuntimeError("the model was not sized")
    return time.perf_counter() - began
