"""Heuristics that tell from a name and its value whether a variable or an argument holds a secret."""

import os
import re

# The shortest run of letters and digits that counts as generated. AWS's key ids have 20, Hugging Face's tokens 34
# and W&B's keys 40. Names such as "resnet50" and "bfloat16" stay below it.
MIN_RANDOM_CHARACTERS = 12
# A shorter value of a "token" or a "key" is a setting, as in `--token cls`. A password may be of any length.
_MIN_TOKEN_CHARACTERS = 6

_PASSWORD = re.compile(r"(password|passwd|passphrase|secret|credential)s?$")
_TOKEN = re.compile(r"token$|(api|access|private|secret|auth|license|account|master)key$")
_AMBIGUOUS = {"key", "keys", "tokens", "pass", "pwd", "pw", "auth", "authorization", "bearer", "pat", "jwt", "creds"}
_AMBIGUOUS |= {"cookie", "dsn", "webhook", "sig", "signature"}
# After one of these words, "key" and "pass" mean a secret.
_BEFORE_A_SECRET = {"api", "access", "private", "secret", "auth", "license", "account", "master", "db", "user"}
# After one of these words, "token" and "key" are words of machine learning or of programming.
_BEFORE_A_SETTING = {
    *("pad", "eos", "bos", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "placeholder", "per"),
    *("initializer", "instance", "class", "image", "text", "label", "data", "input", "output", "metric", "model"),
    *("cache", "sort", "primary", "partition", "public", "config", "custom"),
}
# A name that ends in one of these says where a secret is, or something about it.
_ABOUT_A_SECRET = {"file", "path", "dir", "sock", "name", "type", "mode", "length", "env", "var", "helper", "backend"}
_SWITCHES = {"use", "no", "with", "without", "enable", "disable", "skip", "require", "ask"}

_CONSTANT = re.compile(r"|true|false|yes|no|on|off|none|null|0|1|\*+", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"<.*>|\[\w+\]|\$[A-Z_]+|\$?\{[\w.:{} ]*\}")
_FILE = re.compile(r"[\w./~ -]+\.(json|pem|key|crt|p12|pub|txt|ya?ml|toml|env|py)")
_PATH = re.compile(r"(~|\.{0,2})/[\w./-]+")
_RUN = re.compile(rf"[A-Za-z0-9]{{{MIN_RANDOM_CHARACTERS},}}")
_WORDS_AND_A_NUMBER = re.compile(r"[a-z]*([A-Z][a-z]{2,})*\d{0,3}")


def random_parts(value: str) -> list[str]:
    """Return the runs of letters and digits that look generated."""
    return [run for run in _RUN.findall(value) if not run.isdigit() and not _WORDS_AND_A_NUMBER.fullmatch(run)]


def _is_path(value: str) -> bool:
    if _FILE.fullmatch(value):
        return True
    # A key in base64 may begin with a slash.
    return bool(_PATH.fullmatch(value)) and (not random_parts(value) or os.path.lexists(value))


def is_placeholder(value: str) -> bool:
    """Whether the value is a constant such as "true", or only stands for a secret, as "$TOKEN" and "{password}" do."""
    return bool(_CONSTANT.fullmatch(value) or _PLACEHOLDER.fullmatch(value))


def _words(name: str) -> list[str]:
    """Split a name in snake case or camel case into lowercase words."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())


def names_a_secret(name: str) -> bool:
    """Whether the name alone marks a secret, as HF_TOKEN and `--api-key` do, and `--pad-token` does not."""
    words = _words(name)
    if not words or words[0] in _SWITCHES:
        return False
    last = words[-1]
    previous = words[-2] if len(words) > 1 else ""
    if _PASSWORD.search(last):
        return True
    if previous in _BEFORE_A_SETTING:
        return False
    if last in ("key", "pass", "pwd"):
        is_variable = name.isupper() and name != "PWD"
        return is_variable or previous in _BEFORE_A_SECRET
    return bool(_TOKEN.search(last))


def is_secret(name: str, value: str) -> bool:
    """Whether the value is a secret. If the name is ambiguous, as TOKEN_A is, the value must look generated."""
    words = _words(name)
    secret_words = [word for word in words if word in _AMBIGUOUS or _PASSWORD.search(word) or _TOKEN.search(word)]
    if not secret_words or name == "PWD" or words[-1] in _ABOUT_A_SECRET or is_placeholder(value) or _is_path(value):
        return False
    if names_a_secret(name):
        return len(value) >= _MIN_TOKEN_CHARACTERS or bool(_PASSWORD.search(words[-1]))
    if words[-1] in ("key", "keys") and _BEFORE_A_SETTING.intersection(words[-2:]):
        return False  # a cache's key is often a hash
    if words[0] not in _SWITCHES and any(map(_PASSWORD.search, words)):
        return len(value) >= MIN_RANDOM_CHARACTERS
    return bool(random_parts(value))
