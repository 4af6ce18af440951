"""What the page shows of plans: sizes, the longest context, options, and each card's shares."""

import re

import pytest

from sidecar.sim.host import card
from tests.support.processes import free_port
from tests.support.site import Site

expect = pytest.importorskip("playwright.sync_api").expect


def gib(size):
    return f"{size / 2**30:.2f} GiB"


def test_a_context_that_does_not_fit_has_its_range_and_options_to_copy(site, page):
    model = site.host.model("long", 12_000, context=131_072)
    site.models["long"] = {"cmd": f"{site.host.vllm} serve {model} --port ${{PORT}}"}
    site.write_config()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{site.serve().url}/#model=long")
    plan = site.plan("long")
    low, high = plan["kv_tokens_range"]
    figures = page.locator(".plan .facts")
    expect(figures).to_contain_text(f"KV tokens{plan['kv_tokens']:,}{low:,} to {high:,}")
    expect(figures).to_contain_text(f"Longest context{plan['max_context']:,}")
    best = plan["options"][0]
    expect(page.get_by_role("row", name=best["change"])).to_contain_text(f"{best['max_context']:,}")
    page.get_by_role("button", name=f"Copy {best['change']}").click()
    expect(page.get_by_role("button", name="Copied")).to_be_focused()
    assert page.evaluate("navigator.clipboard.readText()") == best["change"]


def test_a_mixed_host_shows_its_shares_and_what_llama_cpp_needs(site, page):
    site.config = {"groups": {"all": {"swap": False, "members": ["chat", "coder"]}}}
    site.add_model("chat", value=None)
    port, weights = free_port(), site.host.gguf("coder", 4000)
    command = f"{site.host.llama_server} -m {weights} -c 8192 --port {port}"
    site.models["coder"] = {"cmd": command, "proxy": f"http://127.0.0.1:{port}", "env": ["CUDA_VISIBLE_DEVICES=0"]}
    site.start()
    page.goto(f"{site.daemon.url}/#model=coder")
    expect(page.locator(".plan .facts")).to_contain_text(f"Needs on GPU0{gib(site.plan('coder')['needs'][0]['bytes'])}")
    page.get_by_role("button", name="The sum for each GPU").click()
    expect(page.get_by_role("row", name=re.compile("^GPU0"))).to_contain_text("1.00 GiB")  # 8,192 tokens of 128 KiB

    shares = page.get_by_role("region", name="Shares")
    chat, coder = site.daemon.get("/together")["cards"][0]["models"]
    expect(shares.get_by_role("img")).to_have_accessible_name(
        f"chat, {gib(chat['bytes'])}; coder, {gib(coder['bytes'])}"
    )
    drawn = shares.locator(".share").first.bounding_box()["width"] / shares.locator(".bar").bounding_box()["width"]
    assert drawn == pytest.approx(chat["bytes"] / 2**30 / 23.56, abs=0.01)

    site.models["coder"]["cmd"] = command.replace("-c 8192", "-c 131072 -ngl 99")
    site.write_config()
    site.until(lambda: not site.daemon.get("/together")["cards"][0]["fits"], "the reload")
    page.reload()
    expect(shares).to_contain_text(re.compile(r"chat, coder may run together, but GPU0 is .* short"))


def test_the_sum_says_how_much_of_its_budget_a_larger_card_never_gives(sim, page):
    with Site(sim([card(47.4), card(15.6)]), probe=False) as site:
        site.add_model("m", tp=2, CUDA_DEVICE_ORDER="PCI_BUS_ID")
        page.goto(f"{site.serve().url}/#model=m")
        page.get_by_role("button", name="The sum for each GPU").click()
        expect(page.get_by_role("row", name=re.compile("^GPU0"))).to_contain_text("28.62 GiB not taken")
        expect(page.get_by_role("row", name=re.compile("^GPU1"))).not_to_contain_text("not taken")
