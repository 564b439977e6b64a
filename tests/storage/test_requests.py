"""Reading from a bucket that is slow, down or silent."""

import random
import threading
from concurrent.futures import CancelledError

import pytest

from vstore.errors import OutageError, SourceError, UsageError
from vstore.processes import waiting
from vstore.storage.files import byte_source
from vstore.storage.location import Location
from vstore.storage.remote import retries

DATA = random.Random(0).randbytes(1 << 20)


@pytest.fixture
def path(served):
    (served[0] / "file").write_bytes(DATA)
    return served[0] / "file"


@pytest.fixture
def file(bucket, path):
    source = byte_source(Location.parse(bucket.url))
    return source, source.stat("file")


def read(source, file, ranges=((0, 8),)):
    return source.read_ranges([(file, ranges)])


def test_only_the_ranges_are_fetched(bucket, file):
    ranges = [(900_000, 50), (0, 8), (4, 100), (len(DATA) - 5, 5)]
    assert read(*file, ranges) == [DATA[at : at + n] for at, n in ranges]
    assert bucket.bytes_sent == 50 + 104 + 5


@pytest.mark.parametrize("content", [DATA[::-1], DATA[:10]], ids=["same size", "shorter"])
def test_a_replaced_object_is_reported_without_a_download(content, bucket, file, path):
    path.write_bytes(content)
    with pytest.raises(SourceError, match="has changed"):
        read(*file, [(100, 8)])
    assert bucket.bytes_sent <= 8


@pytest.mark.parametrize("fault", ["silent", "cut", "busy"])
def test_a_fault_costs_a_retry(fault, bucket, file, monkeypatch):
    monkeypatch.setenv("VSTORE_TIMEOUT_SECONDS", "0.5")
    bucket.set(**{fault: 2})
    assert read(*file, [(5, 5000), (9, 0)]) == [DATA[5:5005], b""]


def test_a_long_outage_is_logged_and_blames_no_file(bucket, file, monkeypatch, caplog):
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "0.5")
    monkeypatch.setattr(retries, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(retries, "_last_warning", {})
    bucket.go_down(60)
    with pytest.raises(OutageError, match="No file is at fault") as caught:
        read(*file, [(at, 10) for at in range(0, 500_000, 50_000)])
    assert not isinstance(caught.value, SourceError)
    assert caplog.text.count("s3://bucket is not answering") == 1


def test_the_cause_is_named_in_plain_words(bucket, file, monkeypatch):
    monkeypatch.setenv("VSTORE_RETRY_SECONDS", "0")
    monkeypatch.setenv("VSTORE_TIMEOUT_SECONDS", "0.2")
    bucket.set(silent=1)
    with pytest.raises(OutageError, match=": timed out"):
        read(*file)
    monkeypatch.setenv("VSTORE_TIMEOUT_SECONDS", "soon")
    with pytest.raises(UsageError, match="number of seconds"):
        read(*file)


def test_a_refusal_is_not_waited_out(bucket, file):
    bucket.set(key_ids=[])
    for request in (lambda: read(*file), lambda: list(file[0].list())):
        with pytest.raises(OutageError, match=r"403 Forbidden, AccessDenied.*credentials"):
            request()


def test_ranges_are_fetched_at_once(bucket, file):
    bucket.set(latency=0.5)
    ranges = [(at, 10) for at in range(0, 1_000_000, 50_000)]
    assert read(*file, ranges) == [DATA[at : at + 10] for at, _ in ranges]
    assert bucket.most_in_flight > 10


def test_a_wait_can_be_given_up(bucket, file):
    bucket.set(silent=1000)
    event = threading.Event()
    threading.Timer(0.2, event.set).start()
    with pytest.raises(CancelledError), waiting.giving_up_on(event):
        read(*file)
