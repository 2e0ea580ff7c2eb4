"""Which names stand for a secret. It goes by words, so ``compass`` is not ``pass``."""

import re
from collections.abc import Collection
from functools import lru_cache

MAX_NAME = 80
#: The fields of ``{"name": "X-Api-Key", "value": ...}``.
LABELS = ("name", "Name", "key", "Key", "header", "field", "ParameterKey")
VALUES = ("value", "Value", "values", "Values", "ParameterValue")
#: The fields of a signature, whose arguments are named by its task.
SIGNATURE = {"task", "args", "kwargs"}

_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
#: Secret anywhere in a name, also as the end of words that are run together: ``PGPASSWORD``.
_STRONG = (
    *("password", "passwd", "passphrase", "passcode", "pwd", "secret", "token", "credential"),
    *("cookie", "jwt", "authorization", "authorisation", "bearer", "apikey", "accesskey"),
    *("secretkey", "privatekey", "sessionkey", "authkey", "sessionid", "sessid", "cardnumber"),
    *("signingkey", "encryptionkey", "dbpass", "authcode"),
)
#: Secret as the last word: ``db_pass``, but not ``pass_rate``.
_WEAK = {
    *("key", "pass", "pw", "pin", "otp", "totp", "auth", "oauth", "cred", "session", "sig"),
    *("signature", "hmac", "dsn", "ssn", "cvv", "cvc"),
}
#: Secret wherever they stand as words: ``api_key_stripe``.
_ANYWHERE = re.compile(r"\b(?:(?:api|access|private|signing|encryption) key|ssn|otp|cvv|cvc)\b")
#: Last words that say only how a value is written, or which one: ``auth_header``, ``pin_new``.
_FORMS = {
    *("header", "value", "data", "code", "string", "str", "text", "bytes", "json", "pem", "hash"),
    *("b", "base", "hex", "number", "num", "no", "v"),
    *("new", "old", "current", "prod", "live", "test"),
}
#: Last words of what is only about a secret: ``token_count``.
_ABOUT = {
    *("id", "pk", "name", "type", "kind", "count", "length", "size", "limit", "usage", "used"),
    *("at", "in", "ttl", "age", "expiry", "expire", "lifetime", "timeout", "policy", "domain"),
    *("path", "file", "field", "endpoint", "required", "enabled", "version", "error"),
}
_WITH_ID = ("session", "secret")
#: Words after which a secret-looking last word is harmless.
_HARMLESS_AFTER = {
    "key": {
        *("sort", "sorting", "order", "ordering", "group", "grouping", "partition", "shard"),
        *("primary", "foreign", "unique", "natural", "composite", "row", "range", "index"),
        *("cache", "lock", "redis", "lookup", "search", "filter", "dedup", "dedupe", "breaker"),
        *("idempotency", "routing", "public", "publishable", "object", "s", "file", "blob"),
        *("storage", "bucket", "source", "src", "dest", "destination", "target", "parent"),
        *("image", "photo", "video", "avatar", "document", "upload", "input", "output"),
        *("issue", "project", "course", "template", "translation", "message", "event", "metric"),
        *("feature", "flag", "config", "setting", "field", "column", "dict", "item", "task", "job"),
    },
    "pass": {"first", "second", "third", "last", "final", "single", "multi", "boarding", "num"},
    "pin": {"map", "gpio"},
    "signature": {"email", "function", "method", "type"},
    "token": {"max", "min", "num", "n", "total", "input", "output", "prompt", "completion"},
}


def looks_secret(name: str) -> bool:
    return len(name) <= MAX_NAME and _looks_secret(name)


@lru_cache(maxsize=4096)
def _looks_secret(name: str) -> bool:
    if name == "keys" or "://" in name or "=" in name:
        return False
    words = [_singular(word.lower()) for word in _WORD.findall(name)]
    if words[-2:-1] in (["card"], ["cc"], ["passport"]) and words[-1] in ("number", "num", "no"):
        return True
    while words and words[-1] in _FORMS:
        words.pop()
    if not words:
        return False
    before, last = ["", *words][-2:]
    if last in _ABOUT:
        return last == "id" and before in _WITH_ID
    if _ANYWHERE.search(" ".join(words)):
        return True
    if last == "token" and words[0] in ("max", "min", "num"):
        return False
    if before in _HARMLESS_AFTER.get(last, ()):
        return any(word.endswith(_STRONG) for word in words[:-1])
    return last in _WEAK or any(word.endswith(_STRONG) for word in words)


def _singular(word: str) -> str:
    """A list of sessions or of signatures is seldom secret, so those stay as they are."""
    one = word.removesuffix("s")
    return one if one.endswith(_STRONG) or one in {"key", "cred", *_ABOUT, *_FORMS} else word


#: No name is secret without one of these, and looking for them is far quicker than splitting words.
_STEMS = (*_STRONG, *_WEAK, "num", "no")


def any_looks_secret(names: Collection[str]) -> bool:
    if len(names) > len(_STEMS):
        lower = " ".join(names).lower()
        stems = [stem for stem in _STEMS if stem in lower]
        names = [name for stem in stems for name in names if stem in name.lower()]
    return any(map(looks_secret, names))
