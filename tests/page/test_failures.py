"""The page on the morning after a failure, in Chromium, with the real llama-swap connected."""

import json
import re
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sidecar.core.readings import ProcessId
from sidecar.core.records import LaunchRecord, Seen
from sidecar.sim.host import RTX_3090, card
from sidecar.state.store import Store
from tests.support.processes import run_sidecar
from tests.support.site import Site

expect = pytest.importorskip("playwright.sync_api").expect

PHONE = {"width": 360, "height": 640}


def verdict(page):
    return page.get_by_role("region", name="Verdict")


def detail(page):
    return page.locator(".launch-detail")


def plain(text):
    return text.replace("`", "")


def put_on_record(site, model, count=1, **seen):
    """Launches of last night."""
    then = time.time() - 8 * 3600
    with closing(Store(str(site.state))) as store:
        for _ in range(count):
            record = LaunchRecord(
                model=model, time=then, boot="old", began=5.0, launched=6.0, leader=ProcessId(1, -1.0)
            )
            store.save_seen(store.add_launch(record), Seen(ended=then + 9, **seen))


@contextmanager
def behind_a_prefix(port):
    """A reverse proxy that serves the daemon under /gpu/."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.removeprefix("/gpu") if self.path.startswith("/gpu/") else "/outside-the-prefix"
            with closing(HTTPConnection("127.0.0.1", port)) as daemon:
                daemon.request("GET", path)
                answer = daemon.getresponse()
                self.send_response_only(answer.status)
                self.send_header("Content-Type", answer.headers["Content-Type"])
                self.end_headers()
                while chunk := answer.read1():
                    self.wfile.write(chunk)

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.handle_error = lambda *_: None  # the browser hangs up on the event stream
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/gpu/"
        server.shutdown()


def test_a_program_that_took_memory_during_a_start_is_named_after_it_has_gone(sim, page):
    with Site(sim([RTX_3090, card(12)]), sample_interval=0.2, probe=False) as site:
        site.add_model("chat", tp=2, value=None, SIM_STEP_SECONDS=1)
        site.start()
        assert site.ask("chat")
        site.unload()
        asking = threading.Thread(target=site.ask, args=["chat"])
        asking.start()
        site.until(lambda: len(found := site.launches("chat")) == 2 and found[-1]["launched"], "the plan")
        trainer = site.host.hold(1, 6000, name="trainer")
        asking.join()
        site.alert("launch_failed")
        trainer.end()

        page.set_viewport_size(PHONE)
        page.goto(site.daemon.url)
        expect(verdict(page).get_by_role("heading", level=2)).to_have_text("1 model failed")
        expect(page.get_by_role("region", name="Models")).to_contain_text("llama-swap is connected")
        expect(verdict(page)).to_contain_text("trainer no longer holds that memory")
        ending = json.loads(run_sidecar("why", "chat", "--json", env=site.env).stdout)["ending"]
        assert re.search(
            rf"On GPU1, trainer \(pid {trainer.pid}.* held 5.86 GiB.* at least .* short", ending["summary"]
        )
        expect(verdict(page)).to_contain_text(ending["summary"][1:])

        link = page.get_by_role("button", name="See the launch")
        assert link.bounding_box()["height"] >= 44
        link.click()
        expect(page.get_by_role("heading", name=re.compile("^Launch 2"))).to_be_focused()
        expect(page.locator(".ending > p").first).to_be_in_viewport(ratio=1)
        expect(page.locator(".ending")).to_contain_text(ending["summary"] + "What to do" + plain(ending["cure"]))
        expect(page.locator(".plan")).to_have_count(1)
        expect(page.locator(".plan")).to_contain_text("The plan that launch 2 got")
        assert page.locator(".ending").bounding_box()["y"] < page.locator(".plan").bounding_box()["y"]
        expect(detail(page)).to_contain_text("Since the last good launch")
        expect(page.locator("button.model")).to_contain_text("Asked not set")

        figure = page.get_by_role("figure")
        expect(figure).to_contain_text("Others on GPU1trainer")
        expect(figure.locator(".level").last).to_have_text(re.compile(r"^1[12]\.\d\sGiB"))
        figure.get_by_role("button", name="GPU0").click()
        expect(figure.locator(".level").last).to_have_text(re.compile(r"^23\.6\sGiB"))

        page.get_by_role("button", name="#1").click()
        expect(page.locator(".plan")).to_contain_text(re.compile("The plan that launch 1 got.*KV tokens"))
        expect(figure.get_by_role("button", pressed=True)).to_contain_text("GPU1")
        page.get_by_role("button", name="The command").click()
        expect(page.locator(".plan pre")).to_contain_text("serve")


def test_a_repeated_failure_shows_the_latest_and_names_no_card_for_a_bad_flag(site, page):
    site.add_model("typo", "--no-such-flag", SIM_STEP_SECONDS=0.2)
    site.start()
    page.goto(site.daemon.url)
    for count in (1, 2):
        assert site.ask("typo") is None
        site.until(lambda count=count: site.alert("launch_failed")["count"] == count, "the alert")
    expect(verdict(page)).to_contain_text("2 times in a row")
    expect(verdict(page).locator(".alert")).not_to_contain_text(re.compile(r"GPU\d"))
    page.get_by_role("button", name="See the launch").click()
    expect(page.locator(".detail-title")).to_contain_text("Launch 2")
    page.get_by_role("button", name="Its alerts").press("Enter")
    expect(detail(page).locator(".findings").first).to_contain_text("the engine rejected its arguments")


def test_what_is_not_known_is_not_stated(site, page):
    site.add_model("m", SIM_STEP_SECONDS=0.2)
    site.start()
    run_sidecar("off")
    assert site.ask("m")
    page.goto(f"{site.daemon.url}/#model=m")
    site.until(lambda: site.launches("m")[-1]["plan"], "its sizes on record")
    page.reload()
    expect(page.locator(".plan")).to_contain_text("Launch 1 ran as written")
    expect(page.locator(".plan")).not_to_contain_text("observe")
    expect(page.locator(".plan")).to_contain_text("it started while the sidecar was off, or without")
    site.host.fault("lost-0")
    page.get_by_role("button", name=re.compile("^GPU0 Cannot be read")).click()
    expect(page.locator(".gpu-details")).to_have_text("What this card holds is not known.")


def test_failures_keep_their_cure_and_the_headline_after_their_alerts(site, page):
    for model in "abc":
        put_on_record(site, model, outcome="failed_start", cause="port_in_use")
    page.goto(site.serve().url)
    expect(verdict(page).get_by_role("heading", level=2)).to_have_text("3 models failed")
    assert site.daemon.alerts() == []
    expect(verdict(page).get_by_text("Stop what holds the port")).to_have_count(3)
    page.get_by_role("button", name="See the launch").first.click()
    expect(page.locator(".ending")).to_contain_text("Stop what holds the port")


def test_addresses_history_and_focus_work_behind_a_prefix(site, page):
    name = "org/a b&c#d"
    put_on_record(site, name, 10, outcome="stopped", ready_after=4.0)
    put_on_record(site, "other", outcome="stopped", ready_after=4.0)
    title = page.locator(".detail-title")
    with behind_a_prefix(site.serve().port) as url:
        page.goto(url)
        page.get_by_role("button", name=name).click()
        page.get_by_role("button", name="#9").click()
        page.get_by_role("button", name="Show earlier ones").press("Enter")
        expect(page.get_by_role("button", name="#2")).to_be_focused()
        page.keyboard.press("Enter")
        expect(title).to_contain_text("Launch 2")
        address = page.url
        assert address.startswith(url)

        page.go_back()
        expect(title).to_contain_text("Launch 9")
        page.go_back()
        page.go_back()
        expect(detail(page)).to_have_count(0)
        page.goto(address)
        page.reload()
        expect(title).to_contain_text("Launch 2")
        expect(title).to_be_focused()

        for fragment, said in (
            ("model=other&launch=2", f"It is a launch of {name}."),
            ("model=other&launch=99", "there is no launch 99"),
            ("model=gone", "There is no model named gone."),
        ):
            page.goto(f"{url}#{fragment}")
            expect(page.get_by_role("region", name="Models")).to_contain_text(said)
