"""A polite crawler of a local test site: each URL once, and a rate for each host. Needs a store."""

import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urljoin, urlsplit
from urllib.request import ProxyHandler, build_opener

from taskhub import Hub

hub = Hub()
opener = build_opener(ProxyHandler({}))


@hub.task(unique="{url}", unique_for=3600, rate="5/s", concurrency=2, key="{host}", recursive=True)
def crawl(host: str, url: str) -> None:
    with opener.open(url, timeout=10) as response:
        page = response.read().decode()
    links = [urljoin(url, link) for link in re.findall(r'href="([^"]+)"', page)]
    hub.enqueue_many(crawl.call(urlsplit(link).netloc, link) for link in links)


class Site(BaseHTTPRequestHandler):
    """Twelve pages on each host, which link to each other and to the other host."""

    def do_GET(self) -> None:
        visits[self.headers["Host"]].append((time.monotonic(), self.path))
        page = int(self.path[1:])
        links = [f"/{(page + step) % 12}" for step in (1, 5)] + [f"http://{h}/0" for h in visits]
        self.send_response(200)
        self.end_headers()
        self.wfile.write("".join(f'<a href="{link}">' for link in links).encode())

    def log_message(self, *_: object) -> None: ...


if __name__ == "__main__":
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Site) for _ in range(2)]
    visits: dict[str, list[tuple[float, str]]] = {f"127.0.0.1:{s.server_port}": [] for s in servers}
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()

    first = next(iter(visits))
    crawl.enqueue(first, f"http://{first}/0")
    hub.worker(threads=4).run(burst=True)
    for host, seen in visits.items():
        pages, took = {path for _, path in seen}, seen[-1][0] - seen[0][0]
        print(f"{host}: {len(seen)} requests for {len(pages)} pages in {took:.1f} s")
