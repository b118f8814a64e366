"""`check --changed`: using an earlier result again if nothing that went into it has changed."""
