"""The `shardstep` command. What takes long to import is imported only by the command that needs it."""
