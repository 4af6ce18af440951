"""llama-swap from v251 to v277, and releases that the sidecar has not seen."""

import asyncio
import json
from itertools import combinations
from pathlib import Path

import aiohttp
import pytest
import yaml

from sidecar.core.errors import InputError
from sidecar.swap.api import SwapClient
from sidecar.swap.deriving import Derivation, Prefix
from sidecar.swap.source import ConfigSource
from tests.support.configs import load
from tests.support.mock_servers import MockServer

CASES = Path(__file__).parents[1] / "data/newer"
MODELS = "models: {a: {cmd: 'run ${PORT}'}, b: {cmd: 'run ${PORT}'}}\n"


def case(name):
    return load((CASES / f"{name}.yaml").read_text())


def overlaps(config):
    return {f"{a}+{b}" for a, b in combinations(config.models, 2) if b in config.routing.overlapping(a)}


@pytest.mark.parametrize("path", sorted(CASES.glob("ok-*")), ids=lambda path: path.stem)
def test_valid_config_loads_without_a_warning_and_is_derived_whole(path):
    derivation = Derivation(ConfigSource(str(path)), {})
    assert derivation.config.models and derivation.warnings == []
    assert yaml.safe_load(derivation.text({})[0]) == yaml.safe_load(path.read_text())


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("ok-capacity-unused", set()),
        ("ok-fit-selector", set()),
        ("ok-orphans", {"embed+chat", "embed+new", "embed+odd:7b"}),
        ("ok-orphans-empty", {"embed+chat"}),
        ("ok-orphans-own", {"embed+chat"}),
    ],
)
def test_overlap(name, pairs):
    assert overlaps(case(name)) == pairs


@pytest.mark.parametrize(
    ("name", "running", "requested", "stopped"),
    [
        ("ok-capacity", "big embed rerank", "mid", "embed rerank"),
        ("ok-capacity", "embed mid", "big", "embed"),
        ("ok-capacity", "big mid cpu", "huge", "big mid"),
        ("ok-capacity", "huge", "cpu", ""),
        ("ok-capacity-ties", "a b c", "pair", "c"),
        ("ok-capacity-ties", "a b c", "one", "a"),
        ("ok-capacity-ties", "left a", "right", "left"),
        ("ok-orphans", "embed new", "odd:7b", "new"),
    ],
)
def test_eviction(name, running, requested, stopped):
    assert case(name).routing.evicted(requested, running.split()) == set(stopped.split())


def test_a_model_that_fills_its_pool_overlaps_only_one_that_declares_nothing():
    assert case("ok-capacity").routing.overlapping("huge") == {"cpu"}


def test_new_keys_keep_aliases_and_preloading():
    config = case("ok-new-keys")
    assert (config.find("chat:fast").id, config.routing.preloaded) == ("chat", {"chat"})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bad-capacity-over", "line 11: model 'a': it needs more of 'gpu0'"),
        ("bad-capacity-pool", "line 11: model 'a': 'capacities' names 'gpu1', which is no pool"),
        ("bad-log-both-in-list", "line 2: in 'logToStdout', both and none"),
    ],
)
def test_what_no_release_loads_is_refused(name, cause):
    with pytest.raises(InputError, match=cause):
        case(name)


@pytest.mark.parametrize(("name", "cause"), [("bad-capacity-fraction", "whole number"), ("bad-self-alias", "v274")])
def test_what_only_older_releases_load_is_a_warning(name, cause):
    assert [cause in warning for warning in case(name).warnings] == [True]


@pytest.mark.parametrize(
    ("pools", "model", "cause"),
    [
        ("{}", "", "at least one entry under 'pools'"),
        ("{g: 0}", "", "whole number, 1 or more"),
        ("{g: 4}", "capacities: {g: 1.5}", "whole number, 0 or more"),
        ("{g: 4}", "capacities: {g: -1}", "whole number, 0 or more"),
        ("{g: 4}", "capacities: [g]", "must be a mapping"),
        ("{g: 4}", "evict_cost: dear", "'evict_cost' must be a whole number"),
    ],
)
def test_capacity_errors(pools, model, cause):
    router = f"routing: {{router: {{use: capacity, settings: {{capacity: {{pools: {pools}}}}}}}}}\n"
    with pytest.raises(InputError, match=cause):
        load(f"{router}models:\n  a:\n    cmd: run ${{PORT}}\n    {model}\n")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (MODELS + "warmPool: {size: 2}", "'warmPool'"),
        (MODELS + "logToStdout: proxy,audit", "'logToStdout'"),
        (MODELS + "logToStdout: [proxy]", "'logToStdout'"),
        (MODELS + "routing: {scheduler: {use: fair}}", "'fair'"),
        (MODELS + "routing: {router: {use: vram}}", "'vram'"),
        (MODELS + "matrix: {sets: {s: 'a & +auto:small'}}", "'auto:small'"),
        (MODELS + "groups: {g: {members: [a], sticky: true}}", "'sticky'"),
        (MODELS.replace("'}", "', sleepAfter: 5m}"), "'sleepAfter'"),
        (MODELS.replace("'}", "', cmdSleep: 'nap ${PID}'}"), "'cmdSleep'"),
    ],
)
def test_what_is_not_known_is_warned_of_once_and_kept(tmp_path, text, named):
    (tmp_path / "c.yaml").write_text(text)
    derivation = Derivation(ConfigSource(str(tmp_path / "c.yaml")), {})
    derived, wanted = yaml.safe_load(derivation.text({"a": Prefix(["wrap"])})[0]), yaml.safe_load(text)
    wanted["models"]["a"]["cmd"] = "wrap --model a -- run ${PORT}"
    assert derived == wanted
    assert [named in warning for warning in derivation.warnings] == [True]


def test_under_an_unknown_router_any_models_overlap_and_none_is_a_companion():
    routing = load(MODELS + "routing: {router: {use: vram}}\nhooks: {on_startup: {preload: [a]}}").routing
    assert (routing.overlapping("a"), routing.evicted("a", ["b"])) == ({"b"}, set())
    assert routing.companions("a", [frozenset("ab")]) == set()


def event(kind, data):
    return f"event:message\ndata:{json.dumps({'type': kind, 'data': json.dumps(data)})}\n\n"


@pytest.mark.parametrize(
    "stream",
    [
        event("logData", {"source": "proxy", "data": "modelStatus"})
        + event("modelStatus", [{"id": "a", "state": "ready"}]),
        event("inflight", {"operation": "snapshot"})
        + event("modelStatus", [{"id": "a", "state": "ready", "readySince": "2026-11-01T10:00:00Z"}]),
    ],
    ids=["v250", "v259"],
)
def test_states_and_logs_come_from_the_routes_that_both_releases_have(stream):
    async def follow(url):
        async with aiohttp.ClientSession() as session:
            client = SwapClient(session, url)
            return [each async for each in client.states()], b"".join([chunk async for chunk in client.log("a")])

    with MockServer(body=stream.encode()) as swap:
        assert asyncio.run(follow(swap.url)) == ([{"a": "ready"}], stream.encode())
    assert swap.paths == ["/api/events", "/logs/stream/a"]
