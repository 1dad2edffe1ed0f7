"""`runbus dev` shows what production hides, such as an exception's text. It says so to its children here."""

import os

DEV_VARIABLE = "RUNBUS_DEV"


def is_dev() -> bool:
    return os.environ.get(DEV_VARIABLE) == "1"
