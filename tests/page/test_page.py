"""The page in Chromium, against the real daemon on a simulated host."""

import os
import re
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.daemon import running_daemon
from tests.support.http import request
from tests.support.processes import SIDECAR, free_port, started

expect = pytest.importorskip("playwright.sync_api").expect

TAG = "<img src=x id=pwn>"
NARROW = {"width": 360, "height": 640}


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def headline(page):
    return region(page, "Verdict").get_by_role("heading", level=2)


def bar(page, gpu):
    return page.get_by_role("button", name=re.compile(f"^GPU{gpu} ")).get_by_role("img")


def configure(host, model, *flags):
    """Puts one vLLM entry in llama-swap's config, and gives its command."""
    command = [host.vllm, "serve", host.model("m", 4000), *flags, "--port", free_port()]
    Path(os.environ["SIDECAR_SWAP_CONFIG"]).write_text(
        f"models:\n  '{model}':\n    cmd: {' '.join(map(str, command))}\n    proxy: http://127.0.0.1:{command[-1]}\n"
    )
    return command


@contextmanager
def launched(host, model, command, *options):
    argv = [*SIDECAR, "exec", "--model", model, *options, "--", *command]
    env = host.env | {"SIM_STEP_SECONDS": "0.5"}
    with (host.folder / f"{uuid4()}.log").open("wb") as log, started(argv, env=env, stdout=log, stderr=log):
        yield


@pytest.fixture(autouse=True)
def quick_samples(isolated):
    Path(os.environ["SIDECAR_CONFIG"]).write_text("sample_interval: 0.5\nprobe: false\nguard: 'off'\n")


def test_an_empty_host_is_well_and_says_that_it_is_simulated(sim, page):
    with running_daemon(env=sim().env) as daemon:
        page.goto(daemon.url)
        expect(headline(page)).to_have_text("All is well")
        expect(page).to_have_title(re.compile("^All is well"))
        expect(page.get_by_role("banner")).to_contain_text("Simulated host")
        expect(region(page, "Models")).to_contain_text("No models yet")
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_a_model_is_shown_with_its_engine_as_people_spell_it(sim, page):
    host = sim()
    configure(host, "chat")
    with running_daemon(env=host.env) as daemon:
        page.goto(daemon.url)
        expect(region(page, "Models").get_by_text("vLLM", exact=True)).to_be_visible()


def test_it_updates_live_and_keeps_focus_scroll_and_open_panels(sim, page):
    host = sim(8)
    holder = host.hold(7, 1024, name="trainer")
    page.set_viewport_size({"width": 900, "height": 300})
    with running_daemon(env=host.env) as daemon:
        page.goto(daemon.url)
        expect(bar(page, 7)).to_have_accessible_name(re.compile(r"trainer, 1\.00\sGiB"))
        for _ in range(8):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        processes = page.get_by_role("group", name="Processes on GPU7")
        expect(processes).to_contain_text(str(holder.pid))
        scrolled = page.evaluate("scrollY")
        assert scrolled > 0

        holder.grow(5120)
        expect(processes).to_contain_text("6.00 GiB")
        expect(page.get_by_role("button", expanded=True)).to_be_focused()
        assert page.evaluate("scrollY") == scrolled
        drawn = bar(page, 7).locator(".outsider").bounding_box()["width"] / bar(page, 7).bounding_box()["width"]
        assert drawn == pytest.approx(6 / 23.56, abs=0.01)


def test_it_survives_a_restart_of_the_daemon(sim, page):
    host, port = sim(), free_port()
    with running_daemon(env=host.env, port=port) as daemon:
        page.goto(daemon.url)
        page.get_by_role("button", name="GPU0").click()
    expect(headline(page)).to_have_text("The daemon does not answer")
    expect(page.get_by_role("banner")).to_contain_text("Disconnected")
    expect(bar(page, 0)).to_be_visible()

    host.hold(0, 512, name="newcomer")
    with running_daemon(env=host.env, port=port):
        expect(page.get_by_role("group", name="Processes on GPU0")).to_contain_text("newcomer")
        expect(headline(page)).to_have_text("All is well")


def test_it_asks_for_the_token_and_keeps_it_out_of_addresses(sim, page):
    token, addresses = "sésame-1234", []
    page.on("request", lambda call: addresses.append(call.url))
    with running_daemon(env=sim().env | {"SIDECAR_TOKEN": token}, sampled=False) as daemon:
        page.goto(daemon.url)
        field = page.get_by_label("Token", exact=True)
        expect(field).to_be_focused()
        expect(region(page, "GPU memory")).to_have_count(0)
        for wrong, message in (("wrong", "did not accept"), ("  ", "Enter the token"), ("x" * 20_000, "too long")):
            field.fill(wrong)
            field.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text(message)
        field.fill(token)
        field.press("Enter")
        expect(headline(page)).to_have_text("All is well")

        page.reload()
        expect(headline(page)).to_have_text("All is well")
        assert page.evaluate("localStorage.length") == 0
        page.get_by_role("button", name="Forget the token").click()
        expect(field).to_be_visible()
    assert not [address for address in addresses if "1234" in address]


