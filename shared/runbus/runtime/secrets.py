"""Takes secrets out of text that is about to be logged."""

import re
from collections import OrderedDict

_MASK = "[redacted]"
_SHORTEST = 8  # masking anything shorter would shred ordinary words
_MOST = 1024  # users' own keys come and go; the most recently used stay
_KEY_SHAPED = re.compile(
    r"\b(?:sk-|gsk_|xai-|AIza|hf_)[\w*.-]{12,}"  # model providers' keys, also half-starred ones
    r"|\beyJ[\w-]+\.[\w-]+\.[\w-]*"  # JWTs
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=://)[^\s/@]+(?=@)"  # credentials in a URL
)
_known: OrderedDict[str, None] = OrderedDict()


def remember(secret: str) -> None:
    if len(secret) >= _SHORTEST:
        _known[secret] = None
        _known.move_to_end(secret)
        if len(_known) > _MOST:
            _known.popitem(last=False)


def redact(text: str) -> str:
    for secret in tuple(_known):
        text = text.replace(secret, _MASK)
    return _KEY_SHAPED.sub(_MASK, text)
