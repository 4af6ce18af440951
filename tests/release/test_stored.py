"""What users stored with the release opens whole, and gives the same plans.

Where a plan was corrected on purpose, `text/changed-plans.txt` shows how it differs from the release's. Rewrite that
file with `REWRITE_EXPECTED=1 pytest tests/release/test_stored.py -k same_plans`, and read its diff.
"""

import json
import re
import shutil
import sqlite3
from contextlib import closing

from sidecar.state.store import Store
from tests.release.hosts import DATA, assert_as_expected, without_guard_version
from tests.release.surface import launched
from tests.support.daemon import running_daemon
from tests.support.http import complete
from tests.support.llama_swap import running_llama_swap
from tests.support.mock_servers import MockServer
from tests.support.processes import free_ports


def differences(old, new, path=""):
    """What `old` holds and `new` does not. `new` may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for key in old for line in differences(old[key], new.get(key, "(gone)"), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for at, item in enumerate(old) for line in differences(item, new[at], f"{path}[{at}]")]
    return [] if old == new else [f"{path[1:]}: {json.dumps(old)} -> {json.dumps(new)}"]


def stored_json(host, name):
    return json.loads(host.stored(name).read_text())


def plans(host):
    result = host.run("plan", "--json", "--snapshot", host.stored("snapshot.json"))
    return json.loads(without_guard_version(host.as_recorded(result.stdout)))["models"]


def released_plans(host):
    return json.loads(without_guard_version(host.stored("plans.json").read_text()))["models"]


def served_value(url, model):
    status, text = complete(url, model)
    assert status == 200, text
    return json.loads(text)["gpu_memory_utilization"]


def test_the_state_and_the_snapshot_give_the_same_plans(host):
    released, now = released_plans(host), plans(host)
    for model, plan in released.items():
        del plan["reasons"]  # wording is for test_text.py
        for each in (plan, now[model]):
            each["findings"] = " ".join(sorted(finding["code"] for finding in each["findings"]))
        assert (now[model]["verdict"], now[model]["changes"]["guard"]) == (plan["verdict"], plan["changes"]["guard"])
    lines = ["How today's plans differ from those in plans.json:", *differences(released, now)]
    assert_as_expected("\n".join(lines) + "\n", host.stored("text/changed-plans.txt"))


def test_what_was_learned_and_probed_is_still_used(server):
    released, now = released_plans(server), plans(server)
    assert [plan["non_kv"]["source"] for plan in now.values()] == ["learned"] * 3
    assert now["edge"]["wanted_room"]["source"] == "learned"
    assert now["edge"]["utilization"]["planned"] < 0.9889  # at which it ran out of memory
    for figure in ("strays", "overhead"):
        assert [gpu[figure] for gpu in now["pair"]["gpus"]] == [gpu[figure] for gpu in released["pair"]["gpus"]]
    assert now["pair"]["gpus"][0]["strays"]["bytes"] > 0


def test_what_was_learned_moves_to_its_own_table_and_outlasts_its_launches(host):
    before = plans(host)
    with closing(sqlite3.connect(host.root / "state/state.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
        with database:
            other = (
                "INSERT INTO launches (model, time, open, record) SELECT 'other', time, 0, record FROM launches LIMIT 1"
            )
            database.executemany(other, [()] * 2100)
            database.execute("UPDATE launches SET open = 0")
        with closing(Store(str(host.root / "state"))) as store:
            store.prune(keep_days=0)
        assert database.execute("SELECT DISTINCT model FROM launches").fetchall() == [("other",)]
    assert plans(host) == before


def test_what_only_the_later_plans_still_held_is_taken_over(server):
    """The release kept the lessons of a pruned launch in the plans that followed it."""
    with closing(sqlite3.connect(server.root / "state/state.db")) as database, database:
        crash = """DELETE FROM launches WHERE model = 'edge' AND instr(CAST(seen AS TEXT), '"cause":"out_of_memory"')"""
        assert database.execute(crash).rowcount == 1
    released, now = released_plans(server)["edge"], plans(server)["edge"]
    assert (now["changes"], now["lessons"]["ran_out"]) == (
        now["changes"] | released["changes"],
        released["lessons"]["ran_out"],
    )


def test_every_launch_is_there_with_its_timeline_and_alerts(host):
    with (host.root / "settings.yaml").open("a") as settings:
        settings.write("keep_days: 36500\nprobe: false\n")
    with MockServer(404) as swap, running_daemon("--swap-url", swap.url, env=host.env) as daemon:
        now = json.loads(host.as_recorded(json.dumps([daemon.get("/launches")["launches"], daemon.get("/launches/1")])))
    assert differences(stored_json(host, "launches.json"), now[0]) == []
    first = stored_json(host, "first-launch.json")
    assert first["samples"] == now[1]["samples"] != []
    assert [alert["key"] for alert in first["alerts"]] == [alert["key"] for alert in now[1]["alerts"]]


def test_llama_swap_runs_the_stored_derived_config_and_launch_script(desktop, llama_swap_binary):
    derived = desktop.root / "state/llama-swap.yaml"
    derived.write_text(derived.read_text().replace("24100", str(free_ports(3))))
    planned = json.loads(desktop.run("plan", "chat", "--json").stdout)["utilization"]["planned"]
    with running_llama_swap(llama_swap_binary, derived, env=desktop.env) as swap:
        assert served_value(swap.url, "gpt-4o-mini") == planned < 0.92


def test_the_stored_launch_script_heeds_the_off_switch(server):
    assert server.run("off").returncode == 0
    with launched(server, "edge") as url:
        assert complete(url)[0] != 200  # as written, it runs out of memory
    assert server.run("on").returncode == 0
    with launched(server, "edge") as url:
        assert served_value(url, "edge") < 0.9889


def test_an_upgrade_leaves_the_derived_config_as_it_is(host):
    """A change would make llama-swap stop every model."""
    derived = host.root / "state/llama-swap.yaml"
    before = derived.read_text()
    assert host.run("render").returncode == 0
    assert derived.read_text() == before


def test_the_stored_units_name_commands_that_exist_and_can_be_removed(desktop):
    units = shutil.copytree(DATA / "units", desktop.root / "root/etc/systemd/system")
    text = "".join(file.read_text() for file in units.rglob("*") if file.is_file())
    calls = set(re.findall(r"/bin/sidecar (\w+)((?: --[\w-]+ \S+)+)", text))
    assert {command for command, _ in calls} == {"serve", "render"}
    for command, options in calls:
        usage = desktop.run(command, "--help").stdout
        assert all(flag in usage for flag in options.split()[::2])
    assert desktop.run("uninstall", "--yes", "--system", "--root", desktop.root / "root").returncode == 0
    assert [file for file in units.rglob("*") if file.is_file()] == [units / "llama-swap.service"]
