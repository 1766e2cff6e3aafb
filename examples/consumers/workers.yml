app: app:hub
middleware: [app:timing]
reporters: [app:report]
pools:
  pokes:
    queues: [poke]
    processes: 1
    threads: 8
    prefetch: 10
    attempts: 5
    backoff: exponential:0.1
    env: {GREETING: hello}
  images:
    queues: [thumbnails]
    processes: 1
    backoff: fixed:30
