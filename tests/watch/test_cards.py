"""What the daemon keeps of a card's other users."""

from sidecar.core.units import MIB
from tests.support.scripted_host import ScriptedHost


def periods(host, gpu=0):
    """Newest first, in MiB: the desktop's least and most, and how far others moved during the start."""
    found = host.store.card_periods().get(f"GPU-{gpu}", [])
    return [(each.desktop_low // MIB, each.desktop_high // MIB, each.moved // MIB) for each in found]


def test_a_desktops_range_is_kept_for_its_own_card_and_through_a_restart():
    host = ScriptedHost(2)
    desktop = host.outsider(0, 900, "Xorg", graphics=True)
    host.outsider(0, 5000)
    for host.held[0, desktop] in (900, 1700, 600, 1000):
        host.tick()
    host.restart()
    host.end(desktop)
    host.tick()
    assert (periods(host, 0), periods(host, 1)) == ([(600, 1700, 0)], [(0, 0, 0)])


def test_each_launch_and_each_day_begins_a_period_and_twenty_are_kept():
    host = ScriptedHost(2)
    host.serve(gpus=[1]).stop()
    assert (len(periods(host, 0)), len(periods(host, 1))) == (1, 2)
    host.run(30 * 86400, step=43_300)
    assert len(periods(host, 0)) == 20


def test_how_far_others_moved_during_a_start_is_kept_and_what_they_do_later_is_not():
    host = ScriptedHost()
    other = host.outsider(0, 500)
    host.tick()
    launch = host.launch().contexts()
    for host.held[0, other] in (560, 800, 520):
        host.tick(0.2)
    launch.load(15_000).ready()
    host.held[0, other] = 4000
    host.run(20)
    assert (launch.seen.moved, periods(host)[0]) == ({0: 300 * MIB}, (0, 0, 300))
