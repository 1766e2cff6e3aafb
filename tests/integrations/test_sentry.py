"""The real SDK in real workers, reporting to a server of our own."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sentry_sdk.envelope import Envelope

from servers import HOST


@pytest.fixture
def events(site):
    received = []

    class Ingest(BaseHTTPRequestHandler):
        def do_POST(self):
            body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
            received.extend(filter(None, [Envelope.deserialize(body).get_event()]))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer((HOST, 0), Ingest) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        site.env["SENTRY_DSN"] = f"http://key@{HOST}:{server.server_port}/1"
        yield received
        server.shutdown()


def error(event):
    return event["exception"]["values"][-1]


def test_an_exception_is_reported_once_with_its_frames_and_its_jobs_tags(site, events):
    job = site.hub.call("mishaps.fail", ["no stock"]).enqueue()
    site.python("-m", "reported")  # forked runners, which lack the SDK's exit handler
    [event] = events
    assert (error(event)["type"], error(event)["value"]) == ("ValueError", "no stock")
    assert error(event)["stacktrace"]["frames"][-1]["function"] == "fail"
    assert event["transaction"] == "mishaps.fail"
    assert event["tags"] == {
        "taskhub.job_id": job.id,
        "taskhub.task": "mishaps.fail",
        "taskhub.queue": "default",
        "taskhub.attempt": "1",
    }


def test_every_kind_of_failure_is_reported_once(site, events):
    call = site.hub.call
    crash = call("mishaps.crash").enqueue()
    with site.worker("reported:hub"):
        crash.wait(120)  # first, since a crash would take other jobs with it
        expected = {
            call("reported.tag"): [],
            call("mishaps.succeed"): [],
            call("mishaps.retry"): [],
            call("mishaps.fail", attempts=2): ["ValueError", "ValueError"],
            call("mishaps.afail"): ["KeyError"],
            call("mishaps.hang", timeout=0.1): ["Timeout"],
            call("mishaps.ahang", timeout=0.1): ["Timeout"],
            call("mishaps.fail", [1, 2]): ["Undecodable"],
        }
        jobs = dict(zip(site.hub.enqueue_many(expected), expected.values(), strict=True))
        group = site.hub.group([call("mishaps.fail")]).enqueue()
        for job in (*jobs, group):
            job.wait(120)
    wanted = [(job.id, kind) for job, kinds in jobs.items() for kind in kinds]
    wanted += [(crash.id, "Crash"), (group.members()[0].id, "ValueError")]
    [noted] = [event for event in events if "exception" not in event]
    events.remove(noted)
    assert sorted((e["tags"]["taskhub.job_id"], error(e)["type"]) for e in events) == sorted(wanted)
    assert (noted["tags"]["customer"], noted["tags"]["taskhub.task"]) == ("7", "reported.tag")
    assert not any("customer" in event["tags"] for event in events)


def test_a_shutdowns_interrupt_is_not_reported(site, events):
    jobs = site.hub.enqueue_many(map(site.hub.call, ["mishaps.hang", "mishaps.ahang"]))
    with site.worker("reported:hub", "--grace=0"):
        site.until(lambda: all(job.info().progress for job in jobs))
    assert [job.status() for job in jobs] == ["queued", "queued"]
    assert events == []
