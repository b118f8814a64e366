"""The records that the stages exchange, and the code that reads and writes their files.

Records are frozen dataclasses that pydantic validates wherever they enter the gate. Workers use them without importing
pydantic, since the user's environment may hold another version of it.
"""
