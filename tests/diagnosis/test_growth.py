"""Leaks, and the growth that is none."""

import random
import re

import pytest

from tests.support.scripted_host import ScriptedHost


def test_a_leak_on_eight_cards_is_one_early_alert_with_its_rate_and_the_time_left():
    host = ScriptedHost(8, total=81_000)
    launch = host.serve(mib=61_000, engine="sglang", names=[f"sglang::scheduler_TP{rank}" for rank in range(8)])
    alert = host.until("growth", 900, each=lambda: launch.grow(430 / 30))
    assert "430 MiB a minute" in alert.message
    assert "about 35 minutes" in alert.message or "about 34 minutes" in alert.message
    assert "--" not in alert.cure
    assert host.opened == ["growth"]


@pytest.mark.parametrize(("every", "noise"), [(2, 0), (2, 40), (60, 0), (120, 0)])
def test_a_leak_of_ten_mib_a_minute_is_reported_within_fifteen_minutes(every, noise):
    host, dice = ScriptedHost(), random.Random(1)
    launch = host.serve(mib=18_000)
    began = host.now

    def leak():
        steps = (host.now - began) // every
        launch.hold(18_000 + (600 if host.now - began > 30 else 0) + steps * every / 6 + dice.uniform(0, noise))

    assert re.search(r"by (9|10|11) MiB a minute.* about \d+ hours", host.until("growth", 900, each=leak).message)
    host.run(1800, each=leak)
    host.run(900)
    assert (host.opened, host.open) == (["growth"], [])


def test_a_leak_in_rare_steps_is_reported_in_the_end():
    host = ScriptedHost()
    launch = host.serve(mib=10_000)
    began = host.now
    host.until("growth", 3 * 3600, step=20, each=lambda: launch.hold(10_000 + (host.now - began) // 600 * 50))


def test_a_steady_week_with_warm_ups_and_noise_raises_nothing():
    host, dice = ScriptedHost(2), random.Random(2)
    desktop = host.outsider(0, 600, "Xorg", graphics=True)
    for _ in range(7):
        launch, level = host.serve(mib=17_000), 17_000
        warm_ups = {host.now + dice.expovariate(1 / 900): dice.choice([20, 150, 680]) for _ in range(4)}
        for _ in range(86_400 // 30):
            level += sum(warm_ups.pop(due) for due in list(warm_ups) if due < host.now)
            launch.hold(level + dice.uniform(0, 30) + (500 if dice.random() < 0.02 else 0))
            host.held[0, desktop] = 600 + dice.uniform(-80, 80)
            host.tick(30)
        launch.stop()
        assert len(host.store.timeline(launch.id)) <= 402
    assert host.changes == []


@pytest.mark.parametrize(("mib_a_minute", "seconds"), [(1500, 80), (700, 140), (300, 280)])
def test_a_leak_that_would_fill_the_card_within_minutes_is_reported_sooner(mib_a_minute, seconds):
    host = ScriptedHost()
    launch = host.serve(mib=21_000)
    host.run(1800)
    alert = host.until("growth", seconds, each=lambda: launch.grow(mib_a_minute / 30))
    assert f"by {mib_a_minute} MiB a minute" in alert.message
    host.run(300)
    assert host.open == ["growth"]
    host.run(900)
    assert (host.opened, host.open) == (["growth"], [])


@pytest.mark.parametrize(
    "warm_up",
    [
        lambda t: min(t / 60, 1) * 830,
        lambda t: min(t / 150, 1) * 830,
        lambda t: min(t // 10, 8) * 100 + 500,
        lambda t: min(t / 30, 1) * 2000,
        lambda t: 2000 * (1 - 0.5 ** (t / 15)),
        lambda t: 1000 * (1 - 0.5 ** (t / 60)),
        lambda t: 680 * (t > 5) + 1400 * (t > 45),
    ],
    ids=["a minute", "a slow ramp", "small steps", "large", "large and fading", "slowly fading", "two steps"],
)
@pytest.mark.parametrize("delay", [0, 4, 600])
def test_a_warm_up_on_a_tight_card_is_no_leak(warm_up, delay):
    host = ScriptedHost()
    launch = host.serve(mib=21_400)
    host.run(delay)
    began = host.now
    host.run(1200, each=lambda: launch.hold(21_400 + warm_up(host.now - began)))
    assert host.changes == []


def test_a_leak_that_stops_is_said_to_have_levelled_off():
    host = ScriptedHost()
    launch = host.serve(mib=18_000)
    assert "will last" in host.until("growth", 200, each=lambda: launch.grow(50)).message
    host.run(60)
    for _ in range(7):
        message = host.until("growth", 2).message
        assert "has levelled off" in message
        assert "will last" not in message
        host.run(60)
