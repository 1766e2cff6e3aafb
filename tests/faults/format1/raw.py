"""Copying a namespace out of each server and back in, with its driver and nothing of taskhub's."""

import base64
import json
from contextlib import closing

import apsw
import pika
import pymongo
import redis
from bson import json_util

NAMESPACE = "format1"


def dumps(data) -> str:
    """JSON with a line for each entry, and bytes in base64."""

    def line(value):
        return json.dumps(value, default=lambda b: {"$bytes": base64.b64encode(b).decode()})

    parts = (f'"{k}": [\n' + ",\n".join(map(line, v)) + "\n]" for k, v in data.items())
    return "{\n" + ",\n".join(parts) + "\n}\n"


def loads(text: str):
    return json.loads(
        text, object_hook=lambda o: base64.b64decode(o["$bytes"]) if "$bytes" in o else o
    )


def read_sqlite(url):
    with closing(apsw.Connection(url.removeprefix("sqlite:///"))) as db:
        schema = db.execute("SELECT type, name, sql FROM sqlite_schema WHERE sql > ''").fetchall()
        tables = [name for kind, name, _ in schema if kind == "table"]
        rows = {table: db.execute(f"SELECT * FROM {table}").fetchall() for table in tables}
    return {"schema": [sql for _, _, sql in schema], **rows}


def write_sqlite(url, data):
    with closing(apsw.Connection(url.removeprefix("sqlite:///"))) as db, db:
        db.execute(";".join(data.pop("schema")))
        for table, rows in data.items():
            db.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows)


def read_redis(url):
    """As the commands that make each key."""
    with redis.from_url(url, protocol=2) as client:
        commands = {
            b"string": lambda key: ["SET", client.get(key)],
            b"set": lambda key: ["SADD", *client.smembers(key)],
            b"hash": lambda key: ["HSET", *(x for p in client.hgetall(key).items() for x in p)],
            b"zset": lambda key: [
                "ZADD",
                *(x for pair in client.zrange(key, 0, -1, withscores=True) for x in pair[::-1]),
            ],
        }
        keys = sorted(client.keys())
        return {"keys": [[key.decode(), *commands[client.type(key)](key)] for key in keys]}


def write_redis(url, data):
    with redis.from_url(url) as client:
        for key, command, *arguments in data["keys"]:
            client.delete(key)
            client.execute_command(command, key, *arguments)


def read_mongo(url):
    """As extended JSON. Wake-ups are not data, and indexes are made on first use."""
    with pymongo.MongoClient(url) as client:
        db, exact = client.get_default_database(), json_util.CANONICAL_JSON_OPTIONS
        names = sorted(name for name in db.list_collection_names() if "signals" not in name)
        return {n: json.loads(json_util.dumps(db[n].find(), json_options=exact)) for n in names}


def write_mongo(url, data):
    with pymongo.MongoClient(url) as client:
        for name, documents in data.items():
            for document in json_util.loads(json.dumps(documents)):
                collection = client.get_default_database()[name]
                collection.replace_one({"_id": document["_id"]}, document, upsert=True)


def read_amqp(url, definitions):
    """Takes the messages out. `definitions` are the server's, since AMQP can list nothing."""
    messages = []
    with _connect(url) as connection:
        channel = connection.channel()
        for queue in definitions["queues"]:
            while (got := channel.basic_get(queue["name"], auto_ack=True))[0]:
                route, properties, body = got
                encoded = b"".join(properties.encode())
                messages.append([route.exchange, route.routing_key, encoded, body])
    return {k: definitions[k] for k in ("exchanges", "queues", "bindings")} | {"messages": messages}


def write_amqp(url, data):
    with _connect(url) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for e in data["exchanges"]:
            channel.exchange_declare(e["name"], e["type"], durable=True, arguments=e["arguments"])
        for q in data["queues"]:
            channel.queue_declare(q["name"], durable=True, arguments=q["arguments"])
            channel.queue_purge(q["name"])
        for b in data["bindings"]:
            channel.queue_bind(b["destination"], b["source"], b["routing_key"], b["arguments"])
        for exchange, key, properties, body in data["messages"]:
            channel.basic_publish(exchange, key, body, pika.BasicProperties().decode(properties))


def _connect(url):
    return pika.BlockingConnection(pika.URLParameters(url))
