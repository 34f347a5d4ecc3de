"""Starting and ending the processes of a group of ranks."""
