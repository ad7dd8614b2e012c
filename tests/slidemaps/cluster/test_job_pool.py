"""Job replacement, on a fake batch system with a simulated clock."""

from collections import Counter

import pytest

from slidemaps.cluster.job_pool import JobPool
from slidemaps.cluster.job_queue import JobId, PendingReason, QueueError
from slidemaps.cluster.job_script import EXIT_MESSAGE, BatchConfig
from wsi.errors import SlideError

HOUR_S = 3600


class FakeBatchSystem:
    """A fake job queue and worker tracker. A job's script and its ID are both its name."""

    def __init__(self, directory):
        self.live, self.submitted, self.retired = [], [], []
        self.connected, self.connected_jobs, self.productive_jobs = Counter(), set(), set()
        self.task_count, self.now_s, self.is_down = 100, 0, False
        self.directory, self.is_listing_stale, self.reason = directory, False, None
        config = BatchConfig(cores=2, memory_gb=4, max_jobs=3)
        self.pool = JobPool(self, self, config, lambda log: log.stem, directory)

    def submit(self, script):
        self.select_active_jobs([])
        self.live.append(script)
        self.submitted.append(script)
        return JobId(script, script)

    def select_active_jobs(self, job_ids):
        if self.is_down:
            raise QueueError("the controller is down")
        listed = [] if self.is_listing_stale else self.live
        return {job_id for job_id in job_ids if job_id.number in listed}

    def get_pending_reason(self, job_id):
        return self.reason

    def cancel(self, job_ids):
        self.live = [job for job in self.live if JobId(job, job) not in job_ids]

    def count_tasks(self):
        return self.task_count

    def count_per_job(self):
        return +self.connected

    def get_busy_jobs(self):
        return set(self.count_per_job())

    def retire(self, job):
        self.retired.append(job)
        self.connected[job] = 0

    def start(self, job, completes_task=True):
        self.connected[job] = 2
        self.connected_jobs.add(job)
        self.productive_jobs.update([job] if completes_task else [])

    def end(self, *jobs):
        self.cancel([JobId(job, job) for job in jobs])
        for job in jobs:
            with (self.directory / f"{job}.log").open("a") as log:
                print(EXIT_MESSAGE, file=log)
        self.connected -= Counter(dict.fromkeys(jobs, 2))

    def wait(self, seconds):
        for _ in range(0, seconds, 5):
            self.now_s += 5
            self.pool.update(self.now_s)


@pytest.fixture
def site(tmp_path):
    site = FakeBatchSystem(tmp_path)
    site.wait(5)
    return site


def test_pool_waits_for_queued_jobs(site):
    site.wait(10 * HOUR_S)
    assert site.live == site.submitted and len(site.live) == 3


def test_pool_repeatedly_replaces_productive_jobs(site):
    for _ in range(20):
        for job in site.live:
            site.start(job)
        site.wait(60)
        site.end(*site.live)
        site.wait(15)
        assert len(site.live) == 3


def test_pool_replaces_cancelled_queued_jobs(site):
    site.live = []
    site.wait(150)
    assert len(site.live) == 3 and len(site.submitted) == 6


def test_pool_waits_for_jobs_to_be_listed(site):
    for _ in range(3):
        site.is_listing_stale = True
        site.wait(100)
        site.is_listing_stale = False
        site.wait(15)
    assert site.live == site.submitted and len(site.live) == 3


def test_pool_logs_pending_reason_and_fails_if_unsatisfiable(site, caplog):
    caplog.set_level("INFO", "slidemaps.cluster.job_pool")
    site.reason = PendingReason("Priority")
    site.wait(HOUR_S)
    assert caplog.text.count("is pending: Priority") == 1
    site.reason = PendingReason("Can Never Run", timeout_s=1800)
    site.wait(1500)
    with pytest.raises(SlideError, match=r"Can Never Run.*walltime_minutes = 60"):
        site.wait(360)


@pytest.mark.parametrize("workers_left", [0, 1])
def test_pool_replaces_job_with_missing_workers(site, workers_left):
    site.start(job := site.live[0])
    site.wait(60)
    site.connected[job] = workers_left
    site.wait(30)
    assert job in site.live, "a crashed worker has time to restart"
    site.wait(90)
    assert job not in site.live and site.retired == [job] and len(site.live) == 3


@pytest.mark.parametrize(
    ("connects", "rounds", "advice"), [(False, 3, "prologue"), (True, 8, "walltime_minutes")]
)
def test_pool_fails_if_jobs_never_complete_tasks(site, tmp_path, connects, rounds, advice):
    with pytest.raises(SlideError, match=f"{advice}.*ImportError: no luck") as error:
        for _ in range(20):
            for job in site.live:
                (tmp_path / f"{job}.log").write_text("ImportError: no luck\nEnd worker\n")
                if connects:
                    site.start(job, completes_task=False)
            site.end(*site.live)
            site.wait(15)
    assert len(site.submitted) == 3 * rounds and str(tmp_path) in str(error.value)


def test_bad_node_limits_resubmission_and_spares_healthy_job(site):
    site.start(healthy_job := site.live[0])
    for _ in range(20):
        site.end(*set(site.live) - {healthy_job})
        site.wait(15)
    assert site.live == [healthy_job] and len(site.submitted) == 7
    site.end(healthy_job)
    site.wait(15)
    assert len(site.live) == 3


def test_pool_tolerates_only_temporary_outage(site):
    site.is_down = True
    site.wait(600)
    site.is_down = False
    site.wait(HOUR_S)
    assert site.live == site.submitted
    site.is_down = True
    with pytest.raises(SlideError, match="the controller is down"):
        site.wait(HOUR_S)


def test_first_job_waits_for_first_task(tmp_path):
    site = FakeBatchSystem(tmp_path)
    site.task_count = 0
    site.pool.submit()
    site.wait(30)
    assert len(site.live) == 1


def test_pool_cancels_surplus_jobs(site):
    site.start(busy_job := site.live[1])
    site.task_count = 1
    site.wait(120)
    assert site.live == [busy_job]
