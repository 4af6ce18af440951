import re
from pathlib import Path

import pytest

from sidecar.core.errors import InputError
from sidecar.core.settings import ModelSettings, Settings
from sidecar.core.settings_file import load_settings
from sidecar.core.units import GIB, MIB

EXAMPLE = Path(__file__).parents[2] / "config.example.yaml"


@pytest.fixture
def load(tmp_path):
    def from_text(content):
        path = tmp_path / "my settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(str(path))

    return from_text


def test_the_example_shows_the_defaults():
    assert load_settings(str(EXAMPLE)) == Settings()


def test_the_example_explains_every_key_with_a_value_that_loads(load):
    text = re.sub(r"^# (?=[a-z_]+:( [^ ]+| \{.*\})?$|  )", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    text = re.sub(r"^off:.*", "", text, flags=re.MULTILINE)
    settings = load(text)
    assert set(re.findall(r"^(\w+):", text, re.MULTILINE)) == set(Settings.__struct_fields__)
    assert set(re.findall(r"^    (\w+):", text, re.MULTILINE)) == set(ModelSettings.__struct_fields__)
    assert settings.for_model("chat").reserve == {0: 3 * GIB // 2, 1: 512 * MIB}
    assert (settings.for_model("chat").probe, settings.for_model("another").probe) == (False, True)


def test_words_are_not_retyped_as_yaml_would(load):
    settings = load("guard: off\ntoken: 007\nmodels:\n  1.10: {version: 0.20}\n")
    assert (settings.guard, settings.token, settings.models) == ("off", "007", {"1.10": ModelSettings(version="0.20")})


@pytest.mark.parametrize(
    "encode", [lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")]
)
def test_files_from_windows_read_the_same(load, encode):
    text = "mode:   max\nmodels:\n    'modèle 中':\n        reserve: { 0 : 1 GiB }\n"
    assert (
        load(encode(text)) == load(text) == Settings(mode="max", models={"modèle 中": ModelSettings(reserve={0: GIB})})
    )


def test_anchors_merge_and_paths_start_at_the_file(load, tmp_path):
    settings = load("swap_config: swap.yaml\nmodels:\n  a: &a {mode: max, guard: pin}\n  b: {<<: *a, mode: fit}\n")
    assert settings.models["b"] == ModelSettings(mode="fit", guard="pin")
    assert settings.swap_config == str(tmp_path / "swap.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmdoe: fit", ":2: unknown key 'mdoe'; did you mean 'mode'?"),
        ("endOrphans: true", "did you mean 'end_orphans'?"),
        ("mode: fitt", ":1: in mode, 'fitt' is not allowed; did you mean 'fit'?"),
        ("guard: false", "did you mean 'off'?"),
        ("models:\n  a:\n    gaurd: pin", ":3: in models.a, unknown key 'gaurd'; did you mean 'guard'?"),
        ("models: {a: {listen: x}}", "it belongs at the top level"),
        ("gpus: [0]", "it belongs under a model"),
        ("models: {a: {gpus: [0, 0]}}", "a GPU is listed twice"),
        ("models: {a: {value_env: 'A B'}}", "is not a variable's name"),
        ("reserve: 1GiB", "such as {0: 1.5GiB}"),
        ("reserve: {0: 1500}", "'1500' is not a size"),
        ("reserve: {0: '1,5GiB'}", "is not a size"),
        ("reserve: {gpu0: 1GiB}", "is not a GPU index"),
        ("probe_timeout: nan", "is not a number from 1 to 3600"),
        ("listen: 9477", "is not HOST:PORT"),
        ("mode: fit\nmode: max", ":2: 'mode' is given twice"),
        ("- mode", "expected a mapping"),
        ("mode: [", "not valid YAML"),
        ("reserve:\n\t0: 1GiB", "indent with spaces, not tabs"),
        ("mode:\xa0fit\nprobe: false", "no-break space"),
        (b"mode: \xe9", "is not UTF-8"),
        ("[" * 100 + "]" * 100, "nested more than 16 levels"),
        ("#" * (MIB + 1), "larger than the 1 MiB"),
        ("models: &m {<<: *m}", "expected a mapping"),
        (
            "models:\n  a0: &a0 {}\n"
            + "".join(f"  a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
            "aliases expand",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named_with_the_nearest_right_word(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    "text", ["token:hunter2secret: x", "webhook: hunter2secret", "token: 'hunter2secret\nmode: fit"]
)
def test_an_error_repeats_no_secret(load, text):
    with pytest.raises(InputError) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)
