"""taskhub on RabbitMQ, for `amqp://` and `amqps://`."""

from taskhub_amqp.broker import RabbitMQ

__all__ = ["RabbitMQ"]
