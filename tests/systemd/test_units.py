"""Units as people write them, and what goes wrong around them."""

import json

import pytest

from tests.systemd.guest import GPUS, USER
from tests.systemd.service import DAEMON_PORT, SWAP_PORT

pytestmark = [pytest.mark.xdist_group("guest"), pytest.mark.timeout(600)]


def test_a_sandboxed_llama_swap_and_the_daemon_agree_on_the_boot(guest, service):
    service.start("ProtectKernelTunables=yes", "ProtectControlGroups=yes")
    service.install()
    assert service.works()["boot"] == guest.sh("cat /proc/sys/kernel/random/boot_id").strip()


def test_a_reload_during_the_start_waits_for_it(guest, service):
    guest.write("/srv/swap/llama-swap", '#!/bin/sh\nsleep 3\nexec /usr/local/bin/llama-swap "$@"\n')
    guest.sh("chmod +x /srv/swap/llama-swap")
    service.start(program="/srv/swap/llama-swap")
    service.install()
    service.systemctl("restart llama-swap; systemctl reload llama-swap")
    log = "journalctl _SYSTEMD_INVOCATION_ID=$(systemctl show --value -p InvocationID llama-swap)"
    guest.until(lambda: "configuration reloaded" in guest.sh(log), "the reload")
    assert service.systemctl("is-active llama-swap") == "active\n"


def test_a_second_install_completes_one_that_failed_on_a_busy_port(guest, service):
    service.start()
    guest.sh(f"systemd-run --unit=test-port python3 -m http.server --bind 127.0.0.1 {DAEMON_PORT}")
    guest.until(lambda: guest.run(f"curl --silent 127.0.0.1:{DAEMON_PORT}").returncode == 0, "the port to be taken")
    failed = guest.run("sidecar install --yes")
    assert failed.returncode == 1 and "address already in use" in failed.stderr
    assert "sidecar install" in service.failures()["derived"]
    guest.sh("systemctl stop test-port")
    service.install()
    service.works()


def test_install_repairs_a_start_that_fell_back_to_the_users_config(guest, service):
    service.start()
    service.install()
    guest.sh("chmod 777 /var/lib/llama-swap-sidecar; systemctl restart llama-swap")  # rendering refuses the folder
    service.models()
    guest.sh("chmod 700 /var/lib/llama-swap-sidecar")
    assert "sidecar install" in service.failures()["derived"]
    service.install()
    service.works()
    assert "was not restarted" in service.install()


def test_install_says_so_if_llama_swap_does_not_take_the_derived_config(guest, service):
    service.start("InaccessiblePaths=/opt/sidecar")
    failed = guest.run("sidecar install --yes")
    assert failed.returncode == 1 and "Done" not in failed.stdout
    assert "started on its own config" in failed.stderr and "/opt/sidecar/bin/sidecar" in failed.stderr


@pytest.mark.parametrize(
    ("service", "line", "written", "real"),
    [
        ("user", "", "${HOME}/.config/c.yaml", f"/home/{USER}/.config/c.yaml"),
        ("system", "ConfigurationDirectory=llama-swap", "${CONFIGURATION_DIRECTORY}/c.yaml", "/etc/llama-swap/c.yaml"),
    ],
    indirect=["service"],
)
def test_systemds_own_variables_in_the_command(service, line, written, real):
    service.config = real
    service.start(line, config=written)
    service.systemctl("stop llama-swap")  # so that only the unit tells where the config is
    service.sidecar("install --yes")
    service.systemctl("start llama-swap")
    service.models()
    service.works()


def test_the_daemon_gets_llama_swaps_groups_capabilities_and_key(guest, service):
    service.key = "plain-words"
    service.write_config(apiKeys=["${env.KEY}"])
    guest.write("/srv/swap/env", f"KEY={service.key}\n")
    guest.sh(f"chmod 600 /srv/swap/env; chgrp adm {service.config}; chmod 640 {service.config}")
    guest.sh(f"chgrp video {GPUS}; chmod 770 {GPUS}")
    lines = "SupplementaryGroups=adm video", "EnvironmentFile=/srv/swap/env", "AmbientCapabilities=CAP_NET_BIND_SERVICE"
    service.start(*lines)
    assert service.key not in service.install()
    assert service.ask() < 0.9
    service.until_recognised()
    assert service.daemon()["alerts"] == []
    guest.sh(f"chmod a+rwx {GPUS}")
    assert service.failures() == {}  # from a login that has neither the group nor the key


def test_a_self_signed_certificate(guest, service):
    pair = "-keyout /srv/swap/key.pem -out /srv/swap/cert.pem"
    service.write_config()
    guest.sh(f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=llama.example {pair}; chown {USER} /srv/swap/*.pem")
    service.url = service.url.replace("http:", "https:")
    service.start("WorkingDirectory=/srv/swap", flags="-tls-cert-file cert.pem -tls-key-file key.pem")
    service.install()
    service.works()


def test_a_changed_command_is_reported_and_install_takes_it_over(service):
    service.start()
    service.install()
    service.write_unit(port=SWAP_PORT + 1)
    service.systemctl("restart llama-swap")
    service.models()
    assert "sidecar install" in service.failures()["units"]
    service.url = f"http://127.0.0.1:{SWAP_PORT + 1}"
    service.install()
    service.works()


def test_an_instance_of_a_template(service):
    service.name = "llama-swap@config.service"
    service.start(config="/srv/swap/%i.yaml", file="llama-swap@.service")
    service.install()
    service.works()


def test_another_user_finds_the_config_or_the_reason(guest, service):
    service.start()
    service.install()
    done = guest.run("runuser -u guest -- sidecar plan m --json")
    assert json.loads(done.stdout)["verdict"] == "corrected"
    assert f"sudo -u {USER}" in done.stderr
    guest.sh(f"chown {USER} {service.config}; chmod 600 {service.config}")
    done = guest.run("runuser -u guest -- sidecar plan m")
    assert service.config in done.stderr and "Permission denied" in done.stderr
