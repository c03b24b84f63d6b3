"""Finds the unfinished end of a file that was cut off.

Many good files end with no full stop and no line feed, and no rule tells them all apart. So only the last line or
sentence is ever removed, and a wrong guess costs little. Most whole files do end with a line feed, so one that does
must have left something open.
"""

import re
from itertools import pairwise

SHORTEST = 2048
"""Smaller documents are often titles, posts or excerpts, and give too little evidence."""
CONTEXT = 1 << 15
LONGEST_END = 1024
"""Text that runs on for more characters than this with no full stop or line feed does not use them."""
LONGEST_LINE = 200
"""Of code or markup. A longer one is a paragraph."""
MARKED = re.compile(r"(\ufffd|[\[(<]\W*(output |content |file )?truncated( \d+ \w+)?\W*[\])>])\s*\Z", re.IGNORECASE)
LAST_WORD = re.compile(r"[^\s!-/:-@\[-^`{-~]*")  # matched on the reversed line. \w would stop at Indic vowel signs
STATEMENT = re.compile(r"\s*(assert|return|yield|raise|del|import|from \S+ import|export|unlet|[\w.]+ =) ")
CLOSING_LINE = re.compile(
    r".*(://\S+|\s\d+\.[\d.]+|\s[-+]\d{4}|\*/|\\f[RP]|\b(vim?|ex):.*|sourceMappingURL=.*)|(# ?endif|\} //).*|\W*End:"
    r"|\s*(pass|raise|break|continue|return|end(if|func\w*)?|fi|done|esac|=cut|__END__|```|\.[A-Za-z]{2})"
)
OPENING_LINE = re.compile(r"\s*(else|try|except|finally):?|\s*(def|class) [^:]*|\s*\S+ .*[\w)\]'\"] ?(::?|[(\[{])")
"""It announces a block or a list."""
DOCSTRING = re.compile(r'(?:[)\]]|-> \S+|class \w+):\n +r?"""|\n *r?"""\w')
SETS_A_LOCAL = re.compile(r" +\w+(, \w+)* [-+]?= ")
OPEN_LINE = re.compile(r"""\s*(#|//|""|>>> .*|\|.*[^|]|(el)?if [^:]*\))|\s{4,}(#.*[^.]|'[^']*'|"[^"]*")""")
"""It may be whole if a line feed follows: a comment's mark, a prompt, a table's row, a condition, a lone string."""
OPEN_QUOTE = re.compile(r"""[\s(\[=](?:"[^\s"]*|'[^\s']*|<[^\s>]+|\*\w+)\Z|[\s(:]`+[^`'\s][^`']*\Z""")
BRACKETS = ("()", "[]", "{}", "「」", "（）")  # noqa: RUF001
NO_BRACKET = re.compile(r"""\\.|"[^"\n]*"|(?<!\w)'[^'\n]*'|[:;]-?[()]\s""")
"""Escapes, strings and smileys."""
HEADING = re.compile(r"\n\n\w.*\n([-=^~*])\1*\Z")
ITEM = re.compile(r"[^，。．]*[^.!?,:;|+\"'(){}]")  # noqa: RUF001
FULL_STOPS = (".", "!", "?")
SENTENCE_END = (*".!?…。．！？।؟\"'”’»」』)]}>;",)  # noqa: RUF001
LAST_SENTENCE_END = re.compile(r".*([.!?…।؟][\"'”’»)]*(\n+| )|[。．！？][”」』]*\n*|\n\n)", re.DOTALL)  # noqa: RUF001
NOT_PROSE = re.compile(r"[!-+\-/-@\[-`{-~]")


def unfinished_bytes(text: memoryview) -> int:
    """How many bytes at the end of a text belong to a line or sentence that was cut short."""
    marked = MARKED.search(bytes(text[-128:]).decode(errors="ignore"))
    body = bytes(text[-CONTEXT:]).decode(errors="ignore")
    if not (marked or _promises_more(body.rstrip()) or (not body.endswith("\n") and _stops_short(body))):
        return 0
    recent = body[-LONGEST_END:]
    stop = len(recent) - len(marked[0]) if marked else len(recent.rstrip("\n"))
    line = recent.rfind("\n", 0, stop) + 1
    sentence = match.end() if (match := LAST_SENTENCE_END.match(recent, 0, stop)) else 0
    if sentence >= line:
        in_prose = _is_prose(recent[max(sentence - 80, 0) : stop])
    else:  # a sentence may be wrapped over a few lines
        in_prose = stop - sentence < LONGEST_END // 2 and not recent[line : line + 1].isupper()
        in_prose = in_prose and _is_prose(recent[sentence:stop])
    start = sentence if sentence and in_prose else line or sentence
    if recent.endswith(" ") and recent.rstrip(" ").endswith(FULL_STOPS):  # cut between sentences: the last is whole
        start = len(recent.rstrip(" "))
    return len(recent[start:].encode()) if start else 0


def _promises_more(body: str) -> bool:
    """Whether the text has left a docstring, block or list open, or ends with a short word that always leads on."""
    if (quotes := body.rfind('"""', -4 * LONGEST_END)) >= 0:
        after_others = max(body.rfind('"""', 0, quotes) + 3, quotes - LONGEST_LINE)
        if DOCSTRING.search(body, after_others, quotes + 4):
            return True
    line = body[body.rfind("\n") + 1 :][-LONGEST_END:]
    if len(line) < LONGEST_LINE and OPENING_LINE.fullmatch(line) and not CLOSING_LINE.fullmatch(line):
        return True
    if line.startswith("    ") and _is_in_a_block(line, body):
        return True
    if line.endswith(","):
        return _is_in_brackets(body) or _is_prose(line)
    words = line.rsplit(maxsplit=5)
    if len(words) < 6 or len(words[-1]) > 3 or not words[-1].isalpha():
        return False
    following = _following(words[-1], body)
    return following.count(" ") >= 4 and all(character.isspace() or character.isalpha() for character in following)


