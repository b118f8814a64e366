"""The changes to source code that `fix` tries. Only this folder needs libcst."""
