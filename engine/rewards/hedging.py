"""The words with which a reply hedges between answers, rules one out, or corrects itself."""

import re

# Patterns to build on, for use without regard to case.
OR = (
    r"(?:\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|oder|ou|или"
    r"|(?:could|might|may|can) (?:also |well )?be)\b|或者?|还是|または)"
)
NOT = (
    r"(?:\b(?:not|never|cannot|neither|nor|except|rather than|instead of)|n['’]t|不是|不选)(?: (?:be|equal|equal to))?"
)
IS_WRONG = (
    r"(?:(?:is|are|was|would be|seems) (?:also |both |all |clearly )?"
    r"(?:wrong|incorrect|false|a (?:common )?(?:mistake|distractor|trap)|not (?:right|correct|the (?:\w+ )?answer))"
    r"|(?:isn['’]t|aren['’]t|cannot be|can['’]t be) (?:right|correct|the (?:\w+ )?answer)|是?错|不对|不正确)"
)
CORRECTION = re.compile(r"(?i)\b(?:wait|actually|no|sorry|oops|mistake|wrong|correction|final|instead)\b|最终")
SHORT_GAP = 40


def offers_both(between: str) -> bool:
    """Whether two marked answers with this text between them are both on offer. If not, the later one stands."""
    if len(between) > 2 * SHORT_GAP or CORRECTION.search(between):
        return False
    return len(between) <= SHORT_GAP or re.search(OR, between, re.IGNORECASE) is not None
