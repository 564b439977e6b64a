"""Two writers that no lock keeps apart, as on two machines with one bucket."""

import pytest

import vstore
from vstore.storage import repository
from vstore.storage.commits import Draft
from vstore.storage.location import Location


def test_the_writer_that_loses_the_branch_is_told_why(source, store):
    place = Location.parse(store)
    repo = repository.create(place, Location.parse(source))
    base = repository.resolve(repo, repository.MAIN)
    first, too_late = Draft(repo, base, "build"), Draft(repo, base, "build")
    first.checkpoint()
    overtaken = Draft(repo, base, "build")

    def refused(step, *arguments):
        with (
            pytest.raises(vstore.StoreError, match="Another writer"),
            repository.translate_errors(place),
        ):
            step(*arguments)

    refused(too_late.checkpoint)
    published = first.publish("First")
    refused(overtaken.forker(place).written, [])
    refused(overtaken.checkpoint)
    refused(overtaken.publish, "Second")
    assert repository.resolve(repo, repository.MAIN) == published
