"""Names and attributes stay text in all that vstore says, and read-only stores still answer."""

import json
import pickle
import re
import tarfile

import numpy as np
import pytest
from support.files import Var, cube, noise, rain_file
from support.oracle import assert_exact, same, truth
from support.processes import cli, cli_json

import vstore
from vstore.errors import log, printable
from vstore.storage import lock

HOSTILE = "mm\x1b[2J\x9b\u202e\r\nForged line"
ESCAPED = r"mm\x1b[2J\x9b\u202e\r\nForged line"


def assert_harmless(text):
    assert not re.search("[\x1b\x9b\u202e\r]|^Forged", text, re.MULTILINE), text


def test_errors_and_logs(caplog):
    error = pickle.loads(pickle.dumps(vstore.UsageError(printable("first", HOSTILE))))
    assert str(error) == printable(error) == f"first\n{ESCAPED}"
    assert str(vstore.SourceError("caf\udce9 \ud800 für\n")) == r"caf\xe9 \ud800 für\n"
    log.warning("In %s", HOSTILE)
    assert caplog.messages == [f"In {ESCAPED}"]


def test_reports_and_reprs(source, store):
    cube(source / "a.nc", [0, 1], attrs={"units": HOSTILE})
    built = cli("build", source, store).stdout
    assert ESCAPED in built
    reader = vstore.Reader(store)
    objects = vstore.build(source, store), reader, reader.windows(1), reader.windows(1)[0]
    answer = cli("info", store, "--json").stdout
    for text in (built, cli("info", store).stdout, answer, *map(repr, objects)):
        assert_harmless(text)
    assert HOSTILE in [variable["units"] for variable in json.loads(answer)["variables"]]
    cube(source / "b.nc", [2], attrs={"units": "K"})
    refusal = cli("build", source, store, status=1).stderr
    assert ESCAPED in refusal
    assert_harmless(refusal)


def test_names_of_variables_dimensions_files_and_tags(source, store, tmp_path):
    name, dim = "v\x9b\u202e", "lev\x9b"
    extra = {
        "v": None,
        dim: Var((dim,), np.array([HOSTILE, "b"], object)),
        name: Var(("time", dim, "y", "x"), noise(0, (4, 2, 4, 5)), {"units": HOSTILE}),
    }
    file = cube(source / "a.nc", range(4), extra=extra).rename(source / "\u202e.nc")
    texts = [cli("build", source, store, "--tag", f"tag{HOSTILE}").stdout]
    for command, *flags in (["info", "--window", "1"], ["stats"], ["expire"]):
        texts.append(cli(command, store, *flags).stdout)
    texts.append(cli("stats", store, "--variables", "w", status=2).stderr)
    reader = vstore.Reader(store)
    stream = reader.stream(name)
    samples = vstore.samples({"in": stream})
    objects = reader, reader.windows(1), reader.windows(1)[0], stream, samples
    texts += map(repr, (*objects, vstore.Loader(samples, 1), vstore.open_store(store)))
    file.unlink()
    texts.append(cli("verify", store, status=1).stdout)
    texts.append(cli("relocate", store, tmp_path, status=1).stderr)
    with pytest.raises(vstore.SourceError) as caught:
        vstore.Reader(store).read()
    for text in (*texts, str(caught.value)):
        assert_harmless(text)
    assert all(r"\u202e.nc" in text for text in texts[-2:])


def test_verify_advises_only_what_helps(source, built, tmp_path):
    vstore.build(source, built, tag="old")
    moved = source.rename(tmp_path / "moved")
    assert "relocate" in cli("verify", built, status=1).stdout
    (moved / "rain_000.nc").unlink()
    for flags in (["--source-root", moved], ["--ref", "old"]):
        assert "vstore build" not in cli("verify", built, *flags, status=1).stdout


def test_paths_that_are_not_utf8(source, built, tmp_path):
    odd = tmp_path / "caf\udce9"
    odd.symlink_to(source)
    for command in (["build", source, odd / "s"], ["info", odd], ["relocate", built, odd]):
        assert r"caf\xe9" in cli(*command, status=2).stderr
        assert "not UTF-8" in cli_json(*command, status=2)["error"]
    assert cli_json("verify", built, "--source-root", odd)["ok"]
    assert r"caf\xe9" in cli_json("plot", built, "-o", tmp_path / "caf\udce9.png")["out"]


def test_relocate_to_a_folder_with_an_odd_name(source, built, tmp_path):
    expected, tabbed = truth(source), source.rename(tmp_path / "a\tb")
    assert "URL" in cli("relocate", built, tabbed, status=2).stderr
    cli("relocate", built, tabbed.rename(tmp_path / "a\\b "))
    same(vstore.Reader(built).read()["RR"], expected)
    exec(cli_json("info", built)["open_without_vstore"], plain := {})
    same(plain["ds"].RR, expected)


def test_a_tar_is_checked_once_for_all_its_members(source, store, tmp_path):
    with tarfile.open(source / "year.tar", "w") as tar:
        for day in range(2):
            tar.add(rain_file(tmp_path / "loose", day), f"{day}.nc")
    vstore.build(source, store)
    verdict = cli_json("verify", store)
    assert (verdict["files"], verdict["new"]) == (1, [])
    assert cli_json("relocate", store, source.rename(tmp_path / "moved"))["files"] == 1
    assert_exact(store, tmp_path / "loose")


def test_stats_of_a_store_that_cannot_be_written(source, built):
    expected = cli_json("stats", built)["variables"]
    # Permissions do not bind root, but nobody can open a folder for writing.
    (built / lock.PENDING).mkdir()
    assert cli_json("stats", built)["variables"] == expected
    (built / lock.PENDING).rmdir()
    rain_file(source, 30)
    vstore.build(source, built)
    (built / lock.PENDING).mkdir()
    assert "cannot be added" in cli("stats", built, status=1).stderr