def test_names_like_html_tags_stay_text(sim, page):
    host, model = sim(), "<b id=pwn>a/b?c#d</b>"
    host.hold(0, 3000, name=TAG)
    configure(host, model, "--gpu-memory-utilization", 0.9)
    with running_daemon(env=host.env) as daemon:
        page.goto(daemon.url)
        page.get_by_role("button", name="GPU0").click()
        expect(page.get_by_role("cell", name=TAG, exact=True)).to_be_visible()
        page.get_by_role("button", name=model).click()
        expect(region(page, "Models")).to_contain_text("The plan, if it started now")
        expect(page.locator(".findings")).to_contain_text(TAG)
        expect(page.locator("#pwn")).to_have_count(0)


def test_stalled_sampling_is_not_called_well(sim, page):
    host = sim()
    with running_daemon(env=host.env) as daemon:
        page.goto(daemon.url)
        expect(headline(page)).to_have_text("All is well")
        host.fault("hang")
        expect(headline(page)).to_have_text("These figures are out of date")
        expect(page.get_by_role("banner")).to_contain_text("Stale")
        host.fault("hang", False)
        expect(page.get_by_role("banner")).to_contain_text("Live")


def test_a_host_without_a_driver_says_so(sim, page):
    host = sim()
    host.fault("no-driver")
    with running_daemon(env=host.env, sampled=False) as daemon:
        page.goto(daemon.url)
        expect(headline(page)).to_have_text("The GPUs cannot be read")
        expect(region(page, "Verdict")).to_contain_text(daemon.status()["error"])


def test_a_refused_launch_and_a_fitted_one_are_explained(sim, page):
    host = sim(2)
    host.hold(0, 2500, name="Xorg", graphics=True)
    command = configure(host, "m", "-tp", 2, "--gpu-memory-utilization", 0.9)
    with running_daemon(env=host.env) as daemon:
        page.goto(daemon.url)
        models = region(page, "Models")
        with launched(host, "m", command, "--mode", "observe"):
            expect(region(page, "Verdict")).to_contain_text("A launch failed")
        expect(region(page, "Verdict")).to_contain_text(daemon.alerts("launch_failed")[0]["cure"].replace("`", ""))
        page.get_by_role("button", name="See the launch").click()
        expect(models).to_contain_text("less memory was free than")
        expect(models.locator(".ending")).to_contain_text("Free memory on device")

        with launched(host, "m", command):
            expect(region(page, "Verdict")).to_contain_text("m is serving")
            assert request(f"http://127.0.0.1:{command[-1]}/sim/stray?rank=1&device=0&mib=200")[0] == 200
            expect(region(page, "Verdict")).to_contain_text("Stray CUDA contexts")
            expect(bar(page, 0)).to_have_accessible_name(re.compile(r"Weights: m.*KV cache: m.*Strays: m.*Xorg"))
            expect(bar(page, 1)).to_have_accessible_name(re.compile("Idle: m"))
            model = daemon.model("m")
            planned, tokens = model["launch"]["plan"]["utilization"]["planned"], model["kv_tokens"]
            assert planned < 0.9
            expect(models.locator("button.model")).to_contain_text(
                f"State ReadyAsked 0.9Applied {planned}KV tokens {tokens:,}"
            )
            expect(models.get_by_role("button", name="Failed to start", pressed=True)).to_be_visible()
            models.get_by_role("button", name="Running").click()
            expect(models.locator(".plan")).to_contain_text(model["launch"]["plan"]["reasons"][0].replace("`", ""))
            timeline = models.get_by_role("figure")
            for mark in ("Weights", "KV cache", "Ready", "Alert: Stray CUDA contexts", "Others on GPU0"):
                expect(timeline).to_contain_text(mark)
            timeline.get_by_role("button", name="GPU1").click()
            expect(timeline).to_contain_text("This launch on GPU1")
            assert timeline.locator("path.picked").bounding_box()["height"] > 100

            for name in ("The sum for each GPU", "The command", "What the engine logged", "GPU0 Weights"):
                page.get_by_role("button", name=name).click()
            page.set_viewport_size(NARROW)
            cut_off = """[...document.querySelectorAll("main *")]
                .filter((each) => !each.closest("table, .bar, .launch-list"))
                .filter((each) => each.getBoundingClientRect().right > innerWidth)
                .map((each) => each.outerHTML)"""
            assert page.evaluate(cut_off) == []


def test_a_long_list_of_models_starts_short(sim, page):
    entries = "".join(f"  model-{number:02}:\n    cmd: server --port ${{PORT}}\n" for number in range(30))
    Path(os.environ["SIDECAR_SWAP_CONFIG"]).write_text(f"models:\n{entries}")
    with running_daemon(env=sim().env) as daemon:
        page.goto(daemon.url)
        rows = page.get_by_role("button", name=re.compile("^model-"))
        expect(rows).to_have_count(10)
        page.get_by_role("button", name="Show 20 more models").click()
        expect(rows).to_have_count(30)
