"""Ray Serve's hook for choosing a replica. Its own prefix router reads only a `prompt` or `messages` attribute."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from stoker.fleet.ray.affinity import Ticket


class PrefixRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request:
            pending_request.routing_context.should_backoff = True  # or it would spin while none answers
            for ticket in pending_request.args:
                if isinstance(ticket, Ticket):
                    named = {each.replica_id.unique_id: each for each in candidate_replicas}
                    return [[named[name]] for name in ticket.affinity.rank(ticket, list(named))]
        return [candidate_replicas]
