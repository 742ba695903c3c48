"""The command line. A module for each command: parse, call, print. Each imports its work only when run."""
