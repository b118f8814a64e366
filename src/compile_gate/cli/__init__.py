"""The command line and the GitHub action's steps. Heavy imports happen inside commands, so that `--help` is quick."""
