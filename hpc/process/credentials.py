"""Taking passwords and tokens out of what a network client says, before it is printed or kept."""

import logging
import os
import re

_SECRET_NAME = re.compile(r"(TOKEN|KEY|PASSWORD|SECRET)$")


def hidden(text: str) -> str:
    """Hide the login and the query of each URL, and any secret that a variable holds."""
    secrets = []
    for name, value in os.environ.items():
        secrets += value.split() if _SECRET_NAME.search(name) else []
        secrets += re.findall(r"://[^:/@]*:(\S+)@", value)
    text = re.sub(r"(?<=://)\S+@", "***@", text)
    text = re.sub(r"(?<=\w\?)[\w-]+=[^\s'\")]+", "***", text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text


def cause_of(error: BaseException) -> str:
    """Return the first line of an error's message, with no secret in it."""
    line = hidden(str(error)).strip().partition("\n")[0]
    return line[:300].rstrip(".") or type(error).__name__


def hide_in(record: logging.LogRecord) -> bool:
    """This is a filter for a client's logger."""
    record.msg, record.args = hidden(record.getMessage()), None
    return True
