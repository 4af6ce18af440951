import pytest

from sidecar.core.launches import Installation, Launch
from sidecar.core.plans import GpuPlan
from sidecar.core.units import GIB
from sidecar.engines.registry import engine_for

VLLM, SGLANG = engine_for("vllm"), engine_for("sglang")
EARLY = {"VLLM_INIT_SNAPSHOT_BEFORE_NCCL": "1"}


def launch(flags="", version="0.20.2", env=None, engine="vllm", **installed):
    installed = {"interpreter": "/v/bin/python", "regime": VLLM.installation_of_version(version).regime, **installed}
    return Launch(
        engine=engine,
        launcher="native",
        args=engine_for(engine).read_arguments(["m", *flags.split()], lambda _: None),
        env=env or {},
        installation=Installation(version=version, **installed),
        takes_value=True,
    )


@pytest.mark.parametrize(
    ("regime", "versions"),
    [
        ("A", "0.8.5.post1 0.9.0 0.9.0.1"),
        ("B", "0.9.1 0.10.2"),
        ("C1", "0.11.0rc1 0.19.1"),
        ("C2", "v0.20.0 0.20.2rc1.dev9+g01d4 0.26"),
        ("C3", "0.27.0+cu130 0.33.9"),
        ("D", "0.34.0 1.0.0"),
        (None, "latest nightly 0.1.dev123+gabc 0.0.0 7 1..2"),
    ],
)
def test_regimes(regime, versions):
    assert {VLLM.installation_of_version(version).regime for version in versions.split()} == {regime}


@pytest.mark.parametrize(
    ("case", "regime", "default"),
    [
        (launch(version="0.19.0"), "C1", 0.9),
        (launch(), "C2", 0.92),
        (launch(version="0.35.0"), "D", None),
        (launch("--kv-cache-memory-bytes 1G", "0.35.0"), "C3", 0.92),
        (launch(env=EARLY), "C2", 0.92),
        (launch(env=EARLY, reads_early_snapshot=True), "B", 0.92),
        (launch(reads_early_snapshot=True), "C2", 0.92),
        (launch(version=None), None, 0.9),
    ],
)
def test_the_rules_that_a_launch_follows(case, regime, default):
    assert (VLLM.regime(case), VLLM.default_value(case, 24 * GIB)) == (regime, default)


@pytest.mark.parametrize(
    ("case", "count"),
    [
        (launch(), 0),
        (launch("-tp 8"), 1),
        (launch("-tp 8 -ep"), 2),
        (launch("-tp 2 -pp 2"), 2),
        (launch("-tp 2", "0.13.0"), 2),
        (launch("-tp 4 -dcp 2"), 2),
        (launch("--tp 2", "0.5.10", engine="sglang"), 1),
    ],
)
def test_communicators(case, count):
    assert engine_for(case.engine).communicators(case) == count


def test_what_an_engine_sets_for_nccl_yields_to_the_launch():
    assert VLLM.nccl_env(launch(version="0.10.1.1")) == {"NCCL_CUMEM_ENABLE": "0"}
    assert VLLM.nccl_env(launch(version="0.10.2")) == {}
    assert SGLANG.nccl_env(launch(engine="sglang", env={"NCCL_NVLS_ENABLE": "1"})) == {"NCCL_CUMEM_ENABLE": "0"}


@pytest.mark.parametrize(
    ("case", "pins", "releases"),
    [
        (launch("-tp 8"), True, True),
        (launch("--distributed-executor-backend mp"), True, True),
        (launch(), False, True),
        (launch("-tp 2 --kv-offloading-size 8"), True, False),
        (launch("-tp 2 -dp 2"), False, False),
        (launch("-tp 2 --nnodes 2"), False, False),
        (launch("-tp 2 --device-ids 1,2"), False, False),
        (launch("-tp 2 --distributed-executor-backend ray"), False, False),
        (launch("-tp 2", env={"VLLM_WORKER_MULTIPROC_METHOD": "fork"}), False, False),
        (launch("--tp 2", engine="sglang"), False, False),
    ],
)
def test_where_the_guard_can_act(case, pins, releases):
    engine = engine_for(case.engine)
    assert (engine.pin_obstacle(case) is None, engine.release_obstacle(case) is None) == (pins, releases)


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        (launch(env={"CUDA_DEVICE_MAX_CONNECTIONS": "8"}), "8 is CUDA's default"),
        (launch(env=EARLY), "does nothing"),
        (launch(env=EARLY, plugins={"patcher": "1"}), "unless a plugin"),
        (launch(env=EARLY, reads_early_snapshot=True), "frees no memory"),
        (launch(env={"NCCL_P2P_DISABLE": "1"}), "on one GPU"),
        (launch(env={"VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS": "1"}), "default"),
        (launch("--config=f.yaml"), "two words"),
    ],
)
def test_settings_that_do_nothing(case, advice):
    (said,) = VLLM.findings(case, [])
    assert advice in said.text


@pytest.mark.parametrize(
    "case",
    [
        launch(env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
        launch(env=EARLY, interpreter=None),
        launch("-tp 2", env={"NCCL_P2P_DISABLE": "1"}),
        launch("--config unreadable.yaml", env={"NCCL_P2P_DISABLE": "1"}),
        launch(version="0.19.0", env={"VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS": "1"}),
    ],
)
def test_no_advice_where_a_setting_may_work(case):
    assert VLLM.findings(case, []) == []


def test_sglang_keeps_10_gib_on_a_large_card():
    assert SGLANG.default_value(launch("--chunked-prefill-size 2048", engine="sglang"), 81_079 * 2**20) == 0.874


@pytest.mark.parametrize(("check", "codes"), [("1", ["unbalanced"]), ("False", [])])
def test_sglang_aborts_on_unequal_cards_unless_its_check_is_off(check, codes):
    cards = [
        GpuPlan(index=at, total=24 * GIB, free=size * GIB, available=size * GIB) for at, size in enumerate((20, 23))
    ]
    case = launch(engine="sglang", env={"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": check})
    assert [finding.code for finding in SGLANG.findings(case, cards)] == codes
