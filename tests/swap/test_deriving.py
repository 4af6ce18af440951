import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.swap.deriving import Derivation, Prefix, write_document
from sidecar.swap.documents import read_document
from sidecar.swap.source import ConfigSource, origin_of
from sidecar.swap.wrapping import Unwrapped, unwrap
from tests.support.configs import CASES, VALID, answer_of, load

PREFIX = ["/my state/sidecar-launch", "--config", "/it's ${x}: #"]


def derive(source, env):
    derivation = Derivation(source, env)
    return derivation.text({model: Prefix(PREFIX) for model, entry in derivation.as_written.items() if entry.argv})[0]


@pytest.mark.parametrize("name", VALID)
def test_case_keeps_its_meaning_whatever_the_environment_when_rendered(name):
    case = CASES[name]
    text = derive(ConfigSource(str(case.path)), {})
    assert text == derive(ConfigSource(str(case.path)), case.env)
    assert answer_of(load(text, **case.env)) == {
        model: {**entry, "argv": entry["argv"] and [*PREFIX, "--model", model, "--", *entry["argv"]]}
        for model, entry in case.models.items()
    }


@given(st.text("a '\"\\#:é$-\n\x1b", min_size=1, max_size=8), st.sampled_from(["|", ">", ""]))
def test_any_model_id_reaches_the_wrapper(tmp_path, model, style):
    (tmp_path / "c.yaml").write_text(f"models:\n  {json.dumps(model)}:\n    cmd: {style}\n      run ${{PORT}}\n")
    argv = load(derive(ConfigSource(str(tmp_path / "c.yaml")), {})).models[model].argv
    assert unwrap(argv) == Unwrapped(["run", "5800"], True, model, None, PREFIX[-1])


def test_variables_stay_variables_in_ids_and_lists(tmp_path):
    (tmp_path / "c.yaml").write_text("apiKeys: [${env.KEYS}]\nmodels:\n  ${env.ID}:\n    cmd: run ${PORT}\n")
    text = derive(ConfigSource(str(tmp_path / "c.yaml")), {"KEYS": "hunter2", "ID": "old"})
    config = load(text, KEYS="x, y", ID="new id")
    assert "hunter2" not in text
    assert (config.api_keys, config.models["new id"].argv[-4]) == (["x", "y"], "new id")


@given(st.text("a \t\n'\"\\#:é\x85\u2028", max_size=12), st.sampled_from(['"', "'", "|", ""]))
def test_strings_survive_writing_in_any_style(text, style):
    root = read_document({"f": f"a: [{json.dumps(f'{text}x')}, {json.dumps(text or 'x')}]"}, {}, [])
    for item in root.values["a"].items:
        item.style = style
    again = read_document({"f": write_document(root)}, {}, [])
    assert [item.value for item in again.values["a"].items] == [f"{text}x", text or "x"]


def test_folder_becomes_one_file_that_names_its_source(tmp_path):
    folder = tmp_path / "100% $é\n.d"
    folder.mkdir()
    (tmp_path / "main.yaml").write_text("macros: {run: 'run ${PORT}'}")
    (folder / "a.yaml").write_text("models: {a: {cmd: '${run}'}}")
    source = ConfigSource(str(tmp_path / "main.yaml"), str(folder))
    (tmp_path / "derived").write_text(text := derive(source, {}))
    assert origin_of(str(tmp_path / "derived")) == source
    assert load(text).models["a"].argv[-3:] == ["--", "run", "5800"]
