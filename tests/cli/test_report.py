"""`sidecar report`, read back through a Markdown parser."""

import os
import time
from contextlib import closing

import pytest
from markdown_it import MarkdownIt

from sidecar.core.readings import Holder, ProcessId
from sidecar.core.records import GpuSeen, LaunchRecord, Seen, Stray
from sidecar.core.units import MIB
from sidecar.diagnosis.report import Markdown
from sidecar.state.store import Store
from tests.support.http import request
from tests.support.processes import run_sidecar, wait_for

PARSER = MarkdownIt("commonmark").enable("table")
PATCHER = """
def register():
    print("Genesis Results: 27 applied, 3 skipped, 0 failed", flush=True)
"""


def report(site, model="m", **env):
    done = run_sidecar("report", model, env=site.host.env | env)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def section(text, title):
    return text.partition(f"### {title}")[2].partition("\n### ")[0]


def rows(text):
    """Each table row's cells, as they would be shown."""
    found, in_row = [], False
    for token in PARSER.parse(text):
        if token.type in ("tr_open", "tr_close"):
            in_row = token.type == "tr_open"
            found += [[]] * in_row
        elif in_row and token.type == "inline":
            found[-1].append("".join(child.content for child in token.children))
    return found


def watched_start(site, **env):
    """Returns the engine's address once its whole start is on record."""
    url = site.add_model("m", tp=2, value=0.7, SIM_STEP_SECONDS=1, **env)
    daemon = site.serve()
    site.launch("m", output=site.enter((site.host.folder / "log").open("wb")))
    with closing(Store(str(site.state))) as store:
        daemon.until(lambda: any("after_kv_cache" in each.seen.holders for each in store.launches()), "the start")
    return url


def put_on_record(seen, model="m"):
    record = LaunchRecord(
        model=model, time=time.time(), boot="earlier", began=1.0, launched=2.0, leader=ProcessId(1, 0)
    )
    with closing(Store(os.environ["SIDECAR_STATE_DIR"])) as store:
        store.save_seen(store.add_launch(record), seen)


def ranks(*mebibytes):
    return {gpu: [Holder(pid=10 + gpu, name="w", bytes=size * MIB, launch=1)] for gpu, size in enumerate(mebibytes)}


def test_it_tells_an_outsider_from_stray_contexts(site):
    site.write_settings(probe=True, guard="off")
    site.host.plugin("strays")
    site.host.plugin("genesis", source=PATCHER, version="7.1")
    desktop = site.host.hold(1, 1500, name="Xorg", graphics=True)
    watched_start(site)
    text = report(site)
    strays, outsider = section(text, "Verdict").strip().splitlines()
    assert "GPU0 holds 990 MiB extra: another process's stray CUDA context.** First seen before the load" in strays
    assert "VLLM::EngineCore" in strays
    assert "GPU1 holds 1.46 GiB extra: an outsider.** It was there before the engine started" in outsider

    headings, *memory = rows(section(text, "Memory by process"))
    assert headings[4:] == ["Before the load (MiB)", "After the weights (MiB)", "After the KV cache (MiB)"]
    assert ["GPU1", f"Xorg (pid {desktop.pid})", "desktop", *["1,500"] * 4] in memory
    assert [row[-1] for row in memory if row[2] == "stray"] == ["330"] * 3
    own = [int(cell.replace(",", "")) for cell in next(row for row in memory if row[2] == "rank")[4:]]
    assert own == sorted(set(own))
    assert ["Plugins", "genesis=7.1 strays=1.0"] in rows(text)
    assert ["Engine", "vllm 0.20.2"] in rows(text)
    assert rows(section(text, "Probe"))[2][:3] == ["1", "GPU1", "300"]
    assert "PHB" in section(text, "GPUs and topology")
    assert "GPU KV cache size" in section(text, "The engine's memory lines")
    assert "27 applied, 3 skipped" in section(text, "The engine's memory lines")


