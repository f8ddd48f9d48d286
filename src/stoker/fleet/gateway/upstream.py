"""Requests to deployments."""

import httpx2
import msgspec

from stoker.fleet.deployer import Address
from stoker.server.http.bodies import Json
from stoker.server.http.errors import HttpError


def unreachable(error: httpx2.HTTPError) -> HttpError:
    """It names no deployment, which may be one side of a blind battle."""
    return HttpError(503, f"the deployment did not answer ({type(error).__name__}); try again", code="model_not_ready")


async def ask(http: httpx2.AsyncClient, address: Address, path: str, body: Json | None = None) -> Json:
    """POSTs `body`, or else GETs. A refusal is raised as the deployment worded it."""
    try:
        response = await http.request("POST" if body else "GET", address.url + path, json=body, headers=address.headers)
    except httpx2.HTTPError as error:
        raise unreachable(error) from None
    try:
        answer = msgspec.json.decode(response.content, type=Json)
    except msgspec.DecodeError:
        answer = None
    if answer is not None and response.is_success:
        return answer
    match answer:
        case {"error": {"message": str(message)} as problem}:
            raise HttpError(response.status_code, message, code=problem.get("code"))
    raise HttpError(502, f"the deployment answered {path} with status {response.status_code} and no usable body")
