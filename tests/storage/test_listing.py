"""Listings find what a glob selects, and look nowhere else."""

import os
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import rain_file
from support.oracle import same, truth
from support.paged_bucket import serve_paged_bucket
from support.processes import cli, cli_json

import vstore
from vstore.builder.globs import PathFilter
from vstore.builder.options import Options
from vstore.storage.files import byte_source
from vstore.storage.files.globs import Glob
from vstore.storage.location import Location

CLOUDS = {
    "s3": "s3://bucket/{}?endpoint={}",
    "gs": "gs://bucket/{}?endpoint={}&anonymous=true",
    "az": "az://bucket/{}?endpoint={}&anonymous=true&account=lab",
}


@pytest.fixture(scope="module")
def server():
    with serve_paged_bucket() as server:
        yield server


@pytest.fixture
def rain(source):
    return rain_file(source, 0).read_bytes()


def listed(server, selector, cloud="s3"):
    source = byte_source(Location.parse(CLOUDS[cloud].format("in", server.endpoint)))
    return sorted(file.path for file in source.list(selector))


def matches(parts, names):
    """The rule of the manual, name by name."""
    if not parts or not names:
        return not parts
    if parts[0] == "**":
        return any(matches(parts[1:], names[skip:]) for skip in range(len(names)))
    fits = names[0] == parts[0] or fnmatchcase(names[0], parts[0])
    return fits and matches(parts[1:], names[1:])


PATHS = st.lists(st.sampled_from(["a", "ab", "b", "a[b]"]), min_size=1, max_size=3).map("/".join)
PARTS = st.sampled_from(["a", "ab", "a*", "*", "**", "?b", "a[b]", "a[[]b]", "[!a]"])
PATTERNS = st.lists(PARTS, min_size=1, max_size=3).map("/".join)


@settings(max_examples=60)
@given(st.sets(PATHS, min_size=8), PATTERNS, PATTERNS, PATTERNS, st.sampled_from(["s3", "az"]))
def test_a_listing_finds_just_what_the_globs_match(server, paths, first, second, unwanted, cloud):
    server.reset({f"{top}/{path}": b"x" for path in paths for top in ("in", "index")})
    server.page_size = 2

    def found(pattern):
        return {path for path in paths if matches(pattern.split("/"), path.split("/"))}

    assert listed(server, Glob(first), cloud) == sorted(found(first))
    options = Options(include=(f"./{first}", f"./{second}"), exclude=(f"./{unwanted}",))
    expected = (found(first) | found(second)) - found(unwanted)
    assert listed(server, PathFilter(options, Location("s3", "in")), cloud) == sorted(expected)


@pytest.mark.parametrize("cloud", CLOUDS)
def test_only_the_page_that_failed_is_asked_for_again(server, cloud):
    server.reset({f"in/{number:02}": b"x" for number in range(50)})
    server.failing_pages = (4, 9)
    assert listed(server, Glob("**"), cloud) == [f"{number:02}" for number in range(50)]
    assert len(server.pages) == 10 + 2


def test_folders_that_cannot_match_are_not_listed(server):
    days = [f"gefs.{year}{day:04}" for year in (2019, 2020) for day in range(101, 104)]
    files = [f"{kind}/m{n}.f00{lead}" for kind in "ab" for n in range(9) for lead in range(5)]
    server.reset({f"in/{day}/00/{file}": b"x" for day in days for file in files})
    assert len(listed(server, Glob("gefs.2020*/00/b/m3.f*"))) == 3 * 5
    assert len(server.pages) == 1 + 3
    server.pages.clear()
    options = Options(exclude=("gefs.2019*", "a", "b"))
    assert not listed(server, PathFilter(options, Location("s3", "in")))
    assert len(server.pages) <= 3 + 2 * 3 + 1


def test_odd_keys_stop_a_build_only_if_they_are_data(server, rain, source, store, caplog):
    odd = ["in/logs//today", "in//", "in/empty/", "in/../up", "in/tab\t.txt"]
    server.reset({"in/rain.nc": rain, **dict.fromkeys(odd, b"x")})
    url = CLOUDS["s3"].format("in", server.endpoint)
    assert vstore.build(url, store).committed
    assert "logs//today" in caplog.text
    server.objects["in//more.nc"] = rain
    with pytest.raises(vstore.BuildError, match=r"more\.nc +a name with a double slash"):
        vstore.build(url, store)
    assert not vstore.build(url, store, exclude="more.nc").changes


def test_on_azure_the_folder_of_an_odd_key_can_be_left_out(server, rain, store):
    server.reset({"in/2020/rain.nc": rain, "in/2020/logs//today": b"x"})
    url = CLOUDS["az"].format("in", server.endpoint)
    with pytest.raises(vstore.SourceError, match=r"in/2020/logs, .*--exclude"):
        vstore.build(url, store)
    assert vstore.build(url, store, exclude="logs").committed


@pytest.mark.parametrize("cloud", ["gs", "az"])
def test_other_clouds_keep_their_settings(cloud, server, rain, source, store):
    server.reset({"in/rain.nc": rain})
    first = vstore.build(CLOUDS[cloud].format("in", server.endpoint), store)
    # Checked before anything else is asked, which would otherwise go to the provider.
    assert Location.parse(cli_json("info", store)["source"]).settings == (
        Location.parse(CLOUDS[cloud].format("in", server.endpoint)).settings
    )
    again = vstore.build(f"{cloud}://bucket/in", store)
    assert (again.source, again.committed, again.scanned) == (first.source, False, 0)
    same(vstore.Reader(store).read()["RR"], truth(source))
    assert cli_json("verify", store, "--deep")["touched"] == []
    assert not server.signed


def test_a_wrong_region_names_the_right_one(server, rain, store):
    server.reset({"in/rain.nc": rain})
    url = CLOUDS["s3"].format("in", server.endpoint)
    vstore.build(url, store)
    server.region = "ap-south-2"
    for command in (["build", url, store], ["verify", store, "--source-root", url], ["info", url]):
        assert "?region=ap-south-2" in cli(*command, status=1).stderr
    assert vstore.build(f"{url}&region=ap-south-2", store).committed


def test_a_local_listing_follows_links_but_no_circle_and_spares_the_store(tmp_path):
    for name in ("in/a/1", "in/store/2", "beside/3"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    for name, target in {"a/up": "..", "b": "../beside", "gone": "none", "s": "store"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in/pipe")
    files = byte_source(Location.parse(tmp_path / "in")).list(
        without=Location.parse(tmp_path / "in/store")
    )
    assert {file.path: file.size for file in files} == {"a/1": 6, "b/3": 8, "gone": -1}
