"""The planner against launches that real vLLM made on an H100."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest

from sidecar.core.launches import Changes
from sidecar.core.records import Seen, Stray
from sidecar.core.units import MIB
from sidecar.engines.log_facts import SIZE_FACTS
from sidecar.engines.logs import LogReader
from sidecar.engines.registry import engine_for
from sidecar.planner.plan import make_plan
from tests.support.planning import after, codes, gpu, inputs

VLLM = engine_for("vllm")
DATA = Path(__file__).parent.parent / "data" / "launches"
STRAYS = Seen(
    strays=[Stray(0, 1, "python3", "api_server", 588 * MIB), Stray(0, 2, "VLLM::EngineCore", "engine_core", 588 * MIB)]
)


@pytest.fixture
def recorded(tmp_path):
    shutil.copy(DATA / "model-config.json", tmp_path / "config.json")

    def read(name, **more):
        case = json.loads((DATA / f"{name}.json").read_text())
        total = case["total_bytes"] - case["reserved_bytes"]
        card = gpu(0, case["marks"]["launch"]["used"] * MIB, total, name="python", kind="other", capability=(9, 0))
        args = VLLM.read_arguments([str(tmp_path), *case["args"]], lambda path: None)
        size = VLLM.estimate_size(args, {}, "/", card=card, installation=VLLM.installation_of_version("0.20.2"))
        given = inputs([card], model_size=size, **{"guard": "off", **more})
        given.launch.args = args
        return given

    return read


@pytest.mark.parametrize(
    ("name", "tokens"), [("clean", 2_166_288), ("graphs", 65.83 * 2**30 / 32_768), ("foreign-harmless", 2_166_288)]
)
def test_launches_that_worked_are_left_alone_and_their_kv_foretold(recorded, name, tokens):
    plan = make_plan(recorded(name))
    assert (plan.verdict, plan.changes) == ("unchanged", Changes())
    assert plan.kv_tokens == pytest.approx(tokens, rel=0.002)
    assert plan.kv_tokens_range[0] < tokens < plan.kv_tokens_range[1] < 1.02 * plan.kv_tokens_range[0]


@pytest.mark.parametrize("name", ["foreign-refused", "kvbytes-refused"])
def test_refusals_are_foretold_with_the_free_memory_that_vllm_reported(recorded, name):
    plan = make_plan(recorded(name))
    assert (plan.verdict, codes(plan)[0]) == ("corrected", "refused")
    assert plan.gpus[0].available / 2**30 == pytest.approx(67.07, abs=0.02)


def test_the_refusal_for_strays_is_foretold_only_with_the_strays(recorded):
    given = recorded("stray-plugin-refused")
    assert make_plan(given).verdict == "unchanged"
    plan = make_plan(after(given, STRAYS))
    assert codes(plan)[0] == "refused"
    assert plan.gpus[0].available / 2**30 == pytest.approx(77.44, abs=0.1)


def test_with_the_guard_that_value_stays(recorded):
    given = after(recorded("stray-plugin-released", plugins={"stray": "0"}), STRAYS)
    given.settings.guard = "auto"
    assert make_plan(given).changes == Changes(guard="full", rescue=ANY)


def test_too_small_a_budget_is_foretold(recorded):
    plan = make_plan(recorded("kv-too-small"))
    assert (plan.verdict, plan.changes) == ("will_not_fit", Changes())
    assert "raise_it" in codes(plan)


@pytest.fixture
def current(tmp_path):
    """A launch of the recorded vLLM 0.35.0, on a card where others hold `held` MiB."""
    shutil.copy(DATA / "model-config.json", tmp_path / "config.json")

    def read(*flags, held=0, **more):
        card = gpu(0, held * MIB, 81_079 * MIB, name="VLLM::EngineCore", kind="model", capability=(9, 0))
        args = VLLM.read_arguments([str(tmp_path), "--enforce-eager", *flags], lambda path: None)
        size = VLLM.estimate_size(args, {}, "/", card=card, installation=VLLM.installation_of_version("0.35.0"))
        given = inputs([card], regime="D", model_size=size, **more)
        given.launch.args = args
        return given

    return read


def marks(name):
    return json.loads((DATA / f"{name}.json").read_text())["marks"]


def test_two_current_engines_on_a_card_are_foretold(current):
    first = make_plan(current("--gpu-memory-utilization", "0.49"))
    second = make_plan(current(held=marks("v035-shared")["first"]["used"]))
    for plan, tokens in ((first, 1_090_048), (second, 1_100_288), (make_plan(current()), 2_357_760)):
        assert (plan.verdict, plan.kv_tokens) == ("unchanged", pytest.approx(tokens, rel=0.02))
        assert plan.kv_tokens_range[0] <= tokens <= plan.kv_tokens_range[1]
    assert ("others_cost" in codes(first), "others_cost" in codes(second)) == (False, True)
    assert make_plan(current(held=marks("v035-pair")["first"]["used"])).verdict == "will_not_fit"


def test_the_tokens_that_the_guard_returned_to_a_current_engine_are_foretold(current):
    given, reader = current("--distributed-executor-backend", "mp", plugins={"stray": "0"}), LogReader()
    reader.feed((DATA / "v035-stray.log").read_bytes().partition(b"Shutting down")[0])
    facts = {name: value for name in SIZE_FACTS if (value := getattr(reader.facts, name)) is not None}
    given = after(given, Seen(strays=STRAYS.strays, ready_after=46.9, **facts))
    plan = make_plan(given)
    assert (plan.changes, plan.kv_tokens) == (Changes(guard="full", rescue=ANY), pytest.approx(2_357_760, rel=0.001))
    given.settings.guard = "pin"
    assert make_plan(given).kv_tokens == pytest.approx(2_319_360, abs=16)
