"""A simulated `llama-server`, for the files that `SimHost.gguf` writes. It shares no arithmetic with the planner.

On each card it takes a CUDA context, its layers with their KV cache, and 100 MiB of buffers. `--fit` acts as the real
one does: it cuts a context that `-c` does not fix, then moves layers to the CPU unless `-ngl` fixes them.
"""

import argparse
import json
import os
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate

from sidecar.sim.gpus import MIB, OutOfMemory, SimGpus

LAYER_TOKEN_BYTES = 4096
BUFFERS = 100 * MIB
SHORTEST_CONTEXT = 4096


def _options() -> argparse.Namespace:
    parser, env = argparse.ArgumentParser(allow_abbrev=False), os.environ
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-c", "--ctx-size", type=int, default=env.get("LLAMA_ARG_CTX_SIZE"))
    parser.add_argument("-ngl", "--n-gpu-layers", type=int, default=env.get("LLAMA_ARG_N_GPU_LAYERS"))
    parser.add_argument("-ts", "--tensor-split")
    parser.add_argument("-fit", "--fit", default="on")
    parser.add_argument("-fitt", "--fit-target", default=env.get("LLAMA_ARG_FIT_TARGET", "1024"))
    parser.add_argument("--port", type=int, default=8080)
    return parser.parse_known_args()[0]


def _by_shares(layers: int, shares: list[float]) -> list[int]:
    ends = [round(layers * end / sum(shares)) for end in accumulate(shares)]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def _load(options: argparse.Namespace, host: SimGpus) -> dict[str, int]:
    with open(options.model, "rb") as file:
        head = file.read(4096)
    layers, trained = (
        int.from_bytes(head.partition(key)[2][4:8], "little") for key in (b".block_count", b".context_length")
    )
    weights, gpus = os.path.getsize(options.model) // layers, host.visible()
    for gpu in gpus:
        host.allocate(gpu, host.cards[gpu].context)
    free = [host.free(gpu) for gpu in gpus]
    targets = [int(text) for text in re.split("[,/]", options.fit_target)]
    targets = targets * len(gpus) if len(targets) == 1 else [*targets, *[1024] * len(gpus)]
    room = [size - target * MIB - BUFFERS for size, target in zip(free, targets, strict=False)]

    on_gpus = min(layers, layers if options.n_gpu_layers is None else options.n_gpu_layers) if gpus else 0
    cells = options.ctx_size or trained
    if options.fit == "on" and options.ctx_size is None and on_gpus:
        waste = (len(gpus) + 1) * weights // 2 if len(gpus) > 1 else 0
        fitting = (sum(room) - waste - on_gpus * weights) // (on_gpus * LAYER_TOKEN_BYTES) // 256 * 256
        cells = min(cells, max(SHORTEST_CONTEXT, fitting))
    layer = weights + cells * LAYER_TOKEN_BYTES
    shares = [float(text) for text in options.tensor_split.split(",")] if options.tensor_split else [*map(float, free)]
    counts = _by_shares(on_gpus, shares)
    may_move = options.fit == "on" and options.n_gpu_layers is None and not options.tensor_split
    if may_move and any(count * layer > size for count, size in zip(counts, room, strict=True)):
        counts = []
        for size in reversed(room):
            counts.insert(0, min(on_gpus - sum(counts), max(0, size // layer)))
    for gpu, count in zip(gpus, counts, strict=False):
        if count:
            host.allocate(gpu, count * layer + BUFFERS)
    return {"kv_tokens": cells, "gpu_layers": sum(counts)}


def main() -> None:
    options, host = _options(), SimGpus()
    host.register_engine()
    try:
        loaded = _load(options, host)
    except OutOfMemory as error:
        size = f"{error.wanted / MIB:.2f} MiB"
        sys.exit(f"ggml_backend_cuda_buffer_type_alloc_buffer: allocating {size}: cudaMalloc failed: out of memory")
    answer = json.dumps(loaded | {"default_generation_settings": {"n_ctx": loaded["kv_tokens"]}}).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", options.port), Handler)
    print("srv  llama_server: model loaded", flush=True)
    server.serve_forever()
