"""The API of the arena and the leaderboard."""

import asyncio
import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence

import httpx2
import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.fleet.arena.arena import Arena
from stoker.fleet.arena.battles import LABELS, Contest, Source, Winner
from stoker.fleet.arena.leaderboard import COLUMNS
from stoker.fleet.callers import is_trusted
from stoker.fleet.chat_form import ChatForm
from stoker.fleet.deployer import Address
from stoker.fleet.gateway.upstream import ask
from stoker.server.http.bodies import Json, convert
from stoker.server.http.errors import HttpError, describe
from stoker.server.protocol import Call, Route
from stoker.server.transport import JsonResponse

# A spreadsheet may be set to split at any of these separators, whatever the quotes say. Some take full-width signs.
_FORMULA = re.compile(r"""(^|[,;\t\r\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")

CRITERION = "Which reply would the user rather get? Do not prefer one for its length or its place."
_MOST_LISTED = 100_000


def as_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_cell(row[name]) for name in columns] for row in rows)])
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = " ".join(value)
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value


async def verdict(
    http: httpx2.AsyncClient, judge: str, address: Address, form: ChatForm, replies: tuple[str, str], criterion: str
) -> Winner:
    """It is asked in both orders, since judges favour a place. A reply wins only if it wins both."""

    async def prefers_first(first: str, second: str) -> bool:
        question = {"role": "user", "content": _question(form, first, second, criterion)}
        settings = {"temperature": 0, "max_tokens": 8, "thinking": False, "structured_outputs": {"choice": ["A", "B"]}}
        answer = await ask(http, address, "/v1/chat/completions", {"model": judge, "messages": [question], **settings})
        if (letter := answer["choices"][0]["message"]["content"]) not in ("A", "B"):
            raise HttpError(502, f"the judge {judge} gave no verdict; a model that must reason first cannot judge")
        return bool(letter == "A")

    for_a, for_b = await asyncio.gather(prefers_first(*replies), prefers_first(*reversed(replies)))
    return "tie" if for_a == for_b else "a" if for_a else "b"


def _question(form: ChatForm, first: str, second: str, criterion: str) -> str:
    """Each text is quoted on one line, so that none can pass for the question."""
    texts = [(f"About {form.bot_name}", form.memory)] * bool(form.memory)
    texts += [(line.sender, line.message) for line in form.chat_history]
    return "\n".join(
        [
            f"Here is a conversation, and two replies that {form.bot_name} could give next.\n",
            *(f"{name}: {_quoted(text)}" for name, text in texts),
            f"\nReply A: {_quoted(first)}\nReply B: {_quoted(second)}\n",
            f"{criterion} Answer A or B.",
        ]
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Sides(msgspec.Struct, forbid_unknown_fields=True):
    a: str
    b: str


class _Vote(msgspec.Struct, forbid_unknown_fields=True):
    winner: Winner


class _OwnBattle(msgspec.Struct, forbid_unknown_fields=True):
    submissions: _Sides
    replies: _Sides
    conversation: ChatForm | None = None


class _JudgedBattle(msgspec.Struct, forbid_unknown_fields=True):
    judge: str
    conversation: ChatForm
    submissions: _Sides | None = None
    criterion: str = CRITERION


def arena_routes(arena: Arena) -> list[Route]:
    api = _Api(arena)
    return [
        Route("POST", "/arena/battles", api.battle),
        Route("POST", "/arena/battles/{id}/vote", api.vote),
        Route("GET", "/arena/pair", api.pair),
        Route("POST", "/arena/battles/own", api.own_battle, "admin"),
        Route("POST", "/arena/battles/judged", api.judged_battle, "admin"),
        Route("GET", "/arena/battles", api.decided, "admin"),
        Route("GET", "/leaderboard", api.leaderboard),
        Route("GET", "/leaderboard.csv", api.export),
    ]


class _Api:
    def __init__(self, arena: Arena) -> None:
        self._arena, self._store, self._battles = arena, arena.fleet.store, arena.battles

    async def battle(self, call: Call) -> Json:
        form = convert(call.body, ChatForm)
        contest = await self._arena.fight(await self._arena.match("human"), form)
        battle_id = await asyncio.to_thread(self._battles.issue, contest, trusted=self._trusts(call))
        return {"battle_id": battle_id, "replies": _sides(contest.replies)}

    def vote(self, call: Call) -> Response:
        battle_id, winner = call.params["id"], convert(call.body, _Vote).winner
        vote = self._battles.vote(battle_id, winner, trusted=self._trusts(call))
        recorded = {"battle_id": battle_id, "winner": vote.winner, "submissions": _sides(vote.submissions)}
        if vote.new:
            return JsonResponse(recorded)
        status, refusal = describe(HttpError(409, "this battle already has its vote", code="already_voted"))
        return JsonResponse(refusal | recorded, status)

    async def pair(self, call: Call) -> Json:
        return {"submissions": _sides(await self._arena.match("human"))}

    def own_battle(self, call: Call) -> Json:
        asked = convert(call.body, _OwnBattle)
        contest = Contest(self._pair_named(asked.submissions), (asked.replies.a, asked.replies.b), asked.conversation)
        return {"battle_id": self._battles.issue(contest, trusted=self._trusts(call))}

    async def judged_battle(self, call: Call) -> Json:
        asked, arena = convert(call.body, _JudgedBattle), self._arena
        with arena.fleet.lease(asked.judge) as (release, address):
            judge, form = release.submission_id, asked.conversation
            pair = self._pair_named(asked.submissions) if asked.submissions else await arena.match("model", judge)
            contest = await arena.fight(pair, form)
            winner = await verdict(arena.http, judge, address, form, contest.replies, asked.criterion)
        battle_id = await asyncio.to_thread(self._battles.add_judged, contest, judge, winner)
        sides = {"submissions": _sides(pair), "replies": _sides(contest.replies)}
        return {"battle_id": battle_id, "source": LABELS["model"], "judge": judge, "winner": winner, **sides}

    def decided(self, call: Call) -> Json:
        name, limit = call.params.get("submission"), call.params.get("limit", "100")
        if not (limit.isdecimal() and len(limit) < 10 and int(limit) <= _MOST_LISTED):
            raise RequestError(f"limit must be a whole number up to {_MOST_LISTED}", "limit")
        submission_id = self._store.get(name).submission_id if name else None
        return {"battles": self._battles.latest(_source(call), submission_id, int(limit))}

    def leaderboard(self, call: Call) -> Json:
        return self._arena.leaderboard.table(_source(call))

    def export(self, call: Call) -> Response:
        table = self.leaderboard(call)
        headers = {"content-disposition": f'attachment; filename="leaderboard-{table["source"]}.csv"'}
        return Response(as_csv(COLUMNS, table["submissions"]), headers=headers, media_type="text/csv")

    def _trusts(self, call: Call) -> bool:
        return is_trusted(call.request, self._arena.fleet.config)

    def _pair_named(self, sides: _Sides) -> tuple[str, str]:
        first, second = (self._store.get(name).submission_id for name in (sides.a, sides.b))
        if first == second:
            raise RequestError(f"{first} cannot battle itself", "submissions")
        return first, second


def _sides(pair: tuple[str, str]) -> Json:
    return dict(zip("ab", pair, strict=True))


def _source(call: Call) -> Source:
    asked = call.params.get("source", "human")
    for source, label in LABELS.items():
        if asked in (source, label):
            return source
    raise RequestError(f"source must be human or model, not {asked!r:.40}", "source")
