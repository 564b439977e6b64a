"""The flags and JSON keys that scripts rely on. More may come; none of these may go."""

import shutil

import pytest
from support.files import rain_file
from support.processes import cli, cli_json
from typer.main import get_command

from vstore.builder.options import Options
from vstore.cli import app

COMMANDS = get_command(app).commands
FLAGS = {
    "demo": "folder",
    "build": "source store --config --include --exclude --variables --group --time --time-units "
    "--time-from-name --time-from-attr --on-overlap --misfits --prune --no-prune --jobs -j "
    "--scheduler --tag --dry-run --json --static --stack --forecasts --checksum",
    "info": "store --ref --window --crop --json",
    "verify": "store --deep --ref --source-root --json",
    "relocate": "store new_source --json",
    "expire": "store --older-than --dry-run --json",
    "stats": "store --variables --group --start --end --weathergen --jobs -j --scheduler --json",
    "plot": "store --out --output -o --variable --start --end --frames --coverage --group --ref "
    "--json",
    "export": "store out --format --chunks --variables --start --end --region --compress "
    "--no-compress --overwrite --ref --jobs -j --scheduler --json",
}
SUMMARY = (
    "store source snapshot_id files source_bytes virtual_bytes copied_bytes coordinate_bytes notes"
)


def assert_keys(answer, keys):
    assert answer.keys() >= set(keys.split())


def assert_summary(answer):
    assert_keys(answer, SUMMARY)
    assert_keys(answer["times"][0], "group dimension calendar start end steps step")
    assert_keys(answer["times"][0]["gaps"][0], "after before missing_steps")
    assert_keys(
        answer["variables"][0],
        "name dims shape chunks dtype units is_side segments virtual_bytes copied_bytes reason",
    )


@pytest.mark.parametrize("name", FLAGS)
def test_flags_are_there_and_explained(name):
    parameters, text = COMMANDS[name].params, cli(name, "--help").stdout
    spellings = {word for one in parameters for word in (*one.opts, *one.secondary_opts)}
    assert spellings >= set(FLAGS[name].split())
    assert all(one.help for one in parameters)
    assert all(word in text for word in spellings if word.startswith("-"))


def test_every_build_option_is_a_flag():
    assert {one.name for one in COMMANDS["build"].params} >= set(Options.__struct_fields__)


def test_no_summary_is_cut_short():
    assert "..." not in cli("--help").stdout.partition("Commands:")[2]


def test_json_keys(source, store, tmp_path):
    for day in (0, 2):
        rain_file(source, day)
    built = cli_json("build", source, store, "--tag", "first")
    assert_summary(built)
    assert_keys(built, "dry_run committed scanned passed_over problems")
    assert built["changes"] == {"added": 2}

    info = cli_json("info", store, "--window", "2")
    assert_summary(info)
    assert_keys(info, "open_without_vstore leads members codecs format_version tags")
    assert_keys(info["history"][0], "snapshot_id written_at message tags")
    assert_keys(info["overheads"][0], "variable wanted_bytes decoded_bytes factor")

    verdict = cli_json("verify", store)
    assert_keys(verdict, "ok files missing changed touched new mismatches deep unproven compared")
    moved = shutil.copytree(source, tmp_path / "moved")
    assert_keys(cli_json("relocate", store, moved), "source files snapshot_id compared")
    assert_keys(cli_json("expire", store), "dry_run older_than expired kept tags bytes_freed")

    stats = cli_json("stats", store)
    assert_keys(stats, "snapshot_id computed_steps")
    assert_keys(stats["variables"]["RR"], "mean std min max count levels")
    assert_keys(cli_json("export", store, tmp_path / "refs", "--format", "kerchunk"), "out format")

    (moved / "bad.nc").write_text("<html>")
    refusal = cli_json("build", moved, store, status=1)
    assert_keys(refusal, "error")
    assert_keys(refusal["problems"][0], "cause file variable found expected way_out")
    dry = cli_json("build", moved, store, "--dry-run", status=1)
    assert dry["problems"] == refusal["problems"]
