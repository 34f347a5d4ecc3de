"""`shardstep batch` as a process that can be killed, on the shared pool: `batch_process.py SERVER ARGUMENT...`."""

import sys
from types import SimpleNamespace

from shardstep import Client
from shardstep.cluster.cli import main as cli
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.identity import identify


def open_pool(options):
    """A job asks its pool which model it loaded. The server has the one that the options name."""
    client, identity = Client(server), identify(ModelFiles(options.model, None, False))
    client.layout = SimpleNamespace(model=SimpleNamespace(identity=identity))
    client.served_names, client.model_name = (options.model,), options.model
    return client


server = sys.argv.pop(1)
cli._open_pool = open_pool
cli.main()
