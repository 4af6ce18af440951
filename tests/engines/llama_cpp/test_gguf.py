"""Reading a GGUF header: sound files, and those that are not."""

import os
import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.core.demand import SizeUnknown
from sidecar.core.units import MIB
from sidecar.engines.llama_cpp import files
from sidecar.engines.llama_cpp.gguf import read_header
from sidecar.sim.gguf import write_gguf
from sidecar.state.store import Store
from tests.support.ggufs import MODELS, keys_and_tensors, sized, small_gguf, unhindered


def start(tensors=0, keys=1, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def cause(path):
    demand = sized(f"-m {path}")
    assert unhindered(demand).total == 0
    return demand.unknown


def test_a_header_with_a_large_vocabulary_is_read_in_little_memory(tmp_path):
    keys, tensors = keys_and_tensors("llama", words=262_000 - 259)
    keys["tokenizer.ggml.merges"] = ["▁some ▁merge"] * 500_000
    keys["tokenizer.chat_template"] = "x" * 3 * MIB
    path = write_gguf(tmp_path / "m.gguf", keys, tensors)
    tracemalloc.start()
    header = read_header(str(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (header.architecture, header.vocabulary, header.keys["attention.head_count_kv"]) == ("llama", 262_000, 2)
    assert header.others["token_embd.weight"] == 262_000 * 256 * 4
    assert header.blocks[3]["ffn_up.weight"] == 256 * 512 * 4
    assert peak < 4 * MIB


def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    reads, path = [], tmp_path / "m.gguf"
    monkeypatch.setattr(files, "read_header", lambda path: reads.append(path) or read_header(path))

    def cache_mib():
        return unhindered(sized(f"-m {path} -c 8192", store=Store(str(tmp_path / "state")))).cards[0].cache / MIB

    small_gguf(path)
    assert ([cache_mib(), cache_mib()], len(reads)) == ([16, 16], 1)
    small_gguf(path, block_count=8)
    assert ([cache_mib(), cache_mib()], len(reads)) == ([32, 32], 2)
    path.write_bytes(b"not a model")
    assert ([cache_mib(), cache_mib()], len(reads)) == ([0, 0], 3)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is not a GGUF file"),
        (b"GGUF", "is truncated"),
        (start(version=1), "has GGUF version 1"),
        (start(version=0x03000000), "has GGUF version 50331648"),
        (start(tensors=2**60), "is damaged"),
        (start(keys=2**60), "is damaged"),
        (start() + struct.pack("<Q", 2**62), "a name of"),
        (start() + text(b"k") + struct.pack("<I", 77), "a value of type 77"),
        (start() + text(b"k") + struct.pack("<IIQ", 9, 9, 1), "a value of type 9"),
        (start() + text(b"k") + struct.pack("<IIQ", 9, 8, 2**40), "strings"),
        (start(keys=2) + text(b"k") + struct.pack("<IIQ", 9, 4, 2**60), "a value that ends at"),
        (start(keys=2) + text(b"k") + struct.pack("<IQ", 8, 2**64 - 1), "a value that ends at"),
        (start() + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment"),
        (start(1, 0) + text(b"t") + struct.pack("<I", 2**31), "dimensions"),
        (start(0, 0), "describes no language model"),
    ],
)
def test_a_foreign_or_damaged_file_gives_its_cause(tmp_path, content, said):
    (tmp_path / "m.gguf").write_bytes(content)
    assert said in cause(tmp_path / "m.gguf")


@pytest.mark.parametrize("kept", [0.0001, 0.001, 0.5, 0.99, 0.998])
def test_a_download_that_stopped_is_truncated(tmp_path, kept):
    path = small_gguf(tmp_path / "m.gguf")
    os.truncate(path, int(path.stat().st_size * kept))
    assert f"{path} is truncated" in cause(path)


@pytest.mark.parametrize(
    "key", ["block_count", "context_length", "embedding_length", "attention.head_count_kv", "attention.key_length"]
)
def test_an_absurd_shape_is_not_taken_for_a_huge_model(tmp_path, key):
    keys, tensors = keys_and_tensors("llama")
    assert "its file" in cause(write_gguf(tmp_path / "m.gguf", keys | {f"llama.{key}": 2**32 - 1}, tensors))


def test_a_terabyte_of_nothing_ends_at_the_limit(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(start(keys=2) + (text(b"k") + struct.pack("<IIQ", 9, 8, 2**40)))
    os.truncate(path, 2**40)
    assert "is damaged" in cause(path)


def test_what_is_no_file_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in cause(tmp_path / "pipe")
    assert "Is a directory" in cause(tmp_path)
    assert "No such file" in cause(tmp_path / "none.gguf")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    paths = [small_gguf(folder / name, name, words=0) for name in MODELS]
    return [(path.read_bytes()[:16384], path.stat().st_size) for path in paths], folder / "changed.gguf"


EDGES = [struct.pack("<Q", number) for number in (0, 1, 9, 2**31, 2**32 - 1, 2**63, 2**64 - 1)]
PLACES = st.integers(0, 900) | st.integers(4000, 9000)  # among the keys, or among the tensors
CHANGES = st.lists(st.tuples(PLACES, st.binary(min_size=1, max_size=4) | st.sampled_from(EDGES)), max_size=3)


@settings(max_examples=400)
@given(st.integers(0, len(MODELS) - 1), CHANGES, st.none() | st.integers(0, 16384))
def test_a_changed_file_is_sized_or_refused(originals, model, changes, cut):
    (head, size), path = originals[0][model], originals[1]
    for at, data in changes:
        head = head[:at] + data + head[at + len(data) :]
    path.write_bytes(head)
    os.truncate(path, size if cut is None else cut)
    try:
        header = read_header(str(path))
        assert sum(header.others.values()) + sum(sum(block.values()) for block in header.blocks.values()) <= size
    except SizeUnknown as refusal:
        assert str(path) in str(refusal)
    demand, free = sized(f"-m {path}", 2), {0: 2**31, 1: 2**32}
    for usage in (demand.need(free), demand.start(free), demand.held_to(free, {0: 2**28})[1]):
        assert all(0 <= card.weights <= 2 * size and 0 <= card.total < 2**63 for card in usage.cards.values())
