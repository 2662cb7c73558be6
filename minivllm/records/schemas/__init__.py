"""The fields of each kind of record that readers rely on. docs/records.md gives their meanings.

A record may hold more keys than its schema declares. A key is NotRequired if some writer leaves it
out. Importing a schema imports no pydantic, so a command can show its own record without it.
"""
