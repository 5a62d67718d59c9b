"""The `actorlab` command. Each module parses one subcommand's arguments, calls the library, and prints."""
