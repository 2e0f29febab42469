"""Arguments in, exit status out."""

SUBCOMMANDS = ("report", "status", "doctor", "explain", "demo")
