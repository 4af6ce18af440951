"""A model behind a script that the sidecar knows nothing about."""

from tests.support.processes import free_port
from tests.support.recording_engine import write_program


def add_script(site, *flags, name="m", before="", prefix="", weights_mib=4000):
    """The script runs the line `before`, and leaves its environment in the file `env`.

    The engine's command, behind `prefix`, is in a second file, which the sidecar does not read.
    """
    url = site.models[name]["proxy"] if name in site.models else f"http://127.0.0.1:{free_port()}"
    serve = [site.host.vllm, "serve", site.host.model(name, weights_mib), "--port", url.rpartition(":")[2], *flags]
    included = write_program(site.folder / f"{name}.inc", " ".join(map(str, ["exec", prefix, *serve])))
    script = write_program(site.folder / f"{name}.sh", f"#!/bin/sh\nenv > {site.folder}/env\n{before}\n. {included}\n")
    site.models[name] = {"cmd": str(script), "proxy": url}
    site.write_config()
