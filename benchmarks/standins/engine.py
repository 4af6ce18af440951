"""The lightest thing that passes for `vllm serve`: it says when it started, forks workers, and answers on its port.

STANDIN_USERS    the file through which the stand-in NVML shows each worker's memory
STANDIN_LINGER   seconds for which the workers hold their memory after the server has ended
STANDIN_BRIEF    end at once
"""

import os
import sys
import time

os.write(1, b"started at %f\n" % time.monotonic())
if "STANDIN_BRIEF" in os.environ:
    os._exit(0)

import socket  # noqa: E402
import struct  # noqa: E402

USER = struct.Struct("QQ")  # a PID and its bytes
HELD = 21 * 2**30
METRICS = (  # about as long as vLLM's
    b'vllm:cache_config_info{block_size="16",gpu_memory_utilization="0.9",num_gpu_blocks="20000"} 1.0\n'
    b'vllm:request_success_total{finished_reason="stop",model_name="m"} 12.0\n'
    + b"".join(b'vllm:e2e_request_latency_seconds_bucket{le="%d",model_name="m"} 12.0\n' % n for n in range(600))
)


def option(name: str) -> int:
    return int(sys.argv[sys.argv.index(name) + 1])


def show(rank: int, pid: int, size: int) -> None:
    with open(os.environ["STANDIN_USERS"], "r+b") as users:
        os.pwrite(users.fileno(), USER.pack(pid, size), rank * USER.size)


def work(rank: int, lifeline: int) -> None:
    with open("/proc/self/comm", "w") as name:
        name.write("VLLM::Worker_TP")
    show(rank, os.getpid(), HELD)
    os.read(lifeline, 1)
    time.sleep(float(os.environ.get("STANDIN_LINGER", 0)))
    os.write(1, b"freed at %f\n" % time.monotonic())
    show(rank, 0, 0)


def serve() -> None:
    with socket.create_server(("127.0.0.1", option("--port"))) as server:
        os.write(1, b"INFO:     Application startup complete.\n")
        while True:
            try:
                with server.accept()[0] as client:
                    body = METRICS if client.recv(65536).startswith(b"GET /metrics") else b""
                    client.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            except ConnectionError:
                continue


lifeline, server_end = os.pipe()
for rank in range(option("--tensor-parallel-size")):
    if os.fork() == 0:
        os.close(server_end)
        work(rank, lifeline)
        os._exit(0)
serve()
