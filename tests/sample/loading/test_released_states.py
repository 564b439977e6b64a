"""States of the release 69aa170, which had no version, resume with exactly what followed them."""

import json

import numpy as np
import pytest
from support.oracle import same, truth
from support.states import FOLDER, first_cells, released_items, released_states

import vstore


def loader_of(case, rank=0, batch_size=5, **options):
    world_size = case["state"]["world_size"]
    items = released_items(case["items"], **options)
    return vstore.Loader(items, batch_size, rank=rank, world_size=world_size, **case["keywords"])


@released_states("Loader")
def test_every_rank_gets_exactly_its_rest(case):
    for rank, rest in enumerate(case["rests"]):
        loader = loader_of(case, rank, cache_bytes=10**6)
        loader.load_state_dict(case["state"])
        assert first_cells(loader) == rest


@released_states("Loader")
def test_the_rest_can_be_saved_again_and_the_next_epoch_is_an_ordinary_one(case):
    first, second, fresh = (loader_of(case, batch_size=size) for size in (2, 7, 7))
    first.load_state_dict(case["state"])
    next(iter(first))
    state = json.loads(json.dumps(first.state_dict()))
    assert state["version"] == 1
    second.load_state_dict(state)
    assert first_cells(second) == case["rests"][0][2:]
    fresh.set_epoch(state["epoch"] + 1)
    assert first_cells(second) == first_cells(fresh)


def test_the_first_cell_tells_the_time_and_the_place():
    same(truth(FOLDER / "source", "rain"), 1 + np.arange(60 * 8 * 10).reshape(60, 8, 10))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"seed": 9}, "seed=9"), ({"snapshots": ["OTHER"]}, "OTHER"), ({"version": 2}, "Upgrade")],
)
def test_one_that_does_not_fit_is_refused(change, message):
    case = json.loads((FOLDER / "states.json").read_text())["Loader"][0]
    with pytest.raises(vstore.UsageError, match=message):
        loader_of(case).load_state_dict(case["state"] | change)