def test_an_even_start_and_what_came_later(site):
    url = watched_start(site)
    assert "**No imbalance**" in section(report(site), "Verdict")
    request(f"{url}/sim/stray?rank=1&device=0&mib=800")
    wait_for(
        lambda: "800 MiB extra: another process's stray CUDA context.** First seen after it was ready" in report(site)
    )
    request(f"{url}/sim/grow?rank=1&mib=600")
    wait_for(lambda: "GPU1 holds 600 MiB extra: the rank itself.** First seen at its peak" in report(site))


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [
        (
            Seen(
                holders={
                    "before_load": ranks(400, 400),
                    "after_weights": ranks(2900, 2400),
                    "after_kv_cache": ranks(9500, 9000),
                }
            ),
            "GPU0 holds 500 MiB extra: the rank itself.** First seen after the weights",
        ),
        (Seen(holders={"after_weights": ranks(5000, 2400), "after_kv_cache": ranks(9000, 9020)}), "No imbalance"),
        (Seen(holders={"after_kv_cache": ranks(9000)}), "it runs on one GPU"),
        (Seen(holders={"after_weights": ranks(5000, 2400)}, watched_start=True), "not seen to finish"),
        (
            Seen(strays=[Stray(0, 7, "core", "engine_core", 330 * MIB)]),
            "stray CUDA context.** First seen during the start",
        ),
        (Seen(holders={"after_kv_cache": {0: [Holder(pid=7, name="w", bytes=None)]}}), "no memory by process"),
        (Seen(outcome="failed_start", cause="bad_flag"), "before it was seen to hold any GPU memory"),
        (Seen(ready_after=0.0), "watched, but not from the start"),
        (Seen(gpus=[GpuSeen(index=0, total=1, at_ready=MIB, peak=900 * MIB)]), "Nobody watched this start"),
    ],
)
def test_verdicts(site, seen, verdict):
    put_on_record(seen)
    assert verdict in section(report(site), "Verdict")


def test_a_launch_that_nobody_watched(site):
    url = site.add_model("m", tp=2)
    site.host.hold(0, 2048, name="trainer")
    site.launch("m")
    wait_for(lambda: request(f"{url}/health")[0] == 200, "the start")
    site.host.plugin("later", stray=False)
    text = report(site)
    assert "GPU0 holds 2.00 GiB extra: an outsider" in text
    assert "Nobody watched this start" in text
    assert "No reading is on record for: before the load, after the weights, after the KV cache." in text
    assert "The sidecar changed: `value 0.9 -> 0.8" in text
    assert ["Plugins", "none"] in rows(text)
    assert "Changed since, or not readable now: plugins." in text


def test_a_model_that_was_never_launched(site):
    site.write_settings(probe=True)
    site.add_model("m")
    site.host.hold(0, 700, name="trainer")
    text = report(site)
    assert "no launch to judge" in text
    assert "No result is cached" in text
    assert "vllm serve" in section(text, "Command")
    assert [row[-1] for row in rows(section(text, "Memory"))] == ["Now (MiB)", "700", "700"]
    assert "No result is cached" in report(site), "a report must not probe"

    site.host.fault("no-driver")
    assert "No GPU can be read now" in report(site)
    assert run_sidecar("report", "unheard-of", env=site.host.env).returncode == 2


def test_secrets_and_homes_are_masked(site):
    env = {"HF_TOKEN": "plain-words-1", "VLLM_CACHE_ROOT": "/home/ada/cache"}
    flags = ["--api-key", "plain-words-3", "--download-dir", "/srv/people/ada/models"]
    site.add_model("m", *flags, VLLM_PROXY="http://ada:plain-words-2@proxy", **env)
    site.write_config(apiKeys=["plain-words-4"])
    text = report(site, HOME="/srv/people/ada")
    assert "~/models" in text
    assert "VLLM_CACHE_ROOT=~/cache" in text
    put_on_record(Seen(lines=["saw plain-words-1, plain-words-3 and plain-words-4 in /home/ada/x"]))
    text += report(site, HOME="/srv/people/ada")
    assert "saw ***, *** and *** in ~/x" in text
    assert "plain-words" not in text
    assert "ada" not in text.replace(str(site.host.folder), "")


@pytest.mark.parametrize(
    ("text", "masked"),
    [("/root/.cache", "~/.cache"), ("/rootfs/x", "/rootfs/x"), ("-v /home/a.b:/m", "-v ~:/m"), ("/a/b", "/a/b")],
)
def test_only_whole_homes_are_masked(text, masked):
    assert Markdown([], ["/", ""]).masked(text) == masked


def test_users_text_stays_text(site):
    model, name, line = "a`b|<i>c", "`<img src=x>` | **b** \\| [l](u)", "``` <script>alert(1)</script>"
    holders = {0: [Holder(pid=7, name=name, bytes=900 * MIB)], 1: []}
    failure = {"outcome": "failed_start", "cause": "bad_flag", "detail": "````\n# <b>big</b>"}
    put_on_record(Seen(holders={"after_kv_cache": holders}, lines=["```", line], **failure), model)
    text = report(site, model)
    html = PARSER.render(text)
    assert not any(tag in html for tag in ("<img", "<script", "<i>", "<b>", "<a ", "<h1"))
    assert "<code>a`b|&lt;i&gt;c</code>" in html
    assert ["GPU0", f"{name} (pid 7)", "outsider", "900"] in rows(text)
    assert PARSER.parse(text)[-1].content == f"```\n{line}\n"
