"""Records that share their equal parts."""

import msgspec
import pytest
from msgspec.structs import replace
from support.files import rain_file

import vstore
from vstore.builder.scan.sharing import RecordPool
from vstore.builder.state import load_state
from vstore.schema.catalog import INDEX, encode_record, slot_key
from vstore.schema.layout import Coding
from vstore.storage.commits import Draft
from vstore.storage.location import Location


def variables(record):
    return record.groups[""].variables


def test_equal_parts_are_one_object_and_no_other(built):
    first, second, _ = load_state(Location.parse(built)).records.values()
    assert variables(first)["lat"] is variables(second)["lat"]
    assert variables(first)["RR"].table != variables(second)["RR"].table
    assert variables(first)["RR"].layout is variables(second)["RR"].layout
    pool, rain = RecordPool(), variables(first)["RR"]
    for fill in (0, 0.0, -0.0):
        variables(first)["RR"] = replace(rain, coding=Coding((fill,)))
        text = msgspec.json.encode(first)
        assert pool.from_json(text) == first
        assert msgspec.json.encode(pool.from_json(text)) == text


def test_a_damaged_variable_is_damage_of_the_store(source, built):
    state = load_state(Location.parse(built))
    records = msgspec.to_builtins(list(state.records.values()))
    del records[1]["groups"][""]["variables"]["RR"]["dtype"]
    draft = Draft(state.repo, state.snapshot_id, "build")
    draft.set({slot_key(INDEX, state.catalog.record_pages[0].slot): encode_record(records)})
    draft.publish("Damage a record")
    rain_file(source, 3)
    with pytest.raises(vstore.StoreError, match="damaged"):
        vstore.build(source, built)
