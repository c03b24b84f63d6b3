"""Finds the unfinished end of a file that was cut off.

Many good files end with no full stop and no line feed, and no rule tells them all apart. So only the last line or
sentence is ever removed, and a wrong guess costs little.
"""

import re
from itertools import pairwise

SHORTEST = 2048
"""Smaller documents are often titles, posts or excerpts, and give too little evidence."""
CONTEXT = 1 << 15
LONGEST_END = 1024
"""Text that runs on for more characters than this with no full stop or line feed does not use them."""
MARKED = re.compile(r"(\ufffd|[\[(<]\W*(output |content |file )?truncated( \d+ \w+)?\W*[\])>])\s*\Z", re.IGNORECASE)
LAST_WORD = re.compile(r"[^\s!-/:-@\[-^`{-~]*")  # matched on the reversed line. \w would stop at Indic vowel signs
STATEMENT = re.compile(r"\s*(assert|return|yield|raise|del|import|from|export|unlet|[\w.]+ =) ")
CLOSING_LINE = re.compile(
    r".*(://\S+|\s\d+\.[\d.]+|\s[-+]\d{4}|\*/|\\f[RP]|\b(vim?|ex):.*|sourceMappingURL=.*)|(# ?endif|\} //).*|\W*End:"
    r"|\s*(pass|raise|break|continue|return|end(if|func\w*)?|fi|done|esac|=cut|__END__|```|\.[A-Za-z]{2})"
)
ITEM = re.compile(r"[^，。．]*[^.!?,:;|+\"'(){}]")  # noqa: RUF001
SENTENCE_END = (*".!?…。．！？।؟\"'”’»」』)]}>;",)  # noqa: RUF001
LAST_SENTENCE_END = re.compile(r".*([.!?…।؟][\"'”’»)]*(\n+| )|[。．！？][”」』]*\n*|\n\n)", re.DOTALL)  # noqa: RUF001
NOT_PROSE = re.compile(r"[!-+\-/-@\[-`{-~]")


def unfinished_bytes(text: memoryview) -> int:
    """How many bytes at the end of a text belong to a line or sentence that was cut short."""
    ending = bytes(text[-128:]).decode(errors="ignore")
    marked = MARKED.search(ending)
    if ending.endswith("\n") and not marked:
        return 0
    body = bytes(text[-CONTEXT:]).decode(errors="ignore")
    if not marked and not _stops_short(body):
        return 0
    recent = body[-LONGEST_END:]
    stop = len(recent) - len(marked[0]) if marked else len(recent)
    line = recent.rfind("\n", 0, stop) + 1
    sentence = match.end() if (match := LAST_SENTENCE_END.match(recent, 0, stop)) else 0
    if sentence >= line:
        in_prose = _is_prose(recent[max(sentence - 80, 0) : stop])
    else:  # a sentence may be wrapped over a few lines
        in_prose = stop - sentence < LONGEST_END // 2 and not recent[line : line + 1].isupper()
        in_prose = in_prose and _is_prose(recent[sentence:stop])
    start = sentence if sentence and in_prose else line or sentence
    return len(recent[start:].encode()) if start else 0


def _stops_short(body: str) -> bool:
    """Whether the last line stops in the middle of a word, a bracket, a clause or a running sentence."""
    before, _, line = body.rpartition("\n")
    if not line.strip() or (line.endswith(" ") and not line.rstrip().endswith(SENTENCE_END)):
        return True
    if len(line) < 200 and (CLOSING_LINE.fullmatch(line) or f"\n{line}\n" in before):
        return False
    paragraph = re.sub(r"\\.", "", body[-LONGEST_END:].rpartition("\n\n")[2])
    if any(paragraph.rfind(opening) > paragraph.rfind(closing) for opening, closing in ("()", "[]", "{}")):
        return True
    if line.rstrip().endswith(SENTENCE_END):  # inside a docstring, or a line that is all prompt
        return (len(body) < CONTEXT // 2 and body.count('"""') % 2 == 1) or not line.strip(" .>")
    word = line[len(line) - len(LAST_WORD.findall(line[:-64:-1])[0]) :]
    if not word:
        return line[-1] not in "*`" or line.count(line[-1]) % 2 == 1 or _is_prose(body[-160:]) or line.count("``") == 1
    return not _may_end_a_text(word, line, before, body[: -len(word)])


def _may_end_a_text(word: str, line: str, before: str, earlier: str) -> bool:
    """Whether a bare last word closes a list, a footer or a statement. The text's own habits decide."""
    following = [right[:1] for left, right in pairwise(earlier.split(word)) if not left[-1:].isalnum()]
    whole = [character for character in following if not (character.isalnum() or character == "_")]
    if following and not whole:  # it has only ever been the beginning of other words
        return False
    if whole and 2 * whole.count("\n") >= len(following):
        return True
    lines = [stripped for each in before[-LONGEST_END:].split("\n")[1:] if (stripped := each.strip())][-12:]
    items = sum(not each[0].islower() and bool(ITEM.fullmatch(each)) for each in lines)
    if len(lines) >= 4 and items >= 0.7 * len(lines):
        return len(following) < 4 * len(whole) + 1
    names = line.split()
    is_footer = 1 < len(names) < 8 and names[0][0].isupper() and word.isalpha() and word[0].isupper() and not following
    return is_footer or bool(whole and STATEMENT.match(line))


def _is_prose(text: str) -> bool:
    text = " ".join(text.split())
    return len(text) > 40 and len(NOT_PROSE.findall(text)) < 0.08 * len(text)
