"""A string's `format` as a pattern, so that it binds in every notation and with any of JSON's escapes."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR = r"([01]\d|2[0-3]):[0-5]\d"
_TIME, _ZONE = rf"{_HOUR}:[0-5]\d(\.\d+)?", rf"([zZ]|[+-]{_HOUR})"
_SECONDS = r"\d+(\.\d+)?S"
_CLOCK = rf"T(\d+H(\d+M)?({_SECONDS})?|\d+M({_SECONDS})?|{_SECONDS})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`|~{}-]+"
_OCTET = r"([1-9]?\d|1\d\d|2[0-4]\d|25[0-5])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_UUID = f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"


def _ipv6() -> str:
    """RFC 3986's: eight groups, of which `::` stands for one or more, and an IPv4 address for the last two."""
    options = [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        after = [f"{_GROUP}(:{_GROUP}){{0,{6 - before}}}"] * (before < 7)
        after += [f"({_GROUP}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
        options.append(f"{':'.join([_GROUP] * before)}::({'|'.join([*after, ''])})")
    return "|".join(options)


def _uri() -> str:
    def text(others: str) -> str:
        return f"([a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{_HEX})"

    authority = rf"({text(':')}*@)?({text('')}*|\[({_ipv6()})\])(:\d*)?"
    path = f"(//{authority}(/{text(':@/')}*)?|/?({text(':@')}{text(':@/')}*)?)"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:{path}(\?{text(':@/?')}*)?(#{text(':@/?')}*)?"


# ISO 8601's, as pydantic and zod read them. The validator has RFC 3339's, with no local time, PT1H5S or PT0.5S.
REDEFINED = {
    "duration": rf"^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK})$",
    "time": f"^{_TIME}{_ZONE}?$",
}
PATTERNS = {
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}[tT]{_TIME}{_ZONE}$",
    "email": rf"^{_ATOM}(\.{_ATOM})*@{_HOST}$",
    "hostname": f"^{_HOST}$",
    "ipv4": f"^{_IPV4}$",
    "ipv6": f"^({_ipv6()})$",
    "uri": f"^{_uri()}$",
    "uuid": f"^{_UUID}$",
}
