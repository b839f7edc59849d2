"""Saving many rows in one statement."""

from collections.abc import Collection, Sequence

import msgspec
from django.db import connection
from django.db.models import Model


def update_rows(rows: Collection[Model], names: Sequence[str]) -> None:
    """Save the named fields of many instances of one model, in one UPDATE.

    Django's `bulk_update` builds a CASE for each column, which is too slow for the dispatcher.
    """
    if not rows:
        return
    meta = next(iter(rows))._meta
    table, key = meta.db_table, meta.pk.attname
    fields = [meta.pk, *(field for field in meta.fields if field.attname in names)]
    values = [{field.column: getattr(row, field.attname) for field in fields} for row in rows]
    changes = ", ".join(f'"{field.column}" = changed."{field.column}"' for field in fields[1:])
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {table} SET {changes} FROM json_populate_recordset(NULL::{table}, %s) "
            f"AS changed WHERE {table}.{key} = changed.{key}",
            [msgspec.json.encode(values).decode()],
        )
