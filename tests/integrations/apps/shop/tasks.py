from asgiref.sync import sync_to_async
from django.db import connection
from mysite.jobs import hub

from shop.models import Order


@hub.task
def item_of(id: int) -> str:
    return Order.objects.get(id=id).item


@hub.task
def use_connection(expire: bool = False) -> int:
    """Count the uses of this thread's connection, in a table that ends with it."""
    with connection.cursor() as cursor:
        cursor.execute("CREATE TEMP TABLE IF NOT EXISTS uses (id INTEGER PRIMARY KEY)")
        cursor.execute("INSERT INTO uses VALUES (NULL)")
        if expire:
            connection.close_at = 0
        return cursor.lastrowid


@hub.task
async def ause_connection(expire: bool = False) -> int:
    return await sync_to_async(use_connection)(expire)
