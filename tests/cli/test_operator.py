"""A bad deploy put right from the command line alone, on each backend."""

import uuid

import pytest


@pytest.fixture
def use(request, sh, monkeypatch):
    def use(backend, store=None):
        url = request.getfixturevalue(f"{backend}_url") if backend != "sqlite" else "sqlite:///t.db"
        monkeypatch.setenv("TASKHUB_URL", url)
        monkeypatch.setenv("TASKHUB_STORE", store or "")
        monkeypatch.setenv("TASKHUB_NAMESPACE", uuid.uuid4().hex)

    return use


@pytest.mark.parametrize(
    "backend",
    [["sqlite"], ["redis"], ["mongo"], ["amqp"], ["amqp", "sqlite:///s.db"]],
    ids="+".join,
)
def test_find_out_why_fix_retry_and_watch_it_drain(sh, use, backend):
    use(*backend)
    (sh.folder / "calls").write_text("".join(f"[{n}, {n % 2}]\n" for n in range(20)))
    sh("enqueue", "shop.divide", "--from", "calls")
    sh.run("worker", "shop:hub", "--burst", "--processes=1")
    assert sh("stats", "--json").json["default"]["failed"] == 10

    id, state, *_ = sh("jobs").out.splitlines()[1].split()
    assert state == "failed"
    assert "return a / b" in sh("show", id).out
    assert sh("logs", id).out.endswith("by 0\n")

    app = sh.folder / "shop.py"
    app.write_text(app.read_text().replace("a / b", "a / b if b else 0"))
    assert sh("retry", id).out == "Retried 1 job.\n"
    assert sh("retry", "--all").out == "Retried 9 jobs.\n"
    assert sh("stats", "--json").json["default"]["queued"] == 10
    worker = sh.start("worker", "shop:hub", "--burst", "--processes=1")
    assert "default" in sh("stats", "--until-idle", "--interval=0.1").out
    assert worker.wait() == 0
    assert sh("stats", "--json").json == {}


def test_a_bare_broker_says_what_a_store_would_add(sh, use):
    use("amqp")
    id = sh("enqueue", "shop.divide", 1, 1).out.strip()
    assert "--store" in sh("jobs").err
    for words in (f"show {id}", f"cancel {id}", "jobs -s queued", "pause default", "workers"):
        assert "add --store" in sh(*words.split(), code=5).err
    assert sh("purge", "-s", "queued", "--yes").out == "Deleted 1 queued job.\n"
