"""Tells a file that was cut off from one that merely ends without a full stop, such as code or a page with a footer."""

import re

SHORTEST = 2048
"""Smaller documents are often excerpts on purpose, and give too little evidence."""
CONTEXT = 1 << 16
MARKED = re.compile(r"(\ufffd|[\[(<]\W*(output |content |file )?truncated( \d+ \w+)?\W*[\])>])\s*\Z", re.IGNORECASE)
MARKUP = re.compile(rb"\s*(<!doctype html|<html|<\?xml|\[?\s*\{\s*\")", re.IGNORECASE)
LAST_WORD = re.compile(r"\w+\Z")
STATEMENT = re.compile(r"\s*(return|yield|raise|del|import|from|export|[\w.]+ =) ")
CLOSING_LINE = re.compile(r".*(://\S+|\s[\d.]+|[-=+~^]{4})|\s*(pass|raise|break|continue|return|end|fi|done|#endif)")
SENTENCE_END = (*".!?…。！？\"'”’»」』)]}>*",)  # noqa: RUF001


def is_truncated(text: memoryview) -> bool:
    ending = bytes(text[-128:]).decode(errors="ignore")
    if MARKED.search(ending) or (MARKUP.match(text[:64]) and not ending.rstrip().endswith((">", "}", "]"))):
        return True
    if ending.endswith("\n"):
        return False
    body = bytes(text[-CONTEXT:]).decode(errors="ignore")
    before, _, line = body.rpartition("\n")
    return _leaves_open(body) or _stops_short(before, line)


def _leaves_open(body: str) -> bool:
    """Whether the last paragraph opens a bracket or a block of code and does not close it."""
    paragraph = body[-1024:].rpartition("\n\n")[2]
    unclosed = any(paragraph.rfind(opening) > paragraph.rfind(closing) for opening, closing in ("()", "[]", "{}"))
    return unclosed or (len(body) < CONTEXT // 4 and any(body.count(fence) % 2 for fence in ('"""', "```")))


def _stops_short(before: str, line: str) -> bool:
    """Whether the last line stops in the middle of a word, a clause or a running sentence."""
    if not line.strip():
        return bool(line)
    if line.rstrip().endswith(SENTENCE_END) or (len(line) < 200 and CLOSING_LINE.fullmatch(line)):
        return False
    previous = before.rstrip().rpartition("\n")[2]
    if not (last := LAST_WORD.search(line[-64:])):
        is_prose = _is_prose(f"{previous[-80:]} {line}") and not STATEMENT.match(line)
        return is_prose or line.count("`") % 2 == 1 or line[-1] in " ,:=+-_\\|&—，、：；「“«"  # noqa: RUF001
    word = re.escape(last[0])
    is_footer = len(line) <= 60 and not line.lstrip()[0].islower() and previous.endswith(SENTENCE_END)
    is_name = last[0][0].isupper() and len(last[0]) > 1 and last[0] not in before
    is_whole = is_name or re.search(rf"{word}\b(?<!\w{word})", before)
    return not (is_whole and (is_footer or STATEMENT.match(line)))


def _is_prose(text: str) -> bool:
    text = " ".join(text[-160:].split())
    return len(text) > 40 and sum(c.isalpha() or c in " ," for c in text) > 0.88 * len(text)
