"""The promises that every backend keeps, as tests. Each is named after its promise.

    pytest --pyargs taskhub.testing.contract --taskhub-url URL [--taskhub-store URL]

Every test works in a new namespace, and leaves it behind: use a server that you can throw away.
"""