def _is_in_a_block(line: str, body: str) -> bool:
    """Whether Python stops inside a `try`, or after setting a local variable that nothing can read."""
    blocks, depth = set(), len(line) - len(line.lstrip())
    for earlier in reversed(body[-2 * LONGEST_END :].split("\n")[1:]):
        if (bare := earlier.lstrip()) and bare[0] not in ")#" and len(earlier) - len(bare) < depth:
            blocks.add(bare.removeprefix("async ").partition(" ")[0])
            depth = len(earlier) - len(bare)
    if "try:" in blocks:
        return True
    is_unread = "def" in blocks and not blocks & {"for", "while", "class", "with"} and SETS_A_LOCAL.match(line)
    return bool(is_unread) and not re.search(r"\b(global|nonlocal) ", body[-2 * LONGEST_END :])


def _stops_short(body: str) -> bool:
    """Whether the last line stops in the middle of a word, a bracket, a quotation or a running sentence."""
    before, _, line = body.rpartition("\n")
    if not line.strip() or HEADING.search(body[-LONGEST_END:]):
        return True
    if line.endswith(" "):
        return not line.rstrip().endswith(FULL_STOPS) or " \n" not in before
    is_quoted = OPEN_QUOTE.search(line[-LONGEST_LINE:]) and not (line.endswith(".") and _is_prose(line))
    if is_quoted or OPEN_LINE.fullmatch(line[-LONGEST_LINE:]):
        return True
    if len(line) < LONGEST_LINE and (CLOSING_LINE.fullmatch(line) or f"\n{line}\n" in before):
        return False
    if _is_in_brackets(body):
        return True
    if line.endswith(SENTENCE_END):
        return not line.strip(" .>") or _is_in_a_name(line, body)
    if _is_running(body) or _is_in_a_name(line, body):
        return True
    word = line[len(line) - len(LAST_WORD.findall(line[:-64:-1])[0]) :]
    if not word:
        return line[-1] not in "*`" or line.count(line[-1]) % 2 == 1 or _is_prose(body[-160:]) or line.count("``") == 1
    return not _may_end_a_text(word, line, body)


def _is_running(body: str) -> bool:
    """Whether the last paragraph is a sentence, in a text that closes its other paragraphs."""
    *earlier, last = body[-8 * LONGEST_END :].split("\n\n")

    def is_sentence(paragraph: str) -> bool:
        plain = [word.strip(".,").isalpha() and word.islower() for word in paragraph[-LONGEST_LINE:].split()[-12:]]
        return len(plain) >= 6 and 2 * sum(plain) >= len(plain)

    line = last.rpartition("\n")[2].lstrip()
    if not is_sentence(last) or STATEMENT.match(line) or line.startswith(("- ", "* ")):
        return False
    closed = [paragraph.rstrip().endswith((*SENTENCE_END, ":")) for paragraph in earlier if is_sentence(paragraph)]
    return len(closed) >= 3 and sum(closed) >= 0.75 * len(closed)


def _is_in_brackets(body: str) -> bool:
    _, is_whole, paragraph = body[-LONGEST_END:].rpartition("\n\n")
    bare = NO_BRACKET.sub("", paragraph)
    return any(
        bare.rfind(opening) > bare.rfind(closing) or (is_whole and bare.count(opening) > bare.count(closing))
        for opening, closing in map(list, BRACKETS)
    )


def _is_in_a_name(line: str, body: str) -> bool:
    """Whether the text stops after a dot or apostrophe where it has always gone on: `self.`, `os.path`, `doesn'`."""
    name = re.search(r"(?<![\w.])[^\W\d]\w*[.'][\w.]*\Z", line[-64:])
    if not name or (name[0].count(".") == 1 and line.endswith(".") and _is_prose(line)):
        return False
    following = _following(name[0], body)
    return bool(following) and all(character.isalpha() or character in "_.(" for character in following)


def _may_end_a_text(word: str, line: str, body: str) -> bool:
    """Whether a bare last word closes a list, a footer or a statement. The text's own habits decide."""
    following = _following(word, body)
    whole = [character for character in following if not (character.isalnum() or character == "_")]
    if following and not whole:  # it has only ever been the beginning of other words
        return False
    if whole and 2 * whole.count("\n") >= len(following):
        return True
    lines = [stripped for each in body[-LONGEST_END:].split("\n")[1:-1] if (stripped := each.strip())][-12:]
    items = sum(not (each[0].islower() or each[0] in ".`") and bool(ITEM.fullmatch(each)) for each in lines)
    if len(lines) >= 4 and items >= 0.7 * len(lines):
        return len(following) < 4 * len(whole) + 1
    names = line.split()
    is_footer = 1 < len(names) < 8 and names[0][0].isupper() and word.isalpha() and word[0].isupper() and not following
    return is_footer or bool(whole and STATEMENT.match(line))


def _following(ending: str, body: str) -> list[str]:
    """The next character at each earlier place where a word begins with the text's ending."""
    pieces = body.removesuffix(ending).split(ending)
    return [right[:1] for left, right in pairwise(pieces) if not left[-1:].isalnum()]


def _is_prose(text: str) -> bool:
    text = " ".join(text.split())
    return len(text) > 40 and len(NOT_PROSE.findall(text)) < 0.08 * len(text)
