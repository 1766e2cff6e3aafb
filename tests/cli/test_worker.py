"""`taskhub worker`, `health` and `dashboard`, as real processes."""

import json
import re
import signal
import socket
import subprocess
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import psutil

from servers.process import HOST, free_port
from servers.redis import Redis
from taskhub import Hub

POOLS = """\
app: shop:hub
middleware: [shop:announce]
reporters: [shop:report]
processes: 1
env: {SHARED: 1.10}
pools:
  front: {queues: [default], env: {POOL: front}}
  back: {queues: [reports], env: {POOL: back}, attempts: 2, backoff: "fixed:0"}
"""


def page(port, path):
    with (
        suppress(URLError),
        build_opener(ProxyHandler({})).open(f"http://{HOST}:{port}{path}") as reply,
    ):
        return reply.read().decode()


def health(sh, *words):
    return sh("health", *words, code=None)


def test_a_config_file_runs_pools_until_all_are_done(sh, hub):
    (sh.folder / "workers.yml").write_text(POOLS)
    front, back = (
        hub.call("shop.environment", ["POOL", "SHARED"], queue=queue).enqueue()
        for queue in ("default", "reports")
    )
    failing = hub.call("shop.divide", [1, 0], queue="reports").enqueue()
    step = hub.call("shop.weekday", queue="reports")
    crossing = hub.call("shop.slowly", ["2030-01-02"]).then(step).enqueue()
    sh.run("worker", "-C", "workers.yml", "--burst")
    assert (front.result(0), back.result(0)) == (["front", "1.10"], ["back", "1.10"])
    assert front.log() == "before shop.environment\n"
    assert failing.info().attempts == 2
    assert crossing.result(0) == "Wednesday"
    assert (sh.folder / "events").read_text().split().count("succeeded") == 4


def test_flags_override_the_app_and_logs_can_be_json(sh):
    with Hub("sqlite:///other.db", namespace="other") as other:
        job = other.call("shop.divide", [1, 0]).enqueue()
        where = ["--url=sqlite:///other.db", "--namespace=other", "--processes=1"]
        how = ["--attempts=3", "--backoff=fixed:0", "--retry-on=ArithmeticError"]
        err = sh.run("worker", "shop", "--burst", "--json", "--log-level=error", *where, *how).err
        assert job.info().attempts == 3
    [entry] = map(json.loads, err.splitlines())
    assert (entry["level"], entry["job_id"]) == ("ERROR", job.id)
    assert not (sh.folder / "taskhub.db").exists()


def test_a_burst_on_a_terminal_has_a_bar_and_a_summary(sh, hub):
    hub.enqueue_many(hub.call("shop.divide", [1, n]) for n in range(3))
    shown = sh.on_terminal("worker", "shop", "--burst", "--processes=1")
    assert "Working" in shown
    assert re.search(r"(\x1b\[2K|\n)dividing 1 by 2\r\n", shown), "it has a line of its own"
    assert "2 jobs succeeded and 1 attempt failed" in shown


def test_reload_picks_up_changed_code_and_outlives_a_syntax_error(sh, hub):
    def divide():
        return hub.call("shop.divide", [7, 2]).enqueue().result(120)

    app, log = sh.folder / "shop.py", sh.folder / "log"
    code = app.read_text()
    with log.open("w") as stderr:
        reloader = sh.start("worker", "shop", "--reload", "--processes=1", stderr=stderr)
    assert divide() == 3.5
    app.write_text("def (")
    sh.until(lambda: "SyntaxError" in log.read_text())
    app.write_text(code.replace("a / b", "a // b"))
    assert divide() == 3
    family = psutil.Process(reloader.pid).children(recursive=True)
    reloader.terminate()
    assert reloader.wait() == 0
    assert not psutil.wait_procs(family, 120)[1]
    assert "KeyboardInterrupt" not in log.read_text()


def test_reload_stops_cleanly_on_a_signal_that_comes_while_it_looks_at_a_change(sh, monkeypatch):
    def interrupted(*paths, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("watchfiles.run_process", interrupted)
    assert sh("worker", "shop", "--reload").code == 0


def test_health_follows_a_worker_through_its_life(sh):
    assert "no worker" in sh("health", code=1).out
    worker = sh.start("worker", "shop", "--processes=1")
    sh.until(lambda: health(sh).code == 0)
    assert sh("health", "--json", "--url=sqlite:///taskhub.db").json["workers"][0]["runners"] == 1
    for other in ("--url=sqlite:///other.db", "--namespace=other", "--pid=1"):
        sh("health", other, code=1)

    worker.send_signal(signal.SIGSTOP)
    try:
        sh.until(lambda: "stuck" in health(sh, "--stuck-after=1").out)
        sh("health", "--stuck-after=1s", code=1)
    finally:
        worker.send_signal(signal.SIGCONT)

    (sh.folder / "shop.py").write_text("raise ImportError")
    psutil.Process(worker.pid).children()[0].children()[0].kill()
    sh.until(lambda: "no runner ready" in health(sh).out)
    sh("health", code=1)

    worker.kill()
    worker.wait()
    assert "no worker" in sh("health", code=1).out


def test_health_passes_in_an_outage_unless_asked_not_to(sh):
    with Redis() as server:
        worker = sh.start("worker", "shop", "--processes=1", "--url", server.url)
        sh.until(lambda: health(sh, "--need-backend").code == 0)
        server.kill()
        sh.until(lambda: "without its backend" in health(sh).out)
        sh("health", "--url", server.url)
        sh("health", "--need-backend", code=1)
        worker.kill()


def test_the_worker_serves_metrics(sh, hub):
    port = free_port()
    hub.call("shop.divide", [1, 1]).enqueue()
    sh.start("worker", "shop", "--processes=1", f"--metrics-port={port}")
    sh.until(lambda: 'task="shop.divide"' in (page(port, "/metrics") or ""))


def test_the_dashboard_is_served(sh, hub):
    port = free_port()
    hub.queue("parcels").put(1)
    sh.start("dashboard", f"--port={port}", "--read-only")
    assert "parcels" in sh.until(lambda: page(port, "/"))


def test_the_dashboard_answers_to_an_allowed_name(sh, hub):
    port = free_port()
    hub.stats()
    sh.start("dashboard", f"--port={port}", "--allow-host=jobs.example")
    sh.until(lambda: page(port, "/"))
    for name, status in (("jobs.example", 200), ("other.example", 400)):
        with closing(HTTPConnection(HOST, port)) as connection:
            connection.request("GET", "/", headers={"Host": name})
            assert connection.getresponse().status == status


def test_the_dashboard_gives_its_url_as_json(sh, hub):
    port = free_port()
    hub.stats()
    dashboard = sh.start("dashboard", f"--port={port}", "--json", stdout=subprocess.PIPE)
    assert json.loads(dashboard.stdout.readline()) == {"url": f"http://{HOST}:{port}/"}


def test_a_port_in_use_is_a_short_message(sh, hub):
    hub.stats()
    with socket.create_server((HOST, 0)) as taken:
        assert "in use" in sh("dashboard", "--port", taken.getsockname()[1], code=2).err
