"""Where routed experts live: a cache on the device, over host RAM, over the file on disk."""

from stoker.placement.experts.host import HostExperts
from stoker.placement.experts.resident import ResidentExperts
from stoker.placement.experts.sizes import ExpertSizes, expert_ops

__all__ = ["ExpertSizes", "HostExperts", "ResidentExperts", "expert_ops"]
