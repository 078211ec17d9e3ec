"""The `relpos` command, or with -c a script, held to loopback.

Orbax is told that the bucket is flat, since asking needs credentials.
"""

import os
import socket
import sys


def refuse_other_hosts(event, arguments):
    is_lookup, is_connection = event == "socket.getaddrinfo", event == "socket.connect"
    address = arguments if is_lookup else arguments[1] if is_connection else None
    if isinstance(address, tuple) and address[0] != "127.0.0.1":
        raise RuntimeError(f"{event} for {address[0]}")


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this through tools/loopback_only.sh."
    sys.addaudithook(refuse_other_hosts)

    from orbax.checkpoint._src.path import gcs_utils

    from relpos_jax import locks
    from relpos_jax.cli.main import main

    gcs_utils._get_bucket_info = lambda _: gcs_utils._BucketInfo()
    if seconds := float(os.environ.get("LEASE_SECONDS", 0)):  # So that a restart after a kill does not wait long.
        locks.SECONDS_TO_LAPSE, locks.SECONDS_BETWEEN_RENEWALS = seconds, seconds / 2
    if sys.argv[1] == "-c":
        exec(sys.argv[2])
    else:
        main()
