"""Config files that would swamp a message, the memory or the stack."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import vstore
from vstore.builder.options import Options, read_config
from vstore.storage.yaml_file import read_yaml


def chain(first, link, count):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} {link(n)}" for n in range(count))]
    )


ODD = {
    "aliases": chain("[x, y]", lambda n: f"[{', '.join([f'*a{n}'] * 10)}]", 12),
    "merges": chain("{x: 1}", lambda n: f"{{<<: [*a{n}, *a{n}]}}", 60),
    "deep by aliases": chain("[x]", lambda n: f"[*a{n}]", 2000),
    "deep": "include: " + "[" * 200_000,
    "itself": "include: &a [*a]",
    "long text": "time: " + "x" * 1_000_000,
    "long number": "jobs: " + "9" * 5000,
    "long list": "time: [" + "x, " * 20_000 + "]",
    "long tag": "time: !" + "x" * 100_000 + " a",
    "many keys": "\n".join(f"key{n}: 1" for n in range(5000)),
    "wrong tag": "jobs: !!int four",
    "wrong date": "time: !!timestamp 2010-02-30",
    "wrong mapping": "time: !!map [a]",
    "list as key": "? [a]\n: 1",
}


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_config_gets_a_short_refusal(kind, tmp_path):
    (file := tmp_path / "odd.yaml").write_text(ODD[kind])
    with pytest.raises(vstore.UsageError, match=r"odd\.yaml") as refusal:
        read_config(file)
    assert len(str(refusal.value)) < 5000


def test_words_and_aliases_mean_what_they_say(tmp_path):
    (file := tmp_path / "a.yaml").write_text("variables: &v [NO]\nstatic: *v\nforecasts: yes")
    options = Options.checked(read_config(file)[0])
    assert (options.variables, options.static, options.forecasts) == (("NO",), ("NO",), True)


def test_a_mapping_that_overrides_a_default_can_be_merged_further_up(tmp_path):
    (file := tmp_path / "a.yaml").write_text("a: &a {x: 1}\nb: [&b {<<: *a, x: 2}]\nc: {<<: *b}")
    assert read_yaml(file) == {"a": {"x": 1}, "b": [{"x": 2}], "c": {"x": 2}}


DOCUMENTS = st.recursive(
    st.integers(-99, 99) | st.booleans() | st.text("abc *&:", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner, max_size=3),
)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(DOCUMENTS)
def test_a_modest_document_comes_back(tmp_path_factory, value):
    file, document = tmp_path_factory.getbasetemp() / "modest.yaml", {"a": value, "b": value}
    file.write_text(yaml.safe_dump(document))
    assert read_yaml(file) == document
