"""The `shoal` command: its argument parser and its small subcommands."""
