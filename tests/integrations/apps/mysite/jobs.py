from taskhub import Fixed, Hub

hub = Hub(backoff=Fixed(0))
