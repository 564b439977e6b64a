"""Whatever is cut off or altered, a file is refused or read rightly."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import damage


@pytest.fixture(scope="module", params=damage.FORMATS)
def case(request, tmp_path_factory):
    """A format, a path to write to, and its sound files with what vstore makes of each."""
    path, files = tmp_path_factory.mktemp("damaged") / "file", []
    for data in damage.sound_files(request.param):
        path.write_bytes(data)
        files.append((data, damage.served(path)))
    return request.param, path, files


def test_the_sound_files_are_served(case):
    for _, (times, fields) in case[2]:
        assert times
        assert fields


@settings(max_examples=40)
@given(draws=st.data())
def test_a_truncated_file(case, draws):
    form, path, files = case
    data, sound = files[draws.draw(st.integers(0, len(files) - 1))]
    path.write_bytes(data[: draws.draw(st.integers(0, len(data) - 1))])
    damage.outcome(form, path, sound)


@settings(max_examples=80, phases=[Phase.generate])
@given(draws=st.data())
def test_an_altered_header(case, draws):
    form, path, files = case
    data, sound = files[draws.draw(st.integers(0, len(files) - 1))]
    change = st.tuples(st.sampled_from(damage.header_positions(form, data)), st.integers(0, 255))
    path.write_bytes(damage.damaged(data, draws.draw(st.lists(change, min_size=1, max_size=2))))
    damage.outcome(form, path, sound)


@pytest.mark.parametrize(
    ("form", "name", "damaged"),
    [
        ("odim", b"object", b"objecs"),
        ("odim", b"nodata", b"nodatb"),
        ("knmi", b"overview", b"overviex"),
    ],
)
def test_a_damaged_name_is_not_taken_for_an_absent_one(form, name, damaged, tmp_path):
    (tmp_path / "file").write_bytes(damage.sound_files(form)[0].replace(name, damaged))
    assert "damaged" in damage.served(tmp_path / "file")


def test_the_check_notices_other_values(tmp_path):
    first, second = damage.sound_files("gzip")[:2]
    (tmp_path / "file").write_bytes(first)
    sound = damage.served(tmp_path / "file")
    (tmp_path / "file").write_bytes(second)
    with pytest.raises(AssertionError, match="served"):
        damage.outcome("gzip", tmp_path / "file", sound)
