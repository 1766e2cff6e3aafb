"""What the buttons do. Each leads to the page that shows the outcome."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from taskhub.dashboard.rendering import hub_of, link
from taskhub.dashboard.selection import Selection


def retry(request: Request) -> Response:
    hub, id = hub_of(request), request.query_params.get("id", "")
    if hub.has_store():
        return _to(request, "job", id=id, notice="retried" if hub.job(id).retry() else "not-failed")
    # On a bare broker only a failed job has a page, so there is none to go back to.
    done = hub.retry(Selection.of(request).queue, ids=[id])
    return _to(request, "failures", notice="retried" if done else "not-failed")


def cancel(request: Request) -> Response:
    job = hub_of(request).job(request.query_params.get("id", ""))
    return _to(request, "job", id=job.id, notice="cancelled" if job.cancel() else "ended")


def retry_all(request: Request) -> Response:
    selection = Selection.of(request)
    request.app.state.retries.start(selection)
    return _to(request, "failures", queue=selection.queue)


def pause(request: Request) -> Response:
    hub_of(request).queue(request.query_params.get("queue", "")).pause()
    return _to(request, "")


def resume(request: Request) -> Response:
    hub_of(request).queue(request.query_params.get("queue", "")).resume()
    return _to(request, "")


def _to(request: Request, page: str, **query: str | None) -> Response:
    return RedirectResponse(link(request, page, **query), 303)
