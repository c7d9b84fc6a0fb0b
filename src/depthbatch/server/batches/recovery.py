"""Finds damage in the database of batch jobs, and copies what can still be read to a new one."""

import contextlib
import sqlite3

from depthbatch.server.batches.disk import is_damage

# What a whole row looks like. SQLite's own check covers its structure, but not the cells.
_WHOLE = {
    "files": "json_valid(filename)",
    "jobs": "json_valid(metadata) AND json_valid(errors)",
    "lines": "json_valid(custom_id) AND NOT instr(body, x'00')"
    " AND job IN (SELECT number FROM jobs)",
    "results": "json_valid(CAST(line AS TEXT)) AND job IN (SELECT number FROM jobs)",
}
_MOST_LOST_ROWS = 100_000  # one after another, before the rest of a table is given up


def is_whole(db: sqlite3.Connection) -> bool:
    try:
        if db.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
            return False
        queries = (f"SELECT 1 FROM {table} WHERE NOT ({whole})" for table, whole in _WHOLE.items())
        return not any(db.execute(query).fetchone() for query in queries)
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            return False
        raise


def copy_whole_rows(damaged: sqlite3.Connection, new: sqlite3.Connection, last_file: int) -> None:
    """`new` has the same tables, empty. `last_file` is the highest number in the files' folder."""
    for table in _WHOLE:  # if not even the tables' names can be read, there is nothing to keep
        damaged.execute(f"SELECT * FROM {table} LIMIT 0")
    with new:
        # So that a file whose row is lost is not overwritten, or removed as a crash's leftover.
        new.execute("INSERT INTO sqlite_sequence VALUES ('files', ?)", [last_file])
        for table, whole in _WHOLE.items():
            _copy_table(damaged, new, table)
            new.execute(f"DELETE FROM {table} WHERE NOT ({whole})")


def _copy_table(damaged: sqlite3.Connection, new: sqlite3.Connection, table: str) -> None:
    """A query for each row, since a scan would end at the first damaged page."""
    query = f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT 1"
    last = lost = 0
    while lost < _MOST_LOST_ROWS:
        try:
            row = damaged.execute(query, [last]).fetchone()
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            last, lost = last + 1, lost + 1
            continue
        if row is None:
            return
        last, lost = max(last + 1, row[0]), 0
        with contextlib.suppress(sqlite3.IntegrityError):
            new.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row[1:]))})", row[1:])
