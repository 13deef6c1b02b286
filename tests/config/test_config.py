import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from secagg import SecAggError
from secagg.config.loading import find_config, load_config
from secagg.config.model import Stats, Trees
from secagg.config.schema import Config

QUICKSTART = find_config("quickstart")


def test_a_file_saved_on_windows_gives_the_same_config(tmp_path):
    saved = tmp_path / "saved.toml"
    saved.write_bytes(b"\xef\xbb\xbf" + QUICKSTART.read_bytes().replace(b"\n", b"\r\n"))
    assert load_config(saved) == load_config(QUICKSTART)


def test_overrides_take_toml_values_or_bare_words():
    config = load_config(QUICKSTART, ["filter.rule=none", "model.hidden=[8, 4]", "rounds = 3"])
    assert (config.filter.rule, config.model.hidden, config.rounds) == ("none", [8, 4], 3)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("rounds=0", "rounds: Input should be greater than 0"),
        ("rounds=2.5", "rounds: must be a whole number"),
        ("rounds=true", "rounds: must be a whole number"),
        ("aggregation.referee=True", "aggregation.referee: must be true or false, in lower case"),
        ("training.learning_rate=.1", "training.learning_rate: must be a number, such as 0.1"),
        ("data.drop=[patient]", "data.drop: must be a list"),
        ("training.class_weights=balance", "training.class_weights: must be 'balanced', or a list"),
        ("training.class_weights=[0]", "or a list in which: Input should be greater than 0"),
        ("training.class_weights=['a']", "or a list in which: Input should be a valid number"),
        ("filter.options.limit=[1]", "filter.options.limit: must be one finite number, one word"),
        ("filter=none", "filter: it is a table, so set one of its keys, such as filter.rule"),
        ("task.name=my_task.py", 'task.name: expected "file.py:Class"'),
        ("round=2", "round: unknown key; did you mean rounds?"),
        ("scheme=ckks", "scheme: unknown key; did you mean aggregation.scheme?"),
        ("training.lr=1", "training.lr: unknown key; the keys here are epochs, steps,"),
        ("training.learning_rate=-1", "training.learning_rate: Input should be greater than 0"),
        ("aggregation.timeout=nan", "aggregation.timeout: Input should be a finite number"),
        ("filter.rul=none", "filter.rul: unknown key; did you mean filter.rule?"),
        ("filter.rule=nope", "filter.rule: there is nothing named 'nope'"),
        ("aggregation.scheme=plain", "aggregation.scheme"),
        ("aggregation.min_sites=11", "aggregation.min_sites: must be from 3"),
        ("aggregation={scheme='ckks', referee=false}", "aggregation.referee: CKKS needs one"),
        ("filter.quarantine.strikes=9", "filter.quarantine: 9 strikes cannot fall within"),
        ("sites=2", "sites: 2 cannot hide an update"),
        ("attack.count=10", "attack.count: must be less than sites"),
        ("data.path=somewhere", "data.path: digits reads no file"),
        ("rounds.x=1", "rounds is not a table"),
        ("rounds", "expected KEY=VALUE"),
    ],
)
def test_a_wrong_value_is_refused_naming_its_key(override, cause):
    with pytest.raises(SecAggError, match=re.escape(cause)):
        load_config(QUICKSTART, [override])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"rounds = 1\nseed = ", "not valid TOML"),
        (b"", "holds no settings"),
        ("a=1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_file_that_is_not_toml_is_refused(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_bytes(text)
    with pytest.raises(SecAggError, match=cause):
        load_config(tmp_path / "bad.toml")


def test_a_path_is_relative_to_where_it_was_written(tmp_path):
    file = tmp_path / "own.toml"
    file.write_text('data = { name = "fashion-mnist", path = "images" }')
    assert load_config(file).data.path == str(tmp_path / "images")
    assert load_config(file, ["data.path=here"]).data.path == str(Path.cwd() / "here")


def test_an_unknown_name_lists_the_shipped_configs():
    with pytest.raises(SecAggError, match=r"shipped configs are .*quickstart"):
        find_config("quikstart")


def keys(model, prefix=""):
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from keys(type(field.default), f"{prefix}{name}.")
        elif table := {"trees": Trees, "stats": Stats}.get(prefix + name):  # unset by default
            yield from keys(table, f"{name}.")
        else:
            yield prefix + name


def test_the_reference_lists_every_key():
    reference = (Path(__file__).parents[2] / "docs/config.md").read_text()
    assert [key for key in keys(Config) if f"| `{key}` |" not in reference] == []


def test_a_folder_is_not_a_config(tmp_path):
    with pytest.raises(SecAggError, match="is a folder: name the config"):
        find_config(str(tmp_path))
