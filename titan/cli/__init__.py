"""The command line. Each command is one small module, imported on demand, that parses, calls and prints."""
