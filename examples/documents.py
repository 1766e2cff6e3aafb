"""Documents claimed by hand from many threads, for people coming from Mongo::Queue."""

from concurrent.futures import ThreadPoolExecutor

from taskhub import Fixed, Hub

hub = Hub()
sites = hub.queue("sites", attempts=2, lease=300, backoff=Fixed(0))


def work(owner: str) -> list[str]:
    visited = []
    for lease in sites.drain(owner):
        if lease.body["site"].endswith(".invalid"):
            lease.fail("no such host")
            continue
        with lease:  # renews the lease, and completes it
            visited.append(lease.body["site"])
    return visited


if __name__ == "__main__":
    sites.put({"site": "example.com", "attempts": "any key is mine"}, priority=10)
    abandoned = sites.claim(owner="box-7", wait=30)
    assert abandoned
    abandoned.extend(0.1)  # its holder goes quiet, and the message returns by itself

    sites.put_many({"site": site} for site in ("example.org", "example.net", "nowhere.invalid"))
    with ThreadPoolExecutor(4) as threads:
        print("visited:", *sorted(site for each in threads.map(work, "abcd") for site in each))
    print(sites.stats())
    print("last error:", hub.jobs("failed", "sites")[0].last_error)
