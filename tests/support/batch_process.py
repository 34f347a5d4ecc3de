"""`shardstep batch` as a process that can be killed, on the shared pool: `batch_process.py SERVER ARGUMENT...`."""

import sys

from shardstep import Client
from shardstep.cluster.cli import main as cli

server = sys.argv.pop(1)
cli._open_pool = lambda _: Client(server)
cli.main()
