"""The demo and the pictures."""

import numpy as np
import pytest
from matplotlib.image import imread
from support.files import rain_file, tree
from support.oracle import assert_exact
from support.processes import VSTORE, cli, run

import vstore


def test_the_demo_runs_and_can_run_again(tmp_path):
    done = run([*VSTORE, "demo"], cwd=tmp_path)
    assert done.stderr == ""
    assert "Try next" in done.stdout
    folder = tmp_path / "vstore-demo"
    assert_exact(folder / "radklim.icechunk", folder / "archive")
    assert imread(folder / "window.png").std() > 0.05
    model = tree(folder / "reanalysis") | tree(folder / "runs")
    assert len(model) == 21
    assert "none changed" in cli("demo", folder).stdout
    assert tree(folder / "reanalysis") | tree(folder / "runs") == model


def test_the_demo_leaves_a_used_folder_alone(built):
    assert "other files" in cli("demo", built, status=1).stderr


def test_a_window_has_one_map_for_each_frame(built, tmp_path):
    for frames in (2, 4):
        cli(
            "plot",
            built,
            "--start",
            "2010-01-02",
            "--frames",
            frames,
            "-o",
            tmp_path / f"{frames}.png",
        )
    narrow, wide = (imread(tmp_path / f"{frames}.png").shape[1] for frames in (2, 4))
    assert wide - narrow == pytest.approx(440, abs=1)
    assert "Available: RR" in cli("plot", built, "--variable", "rain", status=2).stderr


def test_coverage_shows_a_gap_in_red(source, built, tmp_path):
    def red_share():
        cli("plot", built, "--coverage", "-o", tmp_path / "coverage.png")
        red, green, _, _ = np.moveaxis(imread(tmp_path / "coverage.png"), -1, 0)
        return ((red > 0.7) & (green < 0.3)).mean()

    assert red_share() < 0.02
    rain_file(source, 5)
    vstore.build(source, built)
    assert red_share() > 0.1
