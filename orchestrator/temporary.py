"""Changes an attribute or the environment for a while. Patches to torch go through `workers/tap/`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner)[name]  # not getattr, which would unwrap a static method
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Sets variables. At its end it undoes every change to the environment, whoever made it."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
