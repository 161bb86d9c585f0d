"""How a check says that a promise is broken."""


class Violation(Exception):
    pass


def require(condition, *words):
    if not condition:
        raise Violation(" ".join(map(str, words)))
