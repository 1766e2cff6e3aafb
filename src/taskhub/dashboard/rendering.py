"""Templates, and links that hold under any prefix."""

from __future__ import annotations

from functools import partial
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from taskhub import Hub, State
from taskhub.client import wording
from taskhub.dashboard import charts, text

_templates = Environment(
    loader=PackageLoader("taskhub.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(State=State, charts=charts, count=wording.count)
_templates.filters.update(
    arguments=text.arguments,
    call=text.call,
    duration=wording.duration,
    number=text.number,
    plain=text.plain,
    relative=wording.relative,
)


def hub_of(request: Request) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


def link(request: Request, page: str = "", /, **query: object) -> str:
    """Names and ids go in the query, where no proxy or browser reads their slashes and dots."""
    given = urlencode({name: value for name, value in query.items() if value})
    return f"{quote(request.scope.get('root_path', '').rstrip('/'))}/{page}{given and '?'}{given}"


def render(request: Request, name: str, status: int = 200, /, **context: object) -> Response:
    state = request.app.state
    html = _templates.get_template(f"{name}.html").render(
        request=request,
        hub=state.hub,
        read_only=state.read_only,
        retries=state.retries.recent(),
        link=partial(link, request),
        name=name,
        **context,
    )
    return HTMLResponse(html, status)
