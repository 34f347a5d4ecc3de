"""What an embedded raylet runs in place of a worker: `python fork_client.py ADDRESS SCRIPT ARGUMENTS...`.

It has the fork server at that address run the script, and lasts as long as that worker does. It imports nothing of
ours, so that it starts at once.
"""

import json
import os
import socket
import sys
from contextlib import suppress


def main(address: str, *command: str) -> None:
    # A worker with a runtime_env may need other modules than those that the server has imported.
    if not any(each.startswith("--runtime-env-hash=") and each != "--runtime-env-hash=0" for each in command):
        with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(address)
            socket.send_fds(server, [b"+"], [1, 2])
            server.sendall(json.dumps([command, dict(os.environ), os.getcwd()]).encode() + b"\n")
            if server.recv(1):
                server.recv(1)
                return
    os.execv(sys.executable, [sys.executable, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
