"""Keeping the secrets of URLs, and terminal control codes, out of everything that waypost shows.

Every `WaypostError` and every record of the `waypost` logger passes through here, so a message may quote a URL or a
name from a checkpoint as it is.
"""

import logging
import re
import traceback
from urllib.parse import unquote

MASK = "***"

# `pathlib` leaves one slash of a URL's two, and such a path gets quoted too.
_SCHEME = r"\b(?P<scheme>[A-Za-z][A-Za-z0-9+.-]{1,30}):(?P<slashes>//?)"
# People paste passwords without percent-encoding them, so one may hold slashes, spaces and "@". Digits are a port.
_PASSWORD = r"(?![:\s]|\d+[/\s?#'\"])(?:(?!://)[^\n]){0,2000}?@(?:[^/\s@]{0,200}@)*"
_LOGIN = re.compile(rf"{_SCHEME}(?:(?P<user>[^/:\s\[]{{0,500}}):(?P<password>{_PASSWORD})|(?P<name>[^/:\s@]+)@)")
# A query ends where the sentence around it goes on.
_QUERY_TEXT = r"\?(?P<query>\S+?)(?=::\w|[.,:;)'\">]{0,4}(?:\s|$))"
_QUERY = re.compile(rf"(?P<before>{_SCHEME}[^\s?]{{0,4000}}){_QUERY_TEXT}")
# HTTP libraries also quote a request's path alone.
_SIGNED = re.compile(
    rf"(?P<before>\S)(?=\?\S{{0,4000}}?(?:token|sig|key|secret|passw)[\w-]{{0,20}}=){_QUERY_TEXT}", re.I
)
# In these schemes, a name before the "@" is a token or a key. In others it is a user or a container, and no secret.
_NAME_IS_SECRET = {"http", "https", "s3", "s3a"}
# github://organization:repository@commit has no password.
_NO_PASSWORD = {"github"}


def redacted(text: str) -> str:
    """`text` with the password, token and query of each URL in it masked."""
    if "@" in text:
        text = _LOGIN.sub(lambda found: _masked_login(found, MASK), text)
    if "?" in text:
        text = _SIGNED.sub(rf"\g<before>?{MASK}", _QUERY.sub(rf"\g<before>?{MASK}", text))
    return text


def without_secrets(url: str) -> str:
    """`url`, or each link of a chained URL, without its password, token and query."""
    if "://" not in url:
        return url
    return re.sub(r"\?.*?(?=::\w+(?:://|::)|$)", "", _LOGIN.sub(lambda found: _masked_login(found, ""), url))


def secrets_in(url: str) -> list[str]:
    """The parts that `without_secrets` removes, longest first, to mask where a library quotes them on their own."""
    found = [
        (login["password"] or login["name"]).removesuffix("@") for login in _LOGIN.finditer(url) if _has_secret(login)
    ]
    for query in re.findall(r"\?(.+?)(?=::\w+(?:://|::)|$)", url):
        found += [query, *(value for value in re.findall(r"=([^&]+)", query) if len(value) >= 6)]
    return sorted({*found, *map(unquote, found)} - {""}, key=len, reverse=True)


def safe_line(text: str) -> str:
    """`text` with its secrets masked, and with each character that is not printable, line breaks too, as an escape."""
    text = redacted(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def safe_text(text: str) -> str:
    """As `safe_line`, but the lines stay apart."""
    return "\n".join(map(safe_line, text.split("\n")))


def safe_cause(error: BaseException) -> BaseException | None:
    """The cause for `raise ... from`: `error`, or None if it or one of its own causes is not safe to print."""
    link: BaseException | None = error
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        text = "".join(traceback.format_exception_only(link)).expandtabs()
        if safe_text(text) != text:
            return None
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return error


def clean_log_record(record: logging.LogRecord) -> bool:
    """A logging filter, which lets every record through once it is safe to show."""
    if (safe := safe_text(message := record.getMessage())) != message:
        record.msg, record.args = safe, ()
    if record.exc_info and (error := record.exc_info[1]) and not safe_cause(error):
        record.exc_text = safe_text("".join(traceback.format_exception(error)).rstrip())
        record.exc_info = None
    return True


def _has_secret(login: re.Match[str]) -> bool:
    scheme = login["scheme"].lower()
    return scheme in _NAME_IS_SECRET or (login["password"] is not None and scheme not in _NO_PASSWORD)


def _masked_login(found: re.Match[str], mask: str) -> str:
    if not _has_secret(found):
        return found[0]
    user = "" if found["scheme"].lower() in _NAME_IS_SECRET else found["user"]
    login = ":".join(filter(None, (user, mask)))
    return f"{found['scheme']}:{found['slashes']}{login}{'@' if login else ''}"
