import os

import pytest

from sidecar.core.errors import InputError
from sidecar.swap.config import load_config
from sidecar.swap.source import ConfigSource
from tests.support.configs import CASES, VALID, answer_of, load

ERRORS = {
    "alias-duplicate": "line 4: model 'm': duplicate alias 'chat'",
    "cmd-list-rejected": "line 3: model 'm': 'cmd' must be a string, not a list",
    "env-mapping-rejected": "line 5: model 'm': 'env' must be a list",
    "groups-and-matrix": "line 7: a config cannot use both",
    "macro-nested-later-rejected": "line 6: model 'm': 'cmd' uses ${root} through a macro that is declared before it",
    "macro-null-value": "line 2: macro 'extra' must be a string",
    "macro-pid-in-cmd": "line 2: model 'm': 'cmd' uses ${PID}",
    "macro-reserved-name": "line 2: macro 'PORT' has a reserved name",
    "macro-shell-variable-rejected": "line 4: model 'm': 'env' uses the unknown macro ${PATH}",
    "matrix-unknown-model": "line 5: matrix set 'both' names 'first'",
    "port-default-proxy-needs-port": "line 2: model 'm': 'proxy' uses ${PORT}",
    "port-start-zero": "line 1: 'startPort' must be 1 or more",
    "yaml-duplicate-model": "line 4: duplicate key 'm', first on line 2",
}
WARNINGS = {
    "envmacro-unquoted-in-flow-list": "line 1: the environment variable CASE_NOT_SET is not set",
    "envmacro-unset-in-cmd-comment": "line 3: the environment variable CASE_NOT_SET is not set",
    "yaml-numeric-model-id": "line 2: model '7': put this ID in quotes",
}
PLAIN = "# é\nmodels:\n  qwén/模型:\n    cmd: |\n      run --port ${PORT} \\\n        'a ü'\n    env: [A=ß]\n"


def load_case(name):
    return load_config(ConfigSource(str(CASES[name].path)), CASES[name].env)


def refusal(action):
    with pytest.raises(InputError) as caught:
        action()
    return str(caught.value)


def test_every_case_is_checked():
    assert sorted([*VALID, *ERRORS, *WARNINGS]) == sorted(CASES)


@pytest.mark.parametrize("name", VALID)
def test_valid_case_gives_the_real_answer(name):
    config = load_case(name)
    assert answer_of(config) == CASES[name].models
    assert [warning for warning in config.warnings if "is not known" not in warning] == []


@pytest.mark.parametrize("name", ERRORS)
def test_invalid_case_names_file_line_model_and_cause(name):
    assert refusal(lambda: load_case(name)).startswith(f"{CASES[name].path}, {ERRORS[name]}")


@pytest.mark.parametrize("name", WARNINGS)
def test_departure_is_a_warning(name):
    config = load_case(name)
    assert config.models
    assert [WARNINGS[name] in warning for warning in config.warnings] == [True]


def test_unset_variable_stays_as_text_wherever_it_stands():
    config = load(
        "startPort: ${env.P}\napiKeys: [${env.K}, known]\nmodels:\n"
        "  a: {cmd: 'run ${env.DIR}/m ${PORT}'}\n  b:\n    cmd: ${env.ALL}\n    proxy: http://h:${env.P}\n"
    )
    assert config.models["a"].argv == ["run", "${env.DIR}/m", "5800"]
    assert (config.api_keys, len(config.warnings)) == (["known"], 4)


def test_empty_value_between_brackets_is_an_empty_string():
    assert load("macros: {x: }\nmodels: {m: {cmd: 'run a${x}b ${PORT}'}}").models["m"].argv == ["run", "ab", "5800"]


