import re
import shutil
import subprocess
from pathlib import Path
from typing import get_args

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from sidecar.core.plans import Plan, Utilization
from sidecar.core.readings import Holder, ProcessId
from sidecar.core.records import LaunchRecord, Seen
from sidecar.core.status import Alert, AlertKind, GpuStatus, ModelStatus, Share, Status
from sidecar.daemon.metrics import render_metrics
from sidecar.daemon.shared import Counters
from tests.support.http import request

PROJECT = Path(__file__).parents[2]
RULES = PROJECT / "examples" / "prometheus-rules.yaml"
ODD = 'a"b\\n\nc{d}é'


def samples_of(text):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, *sorted(sample.labels.items())): sample.value for sample in samples}
    assert len(values) == len(samples), "a series appears twice"
    return values


@pytest.fixture
def text():
    plan = Plan(model=ODD, verdict="corrected", utilization=Utilization(requested=0.9, planned=0.8))
    launch = LaunchRecord(
        model=ODD, time=5, boot="", began=0, leader=ProcessId(1, 0), plan=plan, seen=Seen(ready_after=9)
    )
    holders = [Holder(pid=pid, name="worker", bytes=10, kind="model", model=ODD) for pid in (1, 2)]
    holders.append(Holder(pid=3, name="unsized", bytes=None))
    shares = [Share(kind="outsider", bytes=4, name=name) for name in "ab"]
    status = Status(
        version="1",
        time=0,
        sample_age=1,
        gpus=[
            GpuStatus(index=0, uuid="GPU-0", name="card", total=100, free=80, holders=holders, shares=shares),
            GpuStatus(index=1, uuid="GPU-1", name="card", total=0, free=0, error="lost"),
        ],
        models={ODD: ModelStatus(state="ready", kv_tokens=7, launch=launch), "idle": ModelStatus()},
        alerts=[Alert(key=key, kind="intruder", gpu=0, message="", cure="") for key in "ab"],
    )
    return render_metrics(status, Counters()).decode()


def test_holders_add_up_and_unknown_values_are_left_out(text):
    values = samples_of(text)
    label = ("model", ODD.replace("\n", "\\n"))
    held = {series[1:]: value for series, value in values.items() if series[0] == "sidecar_gpu_held_bytes"}
    assert held == {(("gpu", "0"), ("kind", "model"), label): 20}
    assert values["sidecar_gpu_share_bytes", ("gpu", "0"), ("kind", "outsider"), ("model", "")] == 8
    assert values["sidecar_alerts", ("gpu", "0"), ("kind", "intruder"), ("model", "")] == 2
    assert values["sidecar_model_utilization_planned_ratio", label] == 0.8
    assert values["sidecar_gpu_up", ("gpu", "1")] == 0
    assert ("sidecar_gpu_free_bytes", ("gpu", "1")) not in values
    assert ("sidecar_model_kv_tokens", ("model", "idle")) not in values


def test_the_rules_use_only_real_metrics_and_cover_every_alert(text):
    expressions = " ".join(rule["expr"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"])
    used = set(re.findall(r"\bsidecar_\w+", expressions))
    assert used and used <= {series[0] for series in samples_of(text)}
    kinds = "|".join(re.findall(r'sidecar_alerts\{kind=~?"([^"]+)"', expressions))
    assert set(kinds.split("|")) == set(get_args(AlertKind))


def test_the_manual_lists_exactly_the_metrics(text):
    listed = re.findall(r"^\| `(sidecar_\w+)`", (PROJECT / "docs" / "http.md").read_text(), re.MULTILINE)
    assert set(listed) == {series[0] for series in samples_of(text)}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")
def test_promtool_accepts_the_metrics_and_the_rules(text):
    for arguments in (["metrics"], ["rules", RULES]):
        result = subprocess.run(["promtool", "check", *arguments], input=text.encode(), capture_output=True)
        assert result.returncode == 0, result


def test_the_daemon_serves_them(site):
    site.host.hold(1, 512)
    values = samples_of(request(f"{site.serve().url}/metrics")[1])
    assert values["sidecar_gpu_held_bytes", ("gpu", "1"), ("kind", "other"), ("model", "")] == 512 << 20
    assert values["sidecar_samples_total",] >= 1
    assert values["sidecar_nvml_up",] == values["sidecar_simulated",] == 1
