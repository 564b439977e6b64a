"""Helpers that are forks of one warm process, and the jobs that a build sends them."""

import os
import signal
import time

import psutil
import pytest
from support.processes import wait_until

from vstore.builder.workers import Workers
from vstore.errors import OutageError
from vstore.processes import nursery as nurseries
from vstore.processes.helper import Helper, HelperDiedError, off_the_clock
from vstore.processes.nursery import Nursery


@pytest.fixture(scope="module")
def nursery():
    return Nursery([__name__])


@pytest.fixture
def helper(nursery):
    helper = Helper(nursery.launch)
    yield helper
    helper.retire()


def test_forks_share_a_parent_and_get_todays_environment(nursery, helper, monkeypatch):
    parent = helper.call(os.getppid)
    monkeypatch.setenv("VSTORE_TEST_WORD", "new")
    other = Helper(nursery.launch)
    assert (other.call(os.getppid), other.call(os.getenv, "VSTORE_TEST_WORD")) == (parent, "new")
    pid = other.call(os.getpid)
    other.retire()
    assert not psutil.pid_exists(pid)


def test_an_idle_parent_leaves_and_is_replaced(monkeypatch):
    monkeypatch.setattr(nurseries, "IDLE_SECONDS", 0.05)
    own = Nursery([])
    first, second = Helper(own.launch), Helper(own.launch)
    parent = psutil.Process(first.call(os.getppid))
    first.retire()
    wait_until(lambda: parent.status() == psutil.STATUS_ZOMBIE, 10)
    assert second.call(os.getppid) != parent.pid
    second.retire()


def test_a_parent_that_was_warmed_up_in_vain_leaves_too(monkeypatch):
    monkeypatch.setattr(nurseries, "IDLE_SECONDS", 0.05)
    others, own = set(psutil.Process().children()), Nursery([])
    own.warm_up()
    (parent,) = set(psutil.Process().children()) - others
    wait_until(lambda: parent.status() == psutil.STATUS_ZOMBIE, 30)
    helper = Helper(own.launch)
    assert helper.call(os.getppid) != parent.pid
    helper.retire()


def sleep_off_the_clock(waiting, working):
    with off_the_clock():
        time.sleep(waiting)
    time.sleep(working)
    return "done"


def test_only_work_counts_against_the_time_limit(helper):
    assert helper.call(sleep_off_the_clock, 1.3, 0, seconds=1) == "done"
    with pytest.raises(HelperDiedError, match="no answer"):
        helper.call(sleep_off_the_clock, 0, 30, seconds=1)


def square_unless_unlucky(number):
    if number == 113:
        os.kill(os.getpid(), signal.SIGKILL)
    if number == 250:
        raise OutageError("down")
    return number**2


def test_in_a_batch_a_crash_costs_one_job_and_an_error_no_result():
    workers, results = Workers(2), {}
    with pytest.raises(OutageError):
        results.update(workers.map(square_unless_unlucky, ((n, n, 0) for n in range(10**6))))
    workers.close()
    assert isinstance(results.pop(113), HelperDiedError)
    assert all(result == number**2 for number, result in results.items())
    assert set(range(100, 200)) - results.keys() == {113}
    assert 249 in results
