"""What messages call the ledger that they come from."""

import zlib
from functools import lru_cache
from pathlib import PurePath

from django.db import connections

from ..conf import settings


def ledger_name() -> str:
    """From its address. A name that it stored would be the same in a restored copy."""
    config = connections.settings[settings().database]
    service = config["OPTIONS"].get("service", "")
    return _name(str(config["NAME"] or service), str(config["HOST"]), str(config["PORT"]))


@lru_cache(maxsize=8)
def _name(database: str, host: str, port: str) -> str:
    return f"{PurePath(database).name[:40]}-{zlib.crc32(f'{host} {port} {database}'.encode()):08x}"