def test_settings_and_lookup():
    config = load("healthCheckTimeout: 3\nmodels:\n  chat: {cmd: 'a ${PORT}', aliases: [b, gpt]}\n  b: {proxy: x}")
    assert config.health_timeout == 15
    assert (config.find("gpt").id, config.find("b").id, config.find("b").line) == ("chat", "b", 4)
    assert "did you mean 'chat'" in refusal(lambda: config.find("chta"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models:\n\tm: x", "line 2: not valid YAML"),
        ("a:\n\tb: x", "indent with spaces"),
        ("a:\xa01\nb: 2", "no-break space"),
        ("- a", "must be a mapping"),
        ("a: &a [*a]", "an alias"),
        ('a: "x\\/y"', "does not accept \\/"),
        ("a: [x?y]", "unquoted ?"),
        ("a: \x1b", "U+001B"),
        ("globalTTL: 5m", "'globalTTL' must be a whole number"),
        ("models: {m: {cmd: a, proxy: '127.0.0.1:80'}}", "'proxy' must be a URL"),
        ("models: {m: {cmd: 'a ${PORT}', ttl: -2}}", "'ttl' must be -1 or more"),
        ("x: &x {a: 1}\nmacros: {<<: *x}", "without `<<`"),
        ("groups: {g: {swap: 1}}", "'groups.g.swap' must be true or false"),
        ("a: ${env.BROKEN}", "BROKEN holds a line break"),
    ],
)
def test_other_errors(text, cause):
    assert cause in refusal(lambda: load(text, BROKEN="a\nb"))


@pytest.mark.parametrize(
    "text",
    [
        "apiKeys: ['hunter2 x']",
        "apiKeys: [*hunter2]",
        "apiKeys: hunter2",
        "models:\n  m:\n    cmd: run --api-key hunter2: x",
        "models:\n  m:\n    cmd: run ${PORT} --api-key hunter2 ${nope}",
        "models:\n  m:\n    cmd: run\n    proxy: http://u:hunter2@h:port",
        "models:\n  m:\n    cmd: run ${PORT}\n    env: {HF_TOKEN: hunter2}",
        "a: '${env.KEY}'",
        "startPort: ${env.KEY}",
    ],
)
def test_errors_hold_no_secret(text):
    assert "hunter2" not in refusal(lambda: load(text, KEY="hunter2'x"))


def test_names_in_errors_hold_no_terminal_escape():
    assert "\\x1b[31m" in refusal(lambda: load('models: {"\\e[31m": {cmd: a}}'))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same(tmp_path, encoding, newline):
    path = tmp_path / "my config.yaml"
    path.write_bytes(PLAIN.replace("\n", newline).encode(encoding))
    entry = load_config(ConfigSource(str(path)), {}).find("qwén/模型")
    assert (entry.argv, entry.env, entry.line) == (["run", "--port", "5800", "a ü"], ["A=ß"], 3)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_other_encodings_are_named(tmp_path, encoding):
    path = tmp_path / "config.yaml"
    path.write_bytes(PLAIN.encode(encoding, "replace"))
    assert "save the file as UTF-8" in refusal(lambda: load_config(ConfigSource(str(path)), {}))


def test_pipe_without_a_writer_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert load_config(ConfigSource(str(tmp_path / "pipe")), {}).models == {}


def folder_of(tmp_path, **files):
    for name, text in files.items():
        (tmp_path / name.replace("_", ".")).write_text(text)
    return ConfigSource(folder=str(tmp_path))


def test_folder_merges_in_name_order(tmp_path):
    source = folder_of(
        tmp_path,
        b_yml="macros: {two: '${one} 2'}\napiKeys: [y]\nstartPort: 7000\nmodels: {a: {cmd: 'x ${two} ${PORT}'}}",
        a_yaml="macros: {one: 1}\napiKeys: [x]\nstartPort:\nmodels: {b: {cmd: 'y ${PORT}'}}",
        c_yaml="# nothing",
        d_txt="models: [",
    )
    config = load_config(source, {})
    assert [entry.argv for entry in config.models.values()] == [["y", "7001"], ["x", "1", "2", "7000"]]
    assert (config.api_keys, config.models["a"].file) == (["x", "y"], str(tmp_path / "b.yml"))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("models: {m: {}}", "models: {m: {}}", "duplicate 'm' in `models`"),
        ("startPort: 1", "startPort: 2", "'startPort' has a different value in"),
        ("models: {m: {}}", "models:", "must be a mapping in each"),
        ("x: &x 1", "y: *x", "in the same file"),
    ],
)
def test_folder_conflicts(tmp_path, first, second, cause):
    message = refusal(lambda: load_config(folder_of(tmp_path, a_yaml=first, b_yaml=second), {}))
    assert message.startswith(f"{tmp_path}/b.yaml, line 1") and cause in message
