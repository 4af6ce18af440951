"""vLLM of any age, SGLang or llama.cpp in one light process, which takes a simulated host's memory by their rules.

It shares no arithmetic with the planner. It prints "ready" once it listens, and takes its memory for load at a POST.
"""

import math
import os
import socket
import sys

from sidecar.sim.gpus import MIB, OutOfMemory, SimGpus

GIB = 1024 * MIB
ENGINE, WEIGHTS, TOKEN_BYTES, ACTIVATIONS, GROWTH = os.environ["STANDIN_MODEL"].split()
weights, token_bytes, activations, growth = int(WEIGHTS), int(TOKEN_BYTES), int(ACTIVATIONS), int(GROWTH)  # on a card
words = [part for word in sys.argv for part in word.split("=")]
host = SimGpus()
gpus = host.visible()


def option(name: str, default: float = 0) -> float:
    return float(words[words.index(name) + 1]) if name in words else default


def take(size: int) -> None:
    for gpu in gpus:
        host.allocate(gpu, size)


def start_vllm() -> int:
    is_inclusive, sizes_itself = ENGINE == "0.8.5", ENGINE == "0.35.0"
    value = option("--gpu-memory-utilization", 1 if sizes_itself else 0.9 if is_inclusive else 0.92)
    budgets = []
    for gpu in gpus:
        free, total = host.free(gpu), host.cards[gpu].total
        budget = math.ceil(value * total)
        if budget > free and not (is_inclusive or sizes_itself):
            sys.exit("refused")
        budgets.append(budget - (total - free) if is_inclusive else min(budget, free - GIB) if sizes_itself else budget)
    if min(budgets) - weights - activations < option("--max-model-len") * token_bytes:
        sys.exit("too little KV cache")
    take(min(budgets) - activations * sizes_itself)
    return growth + activations * sizes_itself


def start_sglang() -> int:
    budget = int(option("--mem-fraction-static") * min(map(host.free, gpus)))
    if budget - weights < option("--context-length") * token_bytes:
        sys.exit("too little KV cache")
    take(budget + activations)
    return growth


def start_llama_cpp() -> int:
    room = host.free(gpus[0]) - int(os.environ.get("LLAMA_ARG_FIT_TARGET", 1024)) * MIB - weights - activations
    tokens = int(option("-c")) or max(4096, min(131072, room // token_bytes // 256 * 256))
    if tokens * token_bytes > room and "-ngl" not in sys.argv:  # the real one would start, and run slowly
        sys.exit("layers moved to the CPU")
    take(weights + activations + tokens * token_bytes)
    return 0


def serve(to_come: int) -> None:
    with socket.create_server(("127.0.0.1", int(option("--port")))) as server:
        print("ready", flush=True)
        while True:
            with server.accept()[0] as client:
                if client.recv(65536).startswith(b"POST"):
                    take(to_come)
                    to_come = 0
                client.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")


try:
    take(host.cards[gpus[0]].context + host.cards[gpus[0]].nccl * (len(gpus) > 1))
    serve({"sglang": start_sglang, "llama.cpp": start_llama_cpp}.get(ENGINE, start_vllm)())
except OutOfMemory:
    sys.exit("out of memory")
