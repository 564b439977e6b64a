"""Options as flags, config keys and keywords; and what SOURCE may be."""

import pytest
from support.files import ROOT, cube, rain_file
from support.oracle import assert_exact
from support.processes import cli, cli_json

import vstore

CONFIGS = ROOT / "configs"


@pytest.mark.parametrize("product", ["RW", "YW"])
def test_radklim_configs_leave_out_superseded_files(product, source, store):
    def place(folder, day, name, version=0):
        return rain_file(source / folder, day, version=version).rename(source / folder / name)

    good = [place("2021/07", day, f"{product}_2017.002_2021070{day}.nc") for day in (1, 2)]
    place("2021/07_old", 1, f"{product}_2017.002_20210701.nc", version=1)
    place("2021/07", 1, f"{'YW' if product == 'RW' else 'RW'}_2017.002_20210701.nc")
    cli("build", source, store, "--config", CONFIGS / f"radklim-{product.lower()}.yaml")
    assert_exact(store, good, skip=["height"])


@pytest.mark.parametrize(("name", "segments"), [("era5", 2), ("cmip", 1)])
def test_other_configs(name, segments, source, store):
    files = [
        cube(
            source / f"tas_day_{n}.nc",
            [2 * n, 2 * n + 1],
            dtype="i2",
            attrs={"scale_factor": 1.5 + n},
        )
        for n in range(2)
    ]
    if name == "cmip":
        cube(source / "orog_fx_model.nc", [0], extra={"time": None})
    report = vstore.build(source, store, config=CONFIGS / f"{name}.yaml")
    assert [v.segments for v in report.variables if v.name == "v"] == [segments]
    assert_exact(store, files)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files_as_people_save_them(encoding, source, tmp_path, monkeypatch):
    good = cube(source / "a.nc", [0])
    cube(source / "größe" / "b.nc", [0])
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    config = tmp_path / "settings" / "c.yaml"
    config.parent.mkdir()
    lines = [
        "source: ../source",
        "store: ~/made",
        "exclude: größe\\*",
        "On-Overlap:\tError ",
        "time:",
    ]
    config.write_bytes("\r\n".join(lines).encode(encoding))
    cli("build", "--config", config)
    assert_exact(tmp_path / "home" / "made", [good])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("exlude: a", ["'exlude'", "Did you mean 'exclude'"]),
        ("misfits: drop\njobs: 0", ["misfits:", "'segment'", "jobs:"]),
        ("exclude: **/old/**", ["line 1", "quotes"]),
        ("exclude: a\nexclude: b", ["line 2", "twice"]),
        ("- a", ["key: value"]),
        ("exclude: größe".encode("latin-1"), ["UTF-8"]),
        ("accumulated: {tp: daily}", ["accumulated:", "tp=24h"]),
        ("time_units: hours", ["time_units:", "since"]),
        ("time_from_name: '%m%d'", ["time_from_name:", "year"]),
        ("time: a\ntime_from_attr: b", ["only one"]),
    ],
)
def test_config_mistakes_are_named(text, words, source, store, tmp_path):
    (config := tmp_path / "c.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    message = cli("build", source, store, "--config", config, status=2).stderr
    assert all(word in message for word in ["c.yaml", *words])
    assert not store.exists()


def test_wrong_usage(source, store):
    with pytest.raises(vstore.VstoreError, match="Did you mean 'on_overlap'"):
        vstore.build(source, store, on_overlaps="last")
    cli("build", source, status=2)
    cli("build", source, store, "--misfits", "drop", status=2)
    cli("build", source, store, "--config", "nowhere.yaml", status=2)


def test_flags_win_over_the_file_and_the_store_remembers(source, store, tmp_path):
    files = [cube(source / f"{name}.nc", [0, 1]) for name in "ab"]
    (config := tmp_path / "c.yaml").write_text("on_overlap: first")
    cli("build", source, store, "--config", config, "--on-overlap", "last")
    assert_exact(store, files)
    files.append(cube(source / "c.nc", [1, 2]))
    assert cli_json("build", source, store)["changes"] == {"added": 1}
    assert_exact(store, files)


@pytest.mark.parametrize(
    ("tail", "options", "expected"),
    [
        ("a.nc", {}, ["a.nc"]),
        ("*.nc", {}, ["a.nc"]),
        ("*/b*.nc", {}, ["2010/b.nc"]),
        ("**/[bc].nc", {}, ["2010/b.nc", "2010/07/c.nc"]),
        ("", {"include": "2010/**"}, ["2010/b.nc", "2010/07/c.nc"]),
        ("", {"include": ["*.nc"], "exclude": ["**/07/**"]}, ["a.nc", "2010/b.nc"]),
        ("", {"exclude": "./a.nc"}, ["2010/b.nc", "2010/07/c.nc"]),
    ],
)
def test_a_folder_a_glob_or_one_file(tail, options, expected, source, store):
    for hour, name in enumerate(["a.nc", "2010/b.nc", "2010/07/c.nc"]):
        cube(source / name, [hour])
    vstore.build(source / tail, store, **options)
    assert_exact(store, [source / name for name in expected])
    assert not vstore.build(source / tail, store).committed


def test_the_store_may_lie_in_the_source(source):
    file = cube(source / "a.nc", [0])
    vstore.build(source, source / "store")
    assert vstore.build(source, source / "store").passed_over == 0
    assert_exact(source / "store", [file])
